"""Predicting the best candidate for a problem that was not measured.

Each of the nearest tuned problems says how much slower than its best every candidate was. That slowdown is corrected
for the candidate's waste here and there (padding, and idle SMs in the last wave), and averaged by closeness. A
candidate that is nearly best all around therefore beats one that won once by luck.

A prediction is made for the top of a bucket, and holds for all of it. Serving a new sequence length is then cheap, and
a range of lengths reaches few binaries. The constants were fitted to measured sweeps; see docs/benchmarks.md.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from heapq import heapify, heappop
from itertools import compress, repeat
from math import dist, gcd, log
from operator import attrgetter
from typing import NamedTuple

from ..core.records import BackendSpec, Candidate, OpSpec, Problem, Tuning
from .ranking import Standings, slowdowns

NEIGHBOURS = 6
SHORTLIST = 8  # the candidates that each neighbour puts forward
THOROUGH, MAX_NEIGHBOURS = 16, 18  # a search that timed fewer candidates counts as that share of a neighbour
SLOW = 0.15  # a log slowdown past this only says "slow": one bad neighbour must not outvote several good ones
UNMEASURED = 0.1  # a neighbour that lacks a candidate says "slow" too, with this share of its weight
PADDING, LAST_WAVE, IDLE = 0.15, 0.05, 0.1  # how much of each kind of waste shows in the time, at least
MAX_STRENGTH = 5.0  # and how many times that, where the neighbours prove it
OUTPUT_AXIS = 1.2  # the size of the whole output is an axis too, since it sets the number of programs
MISALIGNED = {16: 0, 8: 2, 4: 3, 2: 4, 1: 5}  # so is each fixed size's divisibility, which sets the width of loads

Sizes = tuple[int, ...]


class Division(NamedTuple):
    """How a candidate divides the size at `place`: into tiles, or else into steps that `split` programs share."""

    place: int
    tile: int
    split: int
    parallel: bool


class Prediction(NamedTuple):
    ranked: list[Candidate]
    neighbours: list[Tuning]  # nearest first


class _Neighbour(NamedTuple):
    """Tilings are given by their number in `Interpolator._tilings`; 0 is none."""

    rows: dict[Candidate, tuple[float, float]]  # the log slowdown, and the waste
    shortlist: dict[Candidate, int]
    leaders: list[int]
    leaders_waste: float
    failed: list[Candidate]


class Interpolator:
    """`points` holds one tuning for each problem, all with the same traits."""

    def __init__(
        self, spec: OpSpec, sm_count: int | None, points: Sequence[Tuning], standings: Callable[[Tuning], Standings]
    ) -> None:
        self._spec, self._sm_count, self._standings = spec, sm_count, standings
        backends = spec.backends.values()
        # Sizes far below the smallest tile all behave alike.
        self._floors = [2 * min((b.smallest[n] for b in backends if n in b.smallest), default=0) for n in spec.sizes]
        self._in_output = [any(name in backend.tiles for backend in backends) for name in spec.sizes]
        self._points = sorted(points, key=attrgetter("sizes"))
        # A size that is tuned down to 1 or 2 counts rows, whose divisibility does not matter.
        exact = [place for place, buckets in enumerate(spec.sizes.values()) if buckets == "exact"]
        self._fixed = [place for place in exact if all(tuning.sizes[place] > 2 for tuning in points)]
        self._places = self._places_of([tuning.sizes for tuning in self._points])
        self._tilings: list[tuple[Division, ...]] = [()]
        self._contrast = lru_cache(maxsize=16384)(self._contrast_of)
        self._tiling, self._neighbour = cache(self._tiling_of), cache(self._neighbour_of)

    def nearest(self, sizes: Sizes, count: int, without: Sizes | None = None) -> Iterator[tuple[float, Tuning]]:
        distances = list(map(dist, self._places, repeat(self._places_of([sizes])[0])))
        heap, index, last = distances.copy(), -1, -1.0
        heapify(heap)  # of bare floats, which is several times quicker than `nsmallest` with a key
        while heap and count:
            distance = heappop(heap)
            index, last = distances.index(distance, index + 1 if distance == last else 0), distance
            if self._points[index].sizes != without:
                count -= 1
                yield distance, self._points[index]

    def regions(self, most: int) -> Iterator[list[Tuning]]:
        """The points in groups of at most so many, each the result of halving along the longest axis."""
        groups = [list(zip(self._places, self._points, strict=True))]
        while groups:
            if len(group := groups.pop()) <= most:
                yield [tuning for _, tuning in group]
            else:
                spans = [max(axis) - min(axis) for axis in zip(*(place for place, _ in group), strict=True)]
                longest = spans.index(max(spans))
                along = [place[longest] for place, _ in group]
                group = [group[number] for number in sorted(range(len(group)), key=along.__getitem__)]
                groups += group[: len(group) // 2], group[len(group) // 2 :]

    def predict(self, sizes: Sizes, without: Sizes | None = None) -> Prediction:
        found = [*self._enough(self.nearest(sizes, MAX_NEIGHBOURS, without))]
        neighbours = [self._neighbour(tuning) for _, tuning in found]
        entrants: dict[Candidate, int] = {}
        for neighbour in neighbours:
            entrants |= neighbour.shortlist
        waste = {tiling: self._waste(tiling, sizes) for tiling in set(entrants.values())}

        strength = self._strength([tuning for _, tuning in found])
        votes, slow = [], SLOW * strength
        for (distance, _), neighbour in zip(found, neighbours, strict=True):
            # Waste that all the leaders share is taken to hit the untiled back ends, such as the vendor's, equally.
            common = sum(map(waste.__getitem__, neighbour.leaders)) - neighbour.leaders_waste
            weight = (distance + 0.2) ** -3
            votes.append((neighbour.rows.get, weight, common / max(len(neighbour.leaders), 1)))
            for candidate in neighbour.failed:
                entrants.pop(candidate, None)

        scores = []
        for candidate, tiling in entrants.items():
            total, weights, here = 0.0, 0.0, waste[tiling]
            for row_of, weight, common in votes:
                if row := row_of(candidate):
                    slowdown, there = row
                    extra = strength * (here - there - common) if tiling else 0.0
                    total += weight * (slowdown + extra if slowdown <= slow else slow + extra if extra > 0 else slow)
                    weights += weight
                else:
                    total, weights = total + UNMEASURED * weight * slow, weights + UNMEASURED * weight
            scores.append((total / weights, candidate))
        scores.sort()
        return Prediction([candidate for _, candidate in scores], [tuning for _, tuning in found])

    def _enough(self, nearest: Iterator[tuple[float, Tuning]]) -> Iterator[tuple[float, Tuning]]:
        """A short search tries only what suits its own sizes, so several of them must not crowd out a full one."""
        counted = 0
        for distance, tuning in nearest:
            yield distance, tuning
            counted += THOROUGH if tuning.exhaustive else min(THOROUGH, len(self._standings(tuning).ranked))
            if counted >= NEIGHBOURS * THOROUGH:
                return

    def _strength(self, neighbours: Sequence[Tuning]) -> float:
        """How strongly waste shows in this op's times around here: little if memory limits it, more if not.

        It is the slope of slowdown on waste between the neighbours, trusted as far as it explains their differences.
        """
        contrasts = [self._contrast(neighbours[0], other) for other in neighbours[1:]]
        xx, xy, yy = map(sum, zip((1e-3, 1e-3, 1e-3), *contrasts, strict=True))
        return float(min(MAX_STRENGTH, 1 + max(xy / xx - 1, 0) * (xy * xy / (xx * yy)) ** 3))

    def _contrast_of(self, one: Tuning, other: Tuning) -> tuple[float, float, float]:
        """Sums of squares and products of the differences in waste (x) and in slowdown (y) of their best candidates."""
        a, b = self._neighbour(one), self._neighbour(other)
        count = x = y = xx = xy = yy = 0.0
        for candidate, tiling in (a.shortlist | b.shortlist).items():
            if tiling and (here := a.rows.get(candidate)) and (there := b.rows.get(candidate)):
                dy, dx = here[0] - there[0], here[1] - there[1]
                count, x, y, xx, xy, yy = count + 1, x + dx, y + dy, xx + dx * dx, xy + dx * dy, yy + dy * dy
        return (xx - x * x / count, xy - x * y / count, yy - y * y / count) if count > 2 else (0.0, 0.0, 0.0)

    def _places_of(self, problems: Sequence[Sizes]) -> list[tuple[float, ...]]:
        """Coordinates in which distance means difference. Worked out an axis at a time, which is quicker for many."""
        sizes = list(zip(*problems, strict=True)) or [()] * len(self._floors)
        logs = [[log(size + floor) for size in axis] for axis, floor in zip(sizes, self._floors, strict=True)]
        output = [OUTPUT_AXIS * sum(parts) for parts in zip(*compress(logs, self._in_output), strict=True)]
        alignments = [[MISALIGNED[gcd(size, 16)] for size in sizes[place]] for place in self._fixed]
        return list(zip(*logs, output or [0.0] * len(problems), *alignments, strict=True))

    def _neighbour_of(self, tuning: Tuning) -> _Neighbour:
        table, sizes = self._standings(tuning), tuning.sizes
        waste = cache(lambda tiling: self._waste(tiling, sizes))
        rows = {c: (slowdown, waste(self._tiling(c))) for c, slowdown in slowdowns(table).items()}
        shortlist = {m.candidate: self._tiling(m.candidate) for m in table.ranked[:SHORTLIST]}
        leaders = [*filter(None, shortlist.values())]
        return _Neighbour(rows, shortlist, leaders, sum(map(waste, leaders)), [m.candidate for m in table.failed])

    def _tiling_of(self, candidate: Candidate) -> int:
        backend, config = self._spec.backends.get(candidate.backend, BackendSpec()), candidate.config

        def knob(name: str | None) -> int:
            value = config.get(name or "")
            return value if type(value) is int and 0 < value < 2**62 else 0

        tiling = tuple(
            Division(place, tile, knob(backend.splits.get(name)) or 1, name in backend.tiles)
            for place, name in enumerate(self._spec.sizes)
            if (tile := knob(backend.tiles.get(name) or backend.steps.get(name)))
        )
        if tiling not in self._tilings:
            self._tilings.append(tiling)
        return self._tilings.index(tiling)

    def _waste(self, tiling: int, sizes: Sizes) -> float:
        """The log of how much longer than ideal this tiling takes."""
        programs, padded, sms = 1, 1.0, self._sm_count
        for place, tile, split, parallel in self._tilings[tiling]:
            size = sizes[place]
            count = -(-size // (tile * split)) * split
            padded *= count * tile / size
            programs *= count if parallel else split
        if not (sms and tiling):
            return PADDING * log(padded)
        waves = -(-programs // sms)
        return PADDING * log(padded) + (IDLE if waves == 1 else LAST_WAVE) * log(waves * sms / programs)


def sizes_of(problem: Problem) -> Sizes:
    return tuple([size for _, size in problem.sizes])
