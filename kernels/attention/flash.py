"""Flash attention through pointers, which takes any strides and any mask on any GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target

from ..makers import intel
from ..primitives import LOWEST, locate, settled
from ..targets import has_little_shared_memory, is_sm90, overlapped
from ..tensors import MAX_SIZE, cdiv
from .call import Attention, alignment, hinted, padded, strides_of
from .mask_bits import keys_seen, packed, unpack
from .online import FLOOR, inverse, weigh
from .scores import added, hide_from, seen_until


@triton.jit
def _tile(
    base: tl.tensor, strides: tl.tensor, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    start = base + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return start + (rows.to(tl.int64)[:, None] * strides[2] + columns.to(tl.int64)[None, :] * strides[3])


@triton.jit
def _given(
    mask: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    left: tl.tensor,
    S: tl.tensor,
    EDGE: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """The mask's values for N keys from `left`. `mask` points to the queries' rows, packed or additive."""
    if mask.dtype.element_ty == tl.int32:
        given = unpack(mask, step, live, left, N)
    else:
        keys, within = left + tl.arange(0, N)[None, :], live[:, None]
        if EDGE:  # elsewhere a bound would keep the loads from being wide
            within &= keys < S
        given = tl.load(mask[:, None] + keys.to(tl.int64) * step, within, 0)
    return given


@triton.jit(do_not_specialize=["heads", "all_heads", "group", "L", "S", "reach", "band"])
def attend_by_tiles(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tensor,
    k_strides: tl.tensor,
    v_strides: tl.tensor,
    mask_strides: tl.tensor,
    out_strides: tl.tensor,
    heads: tl.tensor,
    all_heads: tl.tensor,
    group: tl.tensor,
    L: tl.tensor,
    S: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    band: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """An `Attention`. A program takes BLOCK_M queries of one head past the keys that they can see.

    The grid sweeps `band` heads at a time, from their last queries, which under a causal mask take longest. A narrow
    band keeps its keys in the L2; a wide one leaves only short programs for the end.
    """
    if ALIGN > 1:
        q_strides, k_strides = hinted(q_strides, ALIGN), hinted(k_strides, ALIGN)
        v_strides, out_strides = hinted(v_strides, ALIGN), hinted(out_strides, ALIGN)
    tiles = tl.cdiv(L, BLOCK_M)
    head, tile = locate(tl.program_id(0), all_heads, tiles, band)
    batch, head, top = head // heads, head % heads, (tiles - 1 - tile) * BLOCK_M
    rows, keys, dims = top + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)
    live = (rows < L)[:, None] & (dims < D)[None, :]
    k, v = _tile(k, k_strides, batch, head // group, keys, dims), _tile(v, v_strides, batch, head // group, keys, dims)
    whole = tl.maximum(seen_until(top, S, reach), 0) // BLOCK_N  # blocks that every query sees in full
    blocks = tl.cdiv(seen_until(top + BLOCK_M - 1, S, reach), BLOCK_N)
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
    first = 0
    if mask is not None:
        mask += batch.to(tl.int64) * mask_strides[0] + head.to(tl.int64) * mask_strides[1]
        mask += rows.to(tl.int64) * mask_strides[2]
        if mask.dtype.element_ty == tl.int32:
            low, high = keys_seen(mask, mask_strides[3], rows < L)
            first, blocks = low // BLOCK_N, tl.minimum(blocks, tl.cdiv(high, BLOCK_N))
            whole = tl.maximum(first, tl.minimum(whole, blocks))
    queries = tl.load(_tile(q, q_strides, batch, head, rows, dims), live, 0.0)
    ADDITIVE: tl.constexpr = mask is not None and mask.dtype.element_ty != tl.int32
    peak, total = tl.full((BLOCK_M,), LOWEST if ADDITIVE else FLOOR, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    values = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for edge in tl.static_range(2):
        for block in range(whole if edge else first, blocks if edge else whole):
            left = block * BLOCK_N
            inside = (dims < D)[None, :]
            if edge:
                inside &= (left + keys < S)[:, None]
            step = tl.cast(left, tl.int64)
            if mask is not None:
                given = _given(mask, mask_strides[3], rows < L, left, S, edge, BLOCK_N)
            scores = tl.dot(queries, tl.load(k + step * k_strides[2], inside, 0.0).T, input_precision="ieee")
            if ADDITIVE:
                scores = added(scores, scale, given)
            elif mask is not None:
                scores = tl.where(given, scores, float("-inf"))
            if edge:
                scores = hide_from(scores, keys, seen_until(rows, S, reach) - left)
            weights, shrink, peak, total = weigh(scores, None if ADDITIVE else scale, peak, total)
            v_tile = tl.load(v + step * v_strides[2], inside, 0.0)
            values = tl.dot(weights.to(v_tile.dtype), v_tile, values * shrink[:, None], "ieee")
            if SM90:
                values = settled(values)
    values *= inverse(total)[:, None]
    tl.store(_tile(out, out_strides, batch, head, rows, dims), values.to(out.dtype.element_ty), live)


BANDS = [1, 4, 8, 32, 1024]
_TILES = [
    (64, 64, 4, 3),
    (64, 32, 4, 3),
    (128, 64, 8, 3),
    (128, 32, 8, 3),
    (128, 128, 8, 3),
    (16, 64, 4, 3),
    (32, 32, 4, 2),
    (16, 16, 4, 2),
    (16, 16, 8, 1),
]
CONFIGS = [
    {"BLOCK_M": m, "BLOCK_N": n, "BAND": band, "num_warps": warps, "num_stages": stages}
    for m, n, warps, stages in _TILES
    for band in BANDS
]


def is_causal(problem: Problem) -> bool:
    return problem["mask"] in ("causal", "lower_right")


def suits(problem: Problem, config: Config, target: Target) -> bool:
    """Whether the sizes can be indexed, and the grid's order can matter: only a causal mask makes tiles unequal."""
    tiles = problem["B"] * problem["Hq"] * cdiv(problem["L"], 16)
    indexable = problem.work > 0 and max(tiles, problem["L"] + problem["S"]) <= MAX_SIZE
    bands = intel.FLASH_BANDS if target.maker == "intel" else (1,)
    return indexable and (is_causal(problem) or config["BAND"] in bands)


