"""One library's passes in a process of their own, served or unpatched, and the time of each kernel in them.

python -m tools.benchmarks.widened_sides FOLDER LIBRARY SIDE PASS...
"""

import hashlib
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from triton import knobs

import tunedb
from tunedb.runtime import devices

from . import widened_passes
from .widened_turns import wait_for_a_turn

TUNED = 2048
LENGTHS = TUNED, 1792, 1100, 1000  # the last is in another bucket, and the last two are ragged
TURNS, REPEATS = 8, 3  # of each side, and of each pass in a turn
HOLD_CYCLES = 150_000
SAMPLE = 1 << 16  # of each result's elements are compared, evenly spread

Run = tuple[str, int]  # a pass and its length


class Case(NamedTuple):
    """All the launches of one kernel in one pass."""

    name: str
    kernel: str
    length: int


class Timed(NamedTuple):
    us: float
    binaries: list[str]


def results_file(folder: Path, library: str, side: str) -> Path:
    return folder / f"{library}.{side}.pt"


def _samples(runs: Sequence[Run]) -> Iterator[torch.Tensor]:
    for run in runs:
        for result in map(torch.flatten, widened_passes.run(*run)):
            yield result[:: len(result) // SAMPLE | 1].float().cpu()


class _Launch(NamedTuple):
    case: Case
    binary: str


class _Launches:
    """While a pass runs, each Triton launch is noted, and queued behind a short wait.

    A kernel that finds the GPU idle takes longer than one that was queued, so the host's speed would count otherwise.
    """

    def __init__(self) -> None:
        self.noted: list[_Launch] = []
        self._digests: dict[int, str] = {}
        knobs.runtime.kernel_load_end_hook.add(self._loaded)

    def _loaded(self, module: int, function: int, name: str, files: dict[str, str], _: str) -> None:
        [binary] = [Path(path) for path in files.values() if path.endswith((".cubin", ".hsaco"))]
        self._digests[function] = hashlib.sha256(binary.read_bytes()).hexdigest()

    def run(self, name: str, length: int) -> None:
        def launching(metadata: Any) -> None:
            kernel = metadata.get()
            self.noted.append(_Launch(Case(name, kernel["name"], length), self._digests[kernel["function"]]))
            devices.spin(HOLD_CYCLES)

        knobs.runtime.launch_enter_hook.add(launching)
        widened_passes.run(name, length)
        knobs.runtime.launch_enter_hook.remove(launching)


def _leave_the_gpu() -> None:
    """It gives its memory back, so that both sides work on the same pages."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    wait_for_a_turn()


def _profiled(runs: Sequence[Run], launches: _Launches) -> Iterator[tuple[_Launch, float]]:
    """Each launch of every turn, with its microseconds."""
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for _ in range(TURNS):
            _leave_the_gpu()
            for run in runs:
                for _ in range(REPEATS):
                    launches.run(*run)
        _leave_the_gpu()
    kernels = {launch.case.kernel for launch in launches.noted}
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() in kernels]
    events.sort(key=lambda event: event.start_ns())
    return zip(launches.noted, (event.duration_ns() / 1e3 for event in events), strict=True)


def _middle(times: list[float]) -> float:
    """The mean of the middle half. A median would keep the clock's step, which is 1% of a short kernel."""
    quarter = len(times) // 4
    return fmean(sorted(times)[quarter : len(times) - quarter])


def main(folder: Path, library: str, side: str, *passes: str) -> None:
    if side == "served":
        tunedb.configure(db=folder / f"{library}.db")
        tunedb.patch_triton()
    launches, runs = _Launches(), [(name, length) for length in LENGTHS for name in passes]
    torch.save([*_samples(runs)], results_file(folder, library, side))
    for run in runs:  # a launch with a hook goes through Triton, which may have to load its binary
        launches.run(*run)
    launches.noted.clear()
    times, binaries = defaultdict(list), defaultdict(set)
    for launch, us in _profiled(runs, launches):
        times[launch.case].append(us)
        binaries[launch.case].add(launch.binary)
    rows = []
    for case, found in times.items():
        count = len(found) // (TURNS * REPEATS)  # in one pass
        rows.append([*case, sum(_middle(found[place::count]) for place in range(count)), sorted(binaries[case])])
    print(json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
