"""What differs between two databases."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from ..core.kernel_names import plain_name
from ..core.records import Measurement, OpSpec, Problem, Tuning
from ..lookup.catalog import Catalog
from ..lookup.ranking import standings, within_noise
from ..lookup.versions import kin, successors
from .results import Result, result_of, tuned


@dataclass(frozen=True)
class Change:
    """`ratio` is the new winner's time over the old one's.

    The two are from different runs. `default_ratio` is the same for the default: if both moved alike, so did the clock.
    """

    op: str
    gpu: str
    shape: dict[str, Any]
    change: Literal["added", "removed", "slower", "faster", "winner"]
    before: Result | None
    after: Result | None
    ratio: float | None = None
    default_ratio: float | None = None

    @property
    def is_regression(self) -> bool:
        return self.change in ("removed", "slower")


def between(a: Catalog, b: Catalog, threshold: float, ops: list[str], gpu: str | None) -> tuple[list[Change], int]:
    """The changes, and how many problems have none. A time has changed if by over `threshold` and over its noise."""
    old, new = _standing(a, b), _standing(b, a)
    both = Catalog([reader.path for side in (a, b) for reader in side.readers])
    names, model = {*both.every_version(ops)}, gpu and both.target(gpu).gpu
    keys = [
        key
        for key in old | new
        if model in (None, key[0]) and (not names or names & {s[key].problem.op for s in (old, new) if key in s})
    ]
    changes = [change for key in keys if (change := _change(old.get(key), new.get(key), threshold))]
    return changes, len(keys) - len(changes)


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


def _winner(tuning: Tuning | None) -> tuple[Result, Measurement] | None:
    table = tuning and standings(tuning, finalists_only=True)
    return (
        (result_of(tuning.origin.spec, tuning, table), table.ranked[0]) if tuning and table and table.ranked else None
    )


def _change(old: Tuning | None, new: Tuning | None, threshold: float) -> Change | None:
    a, b = _winner(old), _winner(new)
    if not (a and b):
        only = a or b
        sides = (a and a[0]), (b and b[0])
        return only and Change(only[0].op, only[0].gpu, only[0].shape, "removed" if a else "added", *sides)
    (before, was), (after, now) = a, b
    ratio, default_ratio = _ratio(now.time_us, was.time_us), _ratio(after.default_us, before.default_us)
    kind: Any = "winner" if was.candidate != now.candidate else None
    if ratio and ratio > 1 + threshold and not within_noise(now, was):
        kind = "slower"
    elif ratio and 1 / ratio > 1 + threshold and not within_noise(was, now):
        kind = "faster"
    return Change(after.op, before.gpu, before.shape, kind, before, after, ratio, default_ratio) if kind else None


def _ratio(new: float | None, old: float | None) -> float | None:
    return new / old if new and old else None