def legal(problem: Problem, config: Config, target: Target) -> bool:
    m, n, d, width = config["BLOCK_M"], config["BLOCK_N"], padded(problem["D"]), 2 + 2 * (problem["dtype"] == "float32")
    masks = m * n * config["num_stages"] * {"additive": 8 * width, "boolean": 1}.get(problem["mask"], 0) // 8
    staged = (m + 2 * n * config["num_stages"]) * d * width + masks
    sums = m * (d + n) // (32 * config["num_warps"])
    fits = sums <= (192 if width == 2 else 48) and staged <= (target.shared_memory or staged)
    needs_few_rows = width == 4 or problem["L"] <= 64 or d > 128 or has_little_shared_memory(target)
    return fits and suits(problem, config, target) and (m > 32 or needs_few_rows)


def launch(plan: Plan, config: Config, call: Attention, out: Tensor) -> None:
    (batch, heads, length, size), keys = call.q.shape, call.k.shape[2]
    mask = packed(plan, call.mask) if call.mask is not None and call.mask.dtype == torch.bool else call.mask
    tensors = call.q, call.k, call.v, mask, out
    plan.launch(
        attend_by_tiles,
        (batch * heads * cdiv(length, config["BLOCK_M"]),),
        *tensors,
        *(None if tensor is None else strides_of(tensor) for tensor in tensors),
        heads=heads,
        all_heads=batch * heads,
        group=heads // call.k.shape[1],
        L=length,
        S=keys,
        reach=call.reach,
        scale=call.scale,
        band=min(config["BAND"], batch * heads),
        D=size,
        BLOCK_D=padded(size),
        ALIGN=alignment(call.q, call.k, call.v, out),
        **{name: config[name] for name in ("BLOCK_M", "BLOCK_N", "num_warps", "num_stages")},
        **overlapped(is_sm90(plan.target)),
    )
