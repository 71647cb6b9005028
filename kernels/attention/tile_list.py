"""The tiles of queries that packed sequences have, listed on the device with the longest first.

An entry has its sequence, its first token, how many queries its sequence has from there on, and the first key and the
one after the last. An entry with no queries is idle. After the entries stands the number that have to be looked at.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Plan

from ..tensors import cdiv
from .ragged import EXTENTS, Ragged, extent

BLOCK, SORTED = 64, 4096  # entries that a program places, and that are put in order together
ENTRY = tl.constexpr(8)  # numbers from one entry to the next
MAX_COUNT = 2**22


@triton.jit
def _mark(tops: tl.tensor, b: tl.tensor, T: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """A place in the list from which there is room for a sequence's tiles. It takes no sum over those before."""
    return tl.minimum(tl.maximum(tl.load(tops + b), 0), T).to(tl.int32) // BLOCK_M + b


@triton.jit
def _entries(
    places: tl.tensor,
    where: tl.tensor,
    sizes: tl.tensor,
    right: tl.tensor,
    few: tl.tensor,
    BLOCK_M: tl.constexpr,
    SORTED: tl.constexpr,
    PAGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """First a key to sort by, which no two share and which is negative for an idle one."""
    tops, offsets, lengths, starts = where
    B, T, _, left = sizes
    b, span = tl.zeros_like(places), B
    while span > 1:
        higher = b + span // 2
        b, span = tl.where(_mark(tops, higher, T, BLOCK_M) <= places, higher, b), span - span // 2
    row = (places - _mark(tops, b, T, BLOCK_M)) * BLOCK_M
    top, count, start, end = extent(b, tops, offsets, lengths, starts, sizes, PAGE)
    rest = tl.where((count > few) & (row >= 0) & (row < count), count - row, 0)
    cost = tl.maximum(tl.minimum(end, end - rest + BLOCK_M + right) - tl.maximum(start, end - rest - left), 0) // 64
    key = (tl.where(rest > 0, tl.minimum(cost, 2**18), -1) + 1) * SORTED - 1 - places % SORTED
    return key, b, top + row, rest, start, end


@triton.jit(do_not_specialize=[*EXTENTS, "right", "few"])
def list_tiles(
    tops: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    listed: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    S: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    few: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    SORTED: tl.constexpr,
    PAGE: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """An entry's place is the number of those that take longer. Each program works all of those out for itself."""
    own, every = tl.program_id(0) * BLOCK, tl.num_programs(0) * BLOCK
    where, sizes, first = (tops, offsets, lengths, starts), (B, T, S, left), own // SORTED * SORTED
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
    entries = _entries(own + tl.arange(0, BLOCK), where, sizes, right, few, BLOCK_M, SORTED, PAGE)
    places, busy = tl.zeros_like(entries[0]) + first, first
    for others in range(first, tl.minimum(first + SORTED, every), 4 * BLOCK):
        keys = _entries(others + tl.arange(0, 4 * BLOCK), where, sizes, right, few, BLOCK_M, SORTED, PAGE)[0]
        places += tl.sum((entries[0][:, None] < keys[None, :]).to(tl.int32), 1)
        busy += tl.sum((keys >= 0).to(tl.int32))
    for field in tl.static_range(5):
        tl.store(listed + places * ENTRY + field, entries[field + 1])
    tl.store(listed + every * ENTRY, busy, own + BLOCK == every)


def listed(plan: Plan, call: Ragged, rows: int, few: int) -> tuple[Tensor, int]:
    """Tiles of so many `rows`, of the sequences that have more than `few` queries; and the most that there may be."""
    most = len(call.q) // rows + call.batch
    entries = plan.empty((cdiv(most, BLOCK) * BLOCK * ENTRY.value + 1,), torch.int32)
    named = {"right": call.right, "few": few, "BLOCK_M": rows, "BLOCK": BLOCK, "SORTED": SORTED}
    plan.launch(list_tiles, (cdiv(most, BLOCK),), listed=entries, **named, **call.extents(plan), num_warps=8)
    return entries, most
