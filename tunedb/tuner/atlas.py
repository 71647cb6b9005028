"""What is known of problems like one that is about to be searched: on any GPU and stack, imported, or from this job."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from heapq import nsmallest
from math import dist, inf, log
from typing import NamedTuple

from ..database import Database
from ..lookup import staleness
from ..lookup.ranking import standings
from ..records import Candidate, OpSpec, Problem, Target, Tuning
from .forecast import Neighbour

NEIGHBOURS = 4
TRAIT, OTHER_GPU, OTHER_STACK = 0.5, 0.6, 0.1  # what each difference adds to the distance, in which e times a size is 1


class _Known(NamedTuple):
    place: list[float]
    traits: frozenset[object]
    target: Target
    times: Callable[[], Mapping[Candidate, float]]


class Atlas:
    def __init__(self, database: Database, specs: Mapping[str, OpSpec]) -> None:
        self._specs = specs
        self._known: dict[str, dict[object, _Known]] = defaultdict(dict)
        for op in specs:
            for tuning in sorted(database._tunings(op), key=lambda tuning: tuning.run.age):
                self._put(tuning.problem, tuning.target, cache(partial(_times, tuning)))

    def learn(self, problem: Problem, target: Target, times: Mapping[Candidate, float]) -> None:
        self._put(problem, target, lambda: times)

    def neighbours(self, problem: Problem, target: Target) -> list[Neighbour]:
        place, traits = self._place(problem), frozenset(problem.traits)

        @cache
        def apart(other: Target) -> float:
            return 0 if other == target else OTHER_STACK if staleness.same_gpu(other, target) else OTHER_GPU

        def distance(known: _Known) -> float:
            return dist(known.place, place) + TRAIT * len(known.traits ^ traits) + apart(known.target)

        alike = (known for known in self._known[problem.op].values() if known.target.device == target.device)
        return [Neighbour(distance(known), known.times()) for known in nsmallest(NEIGHBOURS, alike, key=distance)]

    def _put(self, problem: Problem, target: Target, times: Callable[[], Mapping[Candidate, float]]) -> None:
        self._known[problem.op][problem, target] = _Known(
            self._place(problem), frozenset(problem.traits), target, times
        )

    def _place(self, problem: Problem) -> list[float]:
        """Sizes far below the smallest tile all behave alike."""
        backends = self._specs[problem.op].backends.values()
        return [
            log(size + min((b.smallest[name] for b in backends if name in b.smallest), default=0))
            for name, size in problem.sizes
        ]


def _times(tuning: Tuning) -> dict[Candidate, float]:
    """Some imported files name a winner and give no time."""
    table = standings(tuning)
    return dict.fromkeys((m.candidate for m in table.failed), inf) | (
        table.times or {m.candidate: 1.0 for m in table.ranked[:1]}
    )
