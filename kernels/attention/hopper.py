"""Flash attention for Hopper, in Gluon: persistent programs whose warps have separate jobs.

One warp feeds a ring of K and V tiles through the tensor memory accelerator. Each of two or three groups of four warps
owns 64 queries. A group starts one block's scores together with the previous block's P @ V, and takes its softmax while
the matrix unit works for the next group; with TURNS, barriers hold them to that order. The overlap carries on from one
tile of queries into the next, which is what short sequences need.

Packed sequences use the same kernel, with their tiles read from a list. See `_describe` for how each is kept apart.
"""

from math import gcd
from typing import Any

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

from ..primitives import locate
from ..tensors import cdiv, copied
from ..warp_groups import (
    ROWS,
    await_turn,
    barrier,
    give_turn,
    load_tile,
    new_barriers,
    next_slot,
    reinterpret,
    store_tile,
    sums,
)
from . import tile_list
from .call import TENSOR_MASKS, Attention, padded
from .flash import BANDS, is_causal, suits
from .online import FLOOR
from .ragged import Ragged
from .scores import LOG2_E
from .tile_list import ENTRY

_FAR = gl.constexpr(2**30)
_LINE = gl.constexpr(64)  # values in a line of shared memory
_TO_BF16, _TO_FP16 = (gl.constexpr(f"cvt.rn.{half}x2.f32 $0, $3, $2; mov.b32 $1, 0;") for half in ("bf16", "f16"))


