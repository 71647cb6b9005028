"""What the ladder gives."""

from collections.abc import Sequence
from typing import NamedTuple

from ..core.records import Candidate, Choice, Gain, Match, Tuning

MISSES = ("nearest", "default")


class Offer(NamedTuple):
    """A choice, and the tunings behind it."""

    candidate: Candidate
    match: Match
    stale: Sequence[str] = ()
    time_us: float | None = None
    basis: Sequence[Tuning] = ()
    gain: Gain | None = None
    needs_code: bool = False  # no row shows that it takes such problems, so only the op's constraint can tell

    @property
    def choice(self) -> Choice:
        return Choice(self.candidate.backend, self.candidate.config, self.match, list(self.stale), self.time_us)
