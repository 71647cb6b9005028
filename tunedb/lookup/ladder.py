"""The ladder: every candidate that could serve a problem, best match first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from math import log
from typing import NamedTuple

from ..records import Candidate, Choice, Match, OpSpec, Override, Problem, Target, Tuning
from . import staleness
from .buckets import bucket_of
from .ranking import standings


class Offer(NamedTuple):
    """A choice, and the tunings behind it."""

    candidate: Candidate
    match: Match
    stale: Sequence[str] = ()
    time_us: float | None = None
    basis: Sequence[Tuning] = ()

    @property
    def choice(self) -> Choice:
        return Choice(self.candidate.backend, self.candidate.config, self.match, list(self.stale), self.time_us)


def separation(a: Problem, b: Problem) -> float:
    return sum(abs(log(x / y)) for (_, x), (_, y) in zip(a.sizes, b.sizes, strict=True))


class Ladder:
    """The tunings of one op and one set of traits, as seen from one target.

    `sources` holds each back end's present fingerprint, where the op's code is at hand.
    """

    def __init__(
        self,
        spec: OpSpec,
        target: Target,
        tunings: Iterable[Tuning],
        overrides: Sequence[Override] = (),
        sources: Mapping[str, str] | None = None,
    ) -> None:
        self._spec, self._target, self._sources = spec, target, sources or {}
        self._overrides = overrides
        self.standings = cache(standings)
        usable = [t for t in tunings if staleness.same_gpu(t.target, target) or staleness.can_lend(t.target, target)]
        usable.sort(key=lambda t: t.run.age, reverse=True)
        distance = cache(lambda measured: staleness.distance(measured, target))
        usable.sort(key=lambda t: (distance(t.target), t.layer))
        self._by_bucket: dict[tuple[int, ...], list[Tuning]] = defaultdict(list)
        for tuning in usable:
            self._by_bucket[bucket_of(spec, tuning.problem)].append(tuning)
        self._points = [t for t in usable if staleness.same_gpu(t.target, target)] or usable

    def offers(self, problem: Problem) -> Iterator[Offer]:
        """The caller takes the first offer that it can launch. The last is the op's default."""
        overrides = [override for override in self._overrides if override.applies(problem, self._target)]
        pins = [Offer(override.candidate, "pinned") for override in overrides if override.kind == "pin"]
        seen: set[Candidate] = set()
        for offer in chain(pins, self._measured(problem)):
            if offer.candidate not in seen:
                seen.add(offer.candidate)
                if not any(override.bans(offer.candidate, problem, self._target) for override in overrides):
                    yield offer
        if default := self._spec.defaults.get(self._target.device):
            yield Offer(default, "default")

    def _measured(self, problem: Problem) -> Iterator[Offer]:
        in_bucket = self._by_bucket.get(bucket_of(self._spec, problem), [])
        for tuning in sorted(in_bucket, key=lambda t: self._closeness(t, problem)):
            yield from self._ranked(tuning, "exact" if tuning.problem == problem else "bucket")
        if self._points:
            nearest = min(self._points, key=lambda t: (separation(t.problem, problem), t.problem.sizes))
            yield from self._ranked(nearest, "nearest")

    def _closeness(self, tuning: Tuning, problem: Problem) -> tuple[object, ...]:
        ranked = self.standings(tuning).ranked
        edited = not ranked or self._sources.get(ranked[0].candidate.backend, ranked[0].source) != ranked[0].source
        lent = not staleness.same_gpu(tuning.target, self._target)
        return lent, separation(tuning.problem, problem), tuning.problem.sizes, edited

    def _ranked(self, tuning: Tuning, match: Match) -> Iterator[Offer]:
        stale = staleness.stale(tuning.target, self._target)
        room = self._target.shared_memory
        for row in self.standings(tuning).ranked:
            if room is None or (row.shared_bytes or 0) <= room:
                edited = self._sources.get(row.candidate.backend, row.source) != row.source
                time_us = row.time_us if match == "exact" and "gpu" not in stale else None
                yield Offer(row.candidate, match, [*stale, "source"] if edited else stale, time_us, (tuning,))
