"""Attention of one query a sequence over a cache. Programs share the keys, and a second kernel merges their results."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan

from ..primitives import prefetch
from ..targets import is_sm90, overlapped
from ..tensors import cdiv, dense, power_of_two
from .call import alignment, hinted, padded, strides_of
from .online import FLOOR, inverse, weigh

_AHEAD = tl.constexpr(64)  # keys that are requested before the kernel that precedes this one has ended


class Decode(NamedTuple):
    """q is [B, Hq, D]. k and v are [B, Hkv, S, D], or with a `table` [pages, Hkv, page, D]."""

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor | None
    table: Tensor | None
    starts: Tensor | None
    scale: float  # as in `Attention`


@triton.jit
def _share(
    lengths: tl.tensor, starts: tl.tensor, batch: tl.tensor, S: tl.tensor, BLOCK_S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's first key, and the one after its last. The lengths are read here, so a graph follows them."""
    start, end = 0, S
    if lengths is not None:
        end = tl.minimum(tl.maximum(tl.load(lengths + batch, volatile=True), 0), S).to(tl.int32)
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + batch, volatile=True), 0), end).to(tl.int32)
    blocks, split, splits = tl.cdiv(end - start, BLOCK_S), tl.program_id(1), tl.num_programs(1)
    first, last = split * blocks // splits, (split + 1) * blocks // splits
    return start + first * BLOCK_S, tl.minimum(start + last * BLOCK_S, end)


