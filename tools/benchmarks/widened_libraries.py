"""Public libraries after `tunedb tune --widen`, against the same libraries unpatched.

Each side is a new process. They import at once, and take turns at the GPU.
"""

import json
import os
import shlex
import subprocess
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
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

from . import widened_passes
from .processes import json_from, kept
from .results import print_table

TUNED, UNTUNED = 2048, (1792, 1536, 1000)  # lengths: two in the tuned one's bucket, and a ragged one in another
REPEATS = 7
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
    with ThreadPoolExecutor(2 * len(libraries)) as threads:
        sides = [[threads.submit(_side, folder, name, side) for side in ("stock", "served")] for name in libraries]
    details, rows = [], []
    for library, (stock, served), tuning in zip(libraries, sides, tunings, strict=True):
        theirs, ours = stock.result(), served.result()
        gains = {n: {kernel: us / ours[n][kernel] for kernel, us in times.items()} for n, times in theirs.items()}
        for kernel, us in theirs[str(TUNED)].items():
            details.append([kernel, f"{us:.1f}", *(f"{found.get(kernel, 1):.3f}x" for found in gains.values())])
        whole = [_total(theirs, name) / _total(ours, name) for name in passes_of(library)]
        tuned = [*gains.pop(str(TUNED)).values()]
        untuned = [gain for found in gains.values() for gain in found.values()]
        speeds = [f"{figure(group):.3f}x" for group in (tuned, untuned) for figure in (geometric_mean, min)]
        errors = _errors(folder, library)
        checks = [sum(error > WRONG for error in errors), f"{max(errors):.1e}"]
        rows.append(
            [
                library,
                f"{geometric_mean(whole):.3f}x",
                *speeds,
                *checks,
                tuning["kernels"],
                tuning["compiled"],
                f"{tuning['seconds']:.0f}",
            ]
        )
    print_table(["pass: kernel", "stock µs", *(f"at {n}" for n in (TUNED, *UNTUNED))], details, 1)
    columns = ["library", "whole passes", "kernels", "worst", "at other lengths", "worst", "wrong", "largest error"]
    print_table([*columns, "kernels tuned", "compiled", "tuning s"], rows, 1)


def _total(times: Times, name: str) -> float:
    return sum(us for kernel, us in times[str(TUNED)].items() if kernel.startswith(f"{name}: "))


def _side(folder: Path, library: str, side: str) -> Any:
    words = [sys.executable, "-m", __name__, str(folder), library, side]
    return kept(folder / f"{library}.{side}.json", partial(json_from, words))


def _errors(folder: Path, library: str) -> list[float]:
    theirs, ours = (torch.load(folder / f"{library}.{side}.pt") for side in ("stock", "served"))
    errors = [(a - b).norm() / a.norm().clamp_min(1e-30) for a, b in zip(theirs, ours, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).tolist()


def _measure(folder: Path, library: str, side: str) -> Times:
    if side == "served":
        tunedb.configure(db=folder / f"{library}.db")
        tunedb.patch_triton()
    kernels, results = set[str](), []
    triton.knobs.runtime.kernel_load_start_hook.add(lambda module, function, name, *_: kernels.add(name))
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
    with profile(activities=[ProfilerActivity.CUDA]):  # which is slow to start
        torch.zeros(1, device="cuda")
    times: Times = {}
    with exclusively(folder / "gpu"):
        for length in (TUNED, *UNTUNED):
            times[str(length)] = {}
            for name in passes_of(library):
                for result in map(torch.flatten, widened_passes.run(name, length)):
                    results.append(result[:: len(result) // SAMPLE | 1].float().cpu())
                times[str(length)] |= _times(name, length, kernels)
    torch.save(results, folder / f"{library}.{side}.pt")
    return times


def _times(name: str, length: int, kernels: set[str]) -> dict[str, float]:
    """Each kernel's, in one pass."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for _ in range(REPEATS):
            widened_passes.run(name, length)
        torch.cuda.synchronize()
    launches = defaultdict(list)
    for event in sorted(profiled.events(), key=lambda event: event.time_range.start):
        if event.name in kernels:
            launches[event.name].append(event.device_time_total)
    found = {}
    for kernel, times in launches.items():
        each = -(-len(times) // REPEATS)
        found[f"{name}: {kernel}"] = sum(median(times[place::each]) for place in range(each))
    return found


if __name__ == "__main__":
    print(json.dumps(_measure(Path(sys.argv[1]), *sys.argv[2:])))
