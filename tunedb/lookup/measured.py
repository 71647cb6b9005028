"""The tunings of one op and one set of traits as a target sees them: which are in a bucket, and what they offer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from math import log
from operator import call, ge, le

from ..core.checks import is_undecided
from ..core.records import Candidate, Measurement, OpSpec, Target, Tuning
from ..predict.timings import Sizes
from . import staleness
from .buckets import separation, top
from .offers import Offer
from .ranking import TIE, passed, slowdowns, standings

DEPTH = 8  # of one problem's finals on one target, the latest that may serve. A nightly job adds them without end


def own_and_lent(tunings: Iterable[Tuning], target: Target) -> tuple[list[Tuning], list[Tuning]]:
    """This GPU's, and its siblings'. The closest target is first, then the strongest layer, then the newest run."""
    groups = defaultdict(list)
    for tuning in tunings:
        groups[id(tuning.origin)].append(tuning)
    newest = sorted(groups.values(), key=lambda group: (group[0].run.age, repr(group[0].target)), reverse=True)
    own: list[Tuning] = []
    lent: list[Tuning] = []
    for group in sorted(newest, key=lambda g: (staleness.distance(g[0].target, target), g[0].origin.layer)):
        if staleness.same_gpu(group[0].target, target):
            own += group
        elif staleness.can_lend(group[0].target, target):
            lent += group
    return own, lent


class Measured:
    """`is_current` tells whether a row is of today's code, where the op's code is at hand."""

    def __init__(
        self, spec: OpSpec, target: Target, tunings: Iterable[Tuning], is_current: Callable[[Measurement], bool] | None
    ) -> None:
        self.spec, self.target, self._is_current = spec, target, is_current
        self.standings = cache(standings)
        self._stale = cache(lambda tuning: staleness.stale(tuning.target, target))
        own, lent = own_and_lent(tunings, target)
        self.tunings = own + lent
        self.points = list({tuning.sizes: tuning for tuning in reversed(own or lent)}.values())
        self._tops = [lru_cache(maxsize=8192)(partial(top, buckets)) for buckets in spec.sizes.values()]
        self._by_bucket: dict[Sizes, list[Tuning]] = defaultdict(list)
        for tuning in self.tunings:
            self._by_bucket[self._bucket(tuning.sizes)].append(tuning)

    def _bucket(self, sizes: Sizes) -> Sizes:
        return tuple(map(call, self._tops, sizes))

    def is_own(self, tuning: Tuning) -> bool:
        return staleness.same_gpu(tuning.target, self.target)

    def in_bucket(self, sizes: Sizes, without: Sizes | None) -> list[Tuning]:
        """Those that have a winner: this GPU's first, and then the closest."""

        def closeness(tuning: Tuning) -> tuple[object, ...]:
            is_edited = self._is_edited(self.standings(tuning).ranked[0])
            return not self.is_own(tuning), separation(tuning.sizes, sizes), tuning.sizes, is_edited

        tunings, depths = [], Counter[object]()
        for tuning in self._by_bucket.get(self._bucket(sizes), []):
            place = tuning.origin.layer, tuning.row, tuning.target
            depths[place] += 1
            if depths[place] <= DEPTH:
                tunings.append(tuning)
        if any(tuning.sizes == without for tuning in tunings):  # its bottom was timed with it
            tunings = [tuning for tuning in tunings if tuning.sizes != without and not tuning.is_bottom]
        return sorted((tuning for tuning in tunings if self.standings(tuning).ranked), key=closeness)

    def offers(self, tunings: Sequence[Tuning], sizes: Sizes) -> Iterator[Offer]:
        """Each one's candidates in turn, best first."""
        for tuning in tunings:
            for row in self.standings(tuning).ranked:
                if self.may_serve(row.candidate, [tuning]):
                    yield self.offer(row.candidate, tuning, sizes)

    def bracketed(self, tunings: Sequence[Tuning], sizes: Sizes) -> Iterator[Offer]:
        """The candidates that won or tied on this GPU, at the closest of these on each side of `sizes`."""
        own = [tuning for tuning in tunings if self.is_own(tuning)]
        below = next((tuning for tuning in own if all(map(le, tuning.sizes, sizes))), None)
        above = next((tuning for tuning in own if all(map(ge, tuning.sizes, sizes))), None)
        if below and above:
            winners = self._winners(below)
            for candidate in self._winners(above):
                if candidate in winners and self.may_serve(candidate, [below, above]):
                    yield self.offer(candidate, min(below, above, key=own.index), sizes)

    def _winners(self, tuning: Tuning) -> list[Candidate]:
        table = self.standings(tuning)
        tied = {candidate for candidate, slowdown in slowdowns(table).items() if slowdown <= log(TIE)}
        return [row.candidate for row in table.ranked if row.candidate in tied]

    def offer(self, candidate: Candidate, tuning: Tuning, sizes: Sizes) -> Offer:
        """Of one that was timed there."""
        stale = self.staleness(candidate, [tuning])
        if tuning.sizes != sizes:
            return Offer(candidate, "bucket", stale, None, (tuning,))
        time_us = self.standings(tuning).rows[candidate].time_us if self.is_own(tuning) else None
        return Offer(candidate, "exact", stale, time_us, (tuning,))

    def may_serve(self, candidate: Candidate, tunings: Sequence[Tuning]) -> bool:
        """Whether all its rows in these tunings passed, fit this GPU, and had a check that could decide."""
        limit = self.target.shared_memory
        for tuning, row in self._rows(candidate, tunings):
            if not passed(row) or (limit is not None and (row.shared_bytes or 0) > limit):
                return False
            if is_undecided(self.spec.name, row) and candidate != self._fallback(tuning):
                return False
        return True

    def _fallback(self, tuning: Tuning) -> Candidate:
        """Where a kernel's check could not decide, only its default serves, or the winner if the default failed."""
        ranked = [row.candidate for row in self.standings(tuning).ranked]
        default = tuning.default or self.spec.defaults.get(self.target.device)
        return default if default in ranked else ranked[0]

    def staleness(self, candidate: Candidate, tunings: Sequence[Tuning]) -> list[str]:
        found = {name for tuning in tunings for name in self._stale(tuning)}
        if any(self._is_edited(row) for _, row in self._rows(candidate, tunings)):
            found.add("source")
        return [name for name in ("driver", "triton", "torch", "source", "gpu") if name in found]

    def _rows(self, candidate: Candidate, tunings: Sequence[Tuning]) -> list[tuple[Tuning, Measurement]]:
        return [(tuning, row) for tuning in tunings if (row := self.standings(tuning).rows.get(candidate))]

    def _is_edited(self, row: Measurement) -> bool:
        known = row.candidate.backend in self.spec.backends
        return self._is_current is not None and known and not self._is_current(row)