@gluon.jit
def _place(step: gl.tensor, run: gl.tensor) -> gl.tensor:
    """A program's next tile. Programs take `run` tiles each, in an order that reverses in every round."""
    programs, lap = gl.num_programs(0), step // run
    return (
        lap * programs + gl.where(lap % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    ) * run + step % run


@gluon.jit
def _tile(step: gl.tensor, work: gl.tensor, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Where its queries and its keys begin; their number, how many its first query may see, and in how many blocks.

    In runs of two, a head's tiles go longest, shortest, second longest and so on, so that all pairs take equally long.
    """
    heads, all_heads, group, tiles, S, reach, band, run, listed, pages = work
    head, tile = locate(gl.minimum(_place(step, run), all_heads * tiles - 1), all_heads, tiles, band)
    if listed is None:
        top = gl.where(tile % run == 0, tiles - 1 - tile // run, tile // run) * BLOCK_M
        queries, keys = (head // heads, head % heads, top), (head // heads, head % heads // group, top * 0)
        count, seen = S, top + reach + 1
    else:
        entry = listed + tile * ENTRY
        rest, end = gl.load(entry + 2), gl.load(entry + 4)
        count = gl.where(rest > 0, end - gl.load(entry + 3), 0)
        queries, keys = (gl.load(entry + 1) + rest, head, _FAR - rest), (end, head // group, _FAR - count)
        if pages[0] is not None:
            keys = (gl.load(entry), head // group, end * 0)
        seen = count - rest + reach + 1
    return queries, keys, count, seen, gl.maximum(gl.cdiv(gl.minimum(count, seen + BLOCK_M - 1), BLOCK_N), 1)


@gluon.jit
def _load(source: gl.tensor, where: gl.tensor, arrived: gl.tensor, buffer: gl.tensor, wanted: gl.tensor) -> None:
    mbarrier.expect(arrived, source.block_type.nbytes, wanted)
    if len(source.block_shape) == 4:
        load_tile(source, [where[0], where[1], where[2], 0], arrived, buffer, wanted)
    else:
        load_tile(source, [_FAR, where[0], where[1], where[2], 0], arrived, buffer, wanted)


@gluon.jit
def _gather(
    source: gl.tensor,
    where: gl.tensor,
    pages: gl.tensor,
    ring: gl.tensor,
    slot: gl.tensor,
    phase: gl.tensor,
    PAGE: gl.constexpr,
) -> None:
    """A tile, in pieces that each lie within one page and one line of shared memory. What no key fills is zeros."""
    tiles, full, free = ring
    table, table_row, count, step = pages
    PIECE: gl.constexpr = source.block_shape[-2]
    PIECES: gl.constexpr = tiles.shape[-2] // PIECE
    LINES: gl.constexpr = tiles.shape[-1] // _LINE
    pieces = reinterpret(
        tiles, tiles.dtype, _stacked(tiles.shape[0] * LINES * PIECES, source.block_shape), source.layout
    )
    table += where[0].to(gl.int64) * table_row
    found = ()  # type: Any
    for piece in gl.static_range(PIECES):
        key = where[2] + piece * PIECE
        found += (gl.load(table + key.to(gl.uint32) // PAGE, (key >= 0) & (key < where[3]), -1),)
    mbarrier.wait(free.index(slot), phase)
    mbarrier.expect(full.index(slot), source.block_type.nbytes * PIECES * LINES)
    for piece in gl.static_range(PIECES):
        key, page = where[2] + piece * PIECE, found[piece]
        keys = gl.where((page >= 0) & (page < count), gl.minimum(where[3] - key, PIECE), 0)
        end = page.to(gl.int32) * step + (key.to(gl.uint32) % PAGE).to(gl.int32) + keys
        for line in gl.static_range(LINES):
            buffer = pieces.index((slot * LINES + line) * PIECES + piece)
            load_tile(source, [_FAR, end, where[1], _FAR - keys, line * _LINE], full.index(slot), buffer)


@gluon.jit
def _feed(
    source: gl.tensor,
    where: gl.tensor,
    pages: gl.tensor,
    ring: gl.tensor,
    slot: gl.tensor,
    phase: gl.tensor,
    PAGE: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    tiles, full, free = ring
    if PAGE:
        _gather(source, where, pages, ring, slot, phase, PAGE)
    else:
        mbarrier.wait(free.index(slot), phase)
        _load(source, where, full.index(slot), tiles.index(slot), True)
    return next_slot(slot, phase, tiles.shape[0])  # type: ignore[no-any-return]


@gluon.jit
def _produce(
    k: gl.tensor,
    v: gl.tensor,
    ring: gl.tensor,
    work: gl.tensor,
    steps: gl.tensor,
    BLOCK_M: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """Each block of K is followed by the V of the block before it. The very first V and last K are placeholders."""
    BLOCK_N: gl.constexpr = ring[0].shape[-2]
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    before = (slot, slot, gl.to_tensor(-BLOCK_N), slot)
    for step in range(steps + 1):
        tile = _tile(step, work, BLOCK_M, BLOCK_N)
        outer, head, first = tile[1]
        for back in range(gl.where(step < steps, tile[4], 1)):
            where = (outer, head, gl.where(step < steps, first + (tile[4] - 1 - back) * BLOCK_N, -BLOCK_N), tile[2])
            slot, phase = _feed(k, where, work[9], ring, slot, phase, PAGE)
            slot, phase = _feed(v, before, work[9], ring, slot, phase, PAGE)
            before = where


@gluon.jit
def _flat(tile: gl.tensor) -> gl.tensor:
    return tile.reshape([tile.shape[-2], tile.shape[-1]])


@gluon.jit
def _pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round each pair into one word. 16-bit values that a loop carries would be taken apart and rejoined each time."""
    code: gl.constexpr = _TO_BF16 if dtype == gl.bfloat16 else _TO_FP16
    return gl.inline_asm_elementwise(code, "=r,=r,f,f", [weights], gl.int32, True, 2)


@gluon.jit
def _unpack(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], gl.int16, True, 2).to(dtype, bitcast=True)


@gluon.jit
def _multiply(
    queries: gl.tensor,
    weights: gl.tensor,
    values: gl.tensor,
    ring: gl.tensor,
    k_slot: gl.tensor,
    k_phase: gl.tensor,
    group: gl.tensor,
    GROUPS: gl.constexpr,
    TURNS: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """In this group's turn, start on a block's scores, and on adding the values of the block before it."""
    tiles, full, _ = ring
    v_slot, v_phase = next_slot(k_slot, k_phase, tiles.shape[0])
    mbarrier.wait(full.index(k_slot), k_phase)
    if TURNS:
        await_turn(group)
    scores = gl.zeros(weights.shape, gl.float32, sums(weights.shape[1]))
    scores = warpgroup_mma(queries, _flat(tiles.index(k_slot)).permute((1, 0)), scores, use_acc=False, is_async=True)
    mbarrier.wait(full.index(v_slot), v_phase)
    weights = gl.convert_layout(_unpack(weights, tiles.dtype), gl.DotOperandLayout(0, values.type.layout, 2))
    values = warpgroup_mma(weights, _flat(tiles.index(v_slot)), values, is_async=True)
    if TURNS:
        give_turn((group + 1) % GROUPS)
    return scores, values


@gluon.jit
def _weigh(
    started: gl.tensor,
    peak: gl.tensor,
    total: gl.tensor,
    ring: gl.tensor,
    k_slot: gl.tensor,
    k_phase: gl.tensor,
    limits: gl.tensor,
    scale: gl.tensor,
) -> tuple[gl.tensor, ...]:
    """Finish what `_multiply` started, as `online.weigh` does. Each row sees the first `limits` keys of the block."""
    tiles, _, free = ring
    v_slot, v_phase = next_slot(k_slot, k_phase, tiles.shape[0])
    scores = warpgroup_mma_wait(1, [started[0]])
    mbarrier.arrive(free.index(k_slot))
    if limits is not None:
        # A thread's columns differ from its first by constants, so this form holds no column numbers in registers.
        columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where((columns & ~6) < limits[:, None] - (columns & 6), scores, float("-inf"))
    higher = gl.maximum(peak, gl.max(scores, 1) * scale)
    scores, shrink = gl.exp2(scores * scale - higher[:, None]), gl.exp2(peak - higher)
    total = total * shrink + gl.sum(scores, 1)
    values, scores = warpgroup_mma_wait(0, [started[1], scores])
    mbarrier.arrive(free.index(v_slot))
    slot, phase = next_slot(v_slot, v_phase, tiles.shape[0])
    return _pack(scores, tiles.dtype), values, shrink, higher, total, slot, phase


@gluon.jit
def _by_row(factor: gl.tensor, values: gl.tensor) -> gl.tensor:
    return values * gl.convert_layout(factor, gl.SliceLayout(1, values.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _request(
    q: gl.tensor, own: gl.tensor, tile: gl.tensor, group: gl.constexpr, step: gl.tensor, wanted: gl.tensor
) -> None:
    """A group fetches its own queries, a tile ahead, into one of its two buffers."""
    buffer, arrived = own[0].index(2 * group + step % 2), own[1].index(2 * group + step % 2)
    _load(q, (tile[0][0], tile[0][1], tile[0][2] + group * ROWS), arrived, buffer, wanted)


@gluon.jit
def _finish(
    out: gl.tensor,
    where: gl.tensor,
    staged: gl.tensor,
    values: gl.tensor,
    peak: gl.tensor,
    total: gl.tensor,
    more: gl.tensor,
) -> None:
    sinks, lse, tokens = more
    shrink = 1.0
    if sinks is not None:
        sink = gl.load(sinks + where[1]).to(gl.float32) * LOG2_E
        higher = gl.maximum(peak, sink)
        shrink = gl.exp2(peak - higher)
        peak, total = higher, total * shrink + gl.exp2(sink - higher)
    tma.store_wait(0)
    barrier()
    _flat(staged).store(_by_row(shrink / gl.where(total == 0, 1.0, total), values).to(out.dtype))
    fence_async_shared()
    barrier()
    if lse is None:
        store_tile(out, [where[0], where[1], where[2], 0], staged)
    else:
        store_tile(out, [_FAR, where[0], where[1], where[2], 0], staged)
        rows = where[2] - _FAR + gl.arange(0, ROWS, total.type.layout)
        gl.store(lse + where[1].to(gl.int64) * tokens + where[0] + rows, (peak + gl.log2(total)) / LOG2_E, rows < 0)


@gluon.jit
def _consume(
    q: gl.tensor,
    out: gl.tensor,
    own: gl.tensor,
    ring: gl.tensor,
    work: gl.tensor,
    steps: gl.tensor,
    scale: gl.tensor,
    extras: gl.tensor,
    group: gl.constexpr,
    GROUPS: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """Keys go from last to first, so the masked blocks come first. Step `steps` only finishes the tile before it."""
    BLOCK_M: gl.constexpr = ROWS * GROUPS
    BLOCK_N: gl.constexpr = ring[0].shape[-2]
    D: gl.constexpr = q.block_shape[-1]
    of_rows: gl.constexpr = gl.SliceLayout(1, sums(BLOCK_N))
    q_tiles, q_full, out_tiles = own
    staged = out_tiles.index(group)

    weights = gl.zeros((ROWS, BLOCK_N), gl.int32, sums(BLOCK_N))
    values, total = gl.zeros((ROWS, D), gl.float32, sums(D)), gl.zeros((ROWS,), gl.float32, of_rows)
    peak, slot, phase = gl.zeros((ROWS,), gl.float32, of_rows), gl.to_tensor(0), gl.to_tensor(0)
    tile = _tile(0, work, BLOCK_M, BLOCK_N)
    before = (slot, slot, slot)  # anything but `tile`, or Triton 3.6 would think that the loop leaves it unchanged
    _request(q, own, tile, group, 0, True)
    if TURNS and group == GROUPS - 1:
        give_turn(0)

    for step in range(steps + 1):
        queries_at, S, seen, blocks = tile[0], tile[2], tile[3], tile[4]
        more, buffer = step < steps, 2 * group + step % 2
        mbarrier.wait(q_full.index(buffer), step // 2 % 2, more)
        queries = _flat(q_tiles.index(buffer))
        started = _multiply(queries, weights, values, ring, slot, phase, group, GROUPS, TURNS)
        tile = _tile(step + 1, work, BLOCK_M, BLOCK_N)
        _request(q, own, tile, group, step + 1, step + 1 < steps)

        ends = gl.minimum(S, seen + group * ROWS + gl.arange(0, ROWS, of_rows))
        finished, lowest = (peak, total), gl.full((ROWS,), FLOOR, gl.float32, of_rows)
        weights, values, _, peak, total, slot, phase = _weigh(
            started, lowest, gl.zeros_like(peak), ring, slot, phase, ends - (blocks - 1) * BLOCK_N, scale
        )
        if step > 0:
            _finish(out, before, staged, values, finished[0], finished[1], extras)
        values, before = gl.zeros_like(values), (queries_at[0], queries_at[1], queries_at[2] + group * ROWS)

        rest = gl.where(more, blocks - 1, 0)
        # Not taken from `tile`: Triton 3.6 drops a loop's variable if only an inner loop's bounds use it.
        whole = gl.maximum(gl.minimum(S, seen), 0) // BLOCK_N
        masked = gl.maximum(rest - whole, 0)
        for edge in gl.static_range(1, -1, -1):
            for back in range(masked if edge else rest - masked):
                started = _multiply(queries, weights, values, ring, slot, phase, group, GROUPS, TURNS)
                left = ends - (rest - 1 - back) * BLOCK_N if edge else None
                weights, values, shrink, peak, total, slot, phase = _weigh(
                    started, peak, total, ring, slot, phase, left, scale
                )
                values = _by_row(shrink, values)
    if TURNS and group == 0:
        await_turn(0)
    tma.store_wait(0)


@gluon.constexpr_function
def _stacked(count: int, shape: list[int], rows: int = 0) -> list[int]:
    return [count, *shape[:-2], rows or shape[-2], shape[-1]]


@gluon.jit
def _tiles(like: gl.tensor, COUNT: gl.constexpr, ROWS: gl.constexpr = 0) -> gl.tensor:
    return gl.allocate_shared_memory(like.dtype, _stacked(COUNT, like.block_shape, ROWS), like.layout)


@gluon.jit(
    do_not_specialize=[
        "table_row",
        "pages",
        "page_step",
        "heads",
        "all_heads",
        "group",
        "L",
        "S",
        "reach",
        "band",
        "run",
    ]
)
def attend_in_turns(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    out: gl.tensor,
    listed: gl.tensor,
    busy: gl.tensor,
    sinks: gl.tensor,
    lse: gl.tensor,
    table: gl.tensor,
    table_row: gl.tensor,
    pages: gl.tensor,
    page_step: gl.tensor,
    heads: gl.tensor,
    all_heads: gl.tensor,
    group: gl.tensor,
    L: gl.tensor,
    S: gl.tensor,
    reach: gl.tensor,
    band: gl.tensor,
    run: gl.tensor,
    scale: gl.tensor,
    GROUPS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    PAGE: gl.constexpr,
    SLOTS: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """An `Attention` without a mask tensor, over descriptors of [batch, head, position, D].

    Or with a list of tiles, the L tokens of a `Ragged` whose keys are packed or in pages. `reach` is then its `right`.
    """
    ring = (_tiles(q, SLOTS, BLOCK_N), new_barriers(SLOTS, 1), new_barriers(SLOTS, GROUPS))
    own = (_tiles(q, 2 * GROUPS), new_barriers(2 * GROUPS, 1), _tiles(out, GROUPS))
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()
    tiles = gl.cdiv(L, ROWS * GROUPS) if listed is None else gl.maximum(gl.load(busy), 1)
    paging = (table, table_row, pages, page_step)
    work, extras = (heads, all_heads, group, tiles, S, reach, band, run, listed, paging), (sinks, lse, L)
    steps = all_heads * tiles // (run * gl.num_programs(0)) * run
    steps += gl.minimum(gl.maximum(all_heads * tiles - _place(steps, run), 0), run)
    if steps == 0:
        return
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_consume, (q, out, own, ring, work, steps, scale, extras, 0, GROUPS, TURNS)),
                (_consume, (q, out, own, ring, work, steps, scale, extras, 1, GROUPS, TURNS)),
                (_produce, (k, v, ring, work, steps, ROWS * GROUPS, PAGE)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (q, out, own, ring, work, steps, scale, extras, 0, GROUPS, TURNS)),
                (_consume, (q, out, own, ring, work, steps, scale, extras, 1, GROUPS, TURNS)),
                (_consume, (q, out, own, ring, work, steps, scale, extras, 2, GROUPS, TURNS)),
                (_produce, (k, v, ring, work, steps, ROWS * GROUPS, PAGE)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


CONFIGS = tunedb.space(
    lambda c: c["BAND"] == 1 or not c["PAIRED"],
    BLOCK_M=[128, 192],
    BLOCK_N=[128, 64],
    TURNS=[True, False],
    BAND=BANDS,
    PAIRED=[False, True],
)


def _width(head_size: int) -> int:
    """At least one 128-byte line of shared memory. The accelerator fills what is past a head with zeros."""
    return max(_LINE.value, padded(head_size))


def _slots(problem: Problem, config: Config, target: Target) -> int:
    """As many as fit beside two tiles of queries and one of results, up to 8."""
    rows = ((target.shared_memory or 0) - 1024) // (2 * _width(problem["D"]))
    return int(min(8, (rows - 3 * config["BLOCK_M"]) // config["BLOCK_N"]))


def fits(problem: Problem, config: Config, target: Target) -> bool:
    if target.arch != "sm_90" or problem["dtype"] == "float32" or problem["layout"] != "rows":
        return False
    held = _width(problem["D"]) // 2 + 3 * config["BLOCK_N"] // 4  # registers: the sums, the scores and the weights
    return _slots(problem, config, target) >= 4 and held <= (200 if config["BLOCK_M"] == 128 else 128)


def legal(problem: Problem, config: Config, target: Target) -> bool:
    is_plain = problem["mask"] not in TENSOR_MASKS and (is_causal(problem) or not config["PAIRED"])
    return fits(problem, config, target) and suits(problem, config, target) and is_plain


def _describe(plan: Plan, tensor: Tensor, block: tuple[int, int], packed: bool) -> Any:
    """`tensor` is [batch, head, position, D], or if it is `packed`, positions that go on from one batch to the next.

    The accelerator knows only where a tensor ends, and reads zeros beyond. So a packed one is described with _FAR
    positions, whose end an outer index can slide to the end of any sequence. One more index, which is always _FAR,
    takes those positions off again: its stride wraps the address around at 2^64.
    """
    if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        tensor = copied(plan, tensor)
    shape, far = [*tensor.shape], _FAR.value
    strides = [stride if size > 1 else shape[3] for size, stride in zip(shape, tensor.stride(), strict=True)]
    if packed:
        shape, strides = [far + 1, far, shape[1], far, shape[3]], [2**64 // far - strides[2], strides[2], *strides[1:]]
    tile = [*[1] * (len(shape) - 2), *block]
    return TensorDescriptor(tensor, shape, strides, tile, gl.NVMMASharedLayout(128, 16, rank=len(shape)))


def launch(plan: Plan, config: Config, call: Attention, out: Tensor) -> None:
    _launch(plan, config, call, out, cdiv(call.q.shape[2], config["BLOCK_M"]))


def takes(call: Ragged) -> bool:
    """Packed keys; or pages that lie a whole number of keys apart, and whose keys are read from the first."""
    if call.table is None:
        return call.offsets is not None and call.room > 0
    steps = {cache.stride(0) / max(cache.stride(2), 1) for cache in (call.k, call.v)}
    is_regular = len(steps) == 1 and (step := steps.pop()).is_integer() and 0 < step * len(call.k) < _FAR.value
    return is_regular and call.starts is None and call.room > 0 and all(call.k.stride() + call.v.stride())


def launch_packed(plan: Plan, config: Config, call: Ragged, out: Tensor, lse: Tensor, few: int) -> None:
    """For the sequences that have more than `few` queries."""
    listed, tiles = tile_list.listed(plan, call, config["BLOCK_M"], few)
    q, out = (tokens[None].transpose(1, 2) for tokens in (call.q, out))
    more: dict[str, Any] = {"listed": listed, "busy": listed[-1:], "sinks": call.sinks, "lse": lse}
    if call.table is not None:
        more |= {"table": call.table, "table_row": call.table.shape[1], "pages": len(call.k), "PAGE": call.page}
        more["page_step"] = call.k.stride(0) // call.k.stride(2)
    _launch(plan, config, Attention(q, call.k, call.v, None, call.right, call.scale), out, tiles, **more)


def _launch(plan: Plan, config: Config, call: Attention, out: Tensor, tiles: int, **more: Any) -> None:
    (batch, heads, length, size), run = call.q.shape, 1 + config.get("PAIRED", False)
    of_queries, of_keys = (ROWS.value, _width(size)), (config["BLOCK_N"], _width(size))
    if "PAGE" in more:
        of_keys = gcd(more["PAGE"], config["BLOCK_N"]), _LINE.value
    blocks = (call.q, of_queries), (call.k, of_keys), (call.v, of_keys), (out, of_queries)
    absent = dict.fromkeys(("listed", "busy", "sinks", "lse", "table", "table_row", "pages", "page_step"))
    plan.launch(
        attend_in_turns,
        (min(cdiv(batch * heads * tiles, run), plan.target.sm_count or 1),),
        *(_describe(plan, tensor, block, "listed" in more) for tensor, block in blocks),
        **absent | {"PAGE": 0} | more,
        heads=heads,
        all_heads=batch * heads,
        group=heads // call.k.shape[1],
        L=length,
        S=call.k.shape[2],
        reach=call.reach,
        band=min(config["BAND"], batch * heads),
        run=run,
        scale=call.scale,
        GROUPS=config["BLOCK_M"] // ROWS.value,
        BLOCK_N=config["BLOCK_N"],
        SLOTS=_slots(plan.problem, config, plan.target),
        TURNS=config["TURNS"],
        num_warps=4,
        launch_pdl=True,
    )
