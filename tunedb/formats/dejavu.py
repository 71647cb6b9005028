"""triton-dejavu's `cache.json`: each key's winner as text. The GPU and the versions are in the folders' names."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from ..core import hardware
from ..core.records import Item
from ..core.shapes import parse_value
from ..store import codec
from ..workloads.workload import parse_json
from .foreign import Hints, run_for, timed, triton_config, triton_kernel, untimed
from .input_file import InputFile

NAME = "triton-dejavu"


def recognises(source: InputFile) -> bool:
    return bool(
        re.match(
            r'\{.*"(signature"\s*:\s*"JITFunction|total_bench_time_s"|cache"\s*:\s*\{\s*"\()', source.head, re.DOTALL
        )
    )


def read(source: InputFile, hints: Hints) -> Iterator[Item]:
    body = parse_json(source.text())
    folders = re.search(r"/triton_(\d[\w.+]*)/(?:[^/]+/)?gpu_([^/]+)/(\w*)", str(source.path.absolute()))
    target = hardware.described(codec.text(folders[2]), triton=folders[1]) if folders else hints.target()
    # Beneath `triton.heuristics`, the signature names no kernel.
    signed = re.fullmatch(r"\w+\(.*?(\w+)\)", body.get("signature") or "")
    if not (name := hints.op or (signed and signed[1]) or (folders and folders[3])):
        raise ValueError("it does not name its kernel; add --op NAME")
    run = run_for(source, NAME, target, hints.op, hints.keys)
    for number, (key, config) in enumerate(body["cache"].items(), 1):
        source.place = f"entry {number} of the cache"
        pairs = [pair.partition(": ") for pair in re.split(r", (?=\w+: )", config)]
        if not all(separator for _, separator, _ in pairs):
            raise ValueError(f"{config!r:.80} is not a config")
        candidate = triton_config({knob: _value(value) for knob, _, value in pairs})
        time = (body.get("timings") or {}).get(key)
        time = time["values"] if isinstance(time, dict) else time  # the older form
        median = time[0] if time and isinstance(time, list) else time
        row = timed(candidate, run, median, 1e3) if median else untimed(candidate, run)
        yield from triton_kernel(name, _values(key), body.get("keys") or hints.keys, target, run, [row])


def _values(key: str) -> list[Any]:
    """A key is a Python tuple's text. Some versions quote every value."""
    try:
        values = ast.literal_eval(codec.text(key))
    except (SyntaxError, ValueError, MemoryError):
        values = None
    if type(values) is not tuple:
        raise ValueError(f"the key {key!r:.80} is not a tuple of plain values")
    return [_value(value) if isinstance(value, str) else value for value in values]


def _value(text: str) -> Any:
    return [*map(_value, re.findall(r"[^\s,'()]+", text))] if text.startswith("(") else parse_value(text)
