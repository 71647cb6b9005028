"""Attention of a few queries a sequence over a cache. Programs share the keys, and a second kernel merges the shares.

The blocks of keys of SEQS sequences are laid end to end, and cut into equal stretches, one for each program. So no
length matters but their sum. Program p leaves its share of the sequence s in slot p + s, which no other pair has.
If that is the first of several shares, it also leaves a note, which tells the second kernel what to merge.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target

from ..primitives import prefetch, settled
from ..tensors import MAX_SIZE, cdiv, power_of_two
from .call import padded
from .online import FLOOR, inverse, weigh
from .ragged import EXTENTS, OPERANDS, Ragged, cache_strides, extent, fetch, find, vectors
from .scores import first_sums, log_of, prepared, scale_of, scored

MAX_SPLITS = 128
GROUP_ROWS = 16  # the least that a matrix unit takes
POOLS = 64, 512  # sequences whose keys are shared out together; the first is for batches that it holds
MERGE, SLACK = 3, 1.3  # the steps that a merge is worth; and how far behind the model's best a fixed count may be
POOLED_BYTES = 512 << 20  # of a contiguous cache. Pooling costs 3 to 8 µs, and a smaller one is read too soon to gain
_AHEAD = tl.constexpr(64)  # keys that are requested before the kernel that precedes this one has ended
_WIDEN = tl.constexpr(
    "{ .reg .b32 t; .reg .b16 a, b; prmt.b32 t, $2, 0, 0x3120; mov.b32 {a, b}, t; "
    "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)


@triton.jit
def _blocks(found: tl.tensor, few: tl.tensor, BLOCK_S: tl.constexpr) -> tl.tensor:
    """A sequence with no key has a block, so that something writes its zeros. One with many queries is not ours."""
    _, count, start, end = found
    return tl.where((count > 0) & (count <= few), tl.maximum(tl.cdiv(end - start, BLOCK_S), 1), 0)


@triton.jit
def _stretch(program: tl.tensor, blocks: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Where a program's stretch begins. The first programs take a block more than the others."""
    return program * (blocks // programs) + tl.minimum(program, blocks % programs)


@triton.jit
def _owner(block: tl.tensor, blocks: tl.tensor, programs: tl.tensor) -> tl.tensor:
    each, longer = blocks // programs, blocks % programs
    return tl.where(block < longer * (each + 1), block // (each + 1), (block - longer) // tl.maximum(each, 1))


@triton.jit
def _widened(pairs: tl.tensor) -> tuple[tl.tensor, ...]:
    """The low and the high bytes, from e4m3 to float16."""
    return tl.inline_asm_elementwise(_WIDEN, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)  # type: ignore[no-any-return]


@triton.jit(do_not_specialize=[*EXTENTS, *OPERANDS, "few"])
def attend_to_share(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    tops: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    shares: tl.tensor,
    logs: tl.tensor,
    notes: tl.tensor,
    q_strides: tl.tensor,
    k_strides: tl.tensor,
    v_strides: tl.tensor,
    scale_strides: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    S: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    few: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    table_row: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    SEQS: tl.constexpr,
    PAGE: tl.constexpr,
    STAGES: tl.constexpr,
    ALIGN: tl.constexpr,
    SAME: tl.constexpr,
    PAIRS: tl.constexpr,
    BESIDE: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A program takes ROWS pairs of a query and a head, which all have the same keys, over its stretch of those.

    With one row it uses no matrix unit, and keeps a softmax for each of the BLOCK_S places, so that its threads need
    not talk until the end. Of a sequence that it shares, it leaves its result in `shares`, and its total in `logs`.

    Shared memory can be read transposed only in units of 16 bits. So with PAIRS, values in fp8 are read two at a time,
    and the even and the odd ones are summed apart.

    With BESIDE, the kernel before it has waited for the inputs and writes other rows, so the two may run together.
    """
    k_strides, v_strides = cache_strides(k_strides, v_strides, ALIGN, SAME)
    sizes, tiles, program, programs = (
        (B, T, S, left),
        tl.cdiv(few * group, ROWS),
        tl.program_id(1),
        tl.num_programs(1),
    )
    pool, head = tl.program_id(0) // tiles // kv_heads, tl.program_id(0) // tiles % kv_heads
    rows, dims = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_D).to(tl.int64)
    numbers, heads = (
        (tl.zeros_like(rows), head * group + rows) if tops is None else (rows // group, head * group + rows % group)
    )
    k, v = k + head.to(tl.int64) * k_strides[1], v + head.to(tl.int64) * v_strides[1]
    if table is None:
        table_row = 1
    if SM90:
        if SEQS == 1:  # the lengths may yet change, which only wastes the request
            guess = extent(pool, tops, offsets, lengths, starts, sizes, PAGE, True)
            ahead = (
                guess[2] + _stretch(program, _blocks(guess, few, BLOCK_S), programs) * BLOCK_S + tl.arange(0, _AHEAD)
            )
            early = find(table, pool.to(tl.int64) * table_row, ahead, guess[3], pages, PAGE, True)
            lines = tl.minimum(tl.arange(0, (BLOCK_D + 63) // 64) * 64, D - 1)
            prefetch(tl.where(early[2][:, None], vectors(k, k_strides, early[0], early[1], lines), k))
            prefetch(tl.where(early[2][:, None], vectors(v, v_strides, early[0], early[1], lines), v))
        if not BESIDE:
            gdc_wait()
        gdc_launch_dependents()
    if SEQS == 1:
        blocks = _blocks(extent(pool, tops, offsets, lengths, starts, sizes, PAGE), few, BLOCK_S)
    else:
        pooled = pool * SEQS + tl.arange(0, SEQS)
        ends = tl.cumsum(_blocks(extent(pooled, tops, offsets, lengths, starts, sizes, PAGE), few, BLOCK_S), 0)
        blocks, notes = tl.max(ends), notes + (pool * programs + program) * 4
        writes = tl.program_id(0) % (tiles * kv_heads) == 0
        tl.store(notes + 1, 0, writes)
    at, stop = _stretch(program, blocks, programs), _stretch(program + 1, blocks, programs)
    while at < stop:
        if SEQS == 1:
            place, before = 0, 0
        else:
            place, before = tl.sum((ends <= at).to(tl.int32)), tl.max(tl.where(ends <= at, ends, 0))
        found = extent(pool * SEQS + place, tops, offsets, lengths, starts, sizes, PAGE)
        top, count, start, end = found
        batch = (pool * SEQS + place).to(tl.int64)
        after = before + _blocks(found, few, BLOCK_S)
        last = tl.minimum(start + (tl.minimum(stop, after) - before) * BLOCK_S, end)
        wanted, tokens = rows < count * group, (top + numbers).to(tl.int64)
        live = wanted[:, None] & (dims < D)[None, :]
        places = (tokens * q_strides[0] + heads.to(tl.int64) * q_strides[1])[:, None] + dims[None, :] * q_strides[2]
        k_factor = scale_of(k_scale, batch * scale_strides[0] + head * scale_strides[1])
        queries, factors = prepared(tl.load(q + places, live, 0.0), k.dtype.element_ty, k_factor)

        SUMS: tl.constexpr = BLOCK_S if ROWS == 1 else ROWS
        peak, total = first_sums(
            sinks, tl.broadcast_to(heads, (SUMS,)), rows < tl.where(at == before, count * group, 0)
        )
        values, caches = (
            tl.zeros((SUMS, BLOCK_D // 2 if PAIRS else BLOCK_D), tl.float32),
            (k, v, k_strides, v_strides, pages),
        )
        odd = tl.zeros_like(values)
        for first in tl.range(start + (at - before) * BLOCK_S, last, BLOCK_S, num_stages=STAGES):
            k_tile, v_tile, there = fetch(
                caches, table, batch * table_row, first, last, PAGE, BLOCK_S, D, BLOCK_D, True, PAIRS
            )
            if ROWS == 1:
                scores = tl.sum(k_tile.to(tl.float32) * queries.to(tl.float32), 1, keep_dims=True)
                scores = tl.where(there[:, None], scores, float("-inf"))
                weights, shrink, peak, total = weigh(scores, scale, peak, total)
                values = values * shrink[:, None] + weights * v_tile.to(tl.float32)
            else:
                seen = there[None, :]
                if tops is not None:
                    ahead_by = (first + tl.arange(0, BLOCK_S))[None, :] - (end - count + numbers)[:, None]
                    seen &= (ahead_by <= right) & (ahead_by >= -left)
                scores = tl.where(seen, scored(queries, factors, k_tile, scale, cap), float("-inf"))
                weights, shrink, peak, total = weigh(scores, scale if cap is None else cap, peak, total)
                weights = weights.to(queries.dtype)
                if PAIRS:
                    v_tile, high = _widened(v_tile)
                    odd = tl.dot(weights, high, odd * shrink[:, None])
                values = tl.dot(weights, v_tile.to(queries.dtype), values * shrink[:, None], "ieee")
                if SM90 and ROWS >= 64:
                    values = settled(values)
        if ROWS == 1:
            highest = tl.max(peak, 0, keep_dims=True)
            rescale = tl.exp2(peak - highest)
            result = tl.sum(values * rescale[:, None], 0, keep_dims=True)
            weight = tl.sum(total * rescale, 0, keep_dims=True)
        else:
            result, highest, weight = tl.interleave(values, odd) if PAIRS else values, peak, total

        result *= inverse(weight)[:, None] * scale_of(v_scale, batch * scale_strides[2] + head * scale_strides[3])
        if (at == before) & (after <= stop):
            tl.store(
                out + (tokens * kv_heads * group + heads)[:, None] * D + dims, result.to(out.dtype.element_ty), live
            )
            if lse is not None:
                tl.store(lse + heads.to(tl.int64) * T + tokens, log_of(highest, weight), wanted)
        else:
            slot = pool.to(tl.int64) * (programs + SEQS - 1) + program + place
            spots = (slot * few + numbers) * kv_heads * group + heads
            tl.store(shares + spots[:, None] * D + dims, result, live)
            tl.store(
                logs + spots, tl.where(weight == 0, float("-inf"), highest + tl.log2(weight + (weight == 0))), wanted
            )
            if SEQS > 1:
                note = (top, count, slot.to(tl.int32), _owner(after - 1, blocks, programs) - program + 1)
                for field in tl.static_range(4):
                    tl.store(notes + field, note[field], writes & (at == before))
        at = after
    if SM90 and BESIDE:
        gdc_wait()  # so that whatever waits for this kernel waits for both


@triton.jit
def _fill(out: tl.tensor, lse: tl.tensor, rows: tl.tensor, value: tl.tensor, where: tl.tensor, D: tl.constexpr) -> None:
    head, heads, dims, T = where
    for row in range(rows[0], rows[1], rows[2]):
        tl.store(out + (tl.cast(row, tl.int64) * heads + head) * D + dims, value, dims < D)
        tl.store(lse + head.to(tl.int64) * T + row, value - float("inf"))


@triton.jit(do_not_specialize=[*EXTENTS, "few", "heads", "programs"])
def merge_shares(
    tops: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    shares: tl.tensor,
    logs: tl.tensor,
    notes: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    S: tl.tensor,
    left: tl.tensor,
    few: tl.tensor,
    heads: tl.tensor,
    programs: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    AT_ONCE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    SEQS: tl.constexpr,
    PAGE: tl.constexpr,
    ALONE: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """One query's and head's shares, averaged by their totals, for BLOCK_D of its values.

    A program takes one sequence, or where sequences are pooled, one note.

    It also gives zeros to the tokens that follow the last sequence. If no kernel takes the sequences of many queries,
    since there were to be none, it gives those NaN.
    """
    lanes = few if ALONE else 1  # beside long sequences, most of the others have one query
    job, jobs = tl.program_id(0) // heads // lanes, tl.num_programs(0) // heads // lanes
    lane, head = tl.program_id(0) // heads % lanes, tl.program_id(0) % heads
    sizes, dims = (B, T, S, left), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    if SEQS == 1:  # the lengths are final: this kernel starts only once the one before it has waited for them
        found = extent(job, tops, offsets, lengths, starts, sizes, PAGE, True)
        top, slot, count = found[0], job * programs, tl.minimum(_blocks(found, few, BLOCK_S), programs)
        queries = tl.where(count > 1, found[1], 0)
    if SM90:
        gdc_wait()
        gdc_launch_dependents()  # any sooner, the next kernel's programs would crowd onto the SMs that are free
    if SEQS > 1:
        note = notes + job * 4
        top, queries, slot, count = tl.load(note), tl.load(note + 1), tl.load(note + 2), tl.load(note + 3)
    for number in range(lane, queries, lanes):
        peak, total, values = tl.full((), FLOOR, tl.float32), 0.0, tl.zeros((1, BLOCK_D), tl.float32)
        for first in range(0, count, AT_ONCE):
            taken = first + tl.arange(0, AT_ONCE)[:, None]
            spots = ((slot.to(tl.int64) + taken) * few + number) * heads + head
            theirs = tl.load(logs + spots, taken < count, float("-inf"))
            tile = tl.load(shares + spots * D + dims, (taken < count) & (dims < D), 0.0)
            higher = tl.maximum(peak, tl.max(theirs))
            weights, shrink, peak = tl.exp2(theirs - higher), tl.exp2(peak - higher), higher
            total = total * shrink + tl.sum(weights)
            values = values * shrink + tl.sum(weights * tile, 0, keep_dims=True)
        token = (top + number).to(tl.int64)
        tl.store(out + (token * heads + head) * D + dims, (values * inverse(total)).to(out.dtype.element_ty), dims < D)
        if lse is not None:
            tl.store(lse + head.to(tl.int64) * T + token, log_of(peak, total))
    if tops is not None:
        where, last = (head, heads, dims, T), extent(job * 0 + B - 1, tops, None, None, None, sizes, PAGE)
        _fill(out, lse, (last[0] + last[1] + job * lanes + lane, T, jobs * lanes), 0.0, where, D)
        if ALONE:
            for b in range(job * lanes + lane, B, jobs * lanes):
                own = extent(job * 0 + b, tops, None, None, None, sizes, PAGE)
                _fill(out, lse, (own[0], own[0] + tl.where(own[1] > few, own[1], 0), 1), float("nan"), where, D)


def staged_bytes(problem: Problem, config: Config, rows: int) -> int:
    width = 4 if problem["dtype"] == "float32" else 2
    tiles = 2 * config["BLOCK_S"] * max(1, config["num_stages"] - 1) * (1 if problem.shape.get("fp8_cache") else width)
    return int((tiles + 2 * max(rows, GROUP_ROWS) * width) * padded(problem["D"]))


_TILES = (128, 4, 3), (64, 4, 5), (64, 4, 3), (64, 4, 4), (128, 4, 2), (32, 2, 3), (16, 2, 2)
CONFIGS = [
    {"BLOCK_S": block, "SPLITS": splits, "num_warps": warps, "num_stages": stages}
    for splits in (0, 1, 2, 3, 4, 6, 8, 16, 32, 64, MAX_SPLITS)
    for block, warps, stages in _TILES
]


def legal(rows: int, problem: Problem, config: Config, target: Target) -> bool:
    """The largest block must give work for every SM. A split count must be near the best by the model of `Waves`.

    A count that suits one batch may leave another with most SMs idle, or with a second wave that is nearly empty.
    """
    if not problem.work or problem["B"] * problem["Hq"] > MAX_SIZE or problem["Hq"] % problem["Hkv"]:
        return False
    programs = problem["B"] * problem["Hkv"] * cdiv(problem["Hq"] // problem["Hkv"], rows)
    blocks, sms = cdiv(problem["S"], config["BLOCK_S"]), target.sm_count or 1
    splits, held = config["SPLITS"], config["BLOCK_S"] * padded(problem["D"]) // (32 * config["num_warps"])
    sensible = not splits or (splits <= blocks and min(sms // 4, blocks) <= programs * splits <= max(8 * sms, programs))
    if splits and sensible and not 0.9 * sms < programs * splits <= sms:  # one for each SM does better than it says
        waves = Waves(_wave(problem, config, target, rows), programs, blocks)
        sensible = waves.steps(splits) + MERGE * (splits > 1) <= SLACK * (waves.steps(waves.best(MAX_SPLITS)) + MERGE)
    fits = staged_bytes(problem, config, rows) <= (target.shared_memory or 2**20) and held <= {
        1: 32,
        GROUP_ROWS: 128,
    }.get(rows, 64)
    if problem["layout"] == "strided":  # narrow loads go through registers, which a larger block would spill
        fits = fits and config["BLOCK_S"] * padded(problem["D"]) <= 4096
    if problem["page"] and config["BLOCK_S"] == 128:  # one program alone on an SM would wait for the table
        fits = fits and 2 * staged_bytes(problem, config, rows) <= (target.shared_memory or 2**20)
    useful = rows > 1 or problem["Hq"] <= 4 * problem["Hkv"]
    return sensible and fits and useful and (config["BLOCK_S"] < 128 or programs * blocks >= sms)


class Waves(NamedTuple):
    """A simple model: a partly filled wave takes as long as a full one, and a program as its blocks and one more."""

    size: int
    teams: int
    blocks: int  # of each team

    def steps(self, programs: int) -> int:
        return cdiv(self.teams * programs, self.size) * (cdiv(self.blocks, programs) + 1)

    def best(self, most: int) -> int:
        """The programs for each team."""
        return min((max(1, min(n * self.size // self.teams, self.blocks, most)) for n in range(1, 5)), key=self.steps)


def _wave(problem: Problem, config: Config, target: Target, rows: int) -> int:
    """The programs that the GPU holds at once."""
    if problem["page"] and config["BLOCK_S"] < 128:  # reading the table takes half of the stages
        config = {**config, "num_stages": (config["num_stages"] + 1) // 2}
    resident = max(1, min((target.shared_memory or 0) // staged_bytes(problem, config, rows), 8 // config["num_warps"]))
    return int(resident * (target.sm_count or 4))


def programs_for(
    problem: Problem, config: Config, target: Target, rows: int, seqs: int, teams: int, blocks: int
) -> int:
    """For each of the `teams`, which have so many `blocks`. With SPLITS at 0, as many as end soonest by the model."""
    if config["SPLITS"]:
        return int(min(config["SPLITS"] * seqs, 2**16 - 1))
    best = Waves(_wave(problem, config, target, rows), teams, blocks).best(MAX_SPLITS * seqs)
    return cdiv(blocks, cdiv(blocks, best)) if seqs == 1 else best


def _is_worth_pooling(call: Ragged) -> bool:
    """Sizes are rounded up, so that a whole bucket runs as the problem that it was tuned on did."""
    if call.batch == 1 or call.lengths is call.starts is call.tops is None:
        return False
    keys = power_of_two(call.batch) * power_of_two(call.room)
    size = 2 * keys * call.k.shape[1] * call.k.shape[3] * call.k.element_size()
    return call.table is not None or call.tops is not None or size >= POOLED_BYTES


def launch(
    plan: Plan,
    config: Config,
    call: Ragged,
    out: Tensor,
    lse: Tensor | None = None,
    *,
    rows: int = GROUP_ROWS,
    few: int = 1,
    alone: bool = True,
) -> None:
    """For the sequences of at most `few` queries. Unless they are `alone`, the others' launch comes just before."""
    (_, heads, size), batch, kv_heads, block = call.q.shape, call.batch, call.k.shape[1], config["BLOCK_S"]
    blocks = max(1, cdiv(min(plan.problem["S"], call.left + few), block))
    pool = POOLS[batch > POOLS[0]]
    pool = pool if _is_worth_pooling(call) and min(batch, pool) * cdiv(call.room, block) <= MAX_SIZE else 1
    pools, seqs = cdiv(batch, pool), min(batch, pool)
    teams = pools * kv_heads * cdiv(few * (heads // kv_heads), rows)
    programs = programs_for(plan.problem, config, plan.target, rows, seqs, teams, seqs * blocks)
    count = ((pools - 1) * (programs + pool - 1) + programs + seqs - 1) * few * heads if programs > 1 else 1
    work = plan.empty((count * size + count,), torch.float32)  # one allocation is quicker than two
    both = {"shares": work, "logs": work[-count:], "few": few, "BLOCK_S": block, "SEQS": pool, **call.extents(plan)}
    both["notes"] = plan.empty((pools * programs, 4), torch.int32) if pool > 1 else None
    in_pairs = call.v.element_size() == 1 and plan.problem["layout"] == "rows" and size > 16 and rows < 64
    options = {
        "PAIRS": in_pairs and both["SM90"],
        "ROWS": rows,
        "STAGES": config["num_stages"],
        "num_warps": config["num_warps"],
    }
    options["BESIDE"] = not alone and call.tops is not None
    plan.launch(attend_to_share, (teams, programs), **both, **call.operands(out, lse), **options)
    # One warp a program needs no barrier. Few heads are cut finely, so that all of their shares arrive at once.
    at_once, width = (64, 8) if pool == 1 and power_of_two(batch) * heads <= 128 else (8, padded(size))
    jobs = (batch if pool == 1 else pools * programs) * (programs > 1 or call.tops is not None)
    sizes = {"heads": heads, "programs": programs, "D": size, "BLOCK_D": width, "AT_ONCE": at_once, "ALONE": alone}
    grid = (jobs * (few if alone else 1) * heads, cdiv(size, width))
    plan.launch(merge_shares, grid, out=out, lse=lse, **both, **sizes, num_warps=1, num_stages=1)
