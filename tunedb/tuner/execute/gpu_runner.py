"""One GPU at work. It turns a task into rows, alike in a thread, on a node of a cluster and inside a program."""

import logging
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import inf
from typing import NamedTuple

from ...core.checks import RAN_ALONE, Check
from ...core.errors import TunedbError
from ...core.records import REJECTED, Batch, Candidate, Measurement, Run, Stage, Target
from ...core.winner import rank_finalists, time_of
from ...lookup.rejections import listed
from ..measure import agreement, rounds
from ..measure.case import Case, Consensus
from ..measure.chain import Chain, overruled
from ..measure.clocks import OwnClock
from ..measure.monitor import Monitor
from ..measure.op_case import OpCase
from ..measure.outcome import Outcome
from ..measure.worker import Client, Worker
from ..notices import warn_once
from ..search.bottom import Bottom
from ..search.budget import Share
from ..search.order import Exhaustive, order_for
from ..search.task import Task
from .compile_pool import CompilePool
from .worker_client import Machine, WorkerClient

log = logging.getLogger("tunedb")

ROOMY = 8  # under a budget, the bottom is timed only if the problem's share is as long as so many finals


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
        if task.chain:
            yield from self._in_a_chain(task.chain, run)
            return
        bottom, finalists, screened = task.bottom, task.finalists, task.screened
        if not task.done:
            if share and share.seconds < ROOMY * self._final_s:
                bottom = None
            ending_s = 2 * self._final_s if bottom else self._final_s
            order = order_for(task, share, ending_s)
            tuning = TaskRun(self._client, self._pool, self._open(task.case, run), task, order)
            self._pool.submit(task.case, () if share else task.missing)
            yield from tuning.screens()
            started, final = time.monotonic(), tuning.final()
            self._final_s += (time.monotonic() - started - self._final_s) / 4
            yield from final
            finalists, screened = tuning.finalists, tuning.screened
        if bottom:
            yield from self._at_the_bottom(assignment, bottom, finalists, screened)

    def _open(self, case: Case, run: Run) -> Monitor:
        return self._monitor(run, self._client.open(case))

    def _monitor(self, run: Run, method: str) -> Monitor:
        key = run.uid, method
        if key not in self._monitors:  # each GPU and method has its own clocks, and so a run of its own
            self._monitors[key] = Monitor(replace(run, uid=uuid.uuid4().hex, method=method), self._machine.uuid)
        return self._monitors[key]

    def _in_a_chain(self, chain: Chain, run: Run) -> Iterator[Batch]:
        """Its failure has no one culprit, so it is not stored."""
        result = self._client.risk(overruled, chain)
        if isinstance(result, Outcome):
            log.warning("the chain from %s keeps its winners, since it failed: %s", chain.calls[0], result.reason)
            return
        method, changed = result
        monitor = self._monitor(run, method)
        monitor.look()
        for problem, rows in changed.items():
            yield chain.finals[problem]._replace(run=monitor.run, rows=[m._replace(run=monitor.run) for m in rows])

    def _at_the_bottom(
        self,
        assignment: Assignment,
        bottom: Bottom,
        finalists: Sequence[Candidate],
        screened: Mapping[Candidate, Measurement],
    ) -> Iterator[Batch]:
        """A final with no screens before it. A tie there goes to the larger problem's winner, or next in its ranks."""
        if not (entrants := bottom.entrants(finalists, screened)):
            return
        task, case, default = assignment.task, OpCase(bottom.problem), bottom.legal[0]
        self._pool.submit(case, entrants)
        outcomes = {c: failure for c in entrants if (failure := self._pool.failure(case, c))}
        self._pool.forget(case)
        try:
            monitor = self._open(case, assignment.run)
        except TunedbError as error:
            log.warning("the finalists of %s are not timed at the bottom of its bucket: %s", task.case.problem, error)
            return
        # The times at the larger size only say how many launches make a sample.
        rough = {c: screened.get(c, screened[finalists[0]]) for c in entrants if c not in outcomes}
        entry = rounds.Entry(rough, default, (), proven=finalists)
        outcomes |= rounds.final(self._client, Consensus(default), entry, False, rounds.BOTTOM_ROUNDS)
        rows = [
            Measurement(c, task.source(c), monitor.run, "final", position=position, **outcomes[c]._asdict())
            for position, c in enumerate(entrants)
        ]
        finished = any(not m.failure for m in rows)
        yield Batch(bottom.problem, task.target, monitor.run, rows, finished, default, is_bottom=True)


