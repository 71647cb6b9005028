"""Attention of a few queries a sequence for Hopper, in Gluon. Each SM has one program, which takes `shares` of keys.

Four warps keep a ring of keys and values full, without a pause from one sequence to the next. Four others each take 16
rows and a part of every block, with a softmax of their own, and meet only at the end of a share.

Shared memory can be read transposed only in units of 16 bits. So an fp8 cache is read in pairs, and its even and its
odd values are multiplied apart.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target

from ..primitives import prefetch
from ..tensors import MAX_SIZE, cdiv
from ..warp_groups import barrier, new_barriers, next_slot, reinterpret
from . import shares
from .gather import THREADS, UNIT, feed, find_block, in_units, look_up_block, runs_in
from .online import FLOOR, inverse, weigh
from .ragged import EXTENTS, OPERANDS, Ragged, extent, find, request, widened
from .scores import capped, hide_before, hide_from, prepared, scale_of, seen_from, seen_until, with_sinks
from .shares import RULES, Few, lay_out, leave, share_at, slot_of, slots_for, stretch
from .turns import by_row, columns_of, width

LANES = gl.constexpr(64)  # rows of all four warps: a tile's rows, once for each part of a block
_BY_WARP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))


@gluon.constexpr_function
def _by_part(parts: int) -> Any:
    return gl.NVMMADistributedLayout([2, 0], [parts, 4 // parts, 1], [1, 16, 8])


@gluon.constexpr_function
def swizzled(rank: int) -> Any:
    return gl.SwizzledSharedLayout(8, 1, 8, list(range(rank - 1, -1, -1)))


@gluon.jit
def _stretch_of(team: gl.tensor, batch: gl.tensor, shape: gl.constexpr, EARLY: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The pool's blocks, and this program's. Each warp gets them all, and then needs no barrier.

    The warps divide the reading of a large pool, and early reading, which passes the L1.
    """
    SEQS: gl.constexpr = shape[0]
    by_each: gl.constexpr = gl.BlockedLayout([(SEQS + 31) // 32], [32], [4], [0])
    by_all: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    pooled = team[0] * SEQS + gl.arange(0, SEQS, by_all if EARLY or SEQS > THREADS else by_each)
    ends = gl.convert_layout(lay_out(pooled, batch, shape[1], shape[2], EARLY), by_each)
    blocks, program, programs = gl.max(ends, 0), gl.program_id(1), gl.num_programs(1)
    return ends, stretch(program, blocks, programs), stretch(program + 1, blocks, programs)


@gluon.jit
def _produce(
    k: gl.tensor,
    v: gl.tensor,
    paging: gl.tensor,
    ring: gl.tensor,
    team: gl.tensor,
    batch: gl.tensor,
    D: gl.constexpr,
    SEQS: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    pool, head, group, row, step = team
    KEYS: gl.constexpr = ring[0].shape[1]
    HALVES: gl.constexpr = 2 if ring[0].dtype == gl.int16 else 1
    gdc_wait()
    gdc_launch_dependents()
    ends, at, stop = _stretch_of(team, batch, (SEQS, PAGE, KEYS), False)
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    while at < stop:
        b, found, keys, bounds = share_at(at, stop, ends, pool, batch, PAGE, KEYS)
        for _row in range(row, found[1] * group, step):
            numbers = look_up_block(paging, b, keys[0], keys[1], KEYS, PAGE, 1)
            for first in range(keys[0], keys[1], KEYS):
                block = find_block(paging, numbers, first, keys, KEYS, PAGE, 1)
                numbers = look_up_block(paging, b, first + KEYS, keys[1], KEYS, PAGE, 1)
                slot, phase = feed(k, runs_in(k, head, block), ring, slot, phase, D // HALVES)
                slot, phase = feed(v, runs_in(v, head, block), ring, slot, phase, D // HALVES)
        at = bounds[1]


@gluon.jit
def _product(x: gl.tensor, y: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """Of x, by warp, and y, which is [part, K, N]; added to the `sums`, which are by warp too."""
    PARTS: gl.constexpr = y.shape[0]
    layout: gl.constexpr = _by_part(PARTS)
    x = gl.reshape(x, [PARTS, LANES // PARTS, x.shape[1]])
    x = gl.convert_layout(x, gl.DotOperandLayout(0, layout, 2), assert_trivial=True)
    parts = gl.convert_layout(gl.reshape(sums, [PARTS, LANES // PARTS, sums.shape[1]]), layout, assert_trivial=True)
    return gl.convert_layout(gl.reshape(mma_v2(x, y, parts), sums.shape), _BY_WARP, assert_trivial=True)


@gluon.jit
def _take(ring: gl.tensor, slot: gl.tensor, phase: gl.tensor, PARTS: gl.constexpr, TURNED: gl.constexpr) -> Any:
    """A tile as operands: one, or from fp8 its even and its odd values."""
    tiles, full, _ = ring
    mbarrier.wait(full.index(slot), phase)
    tile = reinterpret(tiles.index(slot), tiles.dtype, [PARTS, tiles.shape[1] // PARTS, tiles.shape[2]], swizzled(3))
    if TURNED:
        tile = tile.permute((0, 2, 1))
    operand = tile.load(gl.DotOperandLayout(1, _by_part(PARTS), 2))
    return widened(operand) if tiles.dtype == gl.int16 else (operand,)


@gluon.jit
def _is_there(paging: gl.tensor, b: gl.tensor, first: gl.tensor, last: gl.tensor, like: gl.constexpr) -> gl.tensor:
    """For each score of a block, whether its key is in the share and in a page. `like` is (PAGE, keys, parts)."""
    table, table_row, pages = paging
    PARTS: gl.constexpr = like[2]
    COUNT: gl.constexpr = like[1] // PARTS
    layout: gl.constexpr = gl.SliceLayout(1, _by_part(PARTS))
    keys = gl.arange(0, PARTS, gl.SliceLayout(1, layout))[:, None] * COUNT
    keys += gl.arange(0, COUNT, gl.SliceLayout(0, layout))[None, :]
    there = find(table, b.to(gl.int64) * table_row, first + keys, last, pages, like[0])[2]
    there = gl.broadcast(there[:, None, :], gl.zeros((PARTS, LANES // PARTS, COUNT), gl.int1, _by_part(PARTS)))[0]
    return gl.convert_layout(gl.reshape(there, [LANES, COUNT]), _BY_WARP, assert_trivial=True)


@gluon.jit
def _joined(values: gl.tensor, peak: gl.tensor, total: gl.tensor, PARTS: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The sums of all parts together, laid out for writing."""
    ROWS: gl.constexpr = LANES // PARTS
    layout: gl.constexpr = gl.BlockedLayout([PARTS, 1, 4], [1, 2, 16], [1, 4, 1], [2, 1, 0])
    peak, total = gl.split(
        gl.convert_layout(
            gl.reshape(gl.join(peak, total), [PARTS, ROWS, 2]),
            gl.BlockedLayout([PARTS, 1, 2], [1, 2, 16], [1, 4, 1], [2, 1, 0]),
        )
    )
    peak = gl.convert_layout(peak, gl.SliceLayout(2, layout), assert_trivial=True)
    total = gl.convert_layout(total, gl.SliceLayout(2, layout), assert_trivial=True)
    values = gl.convert_layout(gl.reshape(values, [PARTS, ROWS, values.shape[1]]), layout)
    highest = gl.max(peak, 0)
    shrink = gl.exp2(peak - highest[None, :])
    of_rows: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(0, layout))
    highest = gl.convert_layout(highest, of_rows, assert_trivial=True)
    total = gl.convert_layout(gl.sum(total * shrink, 0), of_rows, assert_trivial=True)
    return gl.sum(values * shrink[:, :, None], 0), highest, total


@gluon.jit
def _rows(row: gl.tensor, team: gl.tensor, count: gl.tensor) -> tuple[gl.tensor, ...]:
    """Each row's query among its sequence's, its head, and whether there is such a row."""
    head, group = team[1], team[2]
    numbers = row // group
    return numbers, head * group + row - numbers * group, numbers < count


@gluon.jit
def _request_sequences(
    q: gl.tensor,
    q_strides: gl.tensor,
    paging: gl.tensor,
    first: gl.tensor,
    team: gl.tensor,
    batch: gl.tensor,
    D: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """For 8 sequences from `first`, start bringing the first queries and the first entries of the table into the L2."""
    head, group = team[1], team[2]
    threads = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [4], [0]))
    b, lane = gl.minimum(first + threads // 16, batch[4][0] - 1), threads % 16
    top, count, start, end = extent(b, batch[0], batch[1], batch[2], batch[3], batch[4], PAGE, True)
    places = top.to(gl.int64) * q_strides[0] + (head * group + gl.minimum(lane, group - 1)).to(gl.int64) * q_strides[1]
    for line in gl.static_range(0, D, 64):
        prefetch(q + gl.where(count > 0, places, 0) + line)
    if PAGE:
        entries = gl.minimum(start // PAGE + lane * 32, (end - 1) // PAGE)
        prefetch(paging[0] + b.to(gl.int64) * paging[1] + gl.maximum(entries, 0))


@gluon.jit
def _consume(
    q: gl.tensor,
    q_strides: gl.tensor,
    caches: gl.tensor,
    paging: gl.tensor,
    ring: gl.tensor,
    team: gl.tensor,
    batch: gl.tensor,
    scoring: gl.tensor,
    results: gl.tensor,
    D: gl.constexpr,
    ROWS: gl.constexpr,
    SEQS: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    pool, head, group, first_row, step = team
    scale, cap, right, sinks, k_scale, v_scale, scale_strides = scoring
    tiles, free = ring[0], ring[2]
    KEYS: gl.constexpr = tiles.shape[1]
    WIDTH: gl.constexpr = tiles.shape[2]
    PARTS: gl.constexpr = LANES // ROWS
    HALVES: gl.constexpr = 2 if tiles.dtype == gl.int16 else 1
    of_rows: gl.constexpr = gl.SliceLayout(1, _BY_WARP)
    of_queries: gl.constexpr = gl.DotOperandLayout(0, _BY_WARP, 2 * HALVES)
    guess, begin, finish = _stretch_of(team, batch, (SEQS, PAGE, KEYS), True)
    share = share_at(begin, finish, guess, pool, batch, PAGE, KEYS, True)
    soon = share[2][0] + gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [4], [0]))
    # The lengths may yet change, which only wastes the request.
    request(caches, paging[0], share[0].to(gl.int64) * paging[1], soon, share[2][1], PAGE, D)
    _request_sequences(q, q_strides, paging, share[0], team, batch, D, PAGE)
    gdc_wait()
    ends, at, stop = _stretch_of(team, batch, (SEQS, PAGE, KEYS), False)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    while at < stop:
        b, found, keys, bounds = share_at(at, stop, ends, pool, batch, PAGE, KEYS)
        top, count, start, end = found
        k_factor = scale_of(k_scale, b.to(gl.int64) * scale_strides[0] + head * scale_strides[1])
        v_factor = scale_of(v_scale, b.to(gl.int64) * scale_strides[2] + head * scale_strides[3])
        for row in range(first_row, count * group, step):
            lanes = gl.arange(0, LANES, of_rows)
            numbers, heads, wanted = _rows(row + lanes % ROWS, team, count)
            places = (top + numbers).to(gl.int64) * (q_strides[0] // UNIT) + heads.to(gl.int64) * (q_strides[1] // UNIT)
            places = gl.convert_layout(gl.where(wanted, places, -1), gl.SliceLayout(1, of_queries))[:, None]
            dims = gl.arange(0, WIDTH * HALVES, gl.SliceLayout(0, of_queries))[None, :]
            whole = gl.load(q + places * UNIT + dims, (places >= 0) & (dims < D), 0.0)
            whole, scales = prepared(whole, caches[0].dtype.element_ty, scale, k_factor)
            if HALVES == 2:
                queries = gl.split(gl.reshape(whole, [LANES, WIDTH, 2]))
                scales = gl.convert_layout(scales, of_rows, assert_trivial=True)
            else:
                queries = (whole,)

            peak, total = gl.full((LANES,), FLOOR, gl.float32, of_rows), gl.zeros((LANES,), gl.float32, of_rows)
            peak, total = with_sinks(sinks, heads, wanted & (lanes < ROWS) & (at == bounds[0]), peak, total)
            even = gl.zeros((LANES, WIDTH), gl.float32, _BY_WARP)
            odd, owns, part = gl.zeros_like(even), end - count + numbers, lanes // ROWS * (KEYS // PARTS)
            starts, untils = seen_from(owns, start, batch[4][3]) - part, seen_until(owns, end, right) - part
            for first in range(keys[0], keys[1], KEYS):
                there = _is_there(paging, b, first, keys[1], (PAGE, KEYS, PARTS))
                operands = _take(ring, slot, phase, PARTS, True)
                products = gl.zeros((LANES, KEYS // PARTS), gl.float32, _BY_WARP)
                for half in gl.static_range(HALVES):
                    products = _product(queries[half], operands[half], products)
                barrier()
                mbarrier.arrive(free.index(slot))
                slot, phase = next_slot(slot, phase, tiles.shape[0])
                scores, factor = capped(products, peak, scales, cap, True)
                scores = gl.where(there, scores, float("-inf"))
                if batch[0] is not None:
                    scores = hide_from(scores, columns_of(scores), untils - first)
                    scores = hide_before(scores, columns_of(scores), starts - first)
                weights, shrink, peak, total = weigh(scores, factor, peak, total)
                weights = weights.to(whole.dtype)
                operands = _take(ring, slot, phase, PARTS, False)
                even = _product(weights, operands[0], by_row(shrink, even))
                if HALVES == 2:
                    odd = _product(weights, operands[1], by_row(shrink, odd))
                barrier()
                mbarrier.arrive(free.index(slot))
                slot, phase = next_slot(slot, phase, tiles.shape[0])

            values = gl.reshape(gl.join(even, odd), [LANES, 2 * WIDTH]) if HALVES == 2 else even
            result, highest, weight = _joined(values, peak, total, PARTS)
            result *= (inverse(weight) * v_factor)[:, None]
            rows = _rows(row + gl.arange(0, ROWS, weight.type.layout), team, count)
            is_whole, place = (
                (at == bounds[0]) & (bounds[1] <= stop),
                slot_of(b, gl.program_id(1), gl.num_programs(1), SEQS),
            )
            leave((result, highest, weight), rows, columns_of(result), is_whole, top, place, results, D, True)
        at = bounds[1]


@gluon.jit(do_not_specialize=[*EXTENTS, *OPERANDS, *RULES])
def attend_to_stream(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    tops: gl.tensor,
    offsets: gl.tensor,
    lengths: gl.tensor,
    starts: gl.tensor,
    table: gl.tensor,
    sinks: gl.tensor,
    k_scale: gl.tensor,
    v_scale: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    shares: gl.tensor,
    logs: gl.tensor,
    q_strides: gl.tensor,
    k_strides: gl.tensor,
    v_strides: gl.tensor,
    scale_strides: gl.tensor,
    B: gl.tensor,
    T: gl.tensor,
    S: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    few: gl.tensor,
    alone: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    pages: gl.tensor,
    table_row: gl.tensor,
    scale: gl.tensor,
    cap: gl.tensor,
    D: gl.constexpr,
    WIDTH: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK_S: gl.constexpr,
    SEQS: gl.constexpr,
    PAGE: gl.constexpr,
    SLOTS: gl.constexpr,
    SM90: gl.constexpr,
) -> None:
    """As `split_kv.attend_to_share`. A tile in the ring has WIDTH times 16 bits for each key."""
    HALVES: gl.constexpr = 16 // k.dtype.element_ty.primitive_bitwidth
    held: gl.constexpr = gl.int16 if HALVES == 2 else k.dtype.element_ty
    tiles = gl.allocate_shared_memory(held, [SLOTS, BLOCK_S, WIDTH], swizzled(2))
    ring = (tiles, new_barriers(SLOTS, THREADS), new_barriers(SLOTS, 1))
    count = gl.cdiv(few * group, ROWS)
    pool, head = gl.program_id(0) // count // kv_heads, gl.program_id(0) // count % kv_heads
    team = (pool, head, group, gl.program_id(0) % count * ROWS, count * ROWS)
    batch = (tops, offsets, lengths, starts, (B, T, S, left), few, alone)
    paging = (table, gl.to_tensor(1) if table is None else table_row, pages)
    keys, values = in_units(k, k_strides), in_units(v, v_strides)
    caches = (k + head.to(gl.int64) * k_strides[1], v + head.to(gl.int64) * v_strides[1], k_strides, v_strides, pages)
    scoring = (scale, cap, right, sinks, k_scale, v_scale, scale_strides)
    results = (out, lse, shares, logs, T, kv_heads * group, slots_for(B, gl.num_programs(1), SEQS))
    gl.warp_specialize(
        [
            (_consume, (q, q_strides, caches, paging, ring, team, batch, scoring, results, D, ROWS, SEQS, PAGE)),
            (_produce, (keys, values, paging, ring, team, batch, D, SEQS, PAGE)),
        ],
        [4],
        [72 if BLOCK_S == 64 else 112],
    )


CONFIGS = [{"BLOCK_S": block, "num_stages": stages} for block, stages in ((128, 3), (64, 8), (64, 4), (64, 2))]


def tile_width(problem: Problem) -> int:
    return width(problem["D"] // 2 if problem.shape.get("fp8_cache") else problem["D"])


def staged_bytes(problem: Problem, config: Config) -> int:
    return int(4 * config["BLOCK_S"] * tile_width(problem) * config["num_stages"])


def rows_of(problem: Problem) -> int:
    """The pairs of a query and a head that have the same keys."""
    return int(problem.shape.get("L", 1) * problem["Hq"] // problem["Hkv"])


def suits(problem: Problem, target: Target) -> bool:
    if target.arch != "sm_90" or problem["dtype"] == "float32" or problem["layout"] != "rows":
        return False
    if not problem.work or problem["B"] * problem["Hq"] > MAX_SIZE or problem["Hq"] % problem["Hkv"]:
        return False
    return not (problem.shape.get("fp8_cache") and problem["D"] % 16)


def legal(problem: Problem, config: Config, target: Target) -> bool:
    """With a smaller ring, two programs may land on one SM, and the call then takes up to 40% longer."""
    if not suits(problem, target) or (config["BLOCK_S"] > 64 and rows_of(problem) > 16):
        return False
    return 96 << 10 <= staged_bytes(problem, config) <= 128 << 10


def picks(problem: Problem, target: Target) -> Sequence[Config]:
    return [config for config in CONFIGS if legal(problem, config, target)][:1]


def launch(plan: Plan, config: Config, call: Ragged, out: Tensor, lse: Tensor | None, few: Few) -> None:
    """The count of programs follows the room in the cache: a captured graph may meet any lengths."""
    block, pool = config["BLOCK_S"], shares.pool_for(call)
    blocks = min(call.batch, pool) * cdiv(min(call.room, call.left + few.queries), block)
    programs = max(1, min(blocks, (plan.target.sm_count or 1) // few.teams(call, pool)))
    is_narrow = few.rows == 16 and call.q.shape[2] <= 128 and block == 64
    common = shares.arguments(plan, call, few, block, pool, programs)
    plan.launch(
        attend_to_stream,
        (few.teams(call, pool), programs),
        **common,
        **call.operands(out, lse),
        ROWS=few.rows,
        WIDTH=tile_width(plan.problem),
        SLOTS=2 * config["num_stages"],
        num_warps=4,
        maxnreg=128 if is_narrow else 160,  # what is left lets the merge start early
    )
    shares.merge(plan, call, out, lse, common, programs, has_room=True)
