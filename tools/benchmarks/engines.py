"""`tunedb tune --engine vllm`: each exported file, re-timed against what vLLM would have launched."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tunedb.core.records import Candidate, to_text
from tunedb.core.shapes import problem_of
from tunedb.formats.vllm import BATCHES, kernel_ops
from tunedb.integrations.engines.shipped import nearest, plain
from tunedb.runtime import devices
from tunedb.runtime.op import load
from tunedb.sharing.exporting import export
from tunedb.tuner.execute.compile_pool import compile_all
from tunedb.tuner.measure.op_case import OpCase

from .races import Shape, forced, race
from .results import print_table
from .timers import arguments

BETWEEN = [3, 12, 40, 80, 180, 200, 380, 700, 1280, 6000]  # which an engine serves from the nearest M of a file
MOE, BLOCK_FP8 = kernel_ops("vllm")


def moe(folder: Path) -> None:
    """A whole MoE file that vLLM lacks, from a cold compile cache. Needs vLLM's source files on the path."""
    _compare(folder / "moe", [{"E": 128, "N": 768, "K": 2048, "top_k": 8}], "100s", cold=True)


def block_fp8(folder: Path) -> None:
    """The block-fp8 product, against vLLM's default."""
    _compare(folder / "fp8", [{"N": 14336, "K": 4096}, {"N": 4096, "K": 14336}], "20s")


def compile_every_config(shapes: list[Any]) -> None:
    """So that a budget goes to timing alone, however many cores there are."""
    problems = (problem_of(_op(shape).spec, shape | {"M": m}) for shape in shapes for m in BATCHES)
    cases, target = [*map(OpCase, problems)], devices.target_of(devices.pick(None))
    compile_all([(case, candidate) for case in cases for candidate in case.candidates(target)], target)


def _op(shape: Shape) -> Any:
    return load(MOE if "E" in shape else BLOCK_FP8)


def _compare(folder: Path, shapes: list[Any], budget: str, cold: bool = False) -> None:
    if not find_spec("vllm"):
        raise ModuleNotFoundError("No module named 'vllm'")
    import_module("tunedb.integrations.engines.vllm")
    environment, rows = dict(os.environ), []
    if cold:
        environment["TRITON_CACHE_DIR"] = str(folder / "cache")
    else:
        compile_every_config(shapes)
    for number, shape in enumerate(shapes):
        db, started = folder / f"{number}.db", time.monotonic()
        words = "tune", "--engine", "vllm", "--shape", to_text(shape), "--budget", budget, "--db", str(db)
        subprocess.run([sys.executable, "-m", "tunedb", *words], env=environment, check=True, stdout=subprocess.DEVNULL)
        seconds, [file] = time.monotonic() - started, export(folder / str(number), db=db, kind="vllm").files
        gains = {m: _gain(shape | {"M": m}, json.loads(file.read_text())) for m in sorted(BATCHES + BETWEEN)}
        print(to_text(shape), {m: round(gain, 2) for m, gain in gains.items()}, flush=True)
        groups = ([gains[m] for m in batches] for batches in (BATCHES, BETWEEN))
        rows.append(
            [to_text(shape), f"{seconds:.0f}", *(f"{f(g):.3f}x" for g in groups for f in (geometric_mean, min))]
        )
    print_table(["shape", "tuning s", "at the file's M", "worst", "between them", "worst"], rows, 1)


def _gain(shape: Shape, file: Mapping[str, Any]) -> float:
    op = _op(shape)
    theirs = op.default(problem_of(op.spec, shape), devices.target_of(devices.pick(None)))
    if not theirs or theirs == (ours := Candidate.of("triton", plain(nearest(file, shape["M"])))):
        return 1.0
    sets = arguments(op.name, shape, most=64 if shape["M"] <= 64 else 8)
    times = race({"theirs": forced(op.name, theirs, sets), "ours": forced(op.name, ours, sets)})
    return times["theirs"] / times["ours"]
