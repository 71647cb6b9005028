"""Checking and timing a database's winners again, here and now. Nothing is written."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from .. import registry, shapes
from ..database import Database
from ..errors import TunedbError, UsageError
from ..lookup import staleness
from ..lookup.ranking import standings, within_noise
from ..records import Candidate, Measurement, Target, Tuning
from ..report.results import tuned
from . import contest, handoff
from .bench import Bench
from .compiler import CompilePool
from .job import Progress, require_timeout
from .processes import Nursery
from .schedule import Task
from .session import refuse_if_too_large
from .worker import Worker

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


def verify(
    db: Path | None, ops: Sequence[str], device: str | None, threshold: float, timeout_s: float, progress: Progress
) -> list[Verified]:
    require_timeout(timeout_s)
    with Database(db) as database, Nursery() as nursery:
        modules = handoff.modules_of(registry.load(op) for op in ops or database._op_names() if op in registry.names())
        tunings, skipped = [*tuned(database, ops)], Counter[str]()
        bench = Bench(nursery, modules, device, timeout_s)
        machine = bench.ask(Worker.machine)
        work = []
        for tuning in tunings:
            if not staleness.same_gpu(tuning.target, machine.target):
                skipped[f"tuned on {tuning.target.gpu}"] += 1
            elif tuning.problem.op not in registry.declared:
                skipped[f"of {tuning.problem.op}, which is not a declared op here"] += 1
            elif ranked := standings(tuning, finalists_only=True).ranked:
                task = _task(tuning, ranked[0].candidate, machine.target)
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

        results = []
        with CompilePool(nursery, modules, machine.target) as pool:
            compiling = [pool.submit(task.problem, task.missing) for task, *_ in work]
            for place, (task, tuning, stored) in enumerate(work):
                progress((place + 1) / (len(work) + 1), str(task.problem))
                rows = _measure(bench, task, compiling[place], stored)
                results.append(_judge(task, tuning, stored, rows, machine.target, threshold))
    return results


def _task(tuning: Tuning, winner: Candidate, target: Target) -> Task:
    """A config that the op does not accept is never launched: the file may be a stranger's."""
    op, problem = registry.declared[tuning.problem.op], tuning.problem
    try:
        default, legal = (
            op.default(problem, target),
            op.accepts(winner, shapes.problem_of(op.spec, problem.shape), target),
        )
    except (UsageError, KeyError):  # its traits are not the op's
        default, legal = None, False
    entrants = [*dict.fromkeys(filter(None, (default, winner)))] if legal else []
    return Task(op, problem, default, len(entrants), entrants, {}, [winner], False, False)


def _measure(bench: Bench, task: Task, compiling: Any, stored: Measurement) -> dict[Candidate, Measurement]:
    rows = {c: Measurement(c, "", stored.run, "screen", *o) for c, o in contest.screen(bench, task, compiling)}
    finals = contest.final(bench, task, {c: m for c, m in rows.items() if not m.failure})
    return rows | {c: Measurement(c, "", stored.run, "final", *outcome) for c, outcome in finals.items()}


def _judge(
    task: Task, tuning: Tuning, stored: Measurement, rows: dict[Candidate, Measurement], here: Target, threshold: float
) -> Verified:
    winner, problem = stored.candidate, task.problem
    stale = staleness.stale(tuning.target, here) + ["source"] * (task.op.source(winner.backend) != stored.source)
    found = Verified(problem.op, here.gpu, problem.shape, winner.backend, winner.config, stale, stored.time_us, "ok")
    if (now := rows.get(winner)) is None:
        return replace(found, status="illegal", reason="the op does not accept this config here, and never launches it")
    if now.failure or not now.time_us:
        return replace(found, status="failed", reason=f"{now.failure}: {now.reason}")
    default = rows.get(task.default or winner, now)
    drift, gain = stored.time_us and now.time_us / stored.time_us, default.time_us and default.time_us / now.time_us
    found = replace(found, time_us=now.time_us, default_us=default.time_us, drift=drift, gain=gain)
    if gain and 1 / gain > 1 + threshold and not within_noise(now, default):
        return replace(found, status="slower than the default")
    return replace(found, status="drifted") if drift and max(drift, 1 / drift) > 1 + threshold else found
