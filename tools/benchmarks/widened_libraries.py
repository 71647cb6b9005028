"""Public libraries after `tunedb tune --widen`, against the same libraries unpatched.

Each side is a new process. They import and compile at once, and take turns at the GPU.
"""

import json
import os
import shlex
import subprocess
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
import triton
from torch.profiler import ProfilerActivity, profile

import tunedb
from tunedb.core.kernel_names import plain_name
from tunedb.core.locks import exclusively
from tunedb.runtime import devices

from . import widened_passes
from .processes import kept
from .results import print_table

TUNED, UNTUNED = 2048, (1792, 1536, 1000)  # lengths: two in the tuned one's bucket, and a ragged one in another
REPEATS = 7
SIDES = "stock", "served"
WARM, MEASURED = "warm", "measured"
SAMPLE = 1 << 16  # of each result's elements are compared, evenly spread
WRONG = 0.02  # of a result's norm; another order of rounding moves a pass by less

Times = dict[str, dict[str, float]]  # by length, and then by pass and kernel


def widen(folder: Path) -> None:
    """Device time of each installed library's Triton kernels. LIBRARIES=sglang,fla or PASSES=rope,sage chooses.

    LIBRARY_TESTS, a pytest command, is tuned too, and then run while it is served.
    """
    names = os.environ["LIBRARIES"].split(",") if "LIBRARIES" in os.environ else widened_passes.LIBRARIES
    libraries = [name for name in names if find_spec(name) and passes_of(name)]
    if not libraries:
        raise ModuleNotFoundError(f"none of {', '.join(names)} is installed")
    tunings = [kept(folder / f"{name}.tuning.json", partial(tune, folder, name)) for name in libraries]
    compare(folder, libraries, tunings)
    if command := shlex.split(os.environ.get("LIBRARY_TESTS", "")):
        tunedb.tune(command=command, widen=True, db=folder / "tests.db")
        variables = {"TUNEDB_PATCH_TRITON": "1", "TUNEDB_DB": str(folder / "tests.db")}
        print("Its own tests, served, end with", subprocess.run(command, env=os.environ | variables).returncode)


def passes_of(library: str) -> list[str]:
    chosen = os.environ["PASSES"].split(",") if "PASSES" in os.environ else widened_passes.PASSES
    return [name for name in widened_passes.LIBRARIES[library] if name in chosen]


def tune(folder: Path, library: str) -> dict[str, float]:
    """It is cold if TRITON_CACHE_DIR is empty."""
    command = [sys.executable, "-m", widened_passes.__name__, str(TUNED), *passes_of(library)]
    report = tunedb.tune(command=command, widen=True, db=folder / f"{library}.db")
    if report.status:
        raise SystemExit(f"{library} failed while it was tuned")
    kernels = {plain_name(result.op) for result in report.results}
    return {"kernels": len(kernels), "compiled": report.compiled, "seconds": report.seconds}


def compare(folder: Path, libraries: list[str], tunings: list[dict[str, float]]) -> None:
    times = _in_turn(folder, [(library, side) for library in libraries for side in SIDES])
    details, rows = [], []
    for library, tuning in zip(libraries, tunings, strict=True):
        if any((library, side) not in times for side in SIDES):
            print(f"{library} has failed")
            continue
        theirs, ours = (times[library, side] for side in SIDES)
        gains = {n: {kernel: us / ours[n][kernel] for kernel, us in times.items()} for n, times in theirs.items()}
        for kernel, us in theirs[str(TUNED)].items():
            details.append([kernel, f"{us:.1f}", *(f"{found.get(kernel, 1):.3f}x" for found in gains.values())])
        whole = [_total(theirs, name) / _total(ours, name) for name in passes_of(library)]
        tuned = [*gains.pop(str(TUNED)).values()]
        untuned = [gain for found in gains.values() for gain in found.values()]
        speeds = [f"{figure(group):.3f}x" for group in (tuned, untuned) for figure in (geometric_mean, min)]
        errors = _errors(folder, library)
        checks = [sum(error > WRONG for error in errors), f"{max(errors):.1e}"]
        costs = [tuning["kernels"], tuning["compiled"], f"{tuning['seconds']:.0f}"]
        rows.append([library, f"{geometric_mean(whole):.3f}x", *speeds, *checks, *costs])
    print_table(["pass: kernel", "stock µs", *(f"at {n}" for n in (TUNED, *UNTUNED))], details, 1)
    columns = ["library", "whole passes", "kernels", "worst", "at other lengths", "worst", "wrong", "largest error"]
    print_table([*columns, "kernels tuned", "compiled", "tuning s"], rows, 1)


