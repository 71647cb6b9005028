"""Each tuned problem in one line: its winner, and what that gained."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..database import Database
from ..lookup.ranking import standings
from ..records import OpSpec, Problem, Target, Tuning


@dataclass(frozen=True)
class Result:
    """`backend` is None where no candidate passed. `gain` is the default's time over the winner's."""

    op: str
    gpu: str
    shape: dict[str, Any]
    backend: str | None = None
    config: dict[str, Any] | None = None
    time_us: float | None = None
    default_us: float | None = None
    vendor_us: float | None = None
    gain: float | None = None
    failed: int = 0
    exhaustive: bool = False
    tuned_at: str | None = None


@dataclass
class JobReport:
    """What `tune` did. After a dry run, `timed`, `compiled` and `seconds` say what it would take."""

    db: Path
    gpu: str
    problems: int
    candidates: int
    timed: int = 0
    compiled: int = 0
    seconds: float = 0.0
    interrupted: bool = False
    results: list[Result] = field(default_factory=list)
    status: int = 0  # the exit status of the program, where one was run


def result_of(spec: OpSpec, tuning: Tuning) -> Result:
    table = standings(tuning, finalists_only=True)
    problem, winner = tuning.problem, table.ranked[0].candidate if table.ranked else None
    vendors = [t for c, t in table.times.items() if c.backend in spec.backends and spec.backends[c.backend].vendor]
    time_us = table.times.get(winner) if winner else None
    default_us = table.times.get(tuning.default) if tuning.default else None
    return Result(
        problem.op,
        tuning.target.gpu,
        problem.shape,
        winner.backend if winner else None,
        winner.config if winner else None,
        time_us,
        default_us,
        min(vendors, default=None),
        default_us / time_us if default_us and time_us else None,
        len(table.failed),
        tuning.exhaustive,
        tuning.run.started_at,
    )


def newest(tunings: Iterable[Tuning]) -> dict[tuple[str, Problem], Tuning]:
    """For each GPU and problem, the last tuning in the strongest layer."""
    return {(t.target.gpu, t.problem): t for t in sorted(tunings, key=lambda t: (-t.origin.layer, t.run.age))}


def summarise(database: Database, problems: Sequence[Problem], target: Target) -> list[Result]:
    """The results of these problems on exactly this target."""
    ops = {problem.op for problem in problems}
    found = newest(tuning for op in ops for tuning in database._tunings(op) if tuning.target == target)
    return [
        result_of(database._spec(p.op), found[target.gpu, p])
        if (target.gpu, p) in found
        else Result(p.op, target.gpu, p.shape)
        for p in problems
    ]


def listing(database: Database, ops: Sequence[str] = (), gpu: str | None = None) -> list[Result]:
    model = gpu and database._target(gpu).gpu
    results = []
    for op in ops or database._op_names():
        tunings = [t for t in newest(database._tunings(op)).values() if model in (None, t.target.gpu)]
        tunings.sort(key=lambda t: (t.target.gpu, str(t.problem.traits), t.problem.sizes[::-1]))
        results += [result_of(database._spec(op), tuning) for tuning in tunings]
    return results
