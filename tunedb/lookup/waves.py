"""Tiles that suit one size of a bucket may leave their last wave nearly empty at another. A vendor would switch."""

from functools import lru_cache
from math import log, prod

from ..core.records import Candidate, OpSpec, Target
from .neighbours import Sizes

FEW_ROWS = 256  # up to here a product waits for memory, so an idle tile costs little
SHARE = 0.8  # of the waste that shows in the time over the vendor's, in sweeps of `linear` with several waves
NEGLIGIBLE = 0.04


class Waves:
    def __init__(self, spec: OpSpec, target: Target) -> None:
        self._spec, self._sms, self._places = spec, target.sm_count, {name: at for at, name in enumerate(spec.sizes)}
        self._rows = [self._places[name] for name in rows_of(spec)] if self._sms else []
        self.tiling = lru_cache(maxsize=1024)(self._tiling)

    def may_matter(self, sizes: Sizes) -> bool:
        return any(sizes[place] > FEW_ROWS for place in self._rows)

    def slowdown(self, candidate: Candidate, sizes: Sizes, known: Sizes) -> float:
        """The log of what it loses to an untiled rival at `sizes`, beyond what it does at the `known` ones."""
        if not self.tiling(candidate)[0]:
            return 0.0
        (waves, waste), (_, usual) = self._waste(candidate, sizes), self._waste(candidate, known)
        return loss if waves > 1 and (loss := SHARE * (waste - usual)) > NEGLIGIBLE else 0.0

    def _tiling(self, candidate: Candidate) -> tuple[dict[int, int], int]:
        """The tile of each size, by its place; and the programs that share a tile."""
        if not (backend := self._spec.backends.get(candidate.backend)):
            return {}, 1
        knobs = {knob: value for knob, value in candidate.config.items() if type(value) is int and value > 0}
        tiles = {self._places[name]: knobs[knob] for name, knob in backend.tiles.items() if knob in knobs}
        return tiles, prod(knobs.get(knob, 1) for knob in backend.splits.values())

    def _waste(self, candidate: Candidate, sizes: Sizes) -> tuple[int, float]:
        """Its waves, and the log of their count for each value of the output."""
        tiles, shares = self.tiling(candidate)
        waves = -(-shares * prod(-(-sizes[place] // tile) for place, tile in tiles.items()) // (self._sms or 1))
        return waves, log(waves) - sum(log(sizes[place]) for place in tiles)


def rows_of(spec: OpSpec) -> list[str]:
    """The sizes that vary within a bucket, and that a back end cuts into tiles."""
    tiled = {name for backend in spec.backends.values() for name in backend.tiles}
    return [name for name, buckets in spec.sizes.items() if buckets != "exact" and name in tiled]
