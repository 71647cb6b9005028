"""Packed experts for many tokens on Hopper, in Gluon, by the steps of `quant/pipeline.py`.

Programs stay, and take tiles in turn from a list that a small kernel makes of the routing. An expert's last tile is
multiplied at half the height if its rows fit in that. In the first product a tile has the same rows of the gate's and
of the up weights, and four warps gather its rows of x by token. In the second, results are scattered by pair.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..attention.gather import copy_tile
from ..attention.turns import when_needed
from ..gemm.activations import NAMES, activate
from ..primitives import locate
from ..quant import pipeline
from ..quant.packing import FORMS, TILE_K
from ..quant.pipeline import LINE, STRIP, feed_rows, feed_weights, line_rows, multiply, new_lines, new_ring, store_rows
from ..tensors import MAX_SIZE, cdiv, copied, dense, in_rows, power_of_two
from ..warp_groups import ROWS, next_slot
from . import grouped, routing

BAND = gl.constexpr(8)  # tiles of rows that stay in the L2 while the weights go by
LISTED = 16  # tiles by one program


@triton.jit(do_not_specialize=["E", "room"])
def list_expert_tiles(
    bounds: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    E: tl.tensor,
    room: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    LISTED: tl.constexpr,
) -> None:
    """tiles[i] = an expert, the tile's first row in sorted order, and the end of that expert's rows."""
    experts, places = tl.arange(0, EXPERTS), tl.program_id(0) * LISTED + tl.arange(0, LISTED)
    gdc_launch_dependents()
    gdc_wait()
    starts = tl.load(bounds + experts, experts < E, 0).to(tl.int32)
    stops = tl.load(bounds + experts + 1, experts < E, 0).to(tl.int32)
    counts = tl.cdiv(stops - starts, BLOCK_M)
    within = places[:, None] - (tl.cumsum(counts) - counts)[None, :]
    own = (within >= 0) & (within < counts[None, :])
    tl.store(tiles + 3 * places, tl.sum(tl.where(own, experts[None, :], 0), 1), places < room)
    tl.store(tiles + 3 * places + 1, tl.sum(tl.where(own, starts[None, :] + within * BLOCK_M, 0), 1), places < room)
    tl.store(tiles + 3 * places + 2, tl.sum(tl.where(own, stops[None, :], 0), 1), places < room)
    tl.store(count, tl.sum(counts), tl.program_id(0) == 0)


@gluon.jit
def _tile(place: gl.tensor, work: gl.tensor) -> tuple[gl.tensor, ...]:
    """Its entry in the list, and its column. Past the end, those of the last tile."""
    tiles, rows, columns = work
    row, column = locate(gl.minimum(place, rows * columns - 1), rows, columns, BAND)
    return gl.load(tiles + 3 * row), gl.load(tiles + 3 * row + 1), gl.load(tiles + 3 * row + 2), column


@gluon.jit
def _strips(weights: gl.tensor, tile: gl.tensor, GATED: gl.constexpr) -> tuple[gl.tensor, ...]:
    w, scales, N, _, _ = weights
    expert, _, _, column = tile
    if GATED:
        top, between = expert * 2 * N + column * STRIP, N
    else:
        top, between = expert * N + column * 2 * STRIP, STRIP
    return (w, scales, top), (w, scales, top + between)


@gluon.jit
def _produce(x: gl.tensor, weights: gl.tensor, ring: gl.tensor, work: gl.tensor) -> None:
    """x is in sorted order."""
    free, steps, height = ring[4], weights[3], weights[4]
    slot, phase, coming = gl.to_tensor(0), gl.to_tensor(1), _tile(gl.program_id(0), work)
    for place in range(gl.program_id(0), work[1] * work[2], gl.num_programs(0)):
        tile, coming = coming, _tile(place + gl.num_programs(0), work)
        strips = _strips(weights, tile, False)
        for step in range(steps):
            mbarrier.wait(free.index(slot), phase)
            feed_weights(ring, slot, strips, step, height)
            feed_rows(ring, slot, x, tile[1], tile[2] - tile[1], step * 128)
            slot, phase = next_slot(slot, phase, free.shape[0])


@gluon.jit
def _gather(tokens: gl.tensor, weights: gl.tensor, ring: gl.tensor, work: gl.tensor) -> None:
    """Every thread copies 16 bytes of some rows, and arrives when they have come."""
    x, order, top_k, K = tokens
    x_tiles, _, _, full, free = ring
    steps, height = weights[3], weights[4]
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    for place in range(gl.program_id(0), work[1] * work[2], gl.num_programs(0)):
        tile = _tile(place, work)
        strips, rows = _strips(weights, tile, True), tile[1] + line_rows(x_tiles.shape[1])
        live = (rows < tile[2])[:, None]
        token = gl.load(order + rows[:, None], live, 0).to(gl.uint32) // top_k.to(gl.uint32)
        lines = x + token.to(gl.int64) * (K // LINE * LINE) + pipeline.line_columns()
        for step in range(steps):
            mbarrier.wait(free.index(slot), phase)
            copy_tile(x_tiles.index(2 * slot), lines, live, ".cg")
            copy_tile(x_tiles.index(2 * slot + 1), lines + LINE, live & (step * 128 + LINE < K), ".cg")
            async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
            feed_weights(ring, slot, strips, step, height)
            lines += 128
            slot, phase = next_slot(slot, phase, free.shape[0])


@gluon.jit
def _store(
    results: gl.tensor,
    totals: gl.tensor,
    rows: gl.tensor,
    column: gl.tensor,
    N: gl.tensor,
    half: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    y, _, stage = results
    if ACTIVATION:
        store_rows(y, activate(totals[0], ACTIVATION) * totals[1], rows, column * STRIP + half * ROWS, N, stage)
    else:
        for strip in gl.static_range(2):
            store_rows(y, totals[strip], rows, (2 * column + strip) * STRIP + half * ROWS, N, stage)


@gluon.jit
def _consume(
    weights: gl.tensor,
    results: gl.tensor,
    ring: gl.tensor,
    work: gl.tensor,
    half: gl.constexpr,
    ACTIVATION: gl.constexpr,
    IN_BLOCKS: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    _, _, N, steps, height = weights
    slot, phase, coming = gl.to_tensor(0), gl.to_tensor(0), _tile(gl.program_id(0), work)
    for place in range(gl.program_id(0), work[1] * work[2], gl.num_programs(0)):
        tile, coming = coming, _tile(place + gl.num_programs(0), work)
        top, end, strips = tile[1], tile[2], _strips(weights, tile, ACTIVATION > 0)
        for short in gl.static_range(2):
            if (end - top <= BLOCK_M // 2) == short:
                rows = top + when_needed(line_rows(BLOCK_M >> short))
                rows = gl.where(rows < end, rows, -1) if ACTIVATION else gl.load(results[1] + rows, rows < end, -1)
                totals, slot, phase = multiply(
                    ring, slot, phase, strips, half, 0, steps, (steps, height), BLOCK_M >> short, IN_BLOCKS
                )
                _store(results, totals, rows, tile[3], N, half, ACTIVATION)


@gluon.jit(do_not_specialize=["top_k", "N", "K", "height"])
def multiply_listed_tiles(
    x: gl.tensor,
    x_pieces: gl.tensor,
    w: gl.tensor,
    scales: gl.tensor,
    y: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    count: gl.tensor,
    top_k: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    height: gl.tensor,
    ACTIVATION: gl.constexpr,
    BLOCK_M: gl.constexpr,
    GROUPS: gl.constexpr,
    IN_BLOCKS: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """One of the two products, N columns wide. All the experts' weights have `height` rows.

    With an ACTIVATION it is the first, and x is a pointer. In the second, x is a descriptor.
    """
    ring = new_ring(y.dtype.element_ty, w, BLOCK_M, 2, GROUPS, SLOTS, 129 if ACTIVATION else 2)
    weights = (w, scales, N, gl.cdiv(K, 128), height)
    stages = new_lines(y.dtype.element_ty, 1, BLOCK_M), new_lines(y.dtype.element_ty, 1, BLOCK_M)
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()
    work = (tiles, gl.load(count), gl.cdiv(N, STRIP if ACTIVATION else 2 * STRIP))
    if gl.program_id(0) >= work[1] * work[2]:
        return
    if ACTIVATION:
        gl.warp_specialize(
            [
                (_consume, (weights, (y, order, stages[0]), ring, work, 0, ACTIVATION, IN_BLOCKS)),
                (_consume, (weights, (y, order, stages[1]), ring, work, 1, ACTIVATION, IN_BLOCKS)),
                (_gather, ((x, order, top_k, K), weights, ring, work)),
            ],
            [4, 4],
            [224, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (weights, (y, order, stages[0]), ring, work, 0, ACTIVATION, IN_BLOCKS)),
                (_consume, (weights, (y, order, stages[1]), ring, work, 1, ACTIVATION, IN_BLOCKS)),
                (_produce, ((x, x_pieces), weights, ring, work)),
            ],
            [4, 1],
            [232, 40],
        )


CONFIGS = tunedb.space(BLOCK_SIZE_M=[128, 64], BLOCK_SIZE_N=[2 * STRIP.value], BLOCK_SIZE_K=[TILE_K])


def legal(problem: Problem, config: Config, target: Target) -> bool:
    e, n, k = (problem[size] for size in "ENK")
    if target.arch != "sm_90" or n % ROWS.value or k % ROWS.value or 2 * e * n * k > 8 * MAX_SIZE:
        return False
    return grouped.suits(problem, config["BLOCK_SIZE_M"], STRIP.value, CONFIGS[0]["BLOCK_SIZE_M"])


def picks(problem: Problem, target: Target) -> list[dict[str, Any]]:
    """The tallest tile that an expert's share of the rows fills."""
    share = problem["M"] * problem["top_k"] / problem["E"]
    return [config for config in CONFIGS if config["BLOCK_SIZE_M"] <= share and legal(problem, config, target)][:1]


