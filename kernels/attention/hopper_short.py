"""Attention of a few queries a sequence for Hopper, in Gluon, for calls that last only microseconds.

Each sequence and head of keys has programs of its own, which take its blocks of keys in turn. One alone needs no merge.
Each warp takes a part of every block, with a softmax of its own.

A program reads the lengths and works out its addresses while the kernel before it still runs. It reads the lengths
again once that has ended, and starts over if they have changed.

The products are turned: keys times queries, and values times weights. The matrix unit then takes as few as 8 rows of
queries, and their sums need half of the registers.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target

from ..primitives import prefetch
from ..tensors import cdiv
from ..warp_groups import barrier, reinterpret
from . import shares
from .call import strides_of
from .gather import UNIT, copy_tile, in_units
from .hopper_split import rows_of, staged_bytes, suits, swizzled, tile_width
from .online import FLOOR, inverse, weigh
from .ragged import EXTENTS, OPERANDS, Ragged, cache_strides, clear_rows, extent, find, look_up, place, request, widened
from .scores import capped, hide_before, hide_from, prepared, scale_of, seen_from, seen_until, with_sinks
from .shares import RULES, Few, leave
from .turns import by_row, columns_of, width

AHEAD_BYTES = 8 << 20  # of keys and values. Asking the L2 for them beforehand slows a larger call down
SHORT_BYTES = 96 << 20  # up to which this kernel is the default
SHORT_KEYS = 1024  # that one program reads in about 10 µs


@gluon.constexpr_function
def _by_warp(warps: int) -> Any:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _for_copying(keys: int, warps: int) -> Any:
    """Eight threads take a line of shared memory."""
    return gl.BlockedLayout([keys // warps // 4, UNIT.value], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _as_rows(turned: gl.tensor) -> gl.tensor:
    """From [warp, column, row] to every warp's rows, one below the other. No value moves."""
    return gl.reshape(gl.permute(turned, (0, 2, 1)), [turned.shape[0] * turned.shape[2], turned.shape[1]])


