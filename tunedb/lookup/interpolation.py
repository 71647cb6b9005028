"""Putting a problem that was not measured to the model: whose rows it is shown, and which candidates it weighs."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import chain, islice, zip_longest

from ..core.records import Candidate, OpSpec, Target, Tuning
from ..predict.features import Features
from ..predict.model import Model
from ..predict.neighbours import SHORTLIST, Neighbourhood
from ..predict.timings import Difference, Neighbour, Sizes, Timings
from .borrowing import Consulted
from .ranking import Standings, slowdowns

CONSULTED, PROPOSING = 16, 10  # the nearest problems whose rows count; and those of them that put candidates forward


def timings_of(spec: OpSpec, table: Standings) -> Timings:
    shared_bytes = {row.candidate: row.shared_bytes for row in table.ranked if row.shared_bytes is not None}
    return Timings.of(spec, slowdowns(table), shared_bytes)


class Interpolator:
    def __init__(
        self, spec: OpSpec, target: Target, consulted: Consulted, standings: Callable[[Tuning], Standings]
    ) -> None:
        self._spec, self._target, self._consulted = spec, target, consulted
        self._features = Features(spec, [tuning.sizes for tuning in consulted.differences])
        self.timings = cache(lambda tuning: timings_of(spec, standings(tuning)))
        self._around = cache(self._around_of)

    def model(self, tunings: Sequence[Tuning]) -> Model:
        differences = self._consulted.differences
        neighbours = [Neighbour(t.sizes, t.target, differences[t], self.timings(t)) for t in tunings]
        entrants: dict[Candidate, None] = {}
        for place, neighbour in enumerate(neighbours):
            entrants |= dict.fromkeys(islice(neighbour.timings.libraries, SHORTLIST))
            if place < PROPOSING:
                entrants |= dict.fromkeys(islice(neighbour.timings.kernels, SHORTLIST))
        return Model(self._features, neighbours, [*entrants])

    def neighbours(self, sizes: Sizes, without: Sizes | None) -> list[Tuning]:
        """By turns, the nearest that differ least from this problem, and the nearest of the rest."""
        # With a default to fall back on, only problems whose loads are as wide have a say.
        groups = self._around(self._features.loads(sizes) if self._target.device in self._spec.defaults else None)
        turns = chain(*zip_longest(*(around.nearest(sizes, CONSULTED, without) for around in groups)))
        return [tuning for tuning in islice(filter(None, turns), CONSULTED) if any(self.timings(tuning))]

    def _around_of(self, loads: tuple[int, ...] | None) -> list[Neighbourhood]:
        return [
            Neighbourhood(self._spec, [t for t in points if loads is None or self._features.loads(t.sizes) == loads])
            for points in (self._consulted.closest, self._consulted.wider)
        ]