class TaskRun:
    """One task's screens and then its final, as batches. The client's worker has the case open."""

    def __init__(self, client: Client, pool: CompilePool, monitor: Monitor, task: Task, order: Exhaustive) -> None:
        self._client, self._pool, self._monitor, self._task, self._order = client, pool, monitor, task, order
        self.screened, self._failures = dict(task.screened), dict[Candidate, Outcome]()
        # The first config that runs is taken to be right. There is a vote only once another disagrees with it.
        self._consensus = next((Consensus(c) for c in task.legal if c in task.screened), None)
        self._voted: set[Candidate] = set()
        self._rejected: set[Candidate] = set()
        self._tried = set(task.tried)
        self._check: Check | None = None
        self.finalists: list[Candidate] = []  # once the final is held: those that passed it, the winner first

    def screens(self) -> Iterator[Batch]:
        if self._task.case.is_kernel:
            yield from self._of_a_kernel()
        else:
            yield from (self._batch([self._row(c, "screen", outcome)]) for c, outcome in self._screens())
        self._pool.forget(self._task.case)

    def final(self) -> list[Batch]:
        if not self.screened or self._consensus is None:
            return []
        task, brief = self._task, self._order.is_cut_short()
        turns = rounds.LONG_ROUNDS if self._monitor.run.method.startswith(OwnClock.method) else rounds.ROUNDS
        screened = agreement.entrants(task.case, task.legal, self.screened, self._check)
        # A tie among a kernel's configs goes to the earliest, so that every tuning of it ends on the same one.
        order = task.legal if self._check else []
        if task.case.is_widened:  # and there to the one that sets the fewest options
            order = sorted(screened, key=lambda c: (c != task.default, len(c.config), c))
        entry = rounds.Entry(screened, task.default, task.finalists, order, rivals=task.rivals)
        outcomes = rounds.final(self._client, self._consensus, entry, brief, turns)
        outcomes = agreement.gains(task.case, task.default, outcomes)
        self._monitor.look()
        positions = {candidate: position for position, candidate in enumerate(order)}
        rows = [self._row(c, "final", outcome)._replace(position=positions.get(c)) for c, outcome in outcomes.items()]
        self.finalists = [m.candidate for m in rank_finalists((m for m in rows if not m.failure), task.default)]
        self.screened = {c: m for c, m in self.screened.items() if c in self.finalists or c not in outcomes}
        batch = self._batch(rows, bool(self.finalists), task.exhaustive and not brief)
        return [batch._replace(tried=len(self._tried), excused=tuple(c for c in task.rivals if c not in outcomes))]

    def _of_a_kernel(self) -> Iterator[Batch]:
        """Its screens are stored together, since a vote may overturn the first ones."""
        task, problem = self._task, self._task.case.problem
        if task.case.by_agreement and len(self.screened) > 1:  # what an earlier vote found is not stored
            self._vote(self.screened)
        outcomes = dict(self._screens())
        if self.screened and self._consensus:
            self._check = self._assess(self._consensus)
        elif task.case.is_widened and (own := outcomes.get(task.default)):
            log.warning("%s stays untuned, since the program's own launch fails: %s", problem, own.reason)
            return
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
        if check.basis == "agreement" and len(self.screened) + len(self._rejected) < 2:
            check = Check("unchecked", RAN_ALONE)
        was_alone_by_choice = check.doubts == RAN_ALONE and len(self._tried) < 2  # as in `verify`, or a short budget
        if check.doubts and case.by_agreement and self._task.legal[1:] and not was_alone_by_choice:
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
                self._vote(order.voters([*self.screened, *self._rejected, candidate]))
                if (self._consensus or consensus)[:2] != consensus[:2]:
                    order.again(c for c in self._task.legal if c in self.screened or c in self._rejected)
                    self.screened, self._rejected = {}, set()
                    continue
            self._tried.add(candidate)
            order.observe(candidate, inf if outcome.failure else time_of(outcome))
            if not outcome.failure:
                self._monitor.look()
                self._consensus = self._consensus or consensus
                self.screened[candidate] = self._row(candidate, "screen", outcome)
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
        return Measurement(candidate, self._task.source(candidate), self._monitor.run, stage, **outcome._asdict())


def _warn_of_doubts(op: str, check: Check) -> None:
    how = "is unchecked" if check.basis == "unchecked" else "is checked by its configs' agreement, with doubts"
    way = "A `reference` in tunedb.autotune, or the kernel's own tests on each config, would decide"
    warn_once(f"{op} {how}: {check.doubts}. {way}")
