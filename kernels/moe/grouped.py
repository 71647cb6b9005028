"""The Triton back ends of `moe`: sort the pairs, multiply each expert's rows twice, and add up each token's results.

The knobs have vLLM's names and meanings. As there, one config serves both products, and BLOCK_SIZE_N counts gate and
up columns together.
"""

from functools import cache
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..gemm import epilogue
from ..gemm.activations import NAMES, activate
from ..gemm.product import Product, as_bytes
from ..gemm.tiles import load_rows
from ..gemm.widening import multiply_add, zeros_for
from ..primitives import locate
from ..quant import packed
from ..quant.packed import add_tile, point_at
from ..targets import has_tma, is_sm90, overlapped
from ..tensors import MAX_SIZE, cdiv, copied, dense, row_stride
from . import routing


@triton.jit(do_not_specialize=["activation", "top_k", "pair_count", "group"])
def multiply_by_experts(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    up_shares: tl.tensor,
    x_tiles: tl.tensor,
    w_tiles: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    activation: tl.tensor,
    top_k: tl.tensor,
    pair_count: tl.tensor,
    E: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row: tl.tensor,
    w_expert: tl.tensor,
    w_row: tl.tensor,
    w_col: tl.tensor,
    group: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    ALIGN: tl.constexpr,
    GROUP: tl.constexpr,
    IN_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """One tile of one expert's product, N columns wide. The grid allows for any routing, so some programs are idle.

    With an activation this is the first product: rows of x are gathered by token, w has N gate rows and then N up
    rows, and y is in sorted order. Without, x is in sorted order, and rows of y are scattered by pair. `x_tiles` and
    `w_tiles` are descriptors that replace the pointers, or None. With `scales`, w is packed, and has no strides.

    With `up_shares`, a program has one share of K. It leaves the gate's sums in y[share], and applies no activation.
    """
    if ALIGN > 1:  # a no-op that tells the compiler how wide its loads may be
        N, K, x_row = N // ALIGN * ALIGN, K // ALIGN * ALIGN, x_row // ALIGN * ALIGN
        w_expert, w_row = w_expert // ALIGN * ALIGN, w_row // ALIGN * ALIGN
    GATED: tl.constexpr = activation is not None
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    SWAP: tl.constexpr = BLOCK_M < 64 or scales is not None
    experts = tl.arange(0, EXPERTS)
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
    starts = tl.load(bounds + experts, experts < E, 0).to(tl.int32)
    stops = tl.load(bounds + experts + 1, experts < E, 0).to(tl.int32)
    counts = tl.cdiv(stops - starts, BLOCK_M)
    row_tiles, column_tiles = tl.sum(counts), tl.cdiv(N, WIDTH)
    if tl.program_id(0) >= row_tiles * column_tiles:
        return
    row_tile, column_tile = locate(tl.program_id(0), row_tiles, column_tiles, group)
    within = row_tile - (tl.cumsum(counts) - counts)
    own = (within >= 0) & (within < counts)
    expert, top = tl.sum(tl.where(own, experts, 0)), tl.sum(tl.where(own, starts + within * BLOCK_M, 0))
    rows, left = top + tl.arange(0, BLOCK_M), column_tile * WIDTH
    live = rows < tl.sum(tl.where(own, stops, 0))
    pairs = tl.load(order + rows, live, 0)

    lanes, ks = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K if scales is None else 128)[None, :]
    columns = left + lanes % WIDTH if GATED else left + lanes
    x += (pairs // top_k if GATED else rows).to(tl.int64)[:, None] * x_row + ks
    total = zeros_for(x.dtype.element_ty, w.dtype.element_ty, BLOCK_M, BLOCK_N, SWAP)
    tl.assume(K > 0)
    if scales is None:
        w += (
            expert.to(tl.int64) * w_expert
            + (lanes // WIDTH * N + columns).to(tl.int64)[:, None] * w_row
            + ks.to(tl.int64) * w_col
        )
        for k in range(0, K, BLOCK_K):
            x_tile = load_rows(x + k, live, K - k, EVEN_K) if x_tiles is None else x_tiles.load([top, k])
            if w_tiles is None:
                w_tile = load_rows(w + tl.cast(k, tl.int64) * w_col, columns < N, K - k, EVEN_K)
            else:
                w_tile = w_tiles.load([expert, 0, left, k]).reshape(BLOCK_N, BLOCK_K)
            total = multiply_add(total, x_tile, w_tile, SWAP, SM90)
    else:
        height = 2 * N if GATED else N
        w, scales = point_at(w, scales, expert * height + lanes // WIDTH * N + tl.minimum(columns, N - 1), K, IN_BLOCKS)
        between = 1 if IN_BLOCKS else E * height
        first, last = 0, tl.cdiv(K, BLOCK_K)
        if up_shares is not None:
            share, shares = tl.program_id(1), tl.num_programs(1)
            first, last, rows = share * last // shares, (share + 1) * last // shares, share * pair_count + rows
        for block in tl.range(first, last, num_stages=STAGES):
            for inner in tl.static_range(BLOCK_K // 128):
                tile = block * (BLOCK_K // 128) + inner
                x_tile = load_rows(x + tile * 128, live, K - tile * 128, EVEN_K)
                total = add_tile(total, x_tile, w, scales, tile, K, between, GROUP, EVEN_K, SM90)
        if not GROUP:
            total *= tl.load(scales)

    if SWAP:
        total = total.T
    if GATED:
        gate, up = total.reshape(BLOCK_M, 2, WIDTH).permute(0, 2, 1).split()
        total = activate(gate, activation) * up if up_shares is None else gate
    columns = left + tl.arange(0, WIDTH)[None, :]
    if up_shares is not None:
        tl.store(up_shares + rows.to(tl.int64)[:, None] * N + columns, up, live[:, None] & (columns < N))
    y += (rows if GATED else pairs).to(tl.int64)[:, None] * N + columns
    tl.store(y, total.to(y.dtype.element_ty), live[:, None] & (columns < N))


def _sensible(config: Config) -> bool:
    m, n, k, warps = (config[name] for name in ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps"))
    if m < 64:
        return bool(warps == 4 and config["GROUP_SIZE_M"] == 1 and 8192 <= n * k <= 16384)
    return bool(n >= 128 and k <= 128 and 64 * 32 * warps <= m * n <= 128 * 32 * warps)


CONFIGS = tunedb.space(
    _sensible,
    BLOCK_SIZE_M=[16, 32, 64, 128],
    BLOCK_SIZE_N=[128, 64, 256, 32],
    BLOCK_SIZE_K=[64, 128, 256],
    GROUP_SIZE_M=[16, 1],
    num_warps=[4, 8],
    num_stages=[4, 3, 5],
)
# The first legal config is the default: the tallest tile, and for that one the widest.
CONFIGS.sort(key=lambda c: (-c["BLOCK_SIZE_M"], c["BLOCK_SIZE_M"] * c["BLOCK_SIZE_N"] < 128 * 256))


def suits(problem: Problem, m: int, n: int, tallest: int) -> bool:
    """Whether tiles of m x n can index the problem, and fit an expert's rows. The `tallest` serve any number."""
    pairs, widest = problem["M"] * problem["top_k"], max(2 * problem["N"], problem["K"])
    if (
        not problem.work
        or problem["dtype"] == "float32"
        or max(pairs, widest, row_tiles_for(problem, m) * cdiv(widest, n)) > MAX_SIZE
    ):
        return False
    share = pairs / problem["E"]  # an expert's rows, if the routing were even
    return bool((m == 16 or m <= 8 * share) and (m == tallest or share <= 2 * m))


def _fits(config: Config, target: Target) -> bool:
    m, n, k = config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"], config["BLOCK_SIZE_K"]
    staged = (m + n) * k * 2 * config["num_stages"]
    return bool(staged <= (target.shared_memory or staged))


@cache
def _tallest(target: Target) -> int:
    return max((config["BLOCK_SIZE_M"] for config in CONFIGS if _fits(config, target)), default=0)


def legal(problem: Problem, config: Config, target: Target) -> bool:
    return _fits(config, target) and suits(problem, config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"], _tallest(target))


def legal_with_tma(problem: Problem, config: Config, target: Target) -> bool:
    """Not for short tiles: w would reach the matrix unit through registers, and need `settled`, for no gain."""
    aligned = problem["layout"] == "rows" and problem["N"] % 8 == problem["K"] % 8 == 0
    return has_tma(target) and aligned and config["BLOCK_SIZE_M"] >= 64 and legal(problem, config, target)


def row_tiles_for(problem: Problem, block: int) -> int:
    """The most that any routing needs: each expert in use may end in a tile of one row."""
    pairs = problem["M"] * problem["top_k"]
    used = min(pairs, problem["E"])
    return int(used + (pairs - used) // block)


def build(
    plan: Plan,
    config: Config,
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    activation: str,
    *,
    tma: bool,
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> Tensor:
    e, top_k = plan.problem["E"], plan.problem["top_k"]
    block_m, block_n, block_k = config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"], config["BLOCK_SIZE_K"]
    x = x if x.stride(-1) == 1 and row_stride(x) is not None else copied(plan, x)
    routes = routing.route(plan, x, weights, ids)

    def multiply(x: Tensor, w: Tensor, scales: Tensor | None, activation: int | None) -> Tensor:
        parts, n, k = (
            (2, plan.problem["N"], plan.problem["K"]) if activation else (1, plan.problem["K"], plan.problem["N"])
        )
        strides, form = w.stride(), {"GROUP": 0, "IN_BLOCKS": False, "STAGES": 0}
        if scales is not None:
            w, scales, strides = as_bytes(dense(plan, w)), dense(plan, scales), (0, 0, 0)
            form = packed.constants(packed.form_of(plan.problem)) | {"STAGES": config["num_stages"]}
        y, x_tiles, w_tiles = plan.empty((ids.numel(), n), x.dtype), None, None
        if tma:
            w_tiles = TensorDescriptor(
                w, [e, parts, n, k], [parts * n * k, n * k, k, 1], [1, parts, block_n // parts, block_k]
            )
            x_tiles = None if activation else TensorDescriptor.from_tensor(x, [block_m, block_k])
        align = gcd(n, k, row_stride(x) or 0, *strides[:2], 16)
        named: dict[str, Any] = {
            "group": config["GROUP_SIZE_M"],
            "EXPERTS": 1 << (e - 1).bit_length(),
            "BLOCK_M": block_m,
            "BLOCK_N": block_n,
            "BLOCK_K": block_k,
            "EVEN_K": k % block_k == 0,
            **form,
            "ALIGN": align if align < 16 else 1,  # Triton finds multiples of 16 by itself
            "num_warps": config["num_warps"],
            "num_stages": config["num_stages"],
            **overlapped(is_sm90(plan.target)),
        }
        programs = row_tiles_for(plan.problem, block_m) * cdiv(n * parts, block_n)
        shares, out, up_shares = config.get("SPLIT_K", 1) if activation else 1, y, None
        if shares > 1:
            out, up_shares = (plan.empty((shares, *y.shape), torch.float32) for _ in range(2))
        tensors = x, w, out, up_shares, x_tiles, w_tiles, scales, routes.order, routes.bounds
        sizes = top_k, len(y) if shares > 1 else None, e, n, k, row_stride(x), *strides
        plan.launch(multiply_by_experts, (programs, shares), *tensors, activation, *sizes, **named)
        if activation and shares > 1:
            epilogue.add_pass(
                plan, Product(y.shape, y.dtype, x, w, activation=NAMES[activation]), y, out, up_shares, shares
            )
        return y

    results = multiply(multiply(x, w1, scales[0], NAMES.index(activation)), w2, scales[1], None)
    y = plan.empty(x.shape, x.dtype)
    routing.combine(plan, results, routes, y)
    return y
