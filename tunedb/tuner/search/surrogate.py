"""Guessing how fast each candidate of a problem is, from the few that were timed, here and on like problems.

The log of a candidate's time is a Gaussian process: configs that differ in few knobs, by small factors, take alike
times, and so does one config on problems that are close. The constants were fitted to exhaustive tunings of the
matrix products.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import exp, log, log2
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from ...core.records import Candidate

SLOW = 0.5  # a log slowdown past this only says "slow"
USUAL, SPREAD, NOISE = 0.15, 0.15, 0.02  # of the log slowdown of a candidate about which nothing is known
KNOBS, FAMILY = 6.0, 0.3  # doublings of a knob over which likeness falls by e; and the least within one back end
REACH = 2.0  # the same for the distance between problems
KEPT = 64  # of a neighbour's candidates: its best half of this, and a spread of the rest

Array = NDArray[np.float64]


class Neighbour(NamedTuple):
    """What was measured on a like problem. A failure takes infinitely long."""

    distance: float
    times: Mapping[Candidate, float]


@lru_cache(maxsize=65536)
def _knobs(candidate: Candidate) -> dict[str, float]:
    """Coordinates: a positive number counts by its doublings, and any other value is an axis of its own."""
    numbers = {name: value for name, value in candidate.config.items() if type(value) in (int, float) and value > 0}
    others = {f"{name}={value}": 0.5 for name, value in candidate.config.items() if name not in numbers}
    return {name: log2(value) for name, value in numbers.items()} | others


@lru_cache(maxsize=64)
def _likeness(candidates: tuple[Candidate, ...]) -> Array:
    gaps = np.zeros((len(candidates),) * 2)
    for name in {name for candidate in candidates for name in _knobs(candidate)}:
        axis = np.array([_knobs(candidate).get(name, 0.0) for candidate in candidates])
        gaps += np.minimum(abs(axis[:, None] - axis), KNOBS)
    backends = np.array([candidate.backend for candidate in candidates])
    return np.where(backends[:, None] == backends, SPREAD**2 * (FAMILY + (1 - FAMILY) * np.exp(-gaps / KNOBS)), 0)


class Surrogate:
    def __init__(self, candidates: Sequence[Candidate], neighbours: Sequence[Neighbour]) -> None:
        self._candidates, self._places = candidates, {c: place for place, c in enumerate(candidates)}
        self._best = np.inf
        likeness = _likeness(tuple(candidates))
        self._mean, self._covariance = np.full(len(candidates), USUAL), likeness
        seen = [(number, *row) for number, neighbour in enumerate(neighbours) for row in self._rows(neighbour)]
        if seen:
            numbers, places, slowdowns = map(np.array, zip(*seen, strict=True))
            ties = np.array([exp(-neighbour.distance / REACH) for neighbour in neighbours])[numbers]
            among = np.where(numbers[:, None] == numbers, 1, np.outer(ties, ties)) * likeness[np.ix_(places, places)]
            across = likeness[places] * ties[:, None]
            weights = np.linalg.solve(among + NOISE**2 * np.eye(len(seen)), across).T
            self._mean, self._covariance = self._mean + weights @ (slowdowns - USUAL), likeness - weights @ across
        self._covariance = self._covariance + 100  # the neighbours say nothing of this problem's own scale

    def observe(self, candidate: Candidate, time_us: float) -> None:
        self._best = min(self._best, log(time_us))
        if (value := min(log(time_us), self._best + SLOW)) < np.inf:
            column = self._covariance[place := self._places[candidate]].copy()
            gain = column / (column[place] + NOISE**2)
            self._mean += gain * (value - self._mean[place])
            self._covariance -= np.outer(gain, column)

    def assume(self, candidate: Candidate) -> None:
        """As if it had been timed, and had taken just as long as expected."""
        self.observe(candidate, exp(self._mean[self._places[candidate]]))

    def ranked(self) -> list[Candidate]:
        """By what timing each is expected to gain over the best so far: it is likely fast, or little is known of it."""
        deviation = np.sqrt(np.maximum(self._covariance.diagonal(), 0)) + 1e-6
        best = self._best if self._best < np.inf else self._mean.min()
        gains = deviation * np.logaddexp(0, 1.7 * (best - self._mean) / deviation)  # a logistic curve for the normal
        return [self._candidates[place] for place in np.argsort(-gains, kind="stable").tolist()]

    def _rows(self, neighbour: Neighbour) -> list[tuple[int, float]]:
        best = min(neighbour.times.values(), default=np.inf)
        known = sorted((time, c) for c, time in neighbour.times.items() if c in self._places and best < np.inf)
        rest = sorted(known[KEPT // 2 :], key=lambda row: crc32(row[1].config_json.encode()))
        return [(self._places[c], min(log(time / best), SLOW)) for time, c in known[: KEPT // 2] + rest[: KEPT // 2]]
