"""The tiles of queries that packed sequences have, listed on the device with the longest first.

A tile's rows are pairs of a token and one of `group` heads. An entry has its sequence, its first token, how many
queries its sequence has from there on, the first key and the one after the last, and how many heads of its first token
belong to the tile before. An entry with no queries is idle.

A tile that would keep one SM for longer than the others need for all the rest may be cut by keys into *pieces*. Each is
an entry, which ends with its number and their count.
"""

from math import ceil
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Plan

from ..primitives import prefetch
from ..tensors import cdiv
from .ragged import EXTENTS, Ragged, extent
from .scores import seen_from, seen_until

BLOCK, SORTED = 64, 4096  # tiles that a program places, and that are put in order together
ENTRY = tl.constexpr(8)  # numbers from one entry to the next
MAX_COUNT = 2**22
PIECE = tl.constexpr(512)  # keys. A tile of no more is never cut
LEEWAY = (
    1.15  # a piece's keys over an SM's fair part. At 1, equal tiles would make a few more pieces than there are SMs
)
_UNIT = tl.constexpr(64)  # keys, in which costs are counted


@triton.jit
def _mark(tops: tl.tensor, b: tl.tensor, T: tl.tensor, group: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """A place in the list from which there is room for a sequence's tiles. It takes no sum over those before."""
    return tl.minimum(tl.maximum(tl.load(tops + b), 0), T).to(tl.int32) * group // BLOCK_M + b


@triton.jit
def _entries(places: tl.tensor, batch: tl.tensor, BLOCK_M: tl.constexpr, PAGE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """First their costs, which are -1 for idle ones."""
    tops, offsets, lengths, starts, sizes, right, few, group = batch
    B, T, _, left = sizes
    b, span = tl.zeros_like(places), tl.where(few == 0, B + 1, B)
    while span > 1:
        higher = b + span // 2
        b, span = tl.where(_mark(tops, higher, T, group, BLOCK_M) <= places, higher, b), span - span // 2
    row = (places - _mark(tops, b, T, group, BLOCK_M)) * BLOCK_M
    is_padding, b = b == B, tl.minimum(b, B - 1)
    top, count, start, end = extent(b, tops, offsets, lengths, starts, sizes, PAGE)
    top, count = tl.where(is_padding, top + count, top), tl.where(is_padding, T - top - count, count)
    start, end = tl.where(is_padding, 0, start), tl.where(is_padding, -1, end)
    token = row // group
    rest = tl.where((count > few) & (row >= 0) & (token < count), count - token, 0)
    seen = seen_until(end - rest + BLOCK_M // group, end, right) - seen_from(end - rest, start, left)
    cost = tl.where(rest > 0, tl.minimum(tl.maximum(seen, 0) // _UNIT, 2**18), -1)
    return cost, b, top + token, rest, start, end, row - token * group


@triton.jit(do_not_specialize=[*EXTENTS, "right", "few", "group"])
def list_tiles(
    tops: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    S: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    few: tl.tensor,
    group: tl.tensor,
    spread: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    SORTED: tl.constexpr,
    PAGE: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """An entry's place is the number of those that take longer. Each program works all of those out for itself.

    A piece has at most the keys of all tiles over `spread`. With 0, no tile is cut.
    """
    own, every = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.num_programs(0) * BLOCK
    batch = (tops, offsets, lengths, starts, (B, T, S, left), right, few, group)
    first, run = tl.program_id(0) * BLOCK // SORTED * SORTED, tl.arange(0, 4 * BLOCK)
    if SM90:
        for_sequence = tl.minimum(run * 32, B - 1)  # one in each line of memory
        prefetch(tops + for_sequence)
        if lengths is not None:
            prefetch(lengths + for_sequence)
        gdc_wait()
        gdc_launch_dependents()
    entries, most = _entries(own, batch, BLOCK_M, PAGE), 2**18
    if spread > 0:
        total = 0
        for others in range(0, every, 4 * BLOCK):
            total += tl.sum(tl.maximum(_entries(others + run, batch, BLOCK_M, PAGE)[0], 0))
        most = tl.maximum(tl.minimum(total / spread, 2**18).to(tl.int32) + 1, PIECE // _UNIT)
    rank, places, busy = entries[0] * SORTED - own % SORTED, tl.zeros_like(own) + first, first
    for others in range(first, tl.minimum(first + SORTED, every), 4 * BLOCK):
        costs = _entries(others + run, batch, BLOCK_M, PAGE)[0]
        ranks, sizes = costs * SORTED - (others + run) % SORTED, tl.maximum(tl.cdiv(costs, most), 1)
        places += tl.sum(tl.where(rank[:, None] < ranks[None, :], sizes[None, :], 0), 1)
        busy += tl.sum(tl.where(costs >= 0, sizes, 0))
    pieces = tl.maximum(tl.cdiv(entries[0], most), 1)
    for piece in range(tl.max(pieces)):
        entry = listed + (places + piece) * ENTRY
        for field in tl.static_range(6):
            tl.store(entry + field, entries[field + 1], piece < pieces)
        tl.store(entry + 6, piece, piece < pieces)
        tl.store(entry + 7, pieces, piece < pieces)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(counts, busy)
        tl.store(counts + 1, 0)


class Tiles(NamedTuple):
    """`counts` has the number of entries that have to be looked at, and a zero from which programs may claim them."""

    entries: Tensor
    counts: Tensor
    most: int  # entries that there may be
    cut: int  # and how many of those may be pieces. They come first


def listed(plan: Plan, call: Ragged, rows: int, few: int, *, group: int = 1, may_cut: bool = False) -> Tiles:
    """Tiles of so many `rows`, of the sequences that have more than `few` queries.

    With 0 for that, the tokens that follow the last sequence count as one, whose keys end at -1.
    """
    most = len(call.q) * group // rows + call.batch + 1
    programs, heads = cdiv(most, BLOCK), call.q.shape[1] // group
    spread = (plan.target.sm_count or 1) / heads / LEEWAY if may_cut and most <= SORTED else 0.0
    entries = plan.empty(((programs * BLOCK + ceil(spread)) * ENTRY.value + 4,), torch.int32)
    named = {"right": call.right, "few": few, "group": group, "spread": spread, "BLOCK_M": rows}
    named |= {"listed": entries, "counts": entries[-4:], "BLOCK": BLOCK, "SORTED": SORTED}
    plan.launch(list_tiles, (programs,), **named, **call.extents(plan), num_warps=8)
    return Tiles(entries, entries[-4:], most + ceil(spread), 2 * ceil(spread))
