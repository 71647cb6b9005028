"""Each tuned problem in one line: its winner, and what that gained."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ..core.checks import Basis, Check
from ..core.records import OpSpec, Problem, Target, Tuning
from ..lookup.catalog import Catalog
from ..lookup.ranking import Standings, standings
from .source_changes import Change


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
    origin: str | None = None  # the format that it was imported from
    checked: bool = True  # whether tunedb ran it
    check: Basis | None = None
    doubts: str | None = None  # what the check left open
    rejected_us: float | None = None  # the time of the fastest config that the check rejected
    is_bottom: bool = False  # whether it only timed the finalists of a larger problem of its bucket


@dataclass(frozen=True)
class Saving:
    """Of one problem in a workload, over all its calls and against what served it before the job."""

    op: str
    gpu: str
    shape: dict[str, Any]
    calls: float
    match: str
    backend: str
    config: dict[str, Any]
    time_us: float  # of one call: as the job measured it, or else as estimated before
    expected_s: float
    found_s: float | None = None  # None if the job did not reach it


@dataclass(frozen=True)
class TokenTime:
    """The kernels of one step of decoding that a plug-in may replace, each timed alone."""

    batch: int
    stock_us: float
    tuned_us: float


@dataclass(frozen=True)
class KernelTime:
    """The device time of all a program's launches of one Triton kernel, and what would give its author the gain."""

    op: str
    gpu: str
    is_widened: bool
    launches: float | None  # None with no workload, when each tuned problem counts once
    other_launches: float  # at sizes with no tuned bucket, which the times leave out
    before_us: float
    after_us: float
    change: Change | None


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
    gpu_seconds: float = 0.0  # from when the workers were ready, summed over them
    gains: list[Saving] = field(default_factory=list)  # of a workload under a budget, the largest expected first
    tokens: list[TokenTime] = field(default_factory=list)  # of a model in an engine that has a plug-in
    kernels: list[KernelTime] = field(default_factory=list)  # of a program or a replay folder, costliest first


def result_of(spec: OpSpec, tuning: Tuning, table: Standings | None = None) -> Result:
    table = table or standings(tuning, finalists_only=True)
    problem, winner = tuning.problem, table.ranked[0].candidate if table.ranked else None
    vendors = [t for c, t in table.times.items() if spec.is_vendor(c)]
    time_us = table.times.get(winner) if winner else None
    default_us = table.times.get(tuning.default) if tuning.default else None
    check = Check.of(problem.op, table.ranked[0]) if table.ranked else None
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
        None if tuning.run.origin else tuning.run.started_at,
        tuning.run.origin,
        not tuning.run.origin,
        check.basis if check else None,
        (check.doubts if check else None) or None,
        min((m.time_us for m in table.failed if m.time_us), default=None),
        tuning.is_bottom,
    )


def newest(tunings: Iterable[Tuning], bottoms: bool = False) -> dict[tuple[str, Problem], Tuning]:
    """For each GPU and problem, the last tuning in the strongest layer.

    Without `bottoms`, a problem that was only ever timed as the bottom of a bucket is left out.
    """
    tunings = [*tunings]
    asked_for = {(t.target.gpu, t.problem) for t in tunings if bottoms or not t.is_bottom}
    return {
        (t.target.gpu, t.problem): t
        for t in sorted(tunings, key=lambda t: (-t.origin.layer, t.run.age, _stack(t.target)))
        if (t.target.gpu, t.problem) in asked_for
    }


@cache
def _stack(target: Target) -> str:
    return repr(target)


def summarise(catalog: Catalog, problems: Sequence[tuple[Problem, Target]]) -> list[Result]:
    """The result of each problem on exactly its target."""

    @cache
    def found(op: str, target: Target) -> dict[tuple[str, Problem], Tuning]:
        return newest(tuning for tuning in catalog.tunings(op) if tuning.target == target)

    tunings = [(problem, target, found(problem.op, target).get((target.gpu, problem))) for problem, target in problems]
    return [
        result_of(catalog.spec(p.op), tuning) if tuning else Result(p.op, t.gpu, p.shape) for p, t, tuning in tunings
    ]


def tuned(catalog: Catalog, ops: Sequence[str] = (), gpu: str | None = None, bottoms: bool = False) -> Iterator[Tuning]:
    """The tuning that stands for each GPU and problem, in the order that they are listed."""
    model = gpu and catalog.target(gpu).gpu
    for op in ops or catalog.op_names():
        tunings = [t for t in newest(catalog.tunings(op), bottoms).values() if model in (None, t.target.gpu)]
        yield from sorted(tunings, key=lambda t: (t.target.gpu, str(t.origin.traits), t.sizes[::-1]))


def listing(catalog: Catalog, ops: Sequence[str] = (), gpu: str | None = None, bottoms: bool = False) -> list[Result]:
    return [result_of(tuning.origin.spec, tuning) for tuning in tuned(catalog, ops, gpu, bottoms)]
