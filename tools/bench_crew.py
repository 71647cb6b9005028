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
from tunedb import hardware
from tunedb.records import Batch, Measurement
from tunedb.tuner import session
from tunedb.tuner.crew import Crew, News
from tunedb.tuner.station import Order
from tunedb.tuner.worker import Machine

from .results import print_table

CANDIDATES_A_SECOND = 250  # on one H100, finals included
PROBLEMS_A_GPU = 16


class Simulated(Crew):
    """Each GPU is busy for as long as an H100 would be, and its order and its rows are pickled, as on a cluster."""

    depth = 2

    def __init__(self, gpus: int) -> None:
        super().__init__()
        target = hardware.find("H100", [])
        self.machines[target] = [Machine(target, "simulated", 2**40, None)] * gpus
        self._free = [(0.0, uuid.uuid4().hex) for _ in range(gpus)]
        self._started: SimpleQueue[tuple[float, str, Order] | None] = SimpleQueue()
        self.first = self.last_order = 0.0
        self._ends: list[tuple[float, float]] = []
        Thread(target=self._deliver, daemon=True).start()
        self.callback(self._started.put, None)

    def start(self, order: Order) -> None:
        pickle.dumps(order._replace(task=replace(order.task, op=None)))  # type: ignore[arg-type]
        (free, gpu), seconds = heapq.heappop(self._free), len(order.task.missing) / CANDIDATES_A_SECOND
        self.last_order = time.monotonic()
        self.first, begin = self.first or self.last_order, max(free, self.last_order)
        self._ends.append((begin, begin + seconds))
        heapq.heappush(self._free, (begin + seconds, gpu))
        self._started.put((begin + seconds, gpu, order))

    def compiled(self) -> int:
        return 0

    def busy_share(self) -> float:
        """Until the last order went out. After that, GPUs idle for want of work and not of attention."""
        busy = sum(max(0, min(end, self.last_order) - begin) for begin, end in self._ends)
        return busy / ((self.last_order - self.first) * len(self._free))

    def _deliver(self) -> None:
        due: list[tuple[float, str, Order]] = []
        while True:
            try:
                if (entry := self._started.get(timeout=max(0, due[0][0] - time.monotonic()) if due else None)) is None:
                    return
                heapq.heappush(due, entry)
            except Empty:
                _, gpu, order = heapq.heappop(due)
                self.news.put(News(order, pickle.loads(pickle.dumps(_rows(order, gpu))), True))


def _rows(order: Order, gpu: str) -> Batch:
    task, run = order.task, replace(order.run, uid=gpu)
    rows = [
        Measurement(c, task.op.source(c.backend) or "", run, "screen", 10.0 + place, 0.1, 2, None, 65536, 0.004)
        for place, c in enumerate(task.missing)
    ]
    finals = [m._replace(stage="final", samples=16, launch_us=8.0) for m in rows[:10]]
    return Batch(task.problem, order.target, run, rows + finals, True, task.default, True)


def crew(folder: Path) -> None:
    """Exhaustive jobs of `linear`, through the real scheduler and writer."""
    rows = []
    for gpus in (8, 64, 128, 256, 512):
        shapes = [f"M=16,N={4096 + 64 * n},K=4096,dtype=bf16" for n in range(PROBLEMS_A_GPU * gpus)]
        with patch.object(session, "_crew", return_value=(simulated := Simulated(gpus))):
            report = tunedb.tune("linear", shapes, db=folder / f"{gpus}.crew.db")
        working = report.gpu_seconds / gpus
        figures = f"{report.seconds - working:.1f}", f"{report.timed / working:,.0f}", f"{simulated.busy_share():.1%}"
        rows.append([gpus, report.problems, *figures])
    print_table(["GPUs", "problems", "s before and after", "rows a second", "GPUs busy"], rows, 0)
