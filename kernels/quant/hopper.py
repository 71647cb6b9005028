"""Many rows by packed weights on Hopper, in Gluon: int4, or 8 bits with a scale for each row.

One warp feeds a ring with tiles of x and of the packed weights. Two groups of four warps each widen their own weights
in registers, from where the matrix unit takes them. They take turns: one widens while the other multiplies.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..gemm import epilogue
from ..gemm.product import Operands, Product, as_bytes, indexable
from ..gemm.widening import widen
from ..primitives import locate, prefetch
from ..tensors import cdiv, dense, row_stride
from ..warp_groups import ROWS, await_turn, barrier, give_turn, load_tile, new_barriers, next_slot, store_tile, sums
from .packed import form_of, staged_bytes, unpack_tile
from .packing import TILE_K, WORDS

BAND = gl.constexpr(16)  # tiles of x that stay in the L2 while the weights go by


@gluon.jit
def _tile(place: gl.tensor, sizes: gl.tensor, BLOCK_M: gl.constexpr, PARTS: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Its first row of x, its first 64 rows of weights, its share of K, and that share's first and last step."""
    M, N, K, shares = sizes
    row, column = locate(place // shares, gl.cdiv(M, BLOCK_M), gl.cdiv(N, 2 * PARTS * ROWS), BAND)
    share, steps = place % shares, gl.cdiv(K, 128)
    return row * BLOCK_M, column * 2 * PARTS, share, share * steps // shares, (share + 1) * steps // shares


@gluon.jit
def _produce(
    x: gl.tensor,
    w: gl.tensor,
    scales: gl.tensor,
    ring: gl.tensor,
    sizes: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    """It also brings the scales into the L2. From memory, they would take longer to come than a short step lasts."""
    x_tiles, w_tiles, full, free = ring
    slot, phase, N = gl.to_tensor(0), gl.to_tensor(1), sizes[1]
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])) * (2 * PARTS * ROWS // 32)
    for place in range(gl.program_id(0), count, gl.num_programs(0)):
        top, left, _, first, last = _tile(place, sizes, x.block_shape[0], PARTS)
        for step in range(first, last):
            if GROUP:
                for group in gl.static_range(128 // GROUP):
                    prefetch(scales + (step * (128 // GROUP) + group) * N + gl.minimum(left * ROWS + lanes, N - 1))
            mbarrier.wait(free.index(slot), phase)
            mbarrier.expect(full.index(slot), x.block_type.nbytes + 2 * PARTS * w.block_type.nbytes)
            for part in gl.static_range(2 * PARTS):
                if w.dtype == gl.int16:
                    row, column = ((left + part) * gl.cdiv(sizes[2], 128) + step) * ROWS, 0
                else:
                    row, column = (left + part) * ROWS, step * 128
                load_tile(w, [row, column], full.index(slot), w_tiles.index(slot * 2 * PARTS + part))
            load_tile(x, [top, step * 128], full.index(slot), x_tiles.index(slot))
            slot, phase = next_slot(slot, phase, x_tiles.shape[0])


@gluon.jit
def _scales_at(
    scales: gl.tensor, rows: gl.tensor, step: gl.tensor, N: gl.tensor, GROUP: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """For each part, and each group of the step."""
    found = ()
    if GROUP:
        for part in gl.static_range(len(rows)):
            for group in gl.static_range(128 // GROUP):
                found += (gl.load(scales + (step * (128 // GROUP) + group) * N + rows[part]),)  # type: ignore[assignment]
    return found


@gluon.jit
def _consume(
    y: gl.tensor,
    summed: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    staged: gl.tensor,
    ring: gl.tensor,
    sizes: gl.tensor,
    count: gl.tensor,
    group: gl.constexpr,
    GROUP: gl.constexpr,
    PARTS: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """A group has PARTS times 64 rows of the weights, and their sums, transposed."""
    x_tiles, w_tiles, full, free = ring
    M, N, _, _ = sizes
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    GROUPS: gl.constexpr = 128 // GROUP if GROUP else 0
    operand: gl.constexpr = gl.DotOperandLayout(0, sums(BLOCK_M), 2)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    if TURNS and group == 1:
        give_turn(0)
    for place in range(gl.program_id(0), count, gl.num_programs(0)):
        top, left, share, first, last = _tile(place, sizes, BLOCK_M, PARTS)
        left = (left + group * PARTS) * ROWS
        lanes, rows, totals = left + gl.arange(0, ROWS, gl.SliceLayout(1, operand)), (), ()
        for part in gl.static_range(PARTS):
            rows += (gl.minimum(lanes + part * ROWS, N - 1),)  # type: ignore[assignment]
            totals += (gl.zeros((ROWS, BLOCK_M), gl.float32, sums(BLOCK_M)),)  # type: ignore[assignment]
        coming = _scales_at(scales, rows, first, N, GROUP)
        for step in range(first, last):
            factors, coming = coming, _scales_at(scales, rows, gl.minimum(step + 1, last - 1), N, GROUP)
            mbarrier.wait(full.index(slot), phase)
            widened, started = (), ()
            for part in gl.static_range(PARTS):
                codes = w_tiles.index((2 * slot + group) * PARTS + part).load(operand)
                if GROUP:
                    columns = ()
                    for i in gl.static_range(GROUPS):
                        columns += (factors[part * GROUPS + i][:, None],)  # type: ignore[assignment]
                    values = unpack_tile(codes, columns, True, x_tiles.dtype, True)
                else:
                    values = widen(codes, x_tiles.dtype, True, False)
                widened += (gl.convert_layout(values, operand, assert_trivial=True),)  # type: ignore[assignment]
            if TURNS:
                # It returns at once, but its loop keeps the assembler from putting off the widening into the turn.
                mbarrier.wait(full.index(slot), phase)
                await_turn(group)
            for part in gl.static_range(PARTS):
                x_tile = x_tiles.index(slot).permute((1, 0))
                started += (warpgroup_mma(widened[part], x_tile, totals[part], is_async=True),)  # type: ignore[assignment]
            if TURNS:
                give_turn(1 - group)
            totals = warpgroup_mma_wait(0, started) if PARTS > 1 else (warpgroup_mma_wait(0, started),)  # type: ignore[assignment]
            mbarrier.arrive(free.index(slot))
            slot, phase = next_slot(slot, phase, x_tiles.shape[0])
        for part in gl.static_range(PARTS):
            total, ns = totals[part], left + part * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, sums(BLOCK_M)))  # type: ignore[var-annotated]
            if not GROUP:
                total *= gl.load(scales + ns, ns < N)[:, None]
            if summed is None:
                if bias is not None:
                    total += gl.load(bias + ns, ns < N).to(gl.float32)[:, None]
                tma.store_wait(0)
                barrier()
                staged.store(total.to(y.dtype).permute(1, 0))
                fence_async_shared()
                barrier()
                store_tile(y, [top, left + part * ROWS], staged)
            else:
                ms = top + gl.arange(0, BLOCK_M, gl.SliceLayout(0, sums(BLOCK_M)))[None, :]
                gl.store(summed + ((share * M + ms) * N + ns[:, None]), total, (ms < M) & (ns < N)[:, None])
    if TURNS and group == 0:
        await_turn(0)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "N", "K", "shares"])
def multiply_in_turns(
    x: gl.tensor,
    w: gl.tensor,
    y: gl.tensor,
    summed: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    shares: gl.tensor,
    GROUP: gl.constexpr,
    PARTS: gl.constexpr,
    SLOTS: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """Into y, or with several shares of K into summed[share, M, N]."""
    BLOCK_M: gl.constexpr = x.block_shape[0]
    x_tiles = gl.allocate_shared_memory(x.dtype, [SLOTS, BLOCK_M, 128], x.layout)
    w_tiles = gl.allocate_shared_memory(w.dtype, [SLOTS * 2 * PARTS, ROWS, w.block_shape[1]], w.layout)
    staged = gl.allocate_shared_memory(y.dtype, [2, BLOCK_M, ROWS], y.layout)
    ring, sizes = (x_tiles, w_tiles, new_barriers(SLOTS, 1), new_barriers(SLOTS, 2)), (M, N, K, shares)
    count = gl.cdiv(M, BLOCK_M) * gl.cdiv(N, 2 * PARTS * ROWS) * shares
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()
    gl.warp_specialize(
        [
            (_consume, (y, summed, scales, bias, staged.index(0), ring, sizes, count, 0, GROUP, PARTS, TURNS)),
            (_consume, (y, summed, scales, bias, staged.index(1), ring, sizes, count, 1, GROUP, PARTS, TURNS)),
            (_produce, (x, w, scales, ring, sizes, count, GROUP, PARTS)),
        ],
        [4, 1],
        [232, 40],
    )


CONFIGS = tunedb.space(
    lambda c: c["BLOCK_M"] * c["BLOCK_N"] <= 128 * 256,
    BLOCK_M=[128, 256, 64],
    BLOCK_N=[256, 128],
    BLOCK_K=[TILE_K],
    SPLIT_K=[1, 2, 4],
    TURNS=[True, False],
)


def _slots(problem: Problem, config: Config, target: Target) -> int:
    """As many as fit beside the results, up to 8."""
    slot = staged_bytes(form_of(problem), config["BLOCK_M"], config["BLOCK_N"], TILE_K, 1)
    return int(min(8, ((target.shared_memory or 0) - 1024 - 256 * config["BLOCK_M"]) // slot))


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    (m, n, k), shares = (problem[size] for size in "MNK"), config["SPLIT_K"]
    if target.arch != "sm_90" or operands.x_bytes != 2 or problem["layout"] != "rows" or n % 8 or k % 16:
        return False
    tiles = cdiv(m, config["BLOCK_M"]) * cdiv(n, config["BLOCK_N"])
    splits_well = shares == 1 or (tiles * shares <= 2 * (target.sm_count or 0) and k >= 4 * TILE_K * shares)
    suits = config["BLOCK_M"] // 2 < m and n * k < 1 << 35  # the places of its scales are 32-bit
    return bool(indexable(problem) and suits and splits_well and _slots(problem, config, target) >= 2)


def _describe(tensor: Tensor, shape: list[int], stride: int, tile: list[int]) -> Any:
    layout = gl.NVMMASharedLayout(min(128, tile[1] * tensor.element_size()), 8 * tensor.element_size(), rank=2)
    return TensorDescriptor(tensor, shape, [stride, 1], tile, layout)


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    (m, n, k), x, form = (plan.problem[size] for size in "MNK"), product.x, form_of(plan.problem)
    rows, shares, w = config["BLOCK_M"], config["SPLIT_K"], as_bytes(product.w)
    y = plan.empty(product.shape, product.dtype)
    summed = plan.empty((shares, m, n), torch.float32) if shares > 1 else None
    width, step = (WORDS, WORDS) if form.scheme == "int4" else (k, TILE_K)
    plan.launch(
        multiply_in_turns,
        (min(cdiv(m, rows) * cdiv(n, config["BLOCK_N"]) * shares, plan.target.sm_count or 1),),
        _describe(x, [m, k], row_stride(x) or k, [rows, TILE_K]),
        _describe(w, [w.numel() // width, width], width, [ROWS.value, step]),
        _describe(y, [m, n], n, [rows, ROWS.value]),
        summed,
        dense(plan, product.w_scale),
        dense(plan, product.bias) if shares == 1 else None,
        M=m,
        N=n,
        K=k,
        shares=shares,
        GROUP=form.group_size or 0,
        PARTS=config["BLOCK_N"] // (2 * ROWS.value),
        SLOTS=_slots(plan.problem, config, plan.target),
        TURNS=config["TURNS"],
        num_warps=4,
        launch_pdl=True,
    )
    if summed is not None:
        epilogue.add_pass(plan, product._replace(w_scale=None), y, summed, None, shares)
    return y
