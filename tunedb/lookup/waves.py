"""Tiles that suit one size of a bucket may leave their last wave nearly empty at another. A vendor would switch."""

from functools import lru_cache, partial
from math import log, prod

from ..core.records import Candidate, OpSpec, Target
from .features import divisions_of
from .neighbours import Sizes

FEW_ROWS = 256  # up to here a product waits for memory, so an idle tile costs little
SHARE = 0.8  # of the waste that shows in the time over the vendor's, in sweeps of `linear` with several waves
NEGLIGIBLE = 0.04


class Waves:
    def __init__(self, spec: OpSpec, target: Target) -> None:
        self._sms, self._divisions = target.sm_count, lru_cache(maxsize=1024)(partial(divisions_of, spec))
        self._rows = [[*spec.sizes].index(name) for name in rows_of(spec)] if self._sms else []

    def is_tiled(self, candidate: Candidate) -> bool:
        return any(division.parallel for division in self._divisions(candidate))

    def may_matter(self, sizes: Sizes) -> bool:
        return any(sizes[place] > FEW_ROWS for place in self._rows)

    def slowdown(self, candidate: Candidate, sizes: Sizes, known: Sizes) -> float:
        """The log of what it loses to an untiled rival at `sizes`, beyond what it does at the `known` ones."""
        if not self.is_tiled(candidate):
            return 0.0
        (waves, waste), (_, usual) = self._waste(candidate, sizes), self._waste(candidate, known)
        return loss if waves > 1 and (loss := SHARE * (waste - usual)) > NEGLIGIBLE else 0.0

    def _waste(self, candidate: Candidate, sizes: Sizes) -> tuple[int, float]:
        """Its waves, and the log of their count for each value of the output."""
        divisions = self._divisions(candidate)
        programs = prod(d.split * (-(-sizes[d.place] // d.tile) if d.parallel else 1) for d in divisions)
        waves = -(-programs // (self._sms or 1))
        return waves, log(waves) - sum(log(sizes[d.place]) for d in divisions if d.parallel)


def rows_of(spec: OpSpec) -> list[str]:
    """The sizes that vary within a bucket, and that a back end cuts into tiles."""
    tiled = {name for backend in spec.backends.values() for name in backend.tiles}
    return [name for name, buckets in spec.sizes.items() if buckets != "exact" and name in tiled]
