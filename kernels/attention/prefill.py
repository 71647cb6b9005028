"""Flash attention over packed sequences of many queries, through pointers, for any GPU and any cache."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan

from ..primitives import locate, settled
from ..targets import is_sm90, overlapped
from . import tile_list
from .online import FLOOR, inverse, weigh
from .ragged import OPERANDS, UNBOUNDED, Ragged, cache_strides, fetch
from .scores import capped, hide_before, hide_from, log_of, prepared, scale_of, seen_from, seen_until, with_sinks
from .tile_list import ENTRY


@triton.jit
def attend_to_tile(
    tile: tl.tensor,
    head: tl.tensor,
    tensors: tl.tensor,
    strides: tl.tensor,
    sizes: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """Write one head's results for up to BLOCK_M queries. `tile` is as an entry of `tile_list`."""
    batch, top, count, start, end = tile
    q, k, v, table, sinks, k_scale, v_scale, out, lse = tensors
    q_strides, k_strides, v_strides, scale_strides = strides
    T, left, right, kv_heads, group, pages, table_row = sizes
    kv_head = head // group
    rows, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D).to(tl.int64)
    tokens, live = (top + rows).to(tl.int64), (rows < count)[:, None] & (dims < D)[None, :]
    q += head.to(tl.int64) * q_strides[1] + tokens[:, None] * q_strides[0] + dims[None, :] * q_strides[2]
    k_factor = scale_of(k_scale, batch * scale_strides[0] + kv_head * scale_strides[1])
    queries, scales = prepared(tl.load(q, live, 0.0), k.dtype.element_ty, scale, k_factor)
    k, v = k + kv_head.to(tl.int64) * k_strides[1], v + kv_head.to(tl.int64) * v_strides[1]
    caches, outer = (k, v, k_strides, v_strides, pages), batch if table is None else batch * table_row

    own = end - count  # the first query's key
    low, high = seen_from(own, start, left), seen_until(own + BLOCK_M - 1, end, right)
    blocks = tl.cdiv(tl.maximum(high - low, 0), BLOCK_N)
    # Every query sees the blocks from `entered` up to `whole` in full.
    entered = tl.minimum(tl.cdiv(seen_from(own + BLOCK_M - 1, low, left) - low, BLOCK_N), blocks) if WINDOW else 0
    whole = tl.maximum(tl.maximum(seen_until(own, end, right) - low, 0) // BLOCK_N, entered)
    peak, total = tl.full((BLOCK_M,), FLOOR, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    peak, total = with_sinks(sinks, tl.zeros_like(rows) + head, rows < count, peak, total)
    values, keys = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.arange(0, BLOCK_N)
    for edge in tl.static_range(2):
        for step in range(0 if edge else entered, blocks - whole + entered if edge else whole):
            first = low + (tl.where(step < entered, step, step + whole - entered) if edge else step) * BLOCK_N
            k_tile, v_tile, there = fetch(caches, table, outer, first, high, PAGE, BLOCK_N, D, BLOCK_D, edge or PAGE)
            products = tl.dot(queries, k_tile.to(queries.dtype).T, input_precision="ieee")
            scores, factor = capped(products, peak, scales, cap, SM90)
            if PAGE:
                scores = tl.where(there[None, :], scores, float("-inf"))
            if edge:
                scores = hide_from(scores, keys, seen_until(own + rows, end, right) - first)
                if WINDOW:
                    scores = hide_before(scores, keys, seen_from(own + rows, start, left) - first)
            weights, shrink, peak, total = weigh(scores, factor, peak, total)
            values = tl.dot(weights.to(queries.dtype), v_tile.to(queries.dtype), values * shrink[:, None], "ieee")
            if SM90:
                values = settled(values)
    values *= inverse(total)[:, None] * scale_of(v_scale, batch * scale_strides[2] + kv_head * scale_strides[3])
    tl.store(out + (tokens * kv_heads * group + head)[:, None] * D + dims, values.to(out.dtype.element_ty), live)
    tl.store(lse + head.to(tl.int64) * T + tokens, log_of(peak, total, SM90), rows < count)


@triton.jit(do_not_specialize=[*OPERANDS, "T", "left", "tiles", "band"])
def attend_to_listed(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    listed: tl.tensor,
    q_strides: tl.tensor,
    k_strides: tl.tensor,
    v_strides: tl.tensor,
    scale_strides: tl.tensor,
    T: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    table_row: tl.tensor,
    tiles: tl.tensor,
    band: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    ALIGN: tl.constexpr,
    SAME: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A program takes one tile of the list for one head. The grid sweeps the list for `band` heads at a time."""
    k_strides, v_strides = cache_strides(k_strides, v_strides, ALIGN, SAME)
    head, place = locate(tl.program_id(0), kv_heads * group, tiles, band)
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
    entry = listed + place * ENTRY
    batch, top, count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    start, end = tl.load(entry + 3), tl.load(entry + 4)
    if count == 0:
        return
    attend_to_tile(
        (batch, top, count, start, end),
        head,
        (q, k, v, table, sinks, k_scale, v_scale, out, lse),
        (q_strides, k_strides, v_strides, scale_strides),
        (T, left, right, kv_heads, group, pages, table_row),
        scale,
        cap,
        D,
        BLOCK_D,
        BLOCK_M,
        BLOCK_N,
        WINDOW,
        PAGE,
        SM90,
    )


def launch(plan: Plan, config: Config, call: Ragged, out: Tensor, lse: Tensor, few: int) -> None:
    """For the sequences that have more than `few` queries."""
    heads, tiles = call.q.shape[1], tile_list.listed(plan, call, config["BLOCK_M"], few)
    plan.launch(
        attend_to_listed,
        (heads * tiles.most,),
        **call.operands(out, lse),
        **call.hints(),
        **overlapped(is_sm90(plan.target)),
        listed=tiles.entries,
        T=len(call.q),
        left=call.left,
        tiles=tiles.most,
        PAGE=call.page,
        band=min(config["BAND"], heads),
        WINDOW=call.left < UNBOUNDED,
        **{name: config[name] for name in ("BLOCK_M", "BLOCK_N", "num_warps", "num_stages")},
    )
