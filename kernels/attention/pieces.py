"""Merging the results of the tiles that `tile_list` has cut into pieces.

The piece at place p of the list leaves its rows for head h in slot p * heads + h: as finished results, each with its
log-sum-exp. The first piece has the sinks.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Plan

from .call import padded
from .online import FLOOR, LOG2_E, inverse, weigh
from .ragged import Ragged
from .scores import log_of
from .tile_list import ENTRY, Tiles

LANES = 4  # programs for each piece
_AT_ONCE = tl.constexpr(8)  # rows, and pieces of each


@triton.jit(do_not_specialize=["T", "kv_heads", "group", "BLOCK_M"])
def merge_pieces(
    listed: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    logs: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    T: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    BLOCK_M: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The programs of a tile's pieces divide its rows, so each reads about as much.

    The list is final before the wait: the kernel before this one has waited for it.
    """
    place, head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    entry, is_listed = listed + place * ENTRY, place < tl.load(counts, volatile=True)
    token, rest = tl.load(entry + 1, is_listed, 0, volatile=True), tl.load(entry + 2, is_listed, 0, volatile=True)
    skipped, piece = tl.load(entry + 5, is_listed, 0, volatile=True), tl.load(entry + 6, is_listed, 0, volatile=True)
    pieces = tl.load(entry + 7, is_listed, 1, volatile=True)
    count = tl.where(pieces > 1, tl.minimum(rest * group - skipped, BLOCK_M), 0)
    dims, run, lanes = tl.arange(0, BLOCK_D), tl.arange(0, _AT_ONCE), tl.num_programs(1)
    gdc_launch_dependents()
    if (count > 0) | (tl.program_id(0) == 0):  # the others leave at once, and make room
        gdc_wait()
    for row in range((piece * lanes + tl.program_id(1)) * _AT_ONCE, count, pieces * lanes * _AT_ONCE):
        rows = row + run
        tokens, heads = (token + (skipped + rows) // group).to(tl.int64), head * group + (skipped + rows) % group
        peak, total = tl.full((_AT_ONCE,), FLOOR, tl.float32), tl.zeros((_AT_ONCE,), tl.float32)
        values = tl.zeros((_AT_ONCE, BLOCK_D), tl.float32)
        for first in range(0, pieces, _AT_ONCE):
            spots = ((place - piece + first + run) * kv_heads + head)[None, :] * BLOCK_M + rows[:, None]
            there = (rows < count)[:, None] & (first + run < pieces)[None, :]
            theirs = tl.load(parts + spots[:, :, None] * D + dims, there[:, :, None] & (dims < D), 0.0)
            weights, shrink, peak, total = weigh(tl.load(logs + spots, there, float("-inf")), LOG2_E, peak, total)
            values = values * shrink[:, None] + tl.sum(weights[:, :, None] * theirs.to(tl.float32), 1)
        result = (values * inverse(total)[:, None]).to(out.dtype.element_ty)
        tl.store(
            out + (tokens * kv_heads * group + heads)[:, None] * D + dims, result, (rows < count)[:, None] & (dims < D)
        )
        tl.store(lse + heads.to(tl.int64) * T + tokens, log_of(peak, total, True), rows < count)


def merge(plan: Plan, call: Ragged, tiles: Tiles, parts: Tensor, logs: Tensor, out: Tensor, lse: Tensor) -> None:
    """`parts` is [slots, rows, D]."""
    (tokens, heads, size), kv_heads = call.q.shape, call.k.shape[1]
    plan.launch(
        merge_pieces,
        (len(parts), LANES),
        *(tiles.entries, tiles.counts, parts, logs, out, lse),
        T=tokens,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        BLOCK_M=parts.shape[1],
        D=size,
        BLOCK_D=padded(size),
        num_warps=4,
        num_stages=1,
        launch_pdl=True,
    )
