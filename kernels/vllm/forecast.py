"""What a token is expected to gain, by one database. It counts the kernels that the plug-in may replace, each alone."""

from collections.abc import Iterable, Iterator
from typing import Any

from . import attention, gating, int4, races, sampling
from .server import Part

BATCHES = 1, 8, 32


def token_times(parts: Iterable[Part]) -> Iterator[tuple[int, float, float]]:
    """For each batch, the microseconds of a greedy step in vLLM and with the plug-in."""
    known = [part for part in parts if part.op and part.kind != sampling.KIND]
    for batch in BATCHES:
        theirs = saved = 0.0
        for part in known:
            assert part.op and part.rival
            if race := races.race(part.op, _at(part, batch), part.rival):
                theirs += 0 if part.kind == gating.KIND else race.theirs  # its product has been counted
                is_ours = not part.reason and batch <= part.rows and (race.is_won or part.kind == int4.KIND)
                saved += race.theirs - race.ours if is_ours else 0
        if theirs:
            yield batch, theirs, theirs - saved


def _at(part: Part, batch: int) -> dict[str, Any]:
    assert part.shape
    if part.kind == attention.KIND:
        return part.shape | {"B": batch, "S": min(attention.SHORT, part.shape["S"])}
    return part.shape | {"M": batch}
