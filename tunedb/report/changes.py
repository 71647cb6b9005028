"""What differs between what two databases serve."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..core.kernel_names import plain_name
from ..core.records import Candidate, Measurement, OpSpec, Override, Problem, Tuning
from ..core.stamps import reverted_by
from ..lookup.catalog import Catalog
from ..lookup.coverage import covers
from ..lookup.ranking import standings, within_noise
from ..lookup.rejections import Viewpoint
from ..lookup.versions import kin, successors
from .results import Result, result_of, tuned

_VERBS = {"pin": "pinned", "ban": "banned"}


@dataclass(frozen=True)
class Change:
    """A problem that is `added`, `removed`, `slower`, `faster` or has another `winner`. Or a person's decision.

    That is `pinned`, `banned` or `reverted`, or one of those after `un`. `causes` has the decisions behind a change.
    `ratio` is the time of what is served now over that of before. The two may be from different runs.
    `default_ratio` is the same for the default: if both moved alike, so did the clock.
    """

    op: str | None
    gpu: str | None
    shape: dict[str, Any]
    change: str
    before: Result | None = None
    after: Result | None = None
    ratio: float | None = None
    default_ratio: float | None = None
    causes: list[str] = field(default_factory=list)

    @property
    def is_regression(self) -> bool:
        return self.change in ("removed", "slower")


class Difference(NamedTuple):
    changes: list[Change]  # of problems
    unchanged: int
    decisions: list[Change]


class Served(NamedTuple):
    """What a tuned problem gets. `row` is None for a pin or a default that was not timed there."""

    result: Result
    row: Measurement | None


class Side:
    """One of the two databases."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.reverted = catalog, reverted_by(catalog.reverts())
        self.overrides = {op: catalog.overrides(op) for op in catalog.op_names()}

    def covering(self, tuning: Tuning) -> list[Override]:
        spec = tuning.origin.spec
        return [o for o in self.overrides[spec.name] if covers(spec, o, tuning.problem, tuning.target)]

    def served(self, tuning: Tuning) -> Served | None:
        spec = tuning.origin.spec
        if not self.covering(tuning):
            table = standings(tuning, finalists_only=True)
            return Served(result_of(spec, tuning, table), table.ranked[0]) if table.ranked else None
        if (candidate := self._choice(tuning)) is None:
            return None
        table = standings(tuning)
        result, time_us = result_of(spec, tuning, table), table.times.get(candidate)
        gain = _ratio(result.default_us, time_us)
        result = replace(result, backend=candidate.backend, config=candidate.config, time_us=time_us, gain=gain)
        return Served(result, table.rows[candidate]._replace(time_us=time_us) if time_us else None)

    def _choice(self, tuning: Tuning) -> Candidate | None:
        """As far as it can be told without the op's code."""
        problem, target = tuning.problem, tuning.target
        refused = {c for c, found in self.catalog.rejections.at(problem, Viewpoint(target)).items() if found.holds}
        offers = self.catalog.ladder(problem, target).offers(problem)
        return next((o.candidate for o in offers if not o.needs_code and o.candidate not in refused), None)


def between(a: Catalog, b: Catalog, threshold: float, ops: list[str], gpu: str | None) -> Difference:
    """A time has changed if by over `threshold` and over its noise."""
    sides, old, new = (Side(a), Side(b)), _standing(a, b), _standing(b, a)
    with Catalog([reader.path for side in (a, b) for reader in side.readers]) as both:
        names, model = {*both.every_version(ops)}, gpu and both.target(gpu).gpu
    keys = [
        key
        for key in old | new
        if model in (None, key[0]) and (not names or names & {s[key].problem.op for s in (old, new) if key in s})
    ]
    decisions, changes = dict(_decisions(*sides)), []
    for key in keys:
        pairs = [(side, tunings.get(key)) for side, tunings in zip(sides, (old, new), strict=True)]
        before, after = (side.served(tuning) if tuning else None for side, tuning in pairs)
        if change := _change(before, after, threshold):
            subjects = {subject for side, tuning in pairs if tuning for subject in _subjects(side, tuning)}
            causes = sorted(decisions[subject].causes[0] for subject in subjects if subject in decisions)
            changes.append(replace(change, causes=causes))
    wanted = [d for d in decisions.values() if not model or d.gpu in (None, model)]
    return Difference(changes, len(keys) - len(changes), [d for d in wanted if not names or d.op in (None, *names)])


def _decisions(a: Side, b: Side) -> Iterator[tuple[object, Change]]:
    """Those that are in force on one side alone, each with its subject."""
    for prefix, ours, theirs in (("", b, a), ("un", a, b)):
        for uid in sorted(ours.reverted - theirs.reverted):
            yield uid, Change(None, None, {}, f"{prefix}reverted", causes=[f"{prefix}reverted run {uid}"])
        shared = {override.subject for overrides in theirs.overrides.values() for override in overrides}
        for override in (o for overrides in ours.overrides.values() for o in overrides if o.subject not in shared):
            verb = prefix + _VERBS[override.kind]
            change = Change(override.op, override.gpu, override.shape or {}, verb, causes=[f"{verb} {override}"])
            yield override.subject, change


def _subjects(side: Side, tuning: Tuning) -> Sequence[object]:
    """Of the decisions that could change what it serves."""
    return [tuning.run.original, *(override.subject for override in side.covering(tuning))]


def _standing(side: Catalog, other: Catalog) -> dict[tuple[str, Problem], Tuning]:
    """Of each kernel, only its last version. That goes under its plain name, if the other side has another version."""
    ops, theirs = _current(side), _current(other)
    ours_only, theirs_only = (
        [kin(specs[op]) for op in specs.keys() - rest] for specs, rest in ((ops, theirs), (theirs, ops))
    )
    edited = {op for op in ops.keys() - theirs if ours_only.count(kin(ops[op])) == theirs_only.count(kin(ops[op])) == 1}
    return {
        (t.target.gpu, replace(t.problem, op=plain_name(op)) if op in edited else t.problem): t
        for op in ops
        for t in tuned(side, [op])
    }


def _current(catalog: Catalog) -> dict[str, OpSpec]:
    specs = {op: catalog.spec(op) for op in catalog.op_names()}
    replaced = successors(catalog.readers, specs, vouched=[op for op, spec in specs.items() if not spec.lineage])
    return {op: spec for op, spec in specs.items() if op not in replaced}


def _change(old: Served | None, new: Served | None, threshold: float) -> Change | None:
    if old is None:
        return Change(new.result.op, new.result.gpu, new.result.shape, "added", after=new.result) if new else None
    if new is None:
        return Change(old.result.op, old.result.gpu, old.result.shape, "removed", before=old.result)
    (before, was), (after, now) = old, new
    ratio, default_ratio = _ratio(after.time_us, before.time_us), _ratio(after.default_us, before.default_us)
    kind = None if (before.backend, before.config) == (after.backend, after.config) else "winner"
    if ratio and was and now:
        if ratio > 1 + threshold and not within_noise(now, was):
            kind = "slower"
        elif 1 / ratio > 1 + threshold and not within_noise(was, now):
            kind = "faster"
    return Change(after.op, before.gpu, before.shape, kind, before, after, ratio, default_ratio) if kind else None


def _ratio(new: float | None, old: float | None) -> float | None:
    return new / old if new and old else None
