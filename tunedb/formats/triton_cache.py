"""Triton's `<kernel>.autotune.json`: one key's timings, in milliseconds. It names neither the GPU nor the keys."""

import re
from collections.abc import Iterator

from ..core.records import Item
from ..workloads.workload import parse_json
from .foreign import Hints, run_for, timed, triton_config, triton_kernel
from .input_file import InputFile

NAME = "Triton's autotune cache"


def recognises(source: InputFile) -> bool:
    return source.name.endswith(".autotune.json") or bool(re.match(r'\{.*"configs_timings"', source.head, re.DOTALL))


def read(source: InputFile, hints: Hints) -> Iterator[Item]:
    body, target = parse_json(source.text()), hints.target()
    run, rows = run_for(source, NAME, target, hints.op, hints.keys), []
    for number, (config, timing) in enumerate(body["configs_timings"], 1):
        source.place = f"config {number}"
        options = {name: value for name, value in config.items() if name != "kwargs"}
        median = timing[0] if isinstance(timing, list) else timing  # a custom benchmark may give one number
        rows.append(timed(triton_config(config["kwargs"] | options), run, median, 1e3))
    source.place = ""
    name = hints.op or source.name.removesuffix(".json").removesuffix(".autotune")
    yield from triton_kernel(name, body["key"], hints.keys, target, run, rows) if rows else ()
