"""How good interpolation is. Regret is the chosen candidate's time over the best one's."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from math import ceil, gcd, sqrt
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from ..core.records import Candidate, Problem, Tuning
from ..lookup.buckets import bucket_of, separation, sizes_of, top
from ..lookup.ladder import Ladder
from ..predict.timings import Sizes


class Regrets(NamedTuple):
    """One problem's regret under four ways to choose. None where a way chose nothing that was measured."""

    problem: Problem
    interpolated: float | None
    nearest_winner: float | None
    default: float | None
    vendor: float | None  # its best back end


class Summary(NamedTuple):
    geomean: float
    p95: float
    worst: float


class Judge:
    """Of one ladder's choices. What takes a pass over all of its problems is made once."""

    def __init__(self, ladder: Ladder) -> None:
        self._ladder, self._points = ladder, ladder.consulted.closest
        self._logs = np.log(np.maximum([point.sizes for point in self._points], 1))

    def regrets(self, truth: Tuning) -> Regrets | None:
        """Choose for `truth`'s problem without it. A candidate that it lacks was illegal, and is passed over."""
        ladder, problem = self._ladder, truth.problem
        times, nearest = ladder.standings(truth).times, self._nearest_other(truth.sizes)
        if not nearest or not times:
            return None

        def regret(choices: Iterable[Candidate | None]) -> float | None:
            return next((times[c] / min(times.values()) for c in choices if c in times), None)

        return Regrets(
            problem,
            regret(offer.candidate for offer in ladder.offers(problem, hold_out=True)),
            regret([*(m.candidate for m in ladder.standings(nearest).ranked), truth.default]),
            regret([truth.default]),
            regret(c for c in sorted(times, key=times.__getitem__) if truth.origin.spec.is_vendor(c)),
        )

    def gap_beside(self, problem: Problem, taken: Sequence[Problem]) -> Problem | None:
        """An untuned problem halfway between this one and a neighbour. Where one was hard to predict, so is that."""
        spec = self._ladder.spec
        suggested = {bucket_of(spec, other) for other in taken}
        for neighbour in self._ladder.next_door(problem, without=sizes_of(problem)):
            sizes = {}
            for (name, ours), theirs in zip(problem.sizes, neighbour.sizes, strict=True):
                step = gcd(ours, theirs, 64)
                sizes[name] = top(spec.sizes[name], round(sqrt(ours * theirs) / step) * step)
            bucket = tuple(sizes.values())
            if bucket not in self._tuned and bucket not in suggested:
                return spec.problem(problem.shape | sizes)
        return None

    @cached_property
    def _tuned(self) -> set[Sizes]:
        return {bucket_of(self._ladder.spec, point.problem) for point in self._ladder.points}

    def _nearest_other(self, sizes: Sizes) -> Tuning | None:
        if not self._points:
            return None
        distances = np.abs(self._logs - np.log(np.maximum(sizes, 1))).sum(1)
        others = np.flatnonzero(distances)
        tied = others[np.isclose(distances[others], distances[others].min(initial=np.inf))]
        points = (self._points[number] for number in tied)
        return min(points, key=lambda point: (separation(point.sizes, sizes), point.sizes), default=None)


def summarise(values: Iterable[float | None]) -> Summary | None:
    ordered = sorted(filter(None, values))
    return Summary(geometric_mean(ordered), ordered[ceil(0.95 * len(ordered)) - 1], ordered[-1]) if ordered else None