def _total(times: Times, name: str) -> float:
    return sum(us for kernel, us in times[str(TUNED)].items() if kernel.startswith(f"{name}: "))


def _in_turn(folder: Path, sides: list[tuple[str, str]]) -> dict[tuple[str, str], Times]:
    """Each says when it is warm, waits for its turn, says when it has left the GPU, and then gives its times."""
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    processes: dict[tuple[str, str], Any] = {
        side: start([sys.executable, "-m", __name__, str(folder), *side]) for side in sides
    }

    def says(side: tuple[str, str], word: str) -> bool:
        return f"{word}\n" in processes[side].stdout

    warm, measured = [side for side in sides if says(side, WARM)], []
    with exclusively(folder / "gpu"):
        for side in warm:
            print(file=processes[side].stdin, flush=True)
            if says(side, MEASURED):
                measured.append(side)
    lines = {side: processes[side].stdout.readlines() for side in measured}
    return {side: json.loads(lines[side][-1]) for side in measured if processes[side].wait() == 0}


def _errors(folder: Path, library: str) -> list[float]:
    theirs, ours = (torch.load(folder / f"{library}.{side}.pt") for side in SIDES)
    errors = [(a - b).norm() / a.norm().clamp_min(1e-30) for a, b in zip(theirs, ours, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).tolist()


def _measure(folder: Path, library: str, side: str) -> Times:
    if side == "served":
        tunedb.configure(db=folder / f"{library}.db")
        tunedb.patch_triton()
    kernels, results = set[str](), []
    triton.knobs.runtime.kernel_load_start_hook.add(lambda module, function, name, *_: kernels.add(name))
    runs = [(name, length) for length in (TUNED, *UNTUNED) for name in passes_of(library)]
    for run in runs:
        for result in map(torch.flatten, widened_passes.run(*run)):
            results.append(result[:: len(result) // SAMPLE | 1].float().cpu())
    torch.save(results, folder / f"{library}.{side}.pt")
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
    with profile(activities=[ProfilerActivity.CUDA]):  # which is slow to start
        devices.spin(1)
    print(WARM, flush=True)
    input()
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for run in runs:
            for _ in range(REPEATS):
                widened_passes.run(*run)
            devices.spin(1)  # which marks the end of a run
        torch.cuda.synchronize()
        print(MEASURED, flush=True)
    times: Times = defaultdict(dict)
    for (name, length), launches in zip(runs, _launches(profiled, kernels), strict=True):
        for kernel, durations in launches.items():
            each = -(-len(durations) // REPEATS)
            times[str(length)][f"{name}: {kernel}"] = sum(median(durations[place::each]) for place in range(each))
    return times


def _launches(profiled: Any, kernels: set[str]) -> Iterator[dict[str, list[float]]]:
    """For each run, the microseconds of each kernel's launches."""
    launches = defaultdict(list)
    for event in sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() in kernels:
            launches[event.name()].append(event.duration_ns() / 1e3)
        elif "spin_kernel" in event.name():
            yield launches
            launches = defaultdict(list)


if __name__ == "__main__":
    print(json.dumps(_measure(Path(sys.argv[1]), *sys.argv[2:])))
