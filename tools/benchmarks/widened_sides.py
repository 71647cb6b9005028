"""One library's passes in a process of their own, served or unpatched. Two such sides take turns at the GPU.

python -m tools.benchmarks.widened_sides FOLDER LIBRARY SIDE PASS...
"""

import hashlib
import json
import shlex
import subprocess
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

SIDES = "stock", "served"
TUNED = 2048
LENGTHS = TUNED, 1792, 1100, 1000  # the last is in another bucket, and the last two are ragged
TURNS, REPEATS = 4, 5  # of each side, and of each pass in a turn
SAMPLE = 1 << 16  # of each result's elements are compared, evenly spread
WAITING = "waiting for a turn\n"

Run = tuple[str, int]  # a pass and its length


class Case(NamedTuple):
    """All the launches of one kernel in one pass."""

    name: str
    kernel: str
    length: int


class Timed(NamedTuple):
    us: float
    binaries: list[str]


class Side:
    def __init__(self, folder: Path, library: str, side: str, passes: Sequence[str]) -> None:
        self._results = _results_file(folder, library, side)
        command = [sys.executable, "-m", __name__, str(folder), library, side, *passes]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def wait(self) -> None:
        """Until it is warm and has left the GPU."""
        if WAITING not in self._process.stdout:
            raise SystemExit(f"{shlex.join(self._process.args)} has failed")

    def take_a_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.wait()

    def finish(self) -> dict[Case, Timed]:
        rows = json.loads(self._process.communicate()[0].splitlines()[-1])
        return {Case(name, kernel, length): Timed(*timed) for name, kernel, length, *timed in rows}

    def results(self) -> list[torch.Tensor]:
        return [*torch.load(self._results)]


def _results_file(folder: Path, library: str, side: str) -> Path:
    return folder / f"{library}.{side}.pt"


def _samples(runs: Sequence[Run]) -> Iterator[torch.Tensor]:
    for run in runs:
        for result in map(torch.flatten, widened_passes.run(*run)):
            yield result[:: len(result) // SAMPLE | 1].float().cpu()


class _Binaries:
    """Tells which binaries a pass launches."""

    def __init__(self) -> None:
        self._digests: dict[int, str] = {}
        knobs.runtime.kernel_load_end_hook.add(self._loaded)

    def _loaded(self, module: int, function: int, name: str, files: dict[str, str], _: str) -> None:
        [binary] = [Path(path) for path in files.values() if path.endswith((".cubin", ".hsaco"))]
        self._digests[function] = hashlib.sha256(binary.read_bytes()).hexdigest()

    def of(self, run: Run) -> dict[str, list[str]]:
        """Each kernel's, launch by launch."""
        found = defaultdict(list)

        def launched(metadata: Any) -> None:
            found[metadata.get()["name"]].append(self._digests[metadata.get()["function"]])

        knobs.runtime.launch_enter_hook.add(launched)
        widened_passes.run(*run)
        knobs.runtime.launch_enter_hook.remove(launched)
        return found


def _wait_for_a_turn() -> None:
    """It gives its memory back, so that both sides work on the same pages."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    print(WAITING, end="", flush=True)
    sys.stdin.readline()


def _durations(runs: Sequence[Run]) -> dict[tuple[Run, str], list[float]]:
    """The microseconds of each launch of each kernel, in their order."""
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for _ in range(TURNS):
            _wait_for_a_turn()
            for run in runs:
                for _ in range(REPEATS):
                    widened_passes.run(*run)
                devices.spin(1)  # which marks the end of a run
        _wait_for_a_turn()
    durations, ended = defaultdict(list), 0
    for event in sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if "spin_kernel" in event.name():
            ended += 1
        else:
            durations[runs[ended % len(runs)], event.name()].append(event.duration_ns() / 1e3)
    return durations


def _middle(times: list[float]) -> float:
    """The mean of the middle half. A median would keep the clock's step, which is 1% of a short kernel."""
    quarter = len(times) // 4
    return fmean(sorted(times)[quarter : len(times) - quarter])


def main(folder: Path, library: str, side: str, *passes: str) -> None:
    if side == "served":
        tunedb.configure(db=folder / f"{library}.db")
        tunedb.patch_triton()
    binaries, runs = _Binaries(), [(name, length) for length in LENGTHS for name in passes]
    torch.save([*_samples(runs)], _results_file(folder, library, side))
    launched = {run: binaries.of(run) for run in runs}
    durations, rows = _durations(runs), []
    for (name, length), kernels in launched.items():
        for kernel, digests in kernels.items():
            times, count = durations[(name, length), kernel], len(digests)
            rows.append([name, kernel, length, sum(_middle(times[place::count]) for place in range(count)), digests])
    print(json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