@gluon.jit
def _turned(rows: gl.tensor) -> gl.tensor:
    return gl.permute(gl.reshape(rows, [gl.num_warps(), rows.shape[0] // gl.num_warps(), rows.shape[1]]), (0, 2, 1))


@gluon.jit
def _zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return _as_rows(gl.zeros((gl.num_warps(), COLUMNS, ROWS), gl.float32, _by_warp(gl.num_warps())))


@gluon.jit
def _operand(rows: gl.tensor) -> gl.tensor:
    return gl.convert_layout(_turned(rows), gl.DotOperandLayout(1, _by_warp(gl.num_warps()), 2))


@gluon.jit
def _product(cached: gl.tensor, operand: gl.tensor, sums: gl.tensor) -> gl.tensor:
    turned = gl.convert_layout(_turned(sums), _by_warp(gl.num_warps()), assert_trivial=True)
    return _as_rows(mma_v2(cached, operand, turned))


@gluon.jit
def _take(tile: gl.tensor, TURNED: gl.constexpr) -> Any:
    """A tile as operands: one, or from fp8 its even and its odd values."""
    WARPS: gl.constexpr = gl.num_warps()
    parts = reinterpret(tile, tile.dtype, [WARPS, tile.shape[0] // WARPS, tile.shape[1]], swizzled(3))
    if TURNED:
        parts = parts.permute((0, 2, 1))
    operand = parts.load(gl.DotOperandLayout(0, _by_warp(WARPS), 2))
    return widened(operand) if tile.dtype == gl.int16 else (operand,)


@gluon.jit
def _block(first: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return first + gl.arange(0, KEYS, gl.SliceLayout(1, _for_copying(KEYS, gl.num_warps())))


@gluon.jit
def _fetch(
    sources: gl.tensor,
    ring: gl.tensor,
    stage: gl.tensor,
    numbers: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    WORDS: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """Start copying a block's keys and values, given their `numbers` from `look_up`. What no key fills is zeros."""
    if first < end:
        keys = _block(first, ring[0].shape[1])
        outer, inner, there = place(numbers, keys, end, sources[2], PAGE)
        dims = gl.arange(0, ring[0].shape[2], gl.SliceLayout(0, keys.type.layout.parent))[None, :]
        for which in gl.static_range(2):
            base, by_outer, by_inner = sources[which]
            places = outer.to(by_outer.dtype) * by_outer + inner.to(by_inner.dtype) * by_inner
            rows = (base + dims) + places.to(gl.int64)[:, None] * UNIT
            copy_tile(ring[which].index(stage), rows, there[:, None] & (dims < WORDS), ".cg")
    async_copy.commit_group()


@gluon.jit
def _source(cache: gl.tensor, strides: gl.tensor, head: gl.tensor, FAR: gl.constexpr) -> tuple[gl.tensor, ...]:
    """One head's, with its strides for `place`, in units. Unless its keys lie FAR apart, 32 bits count those."""
    base, units = in_units(cache, strides)
    INDEX: gl.constexpr = gl.int64 if FAR else gl.uint32
    return base + head.to(gl.int64) * units[1] * UNIT, gl.cast(units[0], INDEX), gl.cast(units[2], INDEX)


@gluon.jit
def _joined(values: gl.tensor, peak: gl.tensor, total: gl.tensor) -> tuple[gl.tensor, ...]:
    """The sums of all warps together, laid out for writing."""
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = values.shape[0] // WARPS
    DOWN: gl.constexpr = min(WARPS, ROWS // 2)
    layout: gl.constexpr = gl.BlockedLayout([WARPS, 1, 4], [1, 2, 16], [1, DOWN, WARPS // DOWN], [2, 1, 0])
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    shape: gl.constexpr = (WARPS, ROWS, values.shape[1])
    all_values = gl.allocate_shared_memory(gl.float32, shape, gl.SwizzledSharedLayout(8, 2, 4, [2, 1, 0]))
    peaks = gl.allocate_shared_memory(gl.float32, [WARPS, ROWS], plain)
    totals = gl.allocate_shared_memory(gl.float32, [WARPS, ROWS], plain)
    all_values.store(gl.reshape(values, shape))
    peaks.store(gl.reshape(peak, [WARPS, ROWS]))
    totals.store(gl.reshape(total, [WARPS, ROWS]))
    barrier()
    peak, total = peaks.load(gl.SliceLayout(2, layout)), totals.load(gl.SliceLayout(2, layout))
    highest = gl.max(peak, 0)
    shrink = gl.exp2(peak - highest[None, :])
    of_rows: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(0, layout))
    highest = gl.convert_layout(highest, of_rows, assert_trivial=True)
    total = gl.convert_layout(gl.sum(total * shrink, 0), of_rows, assert_trivial=True)
    return gl.sum(all_values.load(layout) * shrink[:, :, None], 0), highest, total


@gluon.jit
def _rows(row: gl.tensor, team: gl.tensor, count: gl.tensor, tops: gl.tensor) -> tuple[gl.tensor, ...]:
    """Each row's query among its sequence's, its head, and whether there is such a row."""
    head, group = team
    numbers = gl.zeros_like(row)
    if tops is not None and count > 1:
        numbers = row // group
    return numbers, head * group + row - numbers * group, row < count * group


@gluon.jit
def _queries(source: gl.tensor, row: gl.tensor, team: gl.tensor, found: gl.tensor, shape: gl.constexpr) -> gl.tensor:
    """Each warp's copy of a tile. `shape` is its rows, its columns, D, and the values that a thread reads at once."""
    q, strides, tops = source
    ROWS: gl.constexpr = shape[0]
    layout: gl.constexpr = gl.DotOperandLayout(1, _by_warp(gl.num_warps()), shape[3])
    dims = columns_of(_as_rows(gl.zeros((gl.num_warps(), shape[1], ROWS), gl.int32, layout)))
    lanes = gl.arange(0, gl.num_warps() * ROWS, gl.SliceLayout(1, dims.type.layout.parent))
    numbers, heads, wanted = _rows(row + lanes % ROWS, team, found[1], tops)
    places = (found[0] + numbers).to(gl.int64) * (strides[0] // UNIT) + heads.to(gl.int64) * (strides[1] // UNIT)
    return gl.load(q + places[:, None] * UNIT + dims[None, :], wanted[:, None] & (dims < shape[2])[None, :], 0.0)


@gluon.jit
def _added(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> tuple[int, ...]:
    return a + e, b + f, c + g, d + h


@gluon.jit
def _guess(b: gl.tensor, batch: gl.tensor, PAGE: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The `extent` while it may still change. One warp reads it for all, since they must take the same steps."""
    tops, offsets, lengths, starts, sizes = batch
    layout: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0]))
    reads = gl.arange(0, gl.num_warps(), layout) == 0
    top, count, start, end = extent(gl.where(reads, b, sizes[0]), tops, offsets, lengths, starts, sizes, PAGE, True)
    return gl.reduce((top * reads, count * reads, start * reads, end * reads), 0, _added)  # type: ignore[no-any-return]


@gluon.jit(do_not_specialize=[*EXTENTS, *OPERANDS, *RULES, "tiles", "ahead"])
def attend_in_step(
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
    tiles: gl.tensor,
    ahead: gl.tensor,
    D: gl.constexpr,
    WIDTH: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK_S: gl.constexpr,
    SEQS: gl.constexpr,
    PAGE: gl.constexpr,
    STAGES: gl.constexpr,
    SAME: gl.constexpr,
    FAR: gl.constexpr,
    SM90: gl.constexpr,
) -> None:
    """As `split_kv.attend_to_share`. A block has WIDTH times 16 bits for each key. A head of keys has so many `tiles`.

    If `ahead`, a program first asks the L2 for its first blocks. Without a merge, it also clears the unused tokens.
    """
    HALVES: gl.constexpr = 16 // k.dtype.element_ty.primitive_bitwidth
    WARPS: gl.constexpr = gl.num_warps()
    PART: gl.constexpr = BLOCK_S // WARPS
    head, program, b, programs = gl.program_id(0), gl.program_id(1), gl.program_id(2), gl.num_programs(1)
    first_row = 0
    if tiles > 1:
        head, first_row = head // tiles, head % tiles * ROWS
    team, sizes, all_heads = (head, group), (B, T, S, left), kv_heads * group
    results = (out, lse, shares, logs, T, all_heads, B.to(gl.int64) * programs)
    k_strides, v_strides = cache_strides(k_strides, v_strides, 1, SAME)
    sources = (_source(k, k_strides, head, FAR), _source(v, v_strides, head, FAR), pages)
    caches = (k + head.to(gl.int64) * k_strides[1], v + head.to(gl.int64) * v_strides[1], k_strides, v_strides, pages)
    entries = b.to(gl.int64) * table_row if PAGE else b
    k_scale_at = b.to(gl.int64) * scale_strides[0] + head * scale_strides[1]
    v_scale_at = b.to(gl.int64) * scale_strides[2] + head * scale_strides[3]
    of_rows: gl.constexpr = gl.SliceLayout(1, _zeros(ROWS, PART).type.layout)
    lanes = gl.arange(0, WARPS * ROWS, of_rows)

    found = _guess(b, (tops, offsets, lengths, starts, sizes), PAGE)
    threads = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    token, asked = gl.minimum(found[0], T - 1), head * group + gl.minimum(threads // 2, group - 1)
    prefetch(q + token.to(gl.int64) * q_strides[0] + asked.to(gl.int64) * q_strides[1] + threads % 2 * (D // 2))
    if (ahead != 0) & (found[2] + program * BLOCK_S < found[3]):
        soon = found[2] + (threads // BLOCK_S * programs + program) * BLOCK_S + threads % BLOCK_S
        request(caches, table, entries, soon, found[3], PAGE, D)

    is_guess = gl.to_tensor(True)
    while is_guess:
        top, count, start, end = found
        sharers = gl.where(count > few, 1, programs)  # the slots have no room for more queries
        own, step = start + program * BLOCK_S, sharers * BLOCK_S
        last = gl.where((count > 0) & (program < sharers), end, 0)
        final = found
        for row in range(first_row, gl.maximum(count * group, first_row + 1), tiles * ROWS):
            gdc_wait()  # inside the loop, or the assembler would move it above all that comes before
            gdc_launch_dependents()
            held: gl.constexpr = sources[0][0].dtype.element_ty
            k_tiles = gl.allocate_shared_memory(held, [STAGES, BLOCK_S, WIDTH], swizzled(2))
            ring = (k_tiles, gl.allocate_shared_memory(held, [STAGES, BLOCK_S, WIDTH], swizzled(2)))
            coming = look_up(table, entries, _block(own, BLOCK_S), last, PAGE)
            for early in gl.static_range(STAGES):
                numbers = coming
                coming = look_up(table, entries, _block(own + (early + 1) * step, BLOCK_S), last, PAGE)
                _fetch(sources, ring, early, numbers, own + early * step, last, D // HALVES, PAGE)
            whole = _queries((q, q_strides, tops), row, team, found, (ROWS, WIDTH * HALVES, D, 2 * HALVES))
            final = extent(b, tops, offsets, lengths, starts, sizes, PAGE)
            v_factor = scale_of(v_scale, v_scale_at)
            whole, scales = prepared(whole, k.dtype.element_ty, scale, scale_of(k_scale, k_scale_at))
            if HALVES == 2:
                pair = gl.split(gl.reshape(whole, [WARPS * ROWS, WIDTH, 2]))
                queries = (_operand(pair[0]), _operand(pair[1]))
                scales = gl.convert_layout(scales, of_rows)
            else:
                queries = (_operand(whole),)  # type: ignore[assignment]

            numbers, heads, wanted = _rows(row + lanes % ROWS, team, count, tops)
            peak, total = gl.full(lanes.shape, FLOOR, gl.float32, of_rows), gl.zeros(lanes.shape, gl.float32, of_rows)
            peak, total = with_sinks(sinks, heads, wanted & (lanes < ROWS) & (program == 0), peak, total)
            even = _zeros(ROWS, WIDTH)
            odd, owns, part = gl.zeros_like(even), end - count + numbers, lanes // ROWS * PART
            froms, untils = seen_from(owns, start, left) - part, seen_until(owns, end, right) - part
            stage = 0
            for first in range(own, last, step):
                products = _zeros(ROWS, PART)
                if PAGE:
                    keys = first + part[:, None] + columns_of(products)[None, :]
                    there = find(table, entries, keys, last, pages, PAGE)[2]
                async_copy.wait_group(STAGES - 1)
                barrier()
                operands = _take(ring[0].index(stage), False)
                for half in gl.static_range(HALVES):
                    products = _product(operands[half], queries[half], products)
                operands = _take(ring[1].index(stage), True)
                barrier()
                _fetch(sources, ring, stage, coming, first + STAGES * step, last, D // HALVES, PAGE)
                coming = look_up(table, entries, _block(first + (STAGES + 1) * step, BLOCK_S), last, PAGE)
                stage = gl.where(stage == STAGES - 1, 0, stage + 1)

                scores, factor = capped(products, peak, scales, cap, True)
                scores = hide_from(scores, columns_of(scores), untils - first)
                if PAGE:
                    scores = gl.where(there, scores, float("-inf"))
                if tops is not None:
                    scores = hide_before(scores, columns_of(scores), froms - first)
                weights, shrink, peak, total = weigh(scores, factor, peak, total)
                weights = _operand(weights.to(whole.dtype))
                even = _product(operands[0], weights, by_row(shrink, even))
                if HALVES == 2:
                    odd = _product(operands[1], weights, by_row(shrink, odd))

            is_guess = (final[0] != top) | (final[1] != count) | (final[2] != start) | (final[3] != end)
            if ~is_guess & ((program == 0) | (own < last)):
                values = gl.reshape(gl.join(even, odd), [WARPS * ROWS, 2 * WIDTH]) if HALVES == 2 else even
                result, highest, weight = _joined(values, peak, total)
                result *= (inverse(weight) * v_factor)[:, None]
                rows = _rows(row + gl.arange(0, ROWS, weight.type.layout), team, count, tops)
                is_whole, slot = (sharers == 1) | (end - start <= BLOCK_S), b.to(gl.int64) * programs + program
                leave((result, highest, weight), rows, columns_of(result), is_whole, top, slot, results, D, True)
        found = final

    if tops is not None and programs == 1:
        after = extent(B - 1, tops, None, None, None, sizes, PAGE)
        unused = after[0] + after[1] + b
        for each in range(gl.program_id(0), gl.where(unused < T, all_heads, 0), gl.num_programs(0)):
            dims = gl.arange(0, WIDTH * HALVES, threads.type.layout)
            clear_rows(out, lse, unused, B, (each, all_heads, dims, T), D)


_TILES = (64, 4, 2, 128), (64, 4, 2, 255), (64, 4, 2, 168), (128, 8, 2, 128), (64, 4, 1, 255)
CONFIGS = [
    {"BLOCK_S": block, "PER_SM": count, "REGISTERS": registers, "num_warps": warps, "num_stages": stages}
    for block, warps, stages, registers in _TILES
    for count in (0, 1, 2, 4)
]


def _tile_rows(problem: Problem) -> int:
    return 8 if rows_of(problem) <= 8 or problem["D"] > 128 else 16


def _teams(problem: Problem) -> int:
    return int(problem["B"] * problem["Hkv"] * cdiv(rows_of(problem), _tile_rows(problem)))


def _programs(problem: Problem, per_sm: int, target: Target) -> int:
    """For each team."""
    return max(1, per_sm * (target.sm_count or 1) // _teams(problem))


def _longest(problem: Problem) -> int:
    return int(min(problem["S"], problem.shape.get("window") or problem["S"]))


def _bytes(problem: Problem) -> int:
    each = 2 if problem.shape.get("fp8_cache") else 4
    return int(problem["B"] * problem["Hkv"] * _longest(problem) * problem["D"] * each)


def _fits(problem: Problem, config: Config) -> bool:
    """With no spills. What spills before the wait takes a microsecond to come back after it."""
    sums = _tile_rows(problem) * width(problem["D"])
    if sums > 1024 or problem.shape.get("fp8_cache"):
        registers = 255
    elif sums > 512 or problem["page"]:
        registers = 168
    else:
        registers = 128
    return bool(registers <= config["REGISTERS"] and 32 << 10 <= staged_bytes(problem, config) <= 64 << 10)


def legal(problem: Problem, config: Config, target: Target) -> bool:
    """A PER_SM of 0 gives each team one program. Any other must give it more than the one before does.

    With queries counted, S is only a hint, and one sequence of a captured graph may hold nearly all the keys. Unless a
    window prevents that, its programs alone must fill half of the SMs.
    """
    if not suits(problem, target) or problem["B"] >= 2**16 or not _fits(problem, config):
        return False
    per_sm, blocks = config["PER_SM"], cdiv(_longest(problem), config["BLOCK_S"])
    if "L" in problem.shape and not 0 < problem["window"] <= SHORT_KEYS and problem["B"] > 2 * per_sm:
        return False
    if not per_sm:
        return blocks <= 4 or 3 * _teams(problem) >= (target.sm_count or 1)
    return _programs(problem, per_sm // 2, target) < min(_programs(problem, per_sm, target), blocks)


def picks(problem: Problem, target: Target) -> Sequence[Config]:
    """Many short sequences are read sooner here at any size. Through a table, only a few blocks a program are."""
    if not suits(problem, target) or (_bytes(problem) > SHORT_BYTES and 2 * _longest(problem) > SHORT_KEYS):
        return []
    counts = [0, 1, 2] if _longest(problem) <= SHORT_KEYS else [1, 2]
    if problem["page"]:
        counts = [n for n in (0, 1) if _longest(problem) <= 256 * _programs(problem, n, target)]
    return [config for config in CONFIGS if config["PER_SM"] in counts and legal(problem, config, target)][:1]


def _is_far(cache: Tensor) -> bool:
    last = sum((size - 1) * stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
    return last * cache.element_size() >= 16 << 32


def launch(plan: Plan, config: Config, call: Ragged, out: Tensor, lse: Tensor | None, few: Few) -> None:
    problem, block = plan.problem, config["BLOCK_S"]
    tiles, blocks = cdiv(rows_of(problem), _tile_rows(problem)), cdiv(min(call.room, call.left + few.queries), block)
    programs = max(1, min(blocks, _programs(problem, config["PER_SM"], plan.target)))
    common = shares.arguments(plan, call, few, block, 1, programs)
    plan.launch(
        attend_in_step,
        (problem["Hkv"] * tiles, programs, call.batch),
        **common,
        **call.operands(out, lse),
        tiles=tiles,
        ahead=int(_bytes(problem) <= AHEAD_BYTES),
        ROWS=_tile_rows(problem),
        WIDTH=tile_width(problem),
        STAGES=config["num_stages"],
        SAME=strides_of(call.k) == strides_of(call.v),
        FAR=_is_far(call.k) or _is_far(call.v),
        num_warps=config["num_warps"],
        maxnreg=config["REGISTERS"],
    )
    if programs > 1:
        shares.merge(plan, call, out, lse, common, programs, has_room=True)
