"""Buckets: the range of a size that one tuned point stands for."""

from bisect import bisect_left
from functools import partial

from ..core.records import Buckets, OpSpec, Problem

SMALL_TILE, LARGE_TILE = 16, 64  # the least that is worth using up to `FEW_ROWS`, and beyond them
FEW_ROWS, MOST_TILED = 256, 1 << 14  # past the second there are so many tiles that one more changes little


def top(buckets: Buckets, size: int) -> int:
    """The largest size in the same bucket. Past the last listed edge, buckets end at powers of two."""
    if buckets == "exact":
        return size
    if not isinstance(buckets, str) and (place := bisect_left(buckets, size)) < len(buckets):
        return buckets[place]
    return 1 << (size - 1).bit_length()


def bucket_of(spec: OpSpec, problem: Problem) -> tuple[int, ...]:
    return tuple([top(spec.sizes[name], size) for name, size in problem.sizes])


def cover(buckets: Buckets, low: int, high: int, limit: int) -> list[int]:
    """The largest size of each bucket that `low..high` reaches; stops after `limit` + 1 of them."""
    sizes: list[int] = []
    while low <= high and len(sizes) <= limit:
        sizes.append(min(top(buckets, low), high))
        low = sizes[-1] + 1
    return sizes


def span(buckets: Buckets, size: int) -> range:
    """Every size in the same bucket."""
    highest = top(buckets, size)
    return range(bisect_left(range(1, size + 1), highest, key=partial(top, buckets)) + 1, highest + 1)


def stand_ins(spec: OpSpec, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes that a prediction for these is asked about."""
    return tuple([_stand_in(spec, name, size) for name, size in zip(spec.sizes, sizes, strict=True)])


def _stand_in(spec: OpSpec, name: str, size: int) -> int:
    """The last size of a stretch stands for itself, and its middle for the others. So it has the same tiles."""
    sizes = stretch(spec, name, size)
    return size if size == sizes[-1] else sizes[(len(sizes) - 1) // 2]


def stretch(spec: OpSpec, name: str, size: int) -> range:
    """The sizes of its bucket that tiles cut alike. Few predictions serve a whole range, so a warm-up can make all."""
    sizes = span(spec.sizes[name], size)
    if size > MOST_TILED or not any(name in backend.tiles for backend in spec.backends.values()):
        return sizes
    tile = SMALL_TILE if size <= FEW_ROWS else LARGE_TILE
    below = (size - 1) // tile * tile
    return range(max(sizes.start, below + 1), min(sizes.stop, below + tile + 1))
