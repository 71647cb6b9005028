"""Flash attention for Hopper, in Gluon: persistent programs whose warps have separate jobs.

One warp feeds a ring of K and V tiles through the tensor memory accelerator. Each of two or three groups of four warps
owns 64 rows, and they take `turns`. A group fetches its own queries, and its own part of an additive mask.

Two things serve short sequences. The overlap carries on from one tile into the next. And a group's rows are a *bundle*
of up to 8 heads that share their keys, with as many times fewer queries, so that little of a last tile is empty.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..primitives import LOWEST, locate
from ..tensors import cdiv
from ..warp_groups import ROWS, await_turn, barrier, give_turn, load_tile, new_barriers, next_slot, store_tile, sums
from .call import Attention, aligned, strides_of
from .flash import BANDS, is_causal, suits
from .online import FLOOR, inverse
from .scores import added, hide_from, seen_until
from .turns import (
    await_products,
    by_row,
    columns_of,
    drain,
    flat,
    has_registers,
    multiply,
    store_rows,
    weigh_block,
    when_needed,
    width,
)


@gluon.jit
def _place(step: gl.tensor, run: gl.tensor) -> gl.tensor:
    """A program's next tile. Programs take `run` tiles each, in an order that reverses in every round."""
    programs, lap = gl.num_programs(0), step // run
    return (
        lap * programs + gl.where(lap % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    ) * run + step % run


@gluon.jit
def _tile(step: gl.tensor, work: gl.tensor, SPAN: gl.constexpr, BLOCK_N: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Its sequence, its bundle, the first of its SPAN queries, and the first key of the last block that it sees.

    In runs of two, a head's tiles go longest, shortest, second longest and so on, so that all pairs take equally long.
    """
    heads, all_heads, tiles, S, reach, band, run = work
    head, tile = locate(gl.minimum(_place(step, run), all_heads * tiles - 1), all_heads, tiles, band)
    top = gl.where(tile % run == 0, tiles - 1 - tile // run, tile // run) * SPAN
    last = gl.maximum(seen_until(top + SPAN - 1, S, reach) - 1, 0) // BLOCK_N * BLOCK_N
    return head // heads, head % heads, top, last


@gluon.jit
def _load(source: gl.tensor, where: gl.tensor, arrived: gl.tensor, buffer: gl.tensor, wanted: gl.tensor) -> None:
    mbarrier.expect(arrived, source.block_type.nbytes, wanted)
    load_tile(source, [where[0], where[1], where[2], where[3]], arrived, buffer, wanted)


@gluon.jit
def _feed(source: gl.tensor, where: gl.tensor, ring: gl.tensor, slot: gl.tensor, phase: gl.tensor) -> Any:
    tiles, full, free = ring
    mbarrier.wait(free.index(slot), phase)
    _load(source, (where[0], where[1], where[2], 0), full.index(slot), tiles.index(slot), True)
    return next_slot(slot, phase, tiles.shape[0])


@gluon.jit
def _produce(
    k: gl.tensor,
    v: gl.tensor,
    ring: gl.tensor,
    work: gl.tensor,
    steps: gl.tensor,
    group: gl.tensor,
    SPAN: gl.constexpr,
) -> None:
    """Each block of K is followed by the V of the block before it. The very first V is a placeholder."""
    BLOCK_N: gl.constexpr = ring[0].shape[-2]
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    before = (slot, slot, gl.to_tensor(-BLOCK_N))
    for step in range(steps):
        batch, head, _, last = _tile(step, work, SPAN, BLOCK_N)
        for back in range(0, last + 1, BLOCK_N):
            where = (batch, head // group, last - back)
            slot, phase = _feed(k, where, ring, slot, phase)
            slot, phase = _feed(v, before, ring, slot, phase)
            before = where
    slot, phase = next_slot(slot, phase, ring[0].shape[0])
    _feed(v, before, ring, slot, phase)


@gluon.jit
def _request(
    queries: gl.tensor, tile: gl.tensor, part: gl.constexpr, step: gl.tensor, wanted: gl.tensor, BUFFERS: gl.constexpr
) -> None:
    """Into one of the group's buffers."""
    q, tiles, full = queries
    buffer = BUFFERS * part + step % BUFFERS
    where = (tile[0], tile[1] * q.block_shape[1], tile[2] + part * q.block_shape[2], 0)
    _load(q, where, full.index(buffer), tiles.index(buffer), wanted)


@gluon.jit
def _request_mask(masking: gl.tensor, tile: gl.tensor, first: gl.tensor, part: gl.constexpr, wanted: gl.tensor) -> None:
    mask, tiles, full = masking
    where = (
        gl.minimum(tile[0], mask.shape[0] - 1),
        gl.minimum(tile[1], mask.shape[1] - 1),
        tile[2] + part * ROWS,
        first,
    )
    _load(mask, where, full.index(part), tiles.index(part), wanted)


@gluon.jit
def _take_mask(masking: gl.tensor, first: gl.tensor, progress: gl.tensor, part: gl.constexpr) -> gl.tensor:
    """For the block at `first`. It then asks for the next block's, which may be the `coming` tile's."""
    taken, tile, coming, more = progress
    KEYS: gl.constexpr = masking[1].shape[-1]
    mbarrier.wait(masking[2].index(part), taken % 2)
    given = flat(masking[1].index(part)).load(sums(KEYS))
    barrier()
    _request_mask(masking, tile, first - KEYS, part, first > 0)
    _request_mask(masking, coming, coming[3], part, (first == 0) & more)
    return given


@gluon.jit
def _scores(
    started: gl.tensor,
    ring: gl.tensor,
    slot: gl.tensor,
    scale: gl.tensor,
    first: gl.tensor,
    sight: gl.tensor,
    masking: gl.tensor,
    progress: gl.tensor,
    part: gl.constexpr,
) -> gl.tensor:
    ends, first_end = sight
    if masking[0] is None:
        scores = await_products(started, ring, slot)
    else:
        given = _take_mask(masking, first, progress, part)
        scores = added(await_products(started, ring, slot), scale, given)
    if first + scores.shape[1] > first_end:
        scores = hide_from(scores, columns_of(scores), when_needed(ends) - first)
    return scores


@gluon.jit
def _finish(
    results: gl.tensor,
    tile: gl.tensor,
    values: gl.tensor,
    total: gl.tensor,
    part: gl.constexpr,
    QUERIES: gl.constexpr,
    D: gl.constexpr,
) -> None:
    """Through shared memory if that has room, and then `out` is a descriptor."""
    out, staged, strides, L = results
    values, head, top = by_row(inverse(total), values), tile[1] * (ROWS // QUERIES), tile[2] + part * QUERIES
    if staged is None:
        own = gl.arange(0, ROWS, total.type.layout)
        heads, rows = head + own // QUERIES, top + own % QUERIES
        places = tile[0].to(gl.int64) * strides[0] + heads.to(gl.int64) * strides[1] + rows.to(gl.int64) * strides[2]
        store_rows(out, gl.where(rows < L, places, -1), values, D)
    else:
        tma.store_wait(0)
        barrier()
        flat(staged.index(part)).store(values.to(out.dtype))
        fence_async_shared()
        barrier()
        store_tile(out, [tile[0], head, top, 0], staged.index(part))


@gluon.jit
def _consume(
    queries: gl.tensor,
    masking: gl.tensor,
    results: gl.tensor,
    ring: gl.tensor,
    work: gl.tensor,
    steps: gl.tensor,
    scale: gl.tensor,
    part: gl.constexpr,
    D: gl.constexpr,
    GROUPS: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """Keys go from last to first. A tile's first step also ends the tile before it."""
    q_tiles, q_full = queries[1], queries[2]
    S, reach = work[3], work[4]
    QUERIES: gl.constexpr = queries[0].block_shape[2]
    SPAN: gl.constexpr = QUERIES * GROUPS
    BLOCK_N: gl.constexpr = ring[0].shape[-2]
    WIDTH: gl.constexpr = ring[0].shape[-1]
    BUFFERS: gl.constexpr = q_full.shape[0] // GROUPS
    ADDITIVE: gl.constexpr = masking[0] is not None
    of_rows: gl.constexpr = gl.SliceLayout(1, sums(BLOCK_N))

    weights = gl.zeros((ROWS, BLOCK_N), gl.int32, sums(BLOCK_N))
    values, total = gl.zeros((ROWS, WIDTH), gl.float32, sums(WIDTH)), gl.zeros((ROWS,), gl.float32, of_rows)
    slot, phase, taken = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    coming = _tile(0, work, SPAN, BLOCK_N)
    before = (slot, slot, slot)  # anything but `coming`, or Triton 3.6 would think that the loop leaves it unchanged
    _request(queries, coming, part, 0, True, BUFFERS)
    if ADDITIVE:
        _request_mask(masking, coming, coming[3], part, True)
    if TURNS and part == GROUPS - 1:
        give_turn(0)

    for step in range(steps):
        tile, more, buffer = coming, step + 1 < steps, BUFFERS * part + step % BUFFERS
        mbarrier.wait(q_full.index(buffer), step // BUFFERS % 2)
        own = flat(q_tiles.index(buffer))
        started = multiply(own, weights, values, ring, slot, phase, part, GROUPS, TURNS)
        coming = _tile(step + 1, work, SPAN, BLOCK_N)
        if BUFFERS > 1:
            _request(queries, coming, part, step + 1, more, BUFFERS)

        top, last = tile[2] + part * QUERIES, tile[3]
        sight = (seen_until(top + gl.arange(0, ROWS, of_rows) % QUERIES, S, reach), seen_until(top, S, reach))
        scores = _scores(started, ring, slot, scale, last, sight, masking, (taken, tile, coming, more), part)
        ended, lowest = total, gl.full((ROWS,), LOWEST if ADDITIVE else FLOOR, gl.float32, of_rows)
        weights, values, _, peak, total, slot, phase = weigh_block(
            started, scores, None if ADDITIVE else scale, lowest, gl.zeros_like(total), ring, slot, phase
        )
        if step > 0:
            _finish(results, before, values, ended, part, QUERIES, D)
        values, before, taken = gl.zeros_like(values), (tile[0], tile[1], tile[2]), taken + 1

        for back in range(BLOCK_N, last + 1, BLOCK_N):
            started = multiply(own, weights, values, ring, slot, phase, part, GROUPS, TURNS)
            scores = _scores(started, ring, slot, scale, last - back, sight, masking, (taken, tile, coming, more), part)
            weights, values, shrink, peak, total, slot, phase = weigh_block(
                started, scores, None if ADDITIVE else scale, peak, total, ring, slot, phase
            )
            values, taken = by_row(shrink, values), taken + 1
        if BUFFERS == 1:
            _request(queries, coming, part, step + 1, more, BUFFERS)
    _finish(results, before, drain(weights, values, ring, slot, phase), total, part, QUERIES, D)
    if TURNS and part == 0:
        await_turn(0)
    tma.store_wait(0)


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def _tiles(like: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(like.dtype, _stacked(COUNT, like.block_shape), like.layout)


_NUMBERS = ["by_batch", "by_head", "by_row", "heads", "all_heads", "group", "L", "S", "reach", "band", "run"]


@gluon.jit(do_not_specialize=_NUMBERS)
def attend_in_turns(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    mask: gl.tensor,
    out: gl.tensor,
    by_batch: gl.tensor,
    by_head: gl.tensor,
    by_row: gl.tensor,
    heads: gl.tensor,
    all_heads: gl.tensor,
    group: gl.tensor,
    L: gl.tensor,
    S: gl.tensor,
    reach: gl.tensor,
    band: gl.tensor,
    run: gl.tensor,
    scale: gl.tensor,
    D: gl.constexpr,
    GROUPS: gl.constexpr,
    BUFFERS: gl.constexpr,
    SLOTS: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """An `Attention` with no mask tensor or an additive one, over descriptors of [batch, head, position, D].

    `out` is one too, or else a pointer with rows of `D`, whose strides count eights of values. `heads`, `all_heads` and
    `group` count bundles.
    """
    ring = (_tiles(k, SLOTS), new_barriers(SLOTS, 1), new_barriers(SLOTS, GROUPS))
    queries = (q, _tiles(q, BUFFERS * GROUPS), new_barriers(BUFFERS * GROUPS, 1))
    masking = (None, None, None) if mask is None else (mask, _tiles(mask, GROUPS), new_barriers(GROUPS, 1))
    results = (out, None if D else _tiles(out, GROUPS), (by_batch, by_head, by_row), L)
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()
    SPAN: gl.constexpr = q.block_shape[2] * GROUPS
    tiles = gl.cdiv(L, SPAN)
    work = (heads, all_heads, tiles, S, reach, band, run)
    steps = all_heads * tiles // (run * gl.num_programs(0)) * run
    steps += gl.minimum(gl.maximum(all_heads * tiles - _place(steps, run), 0), run)
    if steps == 0:
        return
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_consume, (queries, masking, results, ring, work, steps, scale, 0, D, GROUPS, TURNS)),
                (_consume, (queries, masking, results, ring, work, steps, scale, 1, D, GROUPS, TURNS)),
                (_produce, (k, v, ring, work, steps, group, SPAN)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (queries, masking, results, ring, work, steps, scale, 0, D, GROUPS, TURNS)),
                (_consume, (queries, masking, results, ring, work, steps, scale, 1, D, GROUPS, TURNS)),
                (_consume, (queries, masking, results, ring, work, steps, scale, 2, D, GROUPS, TURNS)),
                (_produce, (k, v, ring, work, steps, group, SPAN)),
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


class Buffers(NamedTuple):
    """What shared memory holds: tiles of queries, of results, and of keys or values."""

    queries: int
    results: int
    slots: int


def _buffers(problem: Problem, config: Config, target: Target) -> Buffers | None:
    """The most that leave room for 4 slots. Then as many slots as fit, up to 8."""
    rows, keys = config["BLOCK_M"], config["BLOCK_N"]
    masks = 2 * rows * keys if problem["mask"] == "additive" else 0
    room = ((target.shared_memory or 0) - 1024 - masks) // (2 * width(problem["D"]))
    for queries, results in ((2, 1), (2, 0), (1, 0)):
        if (slots := (room - (queries + results) * rows) // keys) >= 4:
            return Buffers(queries, results, min(8, slots))
    return None


def legal(problem: Problem, config: Config, target: Target) -> bool:
    if target.arch != "sm_90" or problem["dtype"] == "float32" or problem["layout"] != "rows":
        return False
    if problem["mask"] == "boolean" or (config["PAIRED"] and not is_causal(problem)):
        return False
    fits = has_registers(problem["D"], config["BLOCK_M"], config["BLOCK_N"], problem["mask"] == "additive")
    return fits and _buffers(problem, config, target) is not None and suits(problem, config, target)


def _describe(tensor: Tensor, block: tuple[int, int, int]) -> Any:
    """`tensor` is [batch, head, position, D]. The accelerator reads zeros beyond its ends."""
    strides = [stride if size > 1 else 8 for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False)]
    return TensorDescriptor(tensor, [*tensor.shape], [*strides, 1], [1, *block], gl.NVMMASharedLayout(128, 16, rank=4))


def _in_rows(plan: Plan, mask: Tensor) -> Tensor:
    """Without its repeats for sequences and heads, and copied if its rows do not start at multiples of 16 bytes."""
    once = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]
    if not aligned(once):
        padded = plan.empty((*once.shape[:3], 8 * cdiv(once.shape[3], 8)), once.dtype)[..., : once.shape[3]]
        plan.call(Tensor.copy_, padded, once)
        once = padded
    return once.expand(-1, -1, mask.shape[2], -1)


def launch(plan: Plan, config: Config, call: Attention, out: Tensor) -> None:
    (batch, heads, length, size), run = call.q.shape, 2 if config["PAIRED"] else 1
    bundle = gcd(heads // call.k.shape[1], 8) if call.mask is None else 1
    of_queries, of_keys = (bundle, ROWS.value // bundle, width(size)), (1, config["BLOCK_N"], width(size))
    heads //= bundle
    buffers, tiles = _buffers(plan.problem, config, plan.target), cdiv(length * bundle, config["BLOCK_M"])
    assert buffers is not None
    plan.launch(
        attend_in_turns,
        (min(cdiv(batch * heads * tiles, run), plan.target.sm_count or 1),),
        _describe(call.q, of_queries),
        _describe(call.k, of_keys),
        _describe(call.v, of_keys),
        None if call.mask is None else _describe(_in_rows(plan, call.mask), (1, ROWS.value, config["BLOCK_N"])),
        _describe(out, of_queries) if buffers.results else out,
        *(stride // 8 for stride in strides_of(out)[:3]),
        heads=heads,
        all_heads=batch * heads,
        group=heads // call.k.shape[1],
        L=length,
        S=call.k.shape[2],
        reach=call.reach,
        band=min(config["BAND"], batch * heads),
        run=run,
        scale=call.scale,
        D=None if buffers.results else size,
        GROUPS=config["BLOCK_M"] // ROWS.value,
        BUFFERS=buffers.queries,
        SLOTS=buffers.slots,
        TURNS=config["TURNS"],
        num_warps=4,
        launch_pdl=True,
    )


def picks(problem: Problem, target: Target) -> Sequence[Config]:
    """Under an additive mask, PyTorch's kernels are far slower."""
    if problem["mask"] != "additive" or problem["L"] <= ROWS.value:
        return []
    return [config for config in CONFIGS if legal(problem, config, target)][:1]
