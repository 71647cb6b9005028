"""Buckets: the range of a size that one tuned point stands for."""

from bisect import bisect_left
from functools import partial

from ..core.records import Buckets, OpSpec, Problem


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
