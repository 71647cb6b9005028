"""Flash attention over ragged batches for Hopper, in Gluon: persistent programs whose warps have separate jobs.

A tile's rows are pairs of a token and a head, over all the heads that share their keys. So a sequence that decodes is
one tile for each head of keys, and is read while other SMs multiply. Programs claim tiles from `tile_list`, longest
first. Four warps feed them, as `claims` says, to two groups of four that each own 64 rows and take `turns`.
The overlap of those carries on from one tile into the next.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..tensors import MAX_SIZE, cdiv
from ..warp_groups import ROWS, await_turn, barrier, give_turn, new_barriers, reinterpret, sums
from . import leftovers, pieces, tile_list
from .call import strides_of
from .claims import FIELDS, NOTICES, produce, read, split_rows
from .gather import THREADS, in_units
from .online import FLOOR, inverse
from .ragged import OPERANDS, UNBOUNDED, Ragged
from .scores import capped, hide_before, hide_from, into_float16, log_of, seen_from, seen_until, with_sinks
from .turns import (
    LINE,
    await_products,
    by_row,
    columns_of,
    drain,
    has_registers,
    multiply,
    pass_block,
    store_rows,
    weigh_block,
    when_needed,
    width,
)

GROUPS = gl.constexpr(2)  # a third would leave too few registers for the warps that copy
NARROW = 256  # keys of a window
MAX_GROUP = 2**16  # query heads that share their keys; so that `split_rows` is exact


@gluon.jit
def _narrow_queries(queries: gl.tensor, scale: gl.tensor, k_scale: gl.tensor, like: gl.tensor) -> tuple[gl.tensor, ...]:
    """As `scores.prepared`, in place and a line at a time. The scales are laid out as `like`."""
    WIDTH: gl.constexpr = queries.shape[1]
    halves = reinterpret(queries, gl.float16, queries.shape, queries.layout)
    largest = gl.zeros((ROWS,), gl.float32, gl.SliceLayout(1, sums(LINE)))
    for line in gl.static_range(0, WIDTH, LINE):
        largest = gl.maximum(largest, gl.max(gl.abs(queries.slice(line, LINE, 1).load(sums(LINE)).to(gl.float32)), 1))
    factors, scales = into_float16(largest, scale, k_scale)
    for line in gl.static_range(0, WIDTH, LINE):
        wide = queries.slice(line, LINE, 1).load(sums(LINE)).to(gl.float32)
        halves.slice(line, LINE, 1).store((wide * factors[:, None]).to(gl.float16))
    fence_async_shared()
    barrier()
    return halves, gl.convert_layout(scales, like.type.layout, assert_trivial=True)


@gluon.jit
def _scores(
    products: gl.tensor, scale: gl.tensor, cap: gl.tensor, first: gl.tensor, sight: gl.tensor, WINDOW: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Of the block that begins at `first`, with their scale. Only a block at an edge of what is seen needs a mask."""
    starts, ends, last_start, first_end = sight
    scores, scale = capped(products, ends, scale, cap, True)
    if first + scores.shape[1] > first_end:
        scores = hide_from(scores, columns_of(scores), when_needed(ends) - first)
    if WINDOW:  # noqa: SIM102
        if first < last_start:
            scores = hide_before(scores, columns_of(scores), when_needed(starts) - first)
    return scores, scale


