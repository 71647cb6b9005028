"""The GPUs that a job runs on. Here they are this machine's, each driven by a thread; `cluster.py` has Ray's."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

from ...core.errors import TunedbError
from ...core.records import Batch, Candidate, Target
from ..measure.case import Case
from .compile_pool import CompilePool
from .gpu_runner import Assignment, GpuRunner
from .modules import Modules
from .processes import ForkServer
from .worker_client import Machine, WorkerClient, machine_of, other_devices

log = logging.getLogger("tunedb")


class Update(NamedTuple):
    """Rows of an assignment, or that it is `done`, or both."""

    assignment: Assignment
    batch: Batch | None
    done: bool


class GpuPool(ExitStack, ABC):
    """`machines` has an entry for each GPU. Whatever comes of an assignment, an exception too, arrives in `updates`."""

    depth = 1  # how many assignments to have out for each GPU

    def __init__(self) -> None:
        super().__init__()
        self.machines: dict[Target, list[Machine]] = defaultdict(list)
        self.updates: SimpleQueue[Update | BaseException] = SimpleQueue()

    @abstractmethod
    def start(self, assignment: Assignment) -> None:
        """Have one GPU of its target carry it out."""

    @abstractmethod
    def compiled(self) -> int:
        """How many binaries were not in the cache."""

    def expect(self, case: Case, candidates: Sequence[Candidate], target: Target) -> None:
        """These will soon be wanted."""

    def drop_lost_gpus(self) -> None:
        """From `machines`."""


class LocalGpus(GpuPool):
    def __init__(
        self, forks: ForkServer, modules: Modules, device: str | None, timeout_s: float, has_kernels: bool = False
    ) -> None:
        super().__init__()
        first = WorkerClient(forks, modules, device, timeout_s)
        others = [
            WorkerClient(forks, modules, name, timeout_s) for name in (() if device else first.ask(other_devices))
        ]
        self._clients: list[tuple[Machine, WorkerClient]] = []
        for client in [first, *others]:
            try:
                self._clients.append((machine := client.ask(machine_of), client))
                self.machines[machine.target].append(machine)
            except TunedbError as error:
                if client is first:
                    raise
                log.warning("leaving out a GPU: %s", error)
        if has_kernels:  # this process has imported their packages, which takes each compiler 10 s and 1 GB for vLLM
            forks, modules = self.enter_context(ForkServer(inherit=True)), ()
        self._pools = {
            t: self.enter_context(CompilePool(forks, modules, t, sharers=len(self.machines))) for t in self.machines
        }
        self._queues: dict[Target, SimpleQueue[Assignment | None]] = {}

    def start(self, assignment: Assignment) -> None:
        if (target := assignment.target) not in self._queues:
            queue = self._queues[target] = SimpleQueue()
            for machine, client in self._clients:
                if any(machine is wanted for wanted in self.machines[target]):
                    runner = GpuRunner(client, machine, self._pools[target])
                    Thread(target=self._work, args=(runner, queue), daemon=True).start()
                    self.callback(queue.put, None)
        self._queues[target].put(assignment)

    def compiled(self) -> int:
        return sum(pool.needed for pool in self._pools.values())

    def expect(self, case: Case, candidates: Sequence[Candidate], target: Target) -> None:
        self._pools[target].submit(case, candidates)

    def _work(self, runner: GpuRunner, queue: SimpleQueue[Assignment | None]) -> None:
        try:
            for assignment in iter(queue.get, None):
                for batch in runner.work(assignment):
                    self.updates.put(Update(assignment, batch, False))
                self.updates.put(Update(assignment, None, True))
        except BaseException as error:
            self.updates.put(error)
