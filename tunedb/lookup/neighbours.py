"""Which tuned problems are near which."""

from collections.abc import Iterator, Sequence
from heapq import heapify, heappop
from itertools import compress, repeat
from math import dist, gcd, log
from operator import attrgetter
from typing import NamedTuple, Self

from ..core.records import OpSpec, Problem, Tuning

NEIGHBOURS = 6  # those that count as next door
SHORTLIST = 8  # a problem's best candidates, which it puts forward for its neighbours
OUTPUT_AXIS = 1.2  # the size of the whole output is an axis too, since it sets the number of programs
MISALIGNED = {16: 0, 8: 2, 4: 3, 2: 4, 1: 5}  # so is each fixed size's divisibility, which sets the width of loads

Sizes = tuple[int, ...]


class Axes(NamedTuple):
    """What each size is like, by its place."""

    floors: list[int]  # sizes far below the smallest tile all behave alike
    in_output: list[bool]
    fixed: list[int]  # the places of those whose divisibility matters. One that is tuned down to 1 or 2 counts rows

    @classmethod
    def of(cls, spec: OpSpec, problems: Sequence[Sizes]) -> Self:
        backends = spec.backends.values()
        exact = [place for place, buckets in enumerate(spec.sizes.values()) if buckets == "exact"]
        return cls(
            [2 * min((b.smallest[name] for b in backends if name in b.smallest), default=0) for name in spec.sizes],
            [any(name in backend.tiles for backend in backends) for name in spec.sizes],
            [place for place in exact if all(sizes[place] > 2 for sizes in problems)],
        )

    def places(self, problems: Sequence[Sizes]) -> list[tuple[float, ...]]:
        """Coordinates in which distance means difference. Worked out an axis at a time, which is quicker for many."""
        sizes = list(zip(*problems, strict=True)) or [()] * len(self.floors)
        logs = [[log(size + floor) for size in axis] for axis, floor in zip(sizes, self.floors, strict=True)]
        output = [OUTPUT_AXIS * sum(parts) for parts in zip(*compress(logs, self.in_output), strict=True)]
        alignments = [[MISALIGNED[gcd(size, 16)] for size in sizes[place]] for place in self.fixed]
        return list(zip(*logs, output or [0.0] * len(problems), *alignments, strict=True))


class Neighbourhood:
    def __init__(self, spec: OpSpec, points: Sequence[Tuning]) -> None:
        self.points = sorted(points, key=attrgetter("sizes"))
        self._axes = Axes.of(spec, sizes := [tuning.sizes for tuning in self.points])
        self._places = self._axes.places(sizes)

    def nearest(self, sizes: Sizes, count: int, without: Sizes | None = None) -> Iterator[tuple[float, Tuning]]:
        distances = list(map(dist, self._places, repeat(self._axes.places([sizes])[0])))
        heap, index, last = distances.copy(), -1, -1.0
        heapify(heap)  # of bare floats, which is several times quicker than `nsmallest` with a key
        while heap and count:
            distance = heappop(heap)
            index, last = distances.index(distance, index + 1 if distance == last else 0), distance
            if self.points[index].sizes != without:
                count -= 1
                yield distance, self.points[index]

    def regions(self, most: int) -> Iterator[list[Tuning]]:
        """The points in groups of at most so many, each the result of halving along the longest axis."""
        groups = [list(zip(self._places, self.points, strict=True))]
        while groups:
            if len(group := groups.pop()) <= most:
                yield [tuning for _, tuning in group]
            else:
                spans = [max(axis) - min(axis) for axis in zip(*(place for place, _ in group), strict=True)]
                longest = spans.index(max(spans))
                along = [place[longest] for place, _ in group]
                group = [group[number] for number in sorted(range(len(group)), key=along.__getitem__)]
                groups += group[: len(group) // 2], group[len(group) // 2 :]


def sizes_of(problem: Problem) -> Sizes:
    return tuple([size for _, size in problem.sizes])
