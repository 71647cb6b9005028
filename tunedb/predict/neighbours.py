"""Which tuned problems are near which."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..core.records import OpSpec, Tuning
from .timings import Sizes

Array = NDArray[np.float64]

OUTPUT_AXIS = 1.2  # the size of the whole output is an axis too, since it sets the number of programs
# So is each fixed size's divisibility, which sets the width of loads. This gives it by the size's remainder of 16.
MISALIGNED = (0, 5, 4, 5, 3, 5, 4, 5, 2, 5, 4, 5, 3, 5, 4, 5)
CHOICE = 3  # neighbours are picked from so many times their number
ALIKE = 0.1  # the squared distance within which two of them say much the same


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

    def places(self, problems: Sequence[Sizes]) -> Array:
        """A column for each problem, in coordinates where distance means difference."""
        sizes = np.array(problems, dtype=float).reshape(len(problems), len(self.floors))
        logs = np.log(sizes + self.floors)
        alignments = np.array(MISALIGNED)[sizes.take(self.fixed, axis=1).astype(int) % 16]
        return np.concatenate([logs.T, [OUTPUT_AXIS * logs @ self.in_output], alignments.T])


class Neighbourhood:
    def __init__(self, spec: OpSpec, points: Sequence[Tuning]) -> None:
        self._points = sorted(points, key=attrgetter("sizes"))
        problems = [tuning.sizes for tuning in self._points]
        self._axes = Axes.of(spec, problems)
        self._places = np.ascontiguousarray(self._axes.places(problems))

    def nearest(self, sizes: Sizes, count: int, without: Sizes | None = None) -> list[Tuning]:
        numbers, _ = self._closest(sizes, count, without)
        return [self._points[number] for number in numbers]

    def around(self, sizes: Sizes, count: int, without: Sizes | None = None) -> list[Tuning]:
        """Near ones that are unlike each other. Many buckets of one weight would tell little more than one of them."""
        numbers, distances = self._closest(sizes, CHOICE * count, without)
        places = self._places.take(numbers, axis=1)  # indexing would lay them out by columns, which is slower
        likeness = np.exp(-((places[:, :, None] - places[:, None]) ** 2).sum(0) / ALIKE)
        repeats = np.tril(likeness, -1).sum(1)  # of nearer ones. Each counts as a unit of distance
        order = (distances + repeats).round(9).argsort(kind="stable")
        return [self._points[number] for number in numbers[order[:count]].tolist()]

    def _closest(self, sizes: Sizes, count: int, without: Sizes | None) -> tuple[NDArray[np.intp], Array]:
        """Their numbers and their squared distances, nearest first."""
        if not self._points:
            return np.arange(0), np.zeros(0)
        # Rounded, so that the last bits, which follow the processor, decide no tie.
        gaps = self._places - self._axes.places([sizes])
        distances = np.einsum("ij,ij->j", gaps, gaps).round(9)
        last = min(count, len(distances) - 1)
        close = np.flatnonzero(distances <= np.partition(distances, last)[last])
        close = close[distances[close].argsort(kind="stable")]
        if without:
            close = close[[self._points[number].sizes != without for number in close]]
        numbers = close[:count]
        return numbers, distances[numbers]

    def regions(self, most: int) -> Iterator[list[Tuning]]:
        """The points in groups of at most so many, each the result of halving along the longest axis."""
        groups = [np.arange(len(self._points))]
        while groups:
            group = groups.pop()
            if len(group) <= most:
                yield [self._points[number] for number in group]
            else:
                places = self._places[:, group].round(9)
                along = places[np.ptp(places, axis=1).argmax()]
                groups += np.split(group[along.argsort(kind="stable")], [len(group) // 2])
