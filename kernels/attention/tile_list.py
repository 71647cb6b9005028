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

BLOCK, CHUNK, SORTED = (
    16,
    512,
    4096,
)  # tiles that a program places, that it works out at once, and that are sorted together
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


@triton.jit
def _before(ranks: tl.tensor, others: tl.tensor, sizes: tl.tensor) -> tl.tensor:
    """For each of the `ranks`, the entries of the `others` that are above it."""
    return tl.sum(tl.where(ranks[:, None] < others[None, :], sizes[None, :], 0), 1)


@triton.jit
def _own(chunk: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's part."""
    PARTS: tl.constexpr = chunk.shape[0] // BLOCK
    is_own = tl.arange(0, PARTS)[:, None] == tl.program_id(0) % PARTS
    return tl.sum(tl.where(is_own, tl.reshape(chunk, (PARTS, BLOCK)), 0), 0)


@triton.jit
def _tally(total: tl.tensor, longest: tl.tensor, more: tl.tensor, another: tl.tensor) -> tuple[tl.tensor, ...]:
    return total + more, tl.maximum(longest, another)


@triton.jit(do_not_specialize=[*EXTENTS, "right", "few", "group", "sms"])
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
    sms: tl.tensor,
    spread: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    SORTED: tl.constexpr,
    PAGE: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """An entry's place is the number of those that take longer. Each program works all of those out for itself.

    It does so a CHUNK at a time, and most batches have only one. A piece has at most the keys of all tiles over
    `spread`. With 0, no tile is cut.
    """
    batch = (tops, offsets, lengths, starts, (B, T, S, left), right, few, group)
    mine, first = tl.program_id(0) * BLOCK // CHUNK * CHUNK, tl.program_id(0) * BLOCK // SORTED * SORTED
    run, last = tl.arange(0, CHUNK), tl.minimum(first + SORTED, tl.num_programs(0) * BLOCK)
    if SM90:
        prefetch(tops + tl.minimum(run * 32, B))
        if lengths is not None:
            prefetch(lengths + tl.minimum(run * 32, B - 1))
        gdc_wait()
        gdc_launch_dependents()
    entries = _entries(mine + run, batch, BLOCK_M, PAGE)
    costs, most = entries[0], 2**18
    if spread > 0:
        summed = tl.maximum(costs, 0)
        for chunk in range(first, last, CHUNK):
            if chunk != mine:
                summed += tl.maximum(_entries(chunk + run, batch, BLOCK_M, PAGE)[0], 0)
        most = tl.maximum(tl.minimum(tl.sum(summed) / spread, 2**18).to(tl.int32) + 1, PIECE // _UNIT)
    ranks, pieces = costs * SORTED - (mine + run) % SORTED, tl.maximum(tl.cdiv(costs, most), 1)
    own = _own(ranks, BLOCK)
    places = first + _before(own, ranks, pieces)
    busy, totals, longest = tl.where(costs >= 0, pieces, 0), tl.maximum(costs, 0), costs
    for chunk in range(first, last, CHUNK):
        if chunk != mine:
            theirs = _entries(chunk + run, batch, BLOCK_M, PAGE)[0]
            sizes = tl.maximum(tl.cdiv(theirs, most), 1)
            places += _before(own, theirs * SORTED - (chunk + run) % SORTED, sizes)
            busy += tl.where(theirs >= 0, sizes, 0)
            totals, longest = totals + tl.maximum(theirs, 0), tl.maximum(longest, theirs)
    spots = tl.reshape(tl.broadcast_to(places[None, :], (CHUNK // BLOCK, BLOCK)), (CHUNK,))
    copies = tl.where((mine + run) // BLOCK == tl.program_id(0), pieces, 0)
    for piece in range(tl.max(copies) if spread > 0 else 1):
        entry = listed + (spots + piece) * ENTRY
        for field in tl.static_range(6):
            tl.store(entry + field, entries[field + 1], piece < copies)
        tl.store(entry + 6, piece, piece < copies)
        tl.store(entry + 7, pieces, piece < copies)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        total, highest = tl.reduce((totals, longest), 0, _tally)
        tl.store(counts, first + tl.sum(busy))
        tl.store(counts + 1, 0)
        tl.store(counts + 2, tl.where(highest < PIECE // _UNIT, 2**30, tl.cdiv(highest * sms, tl.maximum(total, 1))))


class Tiles(NamedTuple):
    """`counts` has the number of entries that have to be looked at, and a zero from which programs may claim them.

    Then it has the heads that are best swept together. With fewer, more of their keys stay in the L2, but they must
    keep all SMs busy for as long as the longest tile takes. Short tiles share few keys, and then it is all heads.
    """

    entries: Tensor
    counts: Tensor
    most: int  # entries that there may be
    cut: int  # and how many of those may be pieces. They come first


def listed(plan: Plan, call: Ragged, rows: int, few: int, *, group: int = 1, may_cut: bool = False) -> Tiles:
    """Tiles of so many `rows`, of the sequences that have more than `few` queries.

    With 0 for that, the tokens that follow the last sequence count as one, whose keys end at -1.
    """
    most = len(call.q) * group // rows + call.batch + 1
    programs, heads, sms = cdiv(most, BLOCK), call.q.shape[1] // group, plan.target.sm_count or 1
    spread = sms / heads / LEEWAY if may_cut and most <= SORTED else 0.0
    entries = plan.empty(((programs * BLOCK + ceil(spread)) * ENTRY.value + 4,), torch.int32)
    named = {"right": call.right, "few": few, "group": group, "sms": sms, "spread": spread, "BLOCK_M": rows}
    named |= {"BLOCK": BLOCK, "CHUNK": CHUNK, "SORTED": SORTED}
    plan.launch(
        list_tiles, (programs,), listed=entries, counts=entries[-4:], **named, **call.extents(plan), num_warps=16
    )
    return Tiles(entries, entries[-4:], most + ceil(spread), 2 * ceil(spread))
