"""How many GPUs one scheduler and one writer can keep busy. The GPUs are simulated, so this needs none."""

import heapq
import pickle
import time
import uuid
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from unittest.mock import patch

import tunedb
from tunedb.core import hardware
from tunedb.core.records import Batch, Measurement
from tunedb.tuner import session
from tunedb.tuner.execute.gpu_pool import GpuPool, Update
from tunedb.tuner.execute.gpu_runner import Assignment
from tunedb.tuner.execute.worker_client import Machine

from .results import print_table

CANDIDATES_A_SECOND = 250  # on one H100, finals included
PROBLEMS_A_GPU = 16


class Simulated(GpuPool):
    """Each GPU is busy for as long as an H100 would be, and its tasks and rows are pickled, as on a cluster."""

    depth = 2

    def __init__(self, gpus: int) -> None:
        super().__init__()
        target = hardware.find("H100", [])
        self.machines[target] = [Machine(target, 2**40, None)] * gpus
        self._free = [(0.0, uuid.uuid4().hex) for _ in range(gpus)]
        self._started: SimpleQueue[tuple[float, str, Assignment] | None] = SimpleQueue()
        self.first = self.last_start = 0.0
        self._ends: list[tuple[float, float]] = []
        Thread(target=self._deliver, daemon=True).start()
        self.callback(self._started.put, None)

    def start(self, assignment: Assignment) -> None:
        pickle.dumps(assignment._replace(task=replace(assignment.task, case=None)))  # type: ignore[arg-type]
        (free, gpu), seconds = heapq.heappop(self._free), len(assignment.task.missing) / CANDIDATES_A_SECOND
        self.last_start = time.monotonic()
        self.first, begin = self.first or self.last_start, max(free, self.last_start)
        self._ends.append((begin, begin + seconds))
        heapq.heappush(self._free, (begin + seconds, gpu))
        self._started.put((begin + seconds, gpu, assignment))

    def compiled(self) -> int:
        return 0

    def busy_share(self) -> float:
        """Until the last assignment went out. After that, GPUs idle for want of work and not of attention."""
        busy = sum(max(0, min(end, self.last_start) - begin) for begin, end in self._ends)
        return busy / ((self.last_start - self.first) * len(self._free))

    def _deliver(self) -> None:
        due: list[tuple[float, str, Assignment]] = []
        while True:
            try:
                if (entry := self._started.get(timeout=max(0, due[0][0] - time.monotonic()) if due else None)) is None:
                    return
                heapq.heappush(due, entry)
            except Empty:
                _, gpu, assignment = heapq.heappop(due)
                self.updates.put(Update(assignment, pickle.loads(pickle.dumps(_rows(assignment, gpu))), True))


def _rows(assignment: Assignment, gpu: str) -> Batch:
    task, run = assignment.task, replace(assignment.run, uid=gpu)
    rows = [
        Measurement(c, task.source(c), run, "screen", 10.0 + place, 0.1, 2, None, 65536, 0.004)
        for place, c in enumerate(task.missing)
    ]
    finals = [m._replace(stage="final", samples=16, launch_us=8.0) for m in rows[:10]]
    return Batch(task.case.problem, assignment.target, run, rows + finals, True, task.default, True)


def scheduler(folder: Path) -> None:
    """Exhaustive jobs of `linear`, through the real scheduler and writer."""
    rows = []
    for gpus in (8, 64, 128, 256, 512):
        shapes = [f"M=16,N={4096 + 64 * n},K=4096,dtype=bf16" for n in range(PROBLEMS_A_GPU * gpus)]
        with patch.object(session, "_gpus", return_value=(simulated := Simulated(gpus))):
            report = tunedb.tune("linear", shapes, db=folder / f"{gpus}.scheduler.db")
        working = report.gpu_seconds / gpus
        figures = f"{report.seconds - working:.1f}", f"{report.timed / working:,.0f}", f"{simulated.busy_share():.1%}"
        rows.append([gpus, report.problems, *figures])
    print_table(["GPUs", "problems", "s before and after", "rows a second", "GPUs busy"], rows, 0)
