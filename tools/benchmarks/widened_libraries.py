"""Public libraries after `tunedb tune --widen`, against the same libraries unpatched."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

import torch

import tunedb
from tunedb.core.kernel_names import plain_name

from . import widened_passes, widened_sides
from .results import print_table
from .widened_sides import LENGTHS, TUNED, TURNS, Case, Timed, results_file
from .widened_turns import SIDES, Side, alternate, warmed

WRONG = 0.02  # of a result's norm; another order of rounding moves a pass by less


def widen(folder: Path) -> None:
    """Device time of each installed library's Triton kernels, served against unpatched, each in a new process.

    Passes through the library are tuned at a length of 2,048, and timed at that and at three others. The two processes
    take eight turns each. A kernel's time is the mean of the middle half of 24 passes, from the profiler. Where both
    launch the same binary, any difference is the timer's noise. A result is wrong if it is off by 2% of its norm.
    LIBRARIES=sglang,fla or PASSES=rope,sage chooses. LIBRARY_TESTS, a pytest command, is tuned and then served too.
    """
    names = os.environ["LIBRARIES"].split(",") if "LIBRARIES" in os.environ else widened_passes.LIBRARIES
    libraries = [name for name in names if find_spec(name) and passes_of(name)]
    if not libraries:
        raise ModuleNotFoundError(f"none of {', '.join(names)} is installed")
    for library in libraries:
        tune(folder, library)
        # They start one after the other, since Triton times a list's configs as it meets them.
        command = [sys.executable, "-m", widened_sides.__name__, str(folder), library]
        sides = [warmed([*command, side, *passes_of(library)]) for side in SIDES]
        alternate(sides, TURNS)
        compare(folder, library, sides)
    if command := shlex.split(os.environ.get("LIBRARY_TESTS", "")):
        tunedb.tune(command=command, widen=True, db=folder / "tests.db")
        variables = {"TUNEDB_PATCH_TRITON": "1", "TUNEDB_DB": str(folder / "tests.db")}
        print("Its own tests, served, end with", subprocess.run(command, env=os.environ | variables).returncode)


def passes_of(library: str) -> list[str]:
    chosen = os.environ["PASSES"].split(",") if "PASSES" in os.environ else widened_passes.PASSES
    return [name for name in widened_passes.LIBRARIES[library] if name in chosen]


def tune(folder: Path, library: str) -> None:
    """It is cold if TRITON_CACHE_DIR is empty."""
    command = [sys.executable, "-m", widened_passes.__name__, str(TUNED), *passes_of(library)]
    report = tunedb.tune(command=command, widen=True, db=folder / f"{library}.db")
    if report.status:
        raise SystemExit(f"{library} failed while it was tuned")
    kernels = {plain_name(result.op) for result in report.results}
    row = [library, len(kernels), report.timed, report.compiled, f"{report.seconds:.1f}"]
    print_table(["tuning", "kernels", "configs", "compiled", "seconds"], [row], 1)


def compare(folder: Path, library: str, sides: Sequence[Side]) -> None:
    theirs, ours = ({Case(*row[:3]): Timed(*row[3:]) for row in side.finish()} for side in sides)
    gains = {case: timed.us / ours[case].us for case, timed in theirs.items()}
    changed = {case for case, timed in theirs.items() if timed.binaries != ours[case].binaries}
    rows = []
    for name, kernel in dict.fromkeys(case[:2] for case in gains):
        cases = [Case(name, kernel, length) for length in LENGTHS]
        time = f"{theirs[cases[0]].us:.1f}" if cases[0] in theirs else ""
        cells = [f"{gains[case]:.3f}x" if case in gains else "" for case in cases]
        rows.append([f"{name}: {kernel}", library, time, *cells, len(changed.intersection(cases))])
    lengths = [f"at {length}" for length in LENGTHS]
    print_table(["kernel", "library", "stock µs", *lengths, "lengths with another binary"], rows, 2)

    whole = [_total(theirs, name) / _total(ours, name) for name in {case.name for case in gains}]
    tuned = [gain for case, gain in gains.items() if case.length == TUNED]
    untuned = [gain for case, gain in gains.items() if case.length != TUNED]
    noise = max((abs(gain - 1) for case, gain in gains.items() if case not in changed), default=0)
    errors = _errors(*(torch.load(results_file(folder, library, side)) for side in SIDES))
    summary = {
        "library": library,
        "whole passes": f"{geometric_mean(whole):.3f}x",
        "kernels": f"{geometric_mean(tuned):.3f}x",
        "worst": f"{min(tuned):.3f}x",
        "untuned": f"{geometric_mean(untuned):.3f}x",
        "worst untuned": f"{min(untuned):.3f}x",
        "largest noise": f"{noise:.1%}",
        "results": len(errors),
        "wrong": sum(error > WRONG for error in errors),
        "largest error": f"{max(errors):.1e}",
    }
    print_table([*summary], [[*summary.values()]], 1)


def _total(times: Mapping[Case, Timed], name: str) -> float:
    return sum(timed.us for case, timed in times.items() if case.name == name and case.length == TUNED)


def _errors(theirs: Sequence[torch.Tensor], ours: Sequence[torch.Tensor]) -> list[float]:
    errors = [(a - b).norm() / a.norm().clamp_min(1e-30) for a, b in zip(theirs, ours, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).tolist()
