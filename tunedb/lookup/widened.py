"""Where a config that a kernel's author did not choose may serve: only at the sizes that it was checked on.

A config that differs from the program's own launch in launch options alone also serves between two such sizes of one
bucket, if it was checked on one that is at least as ragged. An op whose sizes are `exact` has no such span.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import ge, le
from typing import Any

from ..core.checks import Check
from ..core.kernel_names import LAUNCH_OPTIONS
from ..core.records import Candidate, Measurement, OpSpec, Target, Tuning
from ..predict.timings import Sizes
from . import staleness
from .buckets import separation, top
from .offers import Offer
from .ranking import Standings, passed, time_of, within_noise

NEARBY_GAIN = 1.08  # at other sizes than its own, a smaller gain may be a loss
FREELY, MOST_POINTS = 8, 32  # so many sizes of a bucket are checked as they come, and so many in all
FURTHER = 1.1  # after the first of those, a size must be so much beyond all the others
_ONLY_WITH = "it changes constants, so it is served only with the same scalars and overlaps of tensors, "


def checked_with(circumstances: str) -> str | None:
    """The `reason` of a row that passed, where other circumstances could show a fault that these hid."""
    return str(Check("reference", _ONLY_WITH + circumstances)) if circumstances else None


def bucket(sizes: Sizes) -> Sizes:
    """The launches of one bucket share a search, even where each has to be checked for itself."""
    return tuple([top("pow2", size) for size in sizes])


def spans(points: Collection[Sizes], sizes: Sizes) -> bool:
    """Whether these have one at or below it, one at or above it, and in each size one with as ragged an end."""
    if not any(all(map(le, point, sizes)) for point in points):
        return False
    if not any(all(map(ge, point, sizes)) for point in points):
        return False
    return all(min(map(_evenness, seen)) <= _evenness(size) for size, *seen in zip(sizes, *points, strict=True))


def _evenness(size: int) -> int:
    """The largest block that divides it."""
    return size & -size


def has_spans(spec: OpSpec) -> bool:
    return "exact" not in spec.sizes.values()


def adds_to(points: Collection[Sizes], sizes: Sizes, may_span: bool) -> bool:
    """Whether it is worth a check, beside these of its bucket. A length that grows by one must not use them all up."""
    if sizes in points or len(points) >= MOST_POINTS:
        return False
    if not may_span:
        return True
    if spans(points, sizes):
        return False
    if len(points) < FREELY:
        return True
    return any(
        size > FURTHER * max(seen) or FURTHER * size < min(seen) for size, *seen in zip(sizes, *points, strict=True)
    )


def changes(candidate: Candidate, own: Candidate) -> dict[str, Any]:
    """The knobs in which it differs, with its values. One that it does not set is None."""
    ours, theirs = candidate.config, own.config
    return {name: ours.get(name) for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)}


def changes_only_options(candidate: Candidate, own: Candidate) -> bool:
    return all(name in LAUNCH_OPTIONS for name in changes(candidate, own))


class Checked:
    """The tunings in the bucket of `sizes` that tunedb made on this GPU, compiler and code, the nearest first.

    Any other row is of another binary, or says nothing of the time here.
    """

    def __init__(
        self,
        spec: OpSpec,
        target: Target,
        points: Iterable[Tuning],
        standings: Callable[[Tuning], Standings],
        is_current: Callable[[Measurement], bool] | None,
        sizes: Sizes,
    ) -> None:
        self._spec, self._target, self._standings, self.sizes = spec, target, standings, sizes

        def counts(tuning: Tuning) -> bool:
            if tuning.run.origin or {"gpu", "triton"}.intersection(staleness.stale(tuning.target, target)):
                return False
            return any(is_current is None or is_current(row) for row in standings(tuning).ranked[:1])

        wanted = bucket(sizes)
        mates = [tuning for tuning in points if bucket(tuning.sizes) == wanted and counts(tuning)]
        self.tunings = sorted(mates, key=lambda tuning: (separation(tuning.sizes, sizes), tuning.sizes))

    @property
    def here(self) -> Tuning | None:
        return next((tuning for tuning in self.tunings[:1] if tuning.sizes == self.sizes), None)

    def offers(self) -> Iterator[Offer]:
        """Best first. Where the program's own launch was timed, those that did not beat it come after it."""
        if here := self.here:
            table, candidates = self._standings(here), self.winners(here)
            if here.default and here.default in table.rows:
                candidates += [here.default, *(row.candidate for row in table.ranked if _was_compared(row))]
            yield from (self.offer(candidate, [here]) for candidate in dict.fromkeys(candidates))
        elif self.tunings:
            yield from (self.offer(c, self.tunings) for c in self.promising() if spans(self.points(c), self.sizes))

    def offer(self, candidate: Candidate, basis: Sequence[Tuning]) -> Offer:
        stale = staleness.stale(basis[0].target, self._target)
        if basis[0].sizes != self.sizes:
            return Offer(candidate, "bucket", stale, None, basis)
        return Offer(candidate, "exact", stale, self._standings(basis[0]).times.get(candidate), basis)

    def winners(self, tuning: Tuning, gain: float = 1.0) -> list[Candidate]:
        """The finalists that gave the results of the program's own launch, and beat it by `gain` and beyond noise."""
        table, found = self._standings(tuning), []
        own = table.rows.get(tuning.default) if tuning.default else None
        for row in table.ranked:
            if row.candidate == tuning.default or row.stage != "final":
                break
            if _was_compared(row) and not _is_close(row, own, gain):
                found.append(row.candidate)
        return found

    def promising(self) -> list[Candidate]:
        """For another size: the launch options that won clearly at the nearest on each side of it."""
        if not has_spans(self._spec):
            return []
        below = [tuning for tuning in self.tunings if all(map(le, tuning.sizes, self.sizes))]
        above = [tuning for tuning in self.tunings if all(map(ge, tuning.sizes, self.sizes))]
        judges = [*self.tunings[:1], *below[:1], *above[:1]]
        if not judges or not (own := judges[0].default):
            return []
        first, *others = (self.winners(tuning, NEARBY_GAIN) for tuning in judges)
        return [c for c in first if changes_only_options(c, own) and all(c in winners for winners in others)]

    def points(self, candidate: Candidate) -> list[Sizes]:
        """Where it gave the results of the program's own launch."""
        rows = ((tuning.sizes, self._standings(tuning).rows.get(candidate)) for tuning in self.tunings)
        return [sizes for sizes, row in rows if row and _was_compared(row)]

    def vouches_for(self, candidate: Candidate, may_span: bool) -> bool:
        """Whether it was checked at these sizes, or with `may_span` around them."""
        points, own = self.points(candidate), self.tunings[0].default if self.tunings else None
        if self.sizes in points:
            return True
        is_portable = own is not None and has_spans(self._spec) and changes_only_options(candidate, own)
        return may_span and is_portable and spans(points, self.sizes)

    def circumstances(self, candidate: Candidate) -> str:
        """Those in which it passed at these very sizes."""
        row = self._standings(self.here).rows.get(candidate) if self.here else None
        return (row.reason or "").partition(_ONLY_WITH)[2] if row else ""

    def holds(self, pinned: Candidate) -> bool:
        """The program's own launch needs no check."""
        is_own = not pinned.config or any(pinned == tuning.default for tuning in self.tunings)
        return is_own or self.vouches_for(pinned, may_span=True)

    def longest_us(self) -> float | None:
        """Of the times of the program's own launch."""
        times = (self._standings(t).times.get(t.default) for t in self.tunings if t.default)
        return max(filter(None, times), default=None)

    def searched(self, since: str) -> list[Tuning]:
        """Those from that moment on whose check could decide, the fullest search first."""
        recent = [tuning for tuning in self.tunings if tuning.run.is_since(since)]
        decided = [tuning for tuning in recent if _was_compared(self._standings(tuning).ranked[0])]
        return sorted(decided, key=lambda tuning: (-len(self._standings(tuning).rows), tuning.run.age))


def _is_close(row: Measurement, own: Measurement | None, gain: float) -> bool:
    if own is None or not own.time_us or not row.time_us:
        return False
    return within_noise(own, row) or time_of(own) < gain * time_of(row)


def _was_compared(row: Measurement) -> bool:
    return passed(row) and not (row.reason or "").startswith("unchecked")
