"""The sequences that a fast kernel gets wrong, and that only the device can tell from the others.

Hopper's kernel sees keys of zeros where a sequence has a gap in its pages. PyTorch's, which has no pages, leaves out
queries beyond those announced, and the tokens after the last sequence; and where a query sees no key, its log-sum-exp
has the wrong sign. All of these are rare, so this last launch mostly only looks.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Plan

from .prefill import attend_to_tile
from .ragged import EXTENTS, OPERANDS, UNBOUNDED, Ragged, cache_strides, clear_rows, extent
from .scores import seen_until

_BLOCK = tl.constexpr(16)  # queries and keys of a tile: the least, which fits on any GPU
_PAGES = tl.constexpr(1024)  # that are looked at together


@triton.jit
def _has_gap(row: tl.tensor, skipped: tl.tensor, used: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """Whether any entry from `skipped` up to `used` in this row of the table is no page's number."""
    gaps = tl.zeros((_PAGES,), tl.int32)
    for first in range(skipped, used, _PAGES):
        places = first + tl.arange(0, _PAGES)
        numbers = tl.load(row + places, places < used, 0)
        gaps |= ((numbers < 0) | (numbers >= pages)).to(tl.int32)
    return tl.max(gaps) > 0


@triton.jit(do_not_specialize=[*EXTENTS, *OPERANDS, "longest"])
def attend_to_leftovers(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    tops: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    q_strides: tl.tensor,
    k_strides: tl.tensor,
    v_strides: tl.tensor,
    scale_strides: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    S: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    longest: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    table_row: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    ALIGN: tl.constexpr,
    SAME: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """The programs of one sequence share its tiles, if it needs that.

    The lengths and the table are final before the wait: the kernel before this one has waited for them.
    """
    k_strides, v_strides = cache_strides(k_strides, v_strides, ALIGN, SAME)
    batch, heads = tl.program_id(0).to(tl.int64), kv_heads * group
    top, count, start, end = extent(tl.program_id(0), tops, offsets, lengths, starts, (B, T, S, left), PAGE)
    if PAGE:
        is_wrong = _has_gap(table + batch * table_row, start // PAGE, tl.cdiv(end, PAGE), pages)
    else:
        out = out.to(q.dtype)  # the plan does not know what PyTorch returns
        is_wrong = (count > longest) | (seen_until(end - count, end, right) <= start)
    tiles = tl.where(is_wrong, tl.cdiv(count, _BLOCK), 0)
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
    if PAGE == 0:
        last = extent(B - 1, tops, None, None, None, (B, T, S, left), PAGE)
        worker, workers = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), B * tl.num_programs(1)
        for head in range(tl.where(last[0] + last[1] + worker < T, heads, 0)):
            clear_rows(out, lse, last[0] + last[1] + worker, workers, (head, heads, tl.arange(0, BLOCK_D), T), D)
    for job in range(tl.program_id(1), tiles * heads, tl.num_programs(1)):
        row = job // heads * _BLOCK
        attend_to_tile(
            (batch, top + row, count - row, start, end),
            job % heads,
            (q, k, v, table, sinks, k_scale, v_scale, out, lse),
            (q_strides, k_strides, v_strides, scale_strides),
            (T, left, right, kv_heads, group, pages, table_row),
            scale,
            cap,
            D,
            BLOCK_D,
            _BLOCK,
            _BLOCK,
            WINDOW,
            PAGE,
            SM90,
        )


def launch(plan: Plan, call: Ragged, out: Tensor, lse: Tensor, longest: int = 0) -> None:
    """After the kernels that it corrects. It has about one program for each SM."""
    plan.launch(
        attend_to_leftovers,
        (call.batch, max(1, (plan.target.sm_count or 1) // call.batch)),
        **call.operands(out, lse),
        **call.hints(),
        **call.extents(plan),
        longest=longest,
        WINDOW=call.left < UNBOUNDED,
        num_warps=4,
        num_stages=1,
    )
