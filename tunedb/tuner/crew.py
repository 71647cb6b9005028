"""The GPUs that a job runs on. Here they are this machine's, each driven by a thread; `cluster.py` has Ray's."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import ExitStack
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

from ..errors import TunedbError
from ..records import Batch, Target
from .bench import Bench
from .compiler import CompilePool
from .handoff import Modules
from .processes import Nursery
from .schedule import Task
from .station import Order, Station
from .worker import Machine, Worker

log = logging.getLogger("tunedb")


class News(NamedTuple):
    """Rows of an order, or that it is `done`, or both."""

    order: Order
    batch: Batch | None
    done: bool


class Crew(ExitStack, ABC):
    """`machines` has an entry for each GPU. Whatever comes of an order, an exception too, arrives in `news`."""

    depth = 1  # how many orders to have out for each GPU

    def __init__(self) -> None:
        super().__init__()
        self.machines: dict[Target, list[Machine]] = defaultdict(list)
        self.news: SimpleQueue[News | BaseException] = SimpleQueue()

    @abstractmethod
    def start(self, order: Order) -> None:
        """Have one GPU of the order's target carry it out."""

    @abstractmethod
    def compiled(self) -> int:
        """How many binaries were not in the cache."""

    def expect(self, task: Task, target: Target) -> None:
        """All of this task's candidates will soon be wanted."""

    def call_the_roll(self) -> None:
        """Drop from `machines` the GPUs that are gone."""


class LocalCrew(Crew):
    def __init__(self, nursery: Nursery, modules: Modules, device: str | None, timeout_s: float) -> None:
        super().__init__()
        first = Bench(nursery, modules, device, timeout_s)
        self._benches: list[tuple[Machine, Bench]] = []
        others = (
            [Bench(nursery, modules, name, timeout_s) for name in first.ask(Worker.other_devices)]
            if device is None
            else []
        )
        for bench in [first, *others]:
            try:
                self._benches.append((machine := bench.ask(Worker.machine), bench))
                self.machines[machine.target].append(machine)
            except TunedbError as error:
                if bench is first:
                    raise
                log.warning("leaving out a GPU: %s", error)
        self._pools = {
            t: self.enter_context(CompilePool(nursery, modules, t, sharers=len(self.machines))) for t in self.machines
        }
        self._orders: dict[Target, SimpleQueue[Order | None]] = {}

    def start(self, order: Order) -> None:
        if order.target not in self._orders:
            orders = self._orders[order.target] = SimpleQueue()
            for machine, bench in self._benches:
                if any(machine is wanted for wanted in self.machines[order.target]):
                    station = Station(bench, machine, self._pools[order.target])
                    Thread(target=self._work, args=(station, orders), daemon=True).start()
                    self.callback(orders.put, None)
        self._orders[order.target].put(order)

    def compiled(self) -> int:
        return sum(pool.needed for pool in self._pools.values())

    def expect(self, task: Task, target: Target) -> None:
        self._pools[target].expect(task.problem, task.missing)

    def _work(self, station: Station, orders: SimpleQueue[Order | None]) -> None:
        try:
            for order in iter(orders.get, None):
                for batch in station.work(order):
                    self.news.put(News(order, batch, False))
                self.news.put(News(order, None, True))
        except BaseException as error:
            self.news.put(error)
