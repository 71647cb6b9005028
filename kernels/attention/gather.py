"""Copying blocks of keys from a cache into a ring in shared memory, by four warps of one of Hopper's kernels.

Each thread copies 16 bytes at a time from an address of its own, so a page may have any size, and what no key fills is
zeros. A thread's keys are neighbours. A *run* of them that lies in one page shares one entry of the table.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from ..warp_groups import barrier, next_slot, reinterpret
from .ragged import look_up, place

THREADS = gl.constexpr(128)
UNIT = gl.constexpr(8)  # values of 16 bits that a thread copies at once

copy_tile = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # Triton 3.9 renamed it


@gluon.constexpr_function
def spread(rows: int, columns: int) -> Any:
    """Eight threads take a line of shared memory, and each has so many `rows` in a row."""
    return gl.BlockedLayout([rows, columns], [4, 8], [4, 1], [1, 0])


@gluon.constexpr_function
def longest_run(keys: int, page: int) -> int:
    """In blocks of so many keys, which begin at multiples of it."""
    return min(keys // 16, page & -page or keys)


@gluon.jit
def in_units(base: gl.tensor, strides: gl.tensor) -> tuple[gl.tensor, ...]:
    """A tensor with its first three strides in units. fp8 is taken in pairs."""
    COUNT: gl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    words = base if COUNT == UNIT else base.to(gl.pointer_type(gl.int16))
    return words, (strides[0] // COUNT, strides[1] // COUNT, strides[2] // COUNT)


@gluon.jit
def _runs(first: gl.tensor, KEYS: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    return first + gl.arange(0, KEYS // RUN, gl.SliceLayout(1, spread(KEYS // 16 // RUN, RUN))) * RUN


@gluon.jit
def look_up_block(
    paging: gl.tensor,
    batch: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    KEYS: gl.constexpr,
    PAGE: gl.constexpr,
    RUN: gl.constexpr,
) -> gl.tensor:
    """For `find_block`. Called a step ahead of that, it holds up no warp."""
    table, table_row, _ = paging
    return look_up(table, batch.to(gl.int64) * table_row if PAGE else batch, _runs(first, KEYS, RUN), end, PAGE)


@gluon.jit
def find_block(
    paging: gl.tensor,
    numbers: gl.tensor,
    first: gl.tensor,
    seen: gl.tensor,
    KEYS: gl.constexpr,
    PAGE: gl.constexpr,
    RUN: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """For each run of a block: its indices in the cache, and a bit for each of its keys that is `seen`."""
    keys = _runs(first, KEYS, RUN)
    outer, inner, there = place(numbers, keys, seen[1], paging[2], PAGE)
    skipped = gl.minimum(gl.maximum(seen[0] - keys, 0), RUN)
    count = gl.where(there, gl.minimum(seen[1] - keys, RUN), 0)
    return outer.to(gl.int32), inner.to(gl.int32), ((1 << count) - 1) >> skipped << skipped


@gluon.jit
def runs_in(cache: gl.tensor, head: gl.tensor, block: gl.tensor) -> tuple[gl.tensor, ...]:
    """Where each run begins, in units, and its bits."""
    strides = cache[1]
    outer, inner, bits = block
    return outer.to(gl.int64) * strides[0] + head.to(gl.int64) * strides[1] + inner.to(gl.int64) * strides[2], bits


@gluon.jit
def _by_key(runs: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, spread(KEYS // 16, UNIT))
    return gl.convert_layout(gl.reshape(runs, [KEYS]), layout, assert_trivial=True)[:, None]


@gluon.jit
def _copy(cache: gl.tensor, runs: gl.tensor, tile: gl.tensor, WORDS: gl.constexpr) -> None:
    base, strides = cache
    places, bits = runs
    KEYS: gl.constexpr = tile.shape[0]
    within = gl.arange(0, KEYS // places.shape[0], gl.SliceLayout(0, places.type.layout.parent))[None, :]
    dims = gl.arange(0, tile.shape[1], gl.SliceLayout(0, spread(KEYS // 16, UNIT)))[None, :]
    rows = _by_key(places[:, None] + within.to(gl.int64) * strides[2], KEYS)
    there = _by_key((bits[:, None] >> within) & 1 != 0, KEYS) & (dims < WORDS)
    copy_tile(tile, base + rows * UNIT + dims, there, ".cg")


@gluon.jit
def feed(
    cache: gl.tensor, runs: gl.tensor, ring: gl.tensor, slot: gl.tensor, phase: gl.tensor, WORDS: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """As it is. Every thread arrives at the slot's barrier."""
    tiles, full, free = ring
    mbarrier.wait(free.index(slot), phase)
    _copy(cache, runs, tiles.index(slot), WORDS)
    async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
    return next_slot(slot, phase, tiles.shape[0])  # type: ignore[no-any-return]


@gluon.jit
def _first_half(tile: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Of a slot, with a byte for each of its values."""
    KEYS: gl.constexpr = tile.shape[0]
    COUNT: gl.constexpr = tile.shape[1] * 8 // dtype.primitive_bitwidth
    return reinterpret(tile, dtype, [2 * KEYS, COUNT], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])).slice(0, KEYS)


@gluon.jit
def widen_last(ring: gl.tensor, slot: gl.tensor, LATER: gl.constexpr) -> None:
    """The slot before this one, in place, once all copies but so many LATER ones have come. One thread arrives."""
    tiles, full, _ = ring
    last = gl.where(slot == 0, tiles.shape[0], slot) - 1
    across: gl.constexpr = min(16, tiles.shape[2] // 8)
    async_copy.wait_group(LATER)
    barrier()
    narrow = _first_half(tiles.index(last), gl.float8e4nv).load(
        gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])
    )
    barrier()
    tiles.index(last).store(narrow.to(gl.float16))
    fence_async_shared()
    barrier()
    mbarrier.arrive(full.index(last))


@gluon.jit
def feed_widened(
    cache: gl.tensor,
    runs: gl.tensor,
    ring: gl.tensor,
    slot: gl.tensor,
    phase: gl.tensor,
    follows: gl.tensor,
    WORDS: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """From fp8 to float16. While this tile comes, the one that it `follows` is widened."""
    tiles, _, free = ring
    mbarrier.wait(free.index(slot), phase)
    _copy(cache, runs, _first_half(tiles.index(slot), gl.int16), WORDS)
    async_copy.commit_group()
    if follows:
        widen_last(ring, slot, 1)
    return next_slot(slot, phase, tiles.shape[0])  # type: ignore[no-any-return]