@triton.jit
def _find(
    table: tl.tensor,
    batch: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    pages: tl.tensor,
    PAGE: tl.constexpr,
    EARLY: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each key's index along the cache's first and third dimensions, and whether it is there."""
    if table is None:
        outer, inner, there = batch, keys, keys < end
    else:
        outer = tl.load(table + keys // PAGE, keys < end, 0, volatile=EARLY)
        inner, there = keys % PAGE, (keys < end) & (outer >= 0) & (outer < pages)
    return outer.to(tl.int64), inner.to(tl.int64), there


@triton.jit
def _vectors(cache: tl.tensor, strides: tl.tensor, outer: tl.tensor, inner: tl.tensor, dims: tl.tensor) -> tl.tensor:
    return cache + (outer * strides[0] + inner * strides[2])[:, None] + dims[None, :] * strides[3]


@triton.jit(do_not_specialize=["kv_heads", "group", "S", "pages", "table_row"])
def attend_to_share(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    shares: tl.tensor,
    logs: tl.tensor,
    q_strides: tl.tensor,
    k_strides: tl.tensor,
    v_strides: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    S: tl.tensor,
    pages: tl.tensor,
    table_row: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    PAGE: tl.constexpr,
    STAGES: tl.constexpr,
    ALIGN: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A program takes ROWS query heads that share their keys over one share of those keys.

    With one row it uses no matrix unit, and keeps a softmax for each of the BLOCK_S places, so that its threads need
    not talk until the end. With several shares it leaves its result in `shares`, and the log of its total in `logs`.
    """
    if ALIGN > 1:
        k_strides, v_strides = hinted(k_strides, ALIGN), hinted(v_strides, ALIGN)
    tiles = tl.cdiv(group, ROWS)
    head, members = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    rows = head.to(tl.int64) * group + members
    batch, head = (head // kv_heads).to(tl.int64), (head % kv_heads).to(tl.int64)
    k, v = k + head * k_strides[1], v + head * v_strides[1]
    if table is not None:
        table += batch * table_row
    dims = tl.arange(0, BLOCK_D).to(tl.int64)
    if SM90:
        first, end = _share(lengths, starts, batch, S, BLOCK_S)  # they may yet change, which only wastes the request
        early = _find(table, batch, first + tl.arange(0, _AHEAD), end, pages, PAGE, True)
        lines = tl.minimum(tl.arange(0, (BLOCK_D + 63) // 64) * 64, D - 1)
        prefetch(tl.where(early[2][:, None], _vectors(k, k_strides, early[0], early[1], lines), k))
        prefetch(tl.where(early[2][:, None], _vectors(v, v_strides, early[0], early[1], lines), v))
        gdc_wait()
        gdc_launch_dependents()
    first, end = _share(lengths, starts, batch, S, BLOCK_S)
    live = (members < group)[:, None] & (dims < D)[None, :]
    q += batch * q_strides[0] + (head * group + members)[:, None] * q_strides[1] + dims[None, :] * q_strides[2]
    queries = tl.load(q, live, 0.0)

    SUMS: tl.constexpr = BLOCK_S if ROWS == 1 else ROWS
    peak, total = tl.full((SUMS,), FLOOR, tl.float32), tl.zeros((SUMS,), tl.float32)
    values = tl.zeros((SUMS, BLOCK_D), tl.float32)
    for left in tl.range(first, end, BLOCK_S, num_stages=STAGES):
        outer, inner, there = _find(table, batch, left + tl.arange(0, BLOCK_S), end, pages, PAGE, False)
        inside = there[:, None] & (dims < D)[None, :]
        if table is None:  # the same addresses, from a part that the loop does not change
            step, inner = tl.cast(left, tl.int64), tl.arange(0, BLOCK_S).to(tl.int64)
        else:
            step = 0
        k_tile = tl.load(_vectors(k, k_strides, outer, inner, dims) + step * k_strides[2], inside, 0.0)
        v_tile = tl.load(_vectors(v, v_strides, outer, inner, dims) + step * v_strides[2], inside, 0.0)
        if ROWS == 1:
            scores = tl.sum(k_tile.to(tl.float32) * queries.to(tl.float32), 1, keep_dims=True)
            weights, shrink, peak, total = weigh(tl.where(there[:, None], scores, float("-inf")), scale, peak, total)
            values = values * shrink[:, None] + weights * v_tile.to(tl.float32)
        else:
            scores = tl.where(there[None, :], tl.dot(queries, k_tile.T, input_precision="ieee"), float("-inf"))
            weights, shrink, peak, total = weigh(scores, scale, peak, total)
            values = tl.dot(weights.to(v_tile.dtype), v_tile, values * shrink[:, None], "ieee")
    if ROWS == 1:
        highest = tl.max(peak, 0, keep_dims=True)
        shrink, peak = tl.exp2(peak - highest), highest
        values, total = tl.sum(values * shrink[:, None], 0, keep_dims=True), tl.sum(total * shrink, 0, keep_dims=True)

    values *= inverse(total)[:, None]
    if tl.num_programs(1) == 1:
        tl.store(out + rows[:, None] * D + dims[None, :], values.to(out.dtype.element_ty), live)
    else:
        places = rows * tl.num_programs(1) + tl.program_id(1)
        tl.store(shares + places[:, None] * D + dims[None, :], values, live)
        tl.store(logs + places, tl.where(total == 0, FLOOR, peak + tl.log2(total + (total == 0))), members < group)


@triton.jit(do_not_specialize=["splits"])
def merge_shares(
    shares: tl.tensor,
    logs: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SPLITS: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """One head's shares, averaged by their totals, for BLOCK_D of its values."""
    row, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    peak, total, values = tl.full((), FLOOR, tl.float32), 0.0, tl.zeros((1, BLOCK_D), tl.float32)
    if SM90:
        gdc_launch_dependents()
        gdc_wait()
    for first in range(0, splits, SPLITS):
        numbers = first + tl.arange(0, SPLITS)[:, None]
        places, there = row * splits + numbers, numbers < splits
        theirs = tl.load(logs + places, there, FLOOR)
        tile = tl.load(shares + places * D + dims, there & (dims < D), 0.0)
        higher = tl.maximum(peak, tl.max(theirs))
        weights, shrink, peak = tl.exp2(theirs - higher), tl.exp2(peak - higher), higher
        total, values = total * shrink + tl.sum(weights), values * shrink + tl.sum(weights * tile, 0, keep_dims=True)
    tl.store(out + row * D + dims, (values / total).to(out.dtype.element_ty), dims < D)


def launch(plan: Plan, config: Config, call: Decode, out: Tensor, rows: int, splits: int) -> None:
    (batch, heads, size), (pages, kv_heads, page, _) = call.q.shape, call.k.shape
    group, table, sm90 = heads // kv_heads, dense(plan, call.table), is_sm90(plan.target)
    count = batch * heads * splits if splits > 1 else 1
    work = plan.empty((count * size + count,), torch.float32)  # one allocation is quicker than two
    shares, logs = work, work[-count:]
    plan.launch(
        attend_to_share,
        (batch * kv_heads * cdiv(group, rows), splits),
        *(call.q, call.k, call.v, dense(plan, call.lengths), dense(plan, call.starts), table, out, shares, logs),
        *map(strides_of, (call.q, call.k, call.v)),
        kv_heads=kv_heads,
        group=group,
        S=plan.problem["S"],
        pages=pages,
        table_row=0 if table is None else table.shape[1],
        scale=call.scale,
        D=size,
        BLOCK_D=padded(size),
        ROWS=rows,
        BLOCK_S=config["BLOCK_S"],
        PAGE=0 if table is None else page,
        STAGES=config["num_stages"],
        ALIGN=alignment(call.k, call.v),
        num_warps=config["num_warps"],
        **overlapped(sm90),
    )
    # One warp a program needs no barrier. Few heads are cut finely, so that all of their shares arrive at once.
    at_once, width = (64, 8) if power_of_two(batch) * heads <= 128 else (8, padded(size))
    grid = (batch * heads * (splits > 1), cdiv(size, width))
    plan.launch(
        merge_shares,
        grid,
        shares,
        logs,
        out,
        splits,
        size,
        width,
        at_once,
        num_warps=1,
        num_stages=1,
        **overlapped(sm90),
    )
