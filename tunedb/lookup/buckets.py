"""Buckets: the range of a size that one tuned point stands for."""

from bisect import bisect_left
from math import log

from ..core.records import Buckets, OpSpec, Problem
from ..predict.timings import Sizes, fixed_tile

SMALL_TILE, LARGE_TILE = 16, 128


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
    if buckets == "exact":
        return range(size, size + 1)
    edges = [] if isinstance(buckets, str) else buckets
    place = bisect_left(edges, size)
    below = edges[place - 1] if place else 0
    if place == len(edges):
        below = max(below, highest // 2)
    return range(below + 1, highest + 1)


def stretch(spec: OpSpec, name: str, size: int) -> range:
    """The sizes of its bucket that tiles cut alike. They share a prediction, so that a warm-up can make them all."""
    sizes = span(spec.sizes[name], size)
    tiles = [SMALL_TILE if name in backend.tiles else fixed_tile(backend, name) for backend in spec.backends.values()]
    if not any(tiles):
        return sizes
    octave = 1 << (size - 1).bit_length()
    suited = max(min(octave // 32, LARGE_TILE), octave // 64)  # the smallest tile that suits so many rows
    tile = max(min(filter(None, tiles)), suited)
    below = (size - 1) // tile * tile
    return range(max(sizes.start, below + 1), min(sizes.stop, below + tile + 1))


def stand_ins(spec: OpSpec, sizes: Sizes) -> Sizes:
    """What the model is asked about. A size that fills its stretch stands for itself, and the middle for the rest."""
    found = []
    for (name, buckets), size in zip(spec.sizes.items(), sizes, strict=True):
        alike = [size] if buckets == "exact" else stretch(spec, name, size)
        found.append(size if size == alike[-1] else (alike[0] + alike[-1]) // 2)
    return tuple(found)


def sizes_of(problem: Problem) -> Sizes:
    return tuple([size for _, size in problem.sizes])


def separation(a: Sizes, b: Sizes) -> float:
    return sum(abs(log(x / y)) for x, y in zip(a, b, strict=True))
