"""PyTorch's own kernel for packed sequences. It trusts its numbers, so a launch before it brings them into range."""

from math import e, log2
from operator import getitem

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from tunedb import Plan

from .. import adapter
from ..tensors import cdiv
from . import leftovers
from .ragged import EXTENTS, UNBOUNDED, Ragged, extent

BLOCK = 256  # sequences of a program


@triton.jit(do_not_specialize=[*EXTENTS, "row"])
def list_extents(
    tops: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    listed: tl.tensor,
    row: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    S: tl.tensor,
    left: tl.tensor,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """Three rows: the sequences' first queries and then the end of the last; their first keys; their counts of keys."""
    b = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if SM90:
        gdc_wait()
    top, count, start, end = extent(tl.minimum(b, B - 1), tops, offsets, lengths, starts, (B, T, S, left), PAGE)
    tl.store(listed + b, tl.where(b < B, top, top + count), b <= B)
    tl.store(listed + row + b, tl.where(b < B, start, end), b <= B)
    tl.store(listed + 2 * row + b, end - start, b < B)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, listed: Tensor, longest: int, **options: float | None
) -> tuple[Tensor, ...]:
    """It would drop a side of the window that is wider than the most keys, so those are never underrated."""
    most_keys = max(len(k), len(q))
    named = {"seqused_k": listed[2, :-1], **options}
    out, lse, *_ = adapter.packed_attention(
        q, k, v, listed[0], listed[1], longest, most_keys, 0.0, False, False, **named
    )
    return out.contiguous(), lse


def build(plan: Plan, call: Ragged, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """k and v are the call's, as [tokens, Hkv, D]. What the kernel gets wrong is then redone."""
    listed, longest = plan.empty((3, call.batch + 1), torch.int32), min(plan.problem["L"], max(len(call.q), 2))
    grid = (cdiv(call.batch + 1, BLOCK),)
    plan.launch(list_extents, grid, listed=listed, row=call.batch + 1, BLOCK=BLOCK, **call.extents(plan))
    left, right = (None if side == UNBOUNDED else side for side in (call.left, call.right))
    options = {"scale": call.scale / log2(e), "window_size_left": left, "window_size_right": right}
    both = plan.call(_attend, call.q, k, v, listed, longest, **options)
    out, lse = plan.call(getitem, both, 0), plan.call(getitem, both, 1)
    leftovers.launch(plan, call, out, lse, longest)
    return out, lse
