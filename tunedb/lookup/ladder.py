"""The ladder: every candidate that could serve a problem, best match first."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from math import inf
from operator import attrgetter
from typing import TYPE_CHECKING

from ..core.kernel_names import is_widened
from ..core.records import Candidate, DeclaredOp, Measurement, OpSpec, Override, Problem, Target, Traits, Tuning
from ..predict.timings import Sizes
from . import borrowing, coverage
from .buckets import sizes_of
from .imported import speller
from .measured import Measured, own_and_lent
from .offers import Offer
from .ranking import slowdowns
from .widened import Checked

# These are imported when they are first needed, since NumPy takes longer to import than a tuned problem to look up.
if TYPE_CHECKING:
    from ..predict.neighbours import Neighbourhood
    from .interpolation import Interpolator

NEIGHBOURS = 6  # those that count as next door

_is_imported = attrgetter("origin.run.origin")


class Ladder:
    """The tunings of one op and one set of traits, as seen from one target.

    `is_current` tells whether a row is of today's code, where the op's code is at hand. `borrowable` gives the
    tunings of alike traits, which only interpolation reads.
    """

    def __init__(
        self,
        spec: OpSpec,
        target: Target,
        traits: Traits,
        tunings: Iterable[Tuning],
        overrides: Sequence[Override] = (),
        is_current: Callable[[Measurement], bool] | None = None,
        borrowable: Callable[[], Iterable[Tuning]] = tuple,
    ) -> None:
        self.spec, self.target, self._traits = spec, target, traits
        self._overrides, self._borrowable, self._is_current = overrides, borrowable, is_current
        self._measured = Measured(spec, target, tunings, is_current)
        self.points, self.standings = self._measured.points, self._measured.standings

    @cached_property
    def consulted(self) -> borrowing.Consulted:
        """A bucket's bottom timed only its top's finalists, so it speaks for its own bucket alone."""
        same = (tuning for tuning in self._measured.tunings if not tuning.is_bottom)
        alike = (tuning for tuning in self._borrowable() if not tuning.is_bottom)
        return borrowing.consulted(self.spec, self.target, self._traits, same, chain(*own_and_lent(alike, self.target)))

    @cached_property
    def _has_imports(self) -> bool:
        return any(map(_is_imported, self._measured.tunings))

    @cached_property
    def _neighbourhood(self) -> "Neighbourhood":
        from ..predict.neighbours import Neighbourhood

        return Neighbourhood(self.spec, self.points)

    @cached_property
    def _interpolator(self) -> "Interpolator":
        from .interpolation import Interpolator

        return Interpolator(self._measured, self.consulted)

    def offers(
        self,
        problem: Problem,
        *,
        interpolate: bool = True,
        hold_out: bool = False,
        among: Iterable[Candidate] = (),
        op: DeclaredOp | None = None,
    ) -> Iterator[Offer]:
        """The caller takes the first offer that it can launch. The last is the op's default, which no ban removes.

        `hold_out` pretends that this problem was never tuned. An imported candidate is spelt as it is `among` these.
        """
        pins = coverage.pins_for(self.spec, self._overrides, problem, self.target)
        if pins and is_widened(self.spec.sizes):
            pins = [pin for pin in pins if self.checked(problem).holds(pin.candidate)]
        pinned = (Offer(pin.candidate, "pinned") for pin in pins)
        seen: set[Candidate] = set()
        spelt = None
        for offer in chain(pinned, self._from_rows(problem, interpolate, hold_out, op)):
            stored = offer.candidate
            if self._has_imports if offer.match == "pinned" else any(map(_is_imported, offer.basis)):
                spelt = spelt or speller(among)
                offer = offer._replace(candidate=spelt(stored))
            if offer.candidate not in seen and not self._rests_on_a_ban(offer, stored):
                seen.add(offer.candidate)
                if not self.is_banned({stored, offer.candidate}, problem):
                    yield offer
        if default := self.spec.defaults.get(self.target.device):
            yield Offer(default, "default")

    def _from_rows(self, problem: Problem, interpolate: bool, hold_out: bool, op: DeclaredOp | None) -> Iterator[Offer]:
        if not problem.work:  # nothing that was measured says anything about an empty problem
            return
        if is_widened(self.spec.sizes):
            yield from self.checked(problem).offers()
            return
        measured, sizes = self._measured, sizes_of(problem)
        without = sizes if hold_out else None
        if tunings := measured.in_bucket(sizes, without):
            if tunings[0].sizes != sizes or not measured.is_own(tunings[0]):
                yield from measured.bracketed(tunings, sizes)
                yield from self._predicted(problem, tunings, without, op)
            yield from measured.offers(tunings, sizes)
        if interpolate and self.consulted.closest:
            yield from self._predicted(problem, (), without, op)

    def _predicted(
        self, problem: Problem, in_bucket: Sequence[Tuning], without: Sizes | None, op: DeclaredOp | None
    ) -> Iterator[Offer]:
        from .interpolation import Question

        vendors = [Candidate(name) for name, backend in self.spec.backends.items() if backend.vendor]
        barred = {vendor for vendor in vendors if self.is_banned([vendor], problem)}
        default = None
        if op:
            barred |= {vendor for vendor in vendors if not op.accepts(vendor, problem, self.target)}
            default = op.default(problem, self.target)
        question = Question(sizes_of(problem), tuple(in_bucket), without, default, frozenset(barred))
        return self._interpolator.offers(question)

    def checked(self, problem: Problem) -> Checked:
        """Of a widened kernel: all that speaks for this problem."""
        return Checked(self.spec, self.target, self.points, self.standings, self._is_current, sizes_of(problem))

    def is_banned(self, spellings: Iterable[Candidate], problem: Problem) -> bool:
        bans = (override for candidate in spellings for override in self._overrides if override.forbids(candidate))
        return any(coverage.covers(self.spec, ban, problem, self.target) for ban in bans)

    def _rests_on_a_ban(self, offer: Offer, stored: Candidate) -> bool:
        """Whether it is banned on the nearest problem behind the offer that timed it, or on that where it did best.

        A vendor that is the default needs no row to serve a problem that was not tuned.
        """
        bans = [o for o in self._overrides if o.forbids(stored) or o.forbids(offer.candidate)]
        if not bans:
            return False
        if offer.match == "nearest" and stored in self.spec.defaults.values() and self.spec.is_vendor(stored):
            return False
        witnesses = [tuning for tuning in offer.basis if stored in self.standings(tuning).rows]
        if not witnesses:
            return False
        best = min(witnesses, key=lambda tuning: slowdowns(self.standings(tuning)).get(stored, inf))
        places = [(t.problem, target) for t in (witnesses[0], best) for target in (t.target, self.target)]
        return any(coverage.covers(self.spec, ban, *place) for ban in bans for place in places)

    def next_door(self, problem: Problem, without: Sizes | None = None) -> list[Tuning]:
        return self._neighbourhood.nearest(sizes_of(problem), NEIGHBOURS, without)

    def least_suspect(self, candidates: Iterable[Candidate], problem: Problem) -> list[Candidate]:
        """These in their order, except that any which is banned, or failed on or near this problem, goes last."""
        failed = {row.candidate for tuning in self.next_door(problem) for row in self.standings(tuning).failed}
        return sorted(candidates, key=lambda c: c in failed or self.is_banned([c], problem))
