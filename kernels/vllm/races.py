"""Whether an op beat vLLM's own kernel, by the databases. `rivals/` has those kernels as back ends to be timed."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tunedb

RIVAL = "vllm"  # the name of such a back end, where an op has only one
DOUBT = 1.03  # our time is taken to be so much longer on a problem that was not tuned itself
UNTIMED, SLOWER = "vLLM's kernel has not been timed on this GPU", "vLLM's kernel is faster"

_path: Path | None = None


class Race(NamedTuple):
    """In microseconds, on the nearest problem where both were timed."""

    theirs: float
    ours: float

    @property
    def is_won(self) -> bool:
        return self.ours < self.theirs


def race(op: str, shape: Mapping[str, Any], rival: str = RIVAL) -> Race | None:
    return _race(op, tuple(shape.items()), rival)


def wins(op: str, shape: Mapping[str, Any]) -> bool:
    found = race(op, shape)
    return found is not None and found.is_won


def reason_to_leave(op: str, shapes: list[dict[str, Any]]) -> str | None:
    """None if it wins on any of them."""
    found = [each for shape in shapes if (each := race(op, shape))]
    if not found:
        return UNTIMED
    return None if any(each.is_won for each in found) else SLOWER


@cache
def _race(op: str, shape: tuple[tuple[str, Any], ...], rival: str) -> Race | None:
    found = _database().compare(op, dict(shape), rival)
    if found is None:
        return None
    return Race(found.backend_us, found.best_us if found.is_own else found.best_us * DOUBT)


@cache
def _database() -> tunedb.Database:
    return tunedb.Database(_path)


def read_afresh(path: Path | None = None) -> None:
    """From that file alone, or by default from all that serve."""
    global _path
    _path = path
    _race.cache_clear()
    _database.cache_clear()
