"""One GPU at work. It turns a task into rows, alike in a thread, on a node of a cluster and inside a program."""

import logging
import time
import uuid
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from math import inf
from typing import NamedTuple

from ...core.checks import Check
from ...core.kernel_names import is_kernel
from ...core.records import REJECTED, Batch, Candidate, Measurement, Run, Stage, Target
from ...lookup.ranking import time_of
from ...lookup.rejections import listed
from ..measure import agreement, rounds
from ..measure.case import Consensus
from ..measure.clocks import OwnClock
from ..measure.monitor import Monitor
from ..measure.outcome import Outcome
from ..measure.worker import Client, Worker
from ..notices import warn_once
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
        self._voted: set[Candidate] = set()
        self._rejected: set[Candidate] = set()
        self._check: Check | None = None

    def screens(self) -> Iterator[Batch]:
        if is_kernel(self._task.case.problem.op):
            yield from self._of_a_kernel()
        else:
            yield from (self._batch([self._row(c, "screen", outcome)]) for c, outcome in self._screens())
        self._pool.forget(self._task.case)

    def final(self) -> list[Batch]:
        if not self._screened or self._consensus is None:
            return []
        task, brief = self._task, self._order.is_cut_short()
        turns = rounds.LONG_ROUNDS if self._monitor.run.method.startswith(OwnClock.method) else rounds.ROUNDS
        screened = agreement.entrants(task.case, task.legal, self._screened, self._check)
        entry = rounds.Entry(screened, task.default, task.finalists, task.legal if self._check else ())
        outcomes, tied = rounds.final(self._client, self._consensus, entry, brief, turns)
        self._monitor.look()
        rows = [self._row(c, "screen" if c in tied else "final", outcome) for c, outcome in outcomes.items()]
        return [self._batch(rows, any(not m.failure for m in rows), task.exhaustive and not brief)]

    def _of_a_kernel(self) -> Iterator[Batch]:
        """Its screens are stored together, since a vote may overturn the first ones."""
        task, problem = self._task, self._task.case.problem
        if task.case.by_agreement and len(self._screened) > 1:  # what an earlier vote found is not stored
            self._vote(self._screened)
        outcomes = dict(self._screens())
        if self._screened and self._consensus:
            self._check = self._assess(self._consensus)
        elif outcomes:
            reasons = {candidate: outcome.reason or "" for candidate, outcome in outcomes.items()}
            log.warning("%s stays untuned, since none of its configs passes. %s", problem, listed(reasons))
            failures = {outcome.failure for outcome in outcomes.values()}
            if len({*reasons.values()}) == 1 and failures <= {"error", "compile"}:
                return  # the fault is likely the call's, and rows would keep the next attempt from being made
        if outcomes:
            yield self._batch([self._row(c, "screen", outcome) for c, outcome in outcomes.items()])

    def _assess(self, consensus: Consensus) -> Check:
        case, check = self._task.case, self._client.attempt(Worker.assess, consensus.leader, consensus)
        if isinstance(check, Outcome):
            check = Check("unchecked", f"{consensus.leader} failed when it was launched again")
        if check.basis == "agreement" and len(self._screened) + len(self._rejected) < 2:
            check = Check("unchecked", "no other config ran")
        if check.doubts and case.by_agreement and self._task.legal[1:]:
            _warn_of_doubts(case.problem.op, check)
        return check

    def _screens(self) -> Iterator[tuple[Candidate, Outcome]]:
        case, order = self._task.case, self._order
        while first := next(wanted := order.wanted(), None):
            # The others are compared with the first that is screened, so that must not be the first to compile.
            rest = () if case.by_agreement and self._consensus is None else wanted
            if (candidate := self._pool.first_compiled(case, chain([first], rest))) is None:
                continue
            consensus = self._consensus or Consensus(candidate)
            broken = self._failures.get(candidate) or self._pool.failure(case, candidate)
            outcome = broken or self._client.attempt(Worker.screen, candidate, consensus)
            if outcome.failure in REJECTED and case.by_agreement and candidate not in self._voted:
                self._vote(order.voters([*self._screened, *self._rejected, candidate]))
                if (self._consensus or consensus)[:2] != consensus[:2]:
                    order.again(c for c in self._task.legal if c in self._screened or c in self._rejected)
                    self._screened, self._rejected = {}, set()
                    continue
            order.observe(candidate, inf if outcome.failure else time_of(outcome))
            if not outcome.failure:
                self._monitor.look()
                self._consensus = self._consensus or consensus
                self._screened[candidate] = self._row(candidate, "screen", outcome)
            elif outcome.failure in REJECTED:
                self._rejected.add(candidate)
            yield candidate, outcome

    def _vote(self, called: Collection[Candidate]) -> None:
        case = self._task.case
        self._pool.submit(case, called)
        voters = [
            c for c in self._task.legal if c in called and not (c in self._failures or self._pool.failure(case, c))
        ]
        self._consensus, failures = agreement.vote(self._client, voters)
        self._voted.update(called)
        self._failures |= failures

    def _batch(self, rows: list[Measurement], finished: bool = False, exhaustive: bool = False) -> Batch:
        task = self._task
        return Batch(task.case.problem, task.target, self._monitor.run, rows, finished, task.default, exhaustive)

    def _row(self, candidate: Candidate, stage: Stage, outcome: Outcome) -> Measurement:
        if self._check and not outcome.failure:
            error = None if self._check.basis == "unchecked" else outcome.error
            outcome = outcome._replace(error=error, reason=outcome.reason or str(self._check))
        return Measurement(candidate, self._task.source(candidate), self._monitor.run, stage, *outcome)


def _warn_of_doubts(op: str, check: Check) -> None:
    how = "is unchecked" if check.basis == "unchecked" else "is checked by its configs' agreement, with doubts"
    way = "A `reference` in tunedb.autotune, or the kernel's own tests on each config, would decide"
    warn_once(f"{op} {how}: {check.doubts}. {way}")
