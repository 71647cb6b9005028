"""What differs between two databases."""

from dataclasses import dataclass
from typing import Any, Literal

from ..core.records import Measurement, Tuning
from ..lookup.catalog import Catalog
from ..lookup.ranking import standings, within_noise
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
    old, new = ({(t.target.gpu, t.problem): t for t in tuned(side)} for side in (a, b))
    both = Catalog([reader.path for side in (a, b) for reader in side.readers])
    names, model = [both.spec(op).name for op in ops], gpu and both.target(gpu).gpu
    keys = [key for key in old | new if model in (None, key[0]) and (not names or key[1].op in names)]
    changes = [change for key in keys if (change := _change(old.get(key), new.get(key), threshold))]
    return changes, len(keys) - len(changes)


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
    return Change(before.op, before.gpu, before.shape, kind, before, after, ratio, default_ratio) if kind else None


def _ratio(new: float | None, old: float | None) -> float | None:
    return new / old if new and old else None