@gluon.jit
def _finish(
    results: gl.tensor,
    notice: gl.tensor,
    values: gl.tensor,
    peak: gl.tensor,
    total: gl.tensor,
    top: gl.constexpr,
    D: gl.constexpr,
) -> None:
    """Write the group's rows, which begin at the tile's row `top`, straight from the registers."""
    out, lse, parts, logs, T, kv_heads, group = results
    head, token, skipped, count, slot = notice[1]
    own = top + gl.arange(0, ROWS, total.type.layout)
    tokens, heads = split_rows(skipped + own, group)
    tokens, heads, live = token + tokens, head * group + heads, own < count
    is_whole, spots = slot < 0, slot * (GROUPS * ROWS) + own
    places = gl.where(is_whole, tokens * (kv_heads * group) + heads, spots).to(gl.int64) * (D // 8)
    result = by_row(inverse(total) * notice[3][2], values)
    store_rows(gl.where(is_whole, out, parts), gl.where(live, places, -1), result, D)
    by_head = gl.where(is_whole, heads * T + tokens, spots)
    gl.store(gl.where(is_whole, lse, logs) + by_head, log_of(peak, total, True), live)


@gluon.jit
def _consume(
    buffers: gl.tensor,
    ring: gl.tensor,
    scoring: gl.tensor,
    results: gl.tensor,
    part: gl.constexpr,
    D: gl.constexpr,
    IN_FP8: gl.constexpr,
    WINDOW: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """A tile's first step also ends the tile before it."""
    q_tiles, q_full, q_free, notices = buffers
    scale, cap, sinks, left, right, group = scoring
    BUFFERS: gl.constexpr = q_full.shape[0]
    KEYS: gl.constexpr = ring[0].shape[1]
    WIDTH: gl.constexpr = ring[0].shape[2]
    TOP: gl.constexpr = part * ROWS
    of_rows: gl.constexpr = gl.SliceLayout(1, sums(KEYS))

    weights, values = gl.zeros((ROWS, KEYS), gl.int32, sums(KEYS)), gl.zeros((ROWS, WIDTH), gl.float32, sums(WIDTH))
    peak, total = gl.zeros((ROWS,), gl.float32, of_rows), gl.zeros((ROWS,), gl.float32, of_rows)
    slot, phase, step, more = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    if TURNS and part == GROUPS - 1:
        give_turn(0)
    mbarrier.wait(q_full.index(0), 0)
    while more:
        buffer = step % BUFFERS
        queries, scales = q_tiles.index(buffer * GROUPS + part), scale
        if IN_FP8:
            queries, scales = _narrow_queries(queries, scale, read(notices, step)[3][1], peak)
        started = multiply(queries, weights, values, ring, slot, phase, part, GROUPS, TURNS)

        blocks, rows, keys, extras = read(notices, step)
        own, low, high = keys
        mine = TOP + gl.arange(0, ROWS, of_rows)
        tokens, heads = split_rows(rows[2] + mine, group)
        last_start = seen_from(own + split_rows(rows[2] + TOP + ROWS - 1, group)[0], low, left)
        first_end = seen_until(own + split_rows(rows[2] + TOP, group)[0], high, right)
        sight = (seen_from(own + tokens, low, left), seen_until(own + tokens, high, right), last_start, first_end)
        ended, lowest = (peak, total), gl.full((ROWS,), FLOOR, gl.float32, of_rows)
        peak, total = with_sinks(sinks, rows[0] * group + heads, mine < extras[0], lowest, gl.zeros_like(total))
        scores, factor = _scores(await_products(started, ring, slot), scales, cap, 0, sight, WINDOW)
        weights, values, _, peak, total, slot, phase = weigh_block(
            started, scores, factor, peak, total, ring, slot, phase
        )
        if step > 0:
            before = read(notices, step - 1)
            if before[1][3] > TOP:
                _finish(results, before, values, ended[0], ended[1], TOP, D)
        values = gl.zeros_like(values)

        busy = gl.where(rows[3] > TOP, blocks, 1)
        for first in range(KEYS, busy * KEYS, KEYS):
            started = multiply(queries, weights, values, ring, slot, phase, part, GROUPS, TURNS)
            scores, factor = _scores(await_products(started, ring, slot), scales, cap, first, sight, WINDOW)
            weights, values, shrink, peak, total, slot, phase = weigh_block(
                started, scores, factor, peak, total, ring, slot, phase
            )
            values = by_row(shrink, values)
        mbarrier.arrive(q_free.index(buffer))
        if part > 0:
            for _block in range(busy, blocks):
                slot, phase = pass_block(ring, slot, phase, part, GROUPS, TURNS)
        step += 1
        mbarrier.wait(q_full.index(step % BUFFERS), step // BUFFERS % 2)
        more = read(notices, step)[0] > 0
    _finish(results, read(notices, step - 1), drain(weights, values, ring, slot, phase), peak, total, TOP, D)
    if TURNS and part == 0:
        await_turn(0)


@gluon.jit(do_not_specialize=[*OPERANDS, "T", "left", "band"])
def attend_to_claimed(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    table: gl.tensor,
    sinks: gl.tensor,
    k_scale: gl.tensor,
    v_scale: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    parts: gl.tensor,
    logs: gl.tensor,
    listed: gl.tensor,
    counts: gl.tensor,
    q_strides: gl.tensor,
    k_strides: gl.tensor,
    v_strides: gl.tensor,
    scale_strides: gl.tensor,
    table_row: gl.tensor,
    pages: gl.tensor,
    T: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    band: gl.tensor,
    scale: gl.tensor,
    cap: gl.tensor,
    D: gl.constexpr,
    WIDTH: gl.constexpr,
    BLOCK_N: gl.constexpr,
    PAGE: gl.constexpr,
    WINDOW: gl.constexpr,
    BUFFERS: gl.constexpr,
    SLOTS: gl.constexpr,
    SPARE: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """The listed tiles of a `Ragged`, for `band` heads of keys at a time; with 0, for as many as the list says.

    There are BUFFERS for tiles of queries, and SLOTS in the ring. The warps that feed those have SPARE registers.
    """
    IN_FP8: gl.constexpr = k.dtype.element_ty.primitive_bitwidth == 8
    lines: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    tiles = gl.allocate_shared_memory(gl.float16 if IN_FP8 else k.dtype.element_ty, [SLOTS, BLOCK_N, WIDTH], lines)
    q_tiles = gl.allocate_shared_memory(q.dtype.element_ty, [BUFFERS * GROUPS, ROWS, WIDTH], lines)
    notices = gl.allocate_shared_memory(gl.int32, [NOTICES, FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ring = (tiles, new_barriers(SLOTS, 1 if IN_FP8 else THREADS), new_barriers(SLOTS, GROUPS))
    buffers = (q_tiles, new_barriers(BUFFERS, THREADS + 1), new_barriers(BUFFERS, GROUPS), notices)
    gdc_wait()
    gdc_launch_dependents()
    count, best = gl.load(counts), gl.load(counts + 2)
    if gl.program_id(0) >= count * kv_heads:
        return
    queries, paging = in_units(q, q_strides), (table, table_row, pages)
    keys, values = in_units(k, k_strides), in_units(v, v_strides)
    work = (listed, counts + 1, count, kv_heads, group, gl.minimum(gl.where(band > 0, band, best), kv_heads))
    scoring = (scale, cap, sinks, left, right, group)
    options = (left, right, k_scale, v_scale, scale_strides)
    results = (out, lse, parts, logs, T, kv_heads, group)
    gl.warp_specialize(
        [
            (_consume, (buffers, ring, scoring, results, 0, D, IN_FP8, WINDOW, TURNS)),
            (_consume, (buffers, ring, scoring, results, 1, D, IN_FP8, WINDOW, TURNS)),
            (produce, (queries, keys, values, paging, buffers, ring, work, options, D, PAGE)),
        ],
        [4, 4],
        [(504 - SPARE) // 2, SPARE],
    )


CONFIGS = tunedb.space(BLOCK_M=[128], BLOCK_N=[128, 64], TURNS=[True, False], BAND=[0, 4, 8, 32])


def _buffers(problem: Problem, config: Config, target: Target) -> tuple[int, int]:
    """Tiles of queries, and slots of the ring: as many as fit, up to 3 and 8."""
    rows = ((target.shared_memory or 0) - 2048) // (2 * width(problem["D"]))
    buffers = max(1, min(3, (rows - 5 * config["BLOCK_N"]) // config["BLOCK_M"]))
    return buffers, min(8, (rows - buffers * config["BLOCK_M"]) // config["BLOCK_N"])


def legal(problem: Problem, config: Config, target: Target) -> bool:
    if target.arch != "sm_90" or problem["dtype"] == "float32" or problem["layout"] != "rows":
        return False
    if problem["Hq"] > MAX_GROUP * problem["Hkv"] or (problem["fp8_cache"] and problem["D"] % 16):
        return False
    fits = has_registers(problem["D"], config["BLOCK_M"], config["BLOCK_N"])
    return fits and _buffers(problem, config, target)[1] >= 4


def picks(problem: Problem, target: Target) -> Sequence[Config]:
    """Under a narrow window, a tile has so few keys that large blocks would mostly be empty."""
    most = 64 if problem["window"] == NARROW else 128
    return [config for config in CONFIGS if config["BLOCK_N"] <= most and legal(problem, config, target)][:1]


def takes(call: Ragged) -> bool:
    """Whether it has queries to list, and 32 bits count its rows and reach across a tile of them."""
    (tokens, heads, _), (by_token, by_head, _) = call.q.shape, strides_of(call.q)
    return (
        call.tops is not None and max((tokens + 256 * call.batch) * heads, 256 * by_token + heads * by_head) <= MAX_SIZE
    )


def _may_be_uneven(problem: Problem, target: Target, call: Ragged) -> bool:
    """Whether one tile may take longer than an SM's part of all. A prompt's tiles see a quarter of L, or more."""
    longest = min(problem["S"], call.left + ROWS.value)
    prompts = max(len(call.q) - call.batch, 0) * problem["Hq"] // 128 * min(problem["L"] // 4, longest)
    return bool(longest > max(2 * tile_list.PIECE.value, prompts // (target.sm_count or 1)))


def launch(plan: Plan, config: Config, call: Ragged, out: Tensor, lse: Tensor) -> None:
    (_, kv_heads, _, size), group = call.k.shape, call.q.shape[1] // call.k.shape[1]
    may_cut = _may_be_uneven(plan.problem, plan.target, call)
    tiles = tile_list.listed(plan, call, config["BLOCK_M"], 0, group=group, may_cut=may_cut)
    parts, logs = out, lse
    if tiles.cut:
        parts = plan.empty((tiles.cut * kv_heads, config["BLOCK_M"], size), out.dtype)
        logs = plan.empty(parts.shape[:2], torch.float32)
    buffers, slots = _buffers(plan.problem, config, plan.target)
    needs_registers = plan.problem["fp8_cache"] or call.page % 4
    plan.launch(
        attend_to_claimed,
        (min(kv_heads * tiles.most, plan.target.sm_count or 1),),
        **call.operands(out, lse),
        parts=parts,
        logs=logs,
        listed=tiles.entries,
        counts=tiles.counts,
        T=len(call.q),
        left=call.left,
        band=cdiv(config["BAND"], group),
        WIDTH=width(size),
        BLOCK_N=config["BLOCK_N"],
        PAGE=call.page,
        WINDOW=call.left < UNBOUNDED or call.starts is not None,
        BUFFERS=buffers,
        SLOTS=slots,
        SPARE=72 if needs_registers else 56,
        TURNS=config["TURNS"],
        num_warps=4,
        launch_pdl=True,
    )
    if tiles.cut:
        pieces.merge(plan, call, tiles, parts, logs, out, lse)
    if call.table is not None:
        leftovers.launch(plan, call, out, lse)
