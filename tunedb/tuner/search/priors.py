"""What is known of problems like one that is about to be searched: on any GPU and stack, imported, or from this job."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from heapq import nsmallest
from math import dist, inf, log
from typing import NamedTuple

from ...core import registry
from ...core.records import Candidate, Config, OpSpec, Problem, Target, Tuning
from ...lookup import staleness
from ...lookup.borrowing import trait_difference
from ...lookup.buckets import separation, sizes_of
from ...lookup.catalog import Catalog
from ...lookup.interpolation import timings_of
from ...lookup.ranking import standings
from ...predict.timings import Difference, Neighbour, Timings
from .surrogate import FAILED

NEIGHBOURS, SUGGESTIONS = 8, 8
TRAIT, OTHER_GPU, OTHER_STACK = 0.5, 0.6, 0.1  # what each difference adds to the distance, in which e times a size is 1


class _Known(NamedTuple):
    problem: Problem
    target: Target
    place: list[float]
    traits: frozenset[object]
    timings: Callable[[], Timings]


class Priors:
    def __init__(self, catalog: Catalog, specs: Mapping[str, OpSpec]) -> None:
        self._specs = specs
        self._known: dict[str, dict[object, _Known]] = defaultdict(dict)
        for op, spec in specs.items():
            for tuning in sorted(catalog.tunings(op), key=lambda tuning: tuning.run.age):
                if not tuning.is_bottom:
                    self._put(tuning.problem, tuning.target, cache(partial(_stored, spec, tuning)))

    def learn(self, problem: Problem, target: Target, times: Mapping[Candidate, float]) -> None:
        """A failure takes infinitely long, and at least one candidate passed."""
        failed = log(min(times.values())) + FAILED
        logs = {candidate: log(time) if time < inf else failed for candidate, time in times.items()}
        self._put(problem, target, cache(partial(Timings.of, self._specs[problem.op], logs, {})))

    def neighbours(self, problem: Problem, target: Target) -> list[Neighbour]:
        place, traits = self._place(problem), frozenset(problem.traits)

        @cache
        def apart(other: Target) -> float:
            return 0 if other == target else OTHER_STACK if staleness.same_gpu(other, target) else OTHER_GPU

        def distance(known: _Known) -> float:
            return dist(known.place, place) + TRAIT * len(known.traits ^ traits) + apart(known.target)

        alike = (known for known in self._known[problem.op].values() if known.target.device == target.device)
        found = []
        for known in nsmallest(NEIGHBOURS, alike, key=distance):
            difference = trait_difference(self._specs[problem.op], known.problem.traits, problem.traits)
            difference = difference or Difference(other_variant=len(known.traits ^ traits))
            difference = difference._replace(other_gpu=not staleness.same_gpu(known.target, target))
            if known.timings().kernels or known.timings().libraries:
                found.append(Neighbour(sizes_of(known.problem), known.target, difference, known.timings()))
        return found

    def _put(self, problem: Problem, target: Target, timings: Callable[[], Timings]) -> None:
        known = _Known(problem, target, self._place(problem), frozenset(problem.traits), timings)
        self._known[problem.op][problem, target] = known

    def _place(self, problem: Problem) -> list[float]:
        """Sizes far below the smallest tile all behave alike."""
        backends = self._specs[problem.op].backends.values()
        return [
            log(size + min((b.smallest[name] for b in backends if name in b.smallest), default=0))
            for name, size in problem.sizes
        ]


def _stored(spec: OpSpec, tuning: Tuning) -> Timings:
    return timings_of(spec, standings(tuning))


def suggestions(problem: Problem, tunings_of: Callable[[str], Sequence[Tuning]]) -> list[Config]:
    """The winners of another op with knobs of the same names, on the problems most like this one.

    A package announces, under its op's name, a function from a problem to that other op and its sizes.
    """
    if (point := registry.entry_points("priors").get(problem.op)) is None:
        return []
    op, sizes = point.load()(problem)

    def unlike(tuning: Tuning) -> tuple[float, str]:
        return separation(tuning.sizes, tuple(sizes[name] for name in tuning.origin.spec.sizes)), str(tuning.problem)

    plain = [t for t in tunings_of(op) if not t.origin.traits and t.origin.spec.sizes.keys() == sizes.keys()]
    nearest = sorted(plain, key=unlike)[:SUGGESTIONS]
    return [m.candidate.config for tuning in nearest for m in standings(tuning, finalists_only=True).ranked[:1]]
