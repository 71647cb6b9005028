"""Checking and timing a database's winners again, here and now. Nothing is written."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ..core import registry, shapes
from ..core.errors import TunedbError, UsageError
from ..core.kernel_names import is_kernel
from ..core.records import Candidate, Measurement, Problem, Target, Tuning
from ..lookup import staleness
from ..lookup.catalog import Catalog
from ..lookup.ranking import standings, within_noise
from ..report.results import tuned
from ..runtime.devices import INTERPRETER
from .execute.compile_pool import CompilePool
from .execute.gpu_runner import Assignment, GpuRunner
from .execute.modules import modules_of
from .execute.processes import ForkServer
from .execute.worker_client import Machine, WorkerClient, machine_of
from .measure.case import Case
from .measure.op_case import OpCase
from .measure.replay_case import as_tuned, cases_of
from .options import Options
from .search.task import Task
from .selection import Scope, select
from .session import refuse_if_too_large

log = logging.getLogger("tunedb")

Status = Literal["ok", "drifted", "slower than the default", "failed", "illegal"]


@dataclass(frozen=True)
class Verified:
    """`drift` is today's time over the stored one, and `gain` today's default's over today's."""

    op: str
    gpu: str
    shape: dict[str, Any]
    backend: str
    config: dict[str, Any]
    stale: list[str]
    stored_us: float | None
    status: Status
    time_us: float | None = None
    default_us: float | None = None
    drift: float | None = None
    gain: float | None = None
    reason: str | None = None

    @property
    def is_bad(self) -> bool:
        return self.status not in ("ok", "drifted")


def verify(ops: Sequence[str], replay: Path | None, threshold: float, options: Options) -> list[Verified]:
    with Catalog(options.db) as catalog, ForkServer() as forks:
        if replay is None:
            tunings = [*tuned(catalog, ops, bottoms=True)]
            cases: list[Case] = [OpCase(t.problem) for t in tunings if t.problem.op in registry.names()]
        else:
            selection = select(Scope(ops, replay=replay)).overruled(options.overrules)
            cases = [*cases_of(as_tuned(selection.calls, catalog)), *map(OpCase, selection.problems(False))]
            wanted = {case.problem for case in cases}
            stored = sorted({problem.op for problem in wanted} & {*catalog.op_names()})
            tunings = [t for t in (tuned(catalog, stored) if stored else ()) if t.problem in wanted]
        client = WorkerClient(forks, modules := modules_of(cases), options.device, options.timeout_s)
        work = _work(tunings, {case.problem: case for case in cases}, machine := client.ask(machine_of))
        results = []
        with CompilePool(forks, modules, machine.target) as pool:
            runner, run = GpuRunner(client, machine, pool), work[0][1].run
            for task, *_ in work:
                pool.submit(task.case, task.missing)
            for place, (task, tuning, winner) in enumerate(work):
                options.progress((place + 1) / (len(work) + 1), str(tuning.problem))
                batches = runner.work(Assignment(task, machine.target, run)) if task.missing else ()
                rows = {m.candidate: m for batch in batches for m in batch.rows}
                found = _judge(task, tuning, winner, rows, threshold)
                if found.is_bad or not tuning.is_bottom:
                    results.append(found)
    return results


def _work(
    tunings: Sequence[Tuning], cases: Mapping[Problem, Case], machine: Machine
) -> list[tuple[Task, Tuning, Measurement]]:
    work, skipped = [], Counter[str]()
    for tuning in tunings:
        op, case = tuning.problem.op, cases.get(tuning.problem)
        if not staleness.same_gpu(tuning.target, target := case.target_on(machine.target) if case else machine.target):
            skipped[f"tuned on {tuning.target.gpu}"] += 1
        elif case is None:
            advice = "; a kernel needs --replay" if is_kernel(op) else ""
            skipped[f"of {op}, which is not a declared op here{advice}"] += 1
        elif ranked := standings(tuning, finalists_only=True).ranked:
            task = _task(case, target, ranked[0].candidate)
            try:
                if task.missing:
                    refuse_if_too_large(task, machine)
                work.append((task, tuning, ranked[0]))
            except UsageError:
                skipped["that do not fit in memory"] += 1
    for reason, count in skipped.items():
        log.warning("skipping %d problems %s", count, reason)
    if not work:
        raise TunedbError(f"there is nothing that can be verified on {machine.target.gpu}")
    return work


def _task(case: Case, target: Target, winner: Candidate) -> Task:
    """A config that the op does not accept is never launched: the file may be a stranger's."""
    try:
        shapes.problem_of(case.op.spec, case.problem.shape)
        legal = case.reachable(target)
    except (UsageError, KeyError):  # its traits are not the op's
        legal = []
    entrants = [*dict.fromkeys([legal[0], winner])] if winner in legal else []
    return Task(case, target, legal, entrants, {}, [winner], voters=legal)


def _judge(
    task: Task, tuning: Tuning, stored: Measurement, rows: dict[Candidate, Measurement], threshold: float
) -> Verified:
    winner, problem, here = stored.candidate, tuning.problem, task.target
    stale = staleness.stale(tuning.target, here)
    if not task.case.op.is_current(stored):
        stale = [*stale, "source"]
    found = Verified(problem.op, here.gpu, problem.shape, winner.backend, winner.config, stale, stored.time_us, "ok")
    if not task.missing:
        return replace(found, status="illegal", reason="the op does not accept this config here, and never launches it")
    if (now := rows.get(winner)) is None or now.failure or not now.time_us:
        return replace(found, status="failed", reason=f"{now.failure}: {now.reason}" if now else "it does not run")
    if here == INTERPRETER:  # whose times mean nothing
        return found
    default = rows.get(task.default, now)
    drift, gain = stored.time_us and now.time_us / stored.time_us, default.time_us and default.time_us / now.time_us
    found = replace(found, time_us=now.time_us, default_us=default.time_us, drift=drift, gain=gain)
    if gain and 1 / gain > 1 + threshold and not within_noise(now, default):
        return replace(found, status="slower than the default")
    return replace(found, status="drifted") if drift and max(drift, 1 / drift) > 1 + threshold else found
