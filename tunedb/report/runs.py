"""Each run in one line: what it measured, what it decides now, and what may have spoilt it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..core import settings
from ..core.checks import Overrule
from ..core.records import Run, now
from ..core.stamps import reverted_by
from ..lookup.catalog import Catalog
from ..store.reader import Activity
from .results import tuned


@dataclass(frozen=True)
class RunSummary:
    """One tuning job on one GPU, or one imported file.

    `decides` counts the problems whose winner comes from it now. `warnings` says what may have spoilt its times.
    Of a run that is reverted and is not in these files, only the `uid` is known.
    """

    uid: str
    reverted: bool
    started_at: str | None = None
    label: str | None = None
    revision: str | None = None
    method: str | None = None
    tunedb_version: str | None = None
    gpus: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    problems: int = 0
    decides: int = 0
    measurements: int = 0
    failures: int = 0
    warnings: list[str] = field(default_factory=list)
    db: Path | None = None


def runs(
    db: settings.Paths | None = None, *, ops: str | Sequence[str] = (), gpu: str | None = None
) -> list[RunSummary]:
    """List the runs of a database, or of all layers, the latest first. `revert` takes one back.

    ops, gpu: Only the runs that measured these, and only their rows of them.
    """
    with Catalog(db) as catalog:
        names = catalog.every_version([ops] if isinstance(ops, str) else ops)
        model, reverted = gpu and catalog.target(gpu).gpu, reverted_by(catalog.reverts())
        decided = Counter(tuning.run.uid for tuning in tuned(catalog, names, gpu, bottoms=True))
        found: dict[str, tuple[Path, list[Activity]]] = {}
        for reader in reversed(catalog.readers):  # a run that is in several layers is shown as the strongest has it
            parts = defaultdict(list)
            for part in reader.activity():
                if model in (None, part.gpu) and (not names or part.op in names):
                    parts[part.run.uid].append(part)
            found |= {uid: (reader.path, group) for uid, group in parts.items()}
    latest_first = sorted(found.values(), key=lambda pair: (pair[1][0].run.stamp, pair[1][0].run.uid), reverse=True)
    summaries = [_summary(path, group, reverted, decided) for path, group in latest_first]
    if names or model:
        return summaries
    absent = reverted - {group[0].run.original for _, group in latest_first}
    return summaries + [RunSummary(uid, reverted=True) for uid in sorted(absent)]


def _summary(path: Path, parts: Sequence[Activity], reverted: frozenset[str], decided: Counter[str]) -> RunSummary:
    run = parts[0].run
    return RunSummary(
        uid=run.uid,
        reverted=run.original in reverted,
        started_at=run.started_at,
        label=run.label,
        revision=run.revision,
        method=run.method,
        tunedb_version=run.tunedb_version,
        gpus=sorted({part.gpu for part in parts}),
        ops=sorted({part.op for part in parts}),
        problems=sum(part.problems for part in parts),
        decides=decided[run.uid],
        measurements=sum(part.measurements for part in parts),
        failures=sum(part.failures for part in parts),
        warnings=[*_warnings(run)],
        db=path,
    )


def _warnings(run: Run) -> Iterator[str]:
    if run.started_at > now():
        yield "dated in the future"
    if run.throttling:
        yield f"throttled by {run.throttling}"
    if run.other_processes:
        yield "shared the GPU"
    if overrule := Overrule.of(run):
        yield str(overrule).removeprefix("; ")
