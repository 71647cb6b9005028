"""One GPU at work. It turns a task into rows, and is the same here and on a node of a cluster."""

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..records import Batch, Candidate, Measurement, Run, Stage, Target
from . import contest, search
from .bench import Attempts
from .compiler import CompilePool
from .handoff import Outcome
from .monitor import Monitor
from .schedule import Task
from .worker import Machine


class Order(NamedTuple):
    """With no `limits`, every missing candidate is tried."""

    task: Task
    target: Target
    run: Run
    limits: search.Search | None = None


class Station:
    def __init__(self, bench: Attempts, machine: Machine, pool: CompilePool) -> None:
        self._bench, self._machine, self._pool = bench, machine, pool
        self._monitors: dict[str, Monitor] = {}
        self._final_s = 0.0  # a running mean

    def work(self, order: Order) -> Iterator[Batch]:
        task, limits = order.task, order.limits
        if limits and not limits.is_first and time.time() > limits.deadline:
            return
        if order.run.uid not in self._monitors:  # each GPU has its own clocks, and so a run of its own
            run = replace(order.run, uid=uuid.uuid4().hex, method=self._machine.method)
            self._monitors[order.run.uid] = Monitor(run, self._machine.uuid)
        rounds = Rounds(self._bench, self._monitors[order.run.uid], self._machine.target, task)
        if limits:
            yield from rounds.screens(search.screen(self._bench, self._pool, task, limits, self._final_s))
        else:
            yield from rounds.screens(contest.screen(self._bench, task, self._pool.submit(task.problem, task.missing)))
        started, final = time.monotonic(), rounds.final()
        self._final_s += (time.monotonic() - started - self._final_s) / 4
        yield final


class Rounds:
    """One task's screens and then its final, as batches."""

    def __init__(self, bench: Attempts, monitor: Monitor, target: Target, task: Task) -> None:
        self._bench, self._monitor, self._target, self._task = bench, monitor, target, task
        self._screened, self._untried = dict(task.screened), len(task.missing)

    def screens(self, outcomes: Iterable[tuple[Candidate, Outcome]]) -> Iterator[Batch]:
        for candidate, outcome in outcomes:
            self._untried -= 1
            if not outcome.failure:
                self._monitor.look()
                self._screened[candidate] = self._row(candidate, "screen", outcome)
            yield self._batch([self._row(candidate, "screen", outcome)], finished=False)

    def final(self) -> Batch:
        outcomes = contest.final(self._bench, self._task, self._screened, brief=self._untried > 0)
        self._monitor.look()
        rows = [self._row(candidate, "final", outcome) for candidate, outcome in outcomes.items()]
        return self._batch(rows, finished=any(not m.failure for m in rows))

    def _batch(self, rows: list[Measurement], finished: bool) -> Batch:
        task, exhaustive = self._task, self._task.exhaustive and not self._untried
        return Batch(task.problem, self._target, self._monitor.run, rows, finished, task.default, exhaustive)

    def _row(self, candidate: Candidate, stage: Stage, outcome: Outcome) -> Measurement:
        return Measurement(candidate, self._task.op.source(candidate.backend) or "", self._monitor.run, stage, *outcome)
