"""The ladder: every candidate that could serve a problem, best match first."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import chain
from math import exp, inf, log
from operator import attrgetter, call
from typing import TYPE_CHECKING, NamedTuple

from ..core.checks import is_undecided
from ..core.records import (
    BackendSpec,
    Candidate,
    Choice,
    Gain,
    Match,
    Measurement,
    OpSpec,
    Override,
    Problem,
    Target,
    Traits,
    Tuning,
)
from . import borrowing, staleness
from .buckets import top
from .imported import speller
from .neighbours import NEIGHBOURS, Neighbourhood, Sizes, sizes_of
from .ranking import passed, standings
from .waves import Waves

if TYPE_CHECKING:
    from .interpolation import Interpolator, Prediction

FAR_BEHIND = 1.1  # a time over the default's
MISSES = ("nearest", "default")


class Offer(NamedTuple):
    """A choice, and the tunings behind it."""

    candidate: Candidate
    match: Match
    stale: Sequence[str] = ()
    time_us: float | None = None
    basis: Sequence[Tuning] = ()
    gain: Gain | None = None

    @property
    def choice(self) -> Choice:
        return Choice(self.candidate.backend, self.candidate.config, self.match, list(self.stale), self.time_us)


_is_imported = attrgetter("origin.run.origin")


def separation(a: Sizes, b: Sizes) -> float:
    return sum(abs(log(x / y)) for x, y in zip(a, b, strict=True))


def _own_and_lent(tunings: Iterable[Tuning], target: Target) -> tuple[list[Tuning], list[Tuning]]:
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
        self._spec, self._target, self._overrides, self._is_current = spec, target, overrides, is_current
        self.standings = cache(standings)
        self._stale = cache(lambda tuning: staleness.stale(tuning.target, target))
        self._offer = cache(self._offer_of)
        self._in_order = lru_cache(maxsize=4096)(self._by_closeness)
        self._predict = lru_cache(maxsize=4096)(self._prediction)
        self._traits, self._borrowable, self._waves = traits, borrowable, Waves(spec, target)
        own, lent = _own_and_lent(tunings, target)
        self._tunings = own + lent
        self._by_bucket: dict[Sizes, list[Tuning]] = defaultdict(list)
        self._tops = [lru_cache(maxsize=8192)(partial(top, buckets)) for buckets in spec.sizes.values()]
        for tuning in self._tunings:
            self._by_bucket[tuple(map(call, self._tops, tuning.sizes))].append(tuning)
        self.points = list({tuning.sizes: tuning for tuning in reversed(own or lent)}.values())

    @cached_property
    def _has_imports(self) -> bool:
        return any(map(_is_imported, self._tunings))

    @cached_property
    def neighbourhood(self) -> Neighbourhood:
        return Neighbourhood(self._spec, self.points)

    @cached_property
    def consulted(self) -> borrowing.Consulted:
        borrowed = _own_and_lent(self._borrowable(), self._target)
        return borrowing.consulted(self._spec, self._target, self._traits, self._tunings, chain(*borrowed))

    @cached_property
    def _interpolator(self) -> "Interpolator":
        from .interpolation import Interpolator  # NumPy takes longer to import than a tuned problem to look up

        return Interpolator(self._spec, self._target, self.consulted, self.standings)

    def offers(
        self, problem: Problem, *, interpolate: bool = True, hold_out: bool = False, among: Iterable[Candidate] = ()
    ) -> Iterator[Offer]:
        """The caller takes the first offer that it can launch. The last is the op's default, which no ban removes.

        `hold_out` pretends that this problem was never tuned. An imported candidate is spelt as it is `among` these.
        """
        overrides = self._overrides and [o for o in self._overrides if o.applies(problem, self._target)]
        rungs: list[Iterable[Offer]] = []
        if overrides:
            rungs.append([Offer(o.candidate, "pinned") for o in overrides if o.kind == "pin"])
        if problem.work:  # nothing that was measured says anything about an empty problem
            sizes = sizes_of(problem)
            bucket, without = tuple(map(call, self._tops, sizes)), sizes if hold_out else None
            makers = [partial(self._in_bucket, sizes, bucket, without)] * (bucket in self._by_bucket)
            makers += [partial(self._nearest, bucket, without)] * interpolate
            minds = self._waves.may_matter(sizes)
            rungs += (self._minding_waves(make, sizes, bucket) if minds else make() for make in makers)
        seen: set[Candidate] = set()
        spelt = None
        for offer in chain(*rungs):
            stored = offer.candidate
            if self._has_imports if offer.match == "pinned" else any(map(_is_imported, offer.basis)):
                spelt = spelt or speller(among)
                offer = offer._replace(candidate=spelt(stored))
            if offer.candidate not in seen:
                seen.add(offer.candidate)
                if not overrides or not self.is_banned({stored, offer.candidate}, problem):
                    yield offer
        if default := self._spec.defaults.get(self._target.device):
            yield Offer(default, "default")

    def may_be_fused(self, offer: Offer) -> bool:
        """Whether it is the default, chosen on plainer problems alone, which could time no fusion of the vendor's."""
        return (
            "traits" in offer.stale
            and offer.candidate == self._spec.defaults.get(self._target.device)
            and borrowing.has_special_vendor(self._spec)
            and all(self.consulted.differences[tuning].plainer for tuning in offer.basis)
        )

    def is_banned(self, spellings: Iterable[Candidate], problem: Problem) -> bool:
        return any(o.bans(candidate, problem, self._target) for candidate in spellings for o in self._overrides)

    def least_suspect(self, candidates: Iterable[Candidate], problem: Problem) -> list[Candidate]:
        """These in their order, except that any which is banned, or failed on or near this problem, goes last."""
        near = self.neighbourhood.nearest(sizes_of(problem), NEIGHBOURS)
        failed = {m.candidate for _, tuning in near for m in self.standings(tuning).failed}
        return sorted(candidates, key=lambda c: c in failed or self.is_banned([c], problem))

    def _minding_waves(self, rung: Callable[[], Iterator[Offer]], sizes: Sizes, bucket: Sizes) -> Iterator[Offer]:
        """The rung's first untiled offer goes ahead of any whose lead over it is lost to an empty last wave."""
        for offer in rung():
            is_predicted = offer.match == "nearest"
            if loss := self._waves.slowdown(offer.candidate, sizes, bucket if is_predicted else offer.basis[0].sizes):
                rival = next((other for other in rung() if not self._waves.is_tiled(other.candidate)), None)
                if rival and self._lead(offer, rival) < exp(loss):
                    yield rival
            yield offer

    def _lead(self, offer: Offer, rival: Offer) -> float:
        """Its speed over the rival's, as measured, or else by the pessimistic predictions."""
        if offer.match == "nearest":
            return offer.gain.low / (rival.gain.low if rival.gain else 1) if offer.gain else inf
        times = self.standings(offer.basis[0]).times
        return times.get(rival.candidate, inf) / (times.get(offer.candidate) or inf)

    def _in_bucket(self, sizes: Sizes, bucket: Sizes, without: Sizes | None) -> Iterator[Offer]:
        offers, first = self._measured(sizes, bucket, without), self._by_bucket[bucket][0]
        if staleness.same_gpu(first.target, self._target) or not any(
            map(self._spec.is_vendor, self.standings(first).times)
        ):
            yield from offers
        else:  # a sibling's winner may lose to the vendor here, so its candidates go in the predicted order
            places = {c: place for place, c in enumerate(self._predict(bucket, without)[0].ranked)}
            yield from sorted(offers, key=lambda offer: places.get(offer.candidate, len(places)))

    def _measured(self, sizes: Sizes, bucket: Sizes, without: Sizes | None) -> Iterator[Offer]:
        has_one_point = len({tuning.sizes for tuning in self._by_bucket[bucket]}) == 1  # so one order suits it all
        for tuning in self._in_order(bucket, bucket if has_one_point else sizes):
            for place in range(len(self.standings(tuning).ranked)) if tuning.sizes != without else ():
                if offer := self._offer(tuning, place, tuning.sizes == sizes):
                    yield offer

    def _offer_of(self, tuning: Tuning, place: int, exact: bool) -> Offer | None:
        row = self.standings(tuning).ranked[place]
        stale = self._staleness([tuning], [row])
        time_us = row.time_us if exact and "gpu" not in stale else None
        if not self._fits(row) or self._is_held_back(row.candidate, tuning):
            return None
        return Offer(row.candidate, "exact" if exact else "bucket", stale, time_us, (tuning,))

    def _by_closeness(self, bucket: Sizes, sizes: Sizes) -> list[Tuning]:
        def closeness(tuning: Tuning) -> tuple[object, ...]:
            ranked = self.standings(tuning).ranked
            lent = not staleness.same_gpu(tuning.target, self._target)
            return lent, separation(tuning.sizes, sizes), tuning.sizes, not ranked or self._edited(ranked[0])

        return sorted(self._by_bucket[bucket], key=closeness)

    def _nearest(self, bucket: Sizes, without: Sizes | None) -> Iterator[Offer]:
        if not self.consulted.closest:
            return
        (ranked, gains, neighbours), known = self._predict(bucket, without)
        # If the whole shortlist is banned or illegal, the neighbours' other candidates still beat a blind default.
        rest = (m.candidate for tuning in neighbours for m in self.standings(tuning).ranked)
        for candidate in chain(ranked, rest):
            if candidate not in known:
                borrowed = any(self.consulted.differences[tuning].of_traits for tuning in neighbours)
                rows = [table.rows[candidate] for table in map(self.standings, neighbours) if candidate in table.rows]
                roams = self._spec.backends.get(candidate.backend, BackendSpec()).interpolate
                usable = roams and all(passed(row) and self._fits(row) for row in rows)
                usable = usable and not any(self._is_held_back(candidate, tuning) for tuning in neighbours)
                usable = usable and (bool(self._overrides) or not self._far_behind_default(candidate, neighbours))
                stale = self._staleness(neighbours, rows) + ["traits"] * borrowed
                known[candidate] = (
                    Offer(candidate, "nearest", stale, None, neighbours, gains.get(candidate)) if usable else None
                )
            if offer := known[candidate]:
                yield offer

    def _far_behind_default(self, candidate: Candidate, neighbours: Sequence[Tuning]) -> bool:
        """Then the default is the better guess, should all that lead it be illegal here. A ban may leave no other."""
        tables = [(self.standings(tuning).times, tuning.default) for tuning in neighbours]
        ratios = [us[candidate] / us[default] for us, default in tables if default in us and candidate in us]
        return min(ratios, default=0) > FAR_BEHIND

    def _prediction(self, bucket: Sizes, without: Sizes | None) -> tuple["Prediction", dict[Candidate, Offer | None]]:
        return self._interpolator.predict(bucket, without), {}

    def _fits(self, row: Measurement) -> bool:
        return self._target.shared_memory is None or (row.shared_bytes or 0) <= self._target.shared_memory

    def _is_held_back(self, candidate: Candidate, tuning: Tuning) -> bool:
        """Where a kernel's check could not decide, only its default serves, or the winner if the default failed."""
        table = self.standings(tuning)
        row = table.rows.get(candidate)
        if row is None or not is_undecided(self._spec.name, row):
            return False
        default = tuning.default or self._spec.defaults.get(self._target.device)
        has_passed = any(other.candidate == default for other in table.ranked)
        return candidate != (default if has_passed else table.ranked[0].candidate)

    def _edited(self, row: Measurement) -> bool:
        known = row.candidate.backend in self._spec.backends
        return self._is_current is not None and known and not self._is_current(row)

    def _staleness(self, tunings: Sequence[Tuning], rows: Sequence[Measurement]) -> list[str]:
        found = [name for tuning in tunings for name in self._stale(tuning)]
        found += ["source" for row in rows if self._edited(row)]
        return found and [name for name in ("driver", "triton", "torch", "source", "gpu") if name in found]