def build(
    plan: Plan, config: Config, x: Tensor, w1: Tensor, scales1: Tensor, w2: Tensor, scales2: Tensor, *rest: Any
) -> Tensor:
    (e, n, k), form = (plan.problem[size] for size in "ENK"), FORMS[plan.problem["weights"]]
    weights, ids, activation = rest
    block, pairs = config["BLOCK_SIZE_M"], ids.numel()
    x = x if x.is_contiguous() and in_rows(x) else copied(plan, x)
    routes, room = routing.route(plan, x, weights, ids), grouped.row_tiles_for(plan.problem, block)
    tiles, count = plan.empty((room, 3), torch.int32), plan.empty([1], torch.int32)
    listing = routes.bounds, tiles, count, e, room, power_of_two(e), block, LISTED
    plan.launch(list_expert_tiles, (cdiv(room, LISTED),), *listing, launch_pdl=True)

    def product(rows: Any, w: Tensor, scales: Tensor, n: int, k: int, activation: str | None) -> Tensor:
        y = plan.empty((pairs, n), x.dtype)
        plan.launch(
            multiply_listed_tiles,
            (plan.target.sm_count or 1,),
            *rows,
            *pipeline.describe_weights(form, dense(plan, w), dense(plan, scales)),
            y,
            routes.order,
            tiles,
            count,
            top_k=plan.problem["top_k"],
            N=n,
            K=k,
            height=e * n * (2 if activation else 1),
            ACTIVATION=NAMES.index(activation),
            BLOCK_M=block,
            GROUPS=pipeline.ring_groups(form),
            IN_BLOCKS=form.in_blocks,
            SLOTS=pipeline.slots_for(form, block, config["BLOCK_SIZE_N"], plan.target),
            num_warps=4,
            launch_pdl=True,
        )
        return y

    hidden = product([x, None], w1, scales1, n, k, activation)
    results = product(pipeline.describe_rows(hidden, [pairs, n], n, block), w2, scales2, k, n, None)
    y = plan.empty(x.shape, x.dtype)
    routing.combine(plan, results, routes, y)
    return y
