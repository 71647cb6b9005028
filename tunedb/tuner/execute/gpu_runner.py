"""One GPU at work. It turns a task into rows, alike in a thread, on a node of a cluster and inside a program."""

import logging
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ...core.kernel_names import is_kernel
from ...core.records import Batch, Candidate, Measurement, Run, Stage, Target
from ...lookup.ranking import time_of
from ..measure import agreement, rounds
from ..measure.case import Consensus
from ..measure.clocks import OwnClock
from ..measure.monitor import Monitor
from ..measure.outcome import Outcome
from ..measure.worker import Client, Worker
from ..search.budget import Share
from ..search.order import Exhaustive, Search
from ..search.task import Task
from .compile_pool import CompilePool
from .worker_client import Machine, WorkerClient

log = logging.getLogger("tunedb")


class Assignment(NamedTuple):
    """A task for one of a target's GPUs. With no `share`, every missing candidate is tried."""

    task: Task
    target: Target
    run: Run
    share: Share | None = None


class GpuRunner:
    def __init__(self, client: WorkerClient, machine: Machine, pool: CompilePool) -> None:
        self._client, self._machine, self._pool = client, machine, pool
        self._monitors: dict[tuple[str, str], Monitor] = {}
        self._final_s = 0.0  # a running mean

    def work(self, assignment: Assignment) -> Iterator[Batch]:
        task, _, run, share = assignment
        if share and not share.is_first and time.time() > share.deadline:
            return
        order = Search(task, share, self._final_s) if share else Exhaustive(task)
        self._pool.submit(task.case, () if share else task.missing)
        key = run.uid, (method := self._client.open(task.case))
        if key not in self._monitors:  # each GPU and method has its own clocks, and so a run of its own
            self._monitors[key] = Monitor(replace(run, uid=uuid.uuid4().hex, method=method), self._machine.uuid)
        tuning = TaskRun(self._client, self._pool, self._monitors[key], task, order)
        yield from tuning.screens()
        started, final = time.monotonic(), tuning.final()
        self._final_s += (time.monotonic() - started - self._final_s) / 4
        yield from final


class TaskRun:
    """One task's screens and then its final, as batches. The client's worker has the case open."""

    def __init__(self, client: Client, pool: CompilePool, monitor: Monitor, task: Task, order: Exhaustive) -> None:
        self._client, self._pool, self._monitor, self._task, self._order = client, pool, monitor, task, order
        self._screened, self._failures = dict(task.screened), dict[Candidate, Outcome]()
        # The first config that runs is taken to be right. There is a vote only once another disagrees with it.
        self._consensus = next((Consensus(c) for c in task.legal if c in task.screened), None)
        self._may_vote = task.case.by_agreement

    def screens(self) -> Iterator[Batch]:
        problem = self._task.case.problem
        if not is_kernel(problem.op):
            yield from (self._batch([row]) for row in self._screens())
        elif rows := [*{row.candidate: row for row in self._screens()}.values()]:  # a vote may overturn the first ones
            if self._screened or any(row.failure in ("wrong", "overrun") for row in rows):
                yield self._batch(rows)
            else:  # the fault is likely the call's, and rows would keep the next attempt from being made
                log.warning("%s stays untuned, since none of its configs runs: %s", problem, rows[0].reason)
        self._pool.forget(self._task.case)

    def final(self) -> list[Batch]:
        if not self._screened or self._consensus is None:
            return []
        task, brief = self._task, self._order.is_cut_short()
        turns = rounds.LONG_ROUNDS if self._monitor.run.method == OwnClock.method else rounds.ROUNDS
        outcomes = rounds.final(
            self._client, self._consensus, self._screened, task.default, task.finalists, brief, turns
        )
        self._monitor.look()
        rows = [self._row(candidate, "final", outcome) for candidate, outcome in outcomes.items()]
        return [self._batch(rows, any(not m.failure for m in rows), task.exhaustive and not brief)]

    def _screens(self) -> Iterator[Measurement]:
        case, order = self._task.case, self._order
        while first := next(wanted := order.wanted(), None):
            if (candidate := self._pool.first_compiled(case, chain([first], wanted))) is None:
                continue
            consensus = self._consensus or Consensus(candidate)
            broken = self._failures.get(candidate) or self._pool.failure(case, candidate)
            outcome = broken or self._client.attempt(Worker.screen, candidate, consensus)
            if outcome.failure == "wrong" and self._may_vote and self._vote(candidate) != consensus:
                order.again(self._screened)
                self._screened = {}
                continue
            order.observe(candidate, time_of(outcome))
            if not outcome.failure:
                self._monitor.look()
                self._consensus, self._screened[candidate] = consensus, self._row(candidate, "screen", outcome)
            yield self._row(candidate, "screen", outcome)

    def _vote(self, dissenter: Candidate) -> Consensus | None:
        case, called = self._task.case, self._order.voters([*self._screened, dissenter])
        self._pool.submit(case, called)
        voters = [c for c in self._task.legal if c in called and not self._pool.failure(case, c)]
        self._may_vote, (self._consensus, self._failures) = False, agreement.vote(self._client, case.problem, voters)
        return self._consensus

    def _batch(self, rows: list[Measurement], finished: bool = False, exhaustive: bool = False) -> Batch:
        task = self._task
        return Batch(task.case.problem, task.target, self._monitor.run, rows, finished, task.default, exhaustive)

    def _row(self, candidate: Candidate, stage: Stage, outcome: Outcome) -> Measurement:
        return Measurement(candidate, self._task.source(candidate), self._monitor.run, stage, *outcome)
