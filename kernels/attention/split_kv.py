"""Attention of a few queries a sequence over a cache, through pointers, for any GPU. Programs take `shares` of keys."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target

from ..primitives import settled
from ..targets import is_sm90
from ..tensors import MAX_SIZE, cdiv, power_of_two
from . import shares
from .call import padded
from .online import FLOOR, inverse, weigh
from .ragged import EXTENTS, OPERANDS, Ragged, cache_strides, fetch, request, widened
from .scores import capped, hide_before, hide_from, prepared, scale_of, seen_from, seen_until, with_sinks
from .shares import RULES, Few, lay_out, leave, share_at, slot_of, slots_for, stretch

MAX_SPLITS = 128
GROUP_ROWS = 16  # the least that a matrix unit takes
MERGE, SLACK = 3, 1.3  # the steps that a merge is worth; and how far behind the model's best a fixed count may be
POOLED_BYTES = 512 << 20  # of a contiguous cache. Pooling costs a few µs, and a smaller one is read too soon to gain
_AHEAD = tl.constexpr(64)  # keys that are requested before the kernel that precedes this one has ended


@triton.jit(do_not_specialize=[*EXTENTS, *OPERANDS, *RULES])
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
    alone: tl.tensor,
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

    Shared memory can be read transposed only in units of 16 bits. So with PAIRS, values in fp8 are read two at a time,
    and the even and the odd ones are summed apart.

    With BESIDE, the kernel before it has waited for the inputs and writes other rows, so the two may run together.
    """
    k_strides, v_strides = cache_strides(k_strides, v_strides, ALIGN, SAME)
    batch = (tops, offsets, lengths, starts, (B, T, S, left), few, alone)
    results = (out, lse, shares, logs, T, kv_heads * group, slots_for(B, tl.num_programs(1), SEQS))
    tiles, program, programs = tl.cdiv(few * group, ROWS), tl.program_id(1), tl.num_programs(1)
    pool, head = tl.program_id(0) // tiles // kv_heads, tl.program_id(0) // tiles % kv_heads
    pooled, dims = pool * SEQS + tl.arange(0, SEQS), tl.arange(0, BLOCK_D).to(tl.int64)
    k, v = k + head.to(tl.int64) * k_strides[1], v + head.to(tl.int64) * v_strides[1]
    caches = (k, v, k_strides, v_strides, pages)
    if table is None:
        table_row = 1
    if SM90:
        if SEQS == 1:  # the lengths may yet change, which only wastes the request
            guess = lay_out(pooled, batch, PAGE, BLOCK_S, True)
            begin, finish = stretch(program, tl.max(guess), programs), stretch(program + 1, tl.max(guess), programs)
            ahead = share_at(begin, finish, guess, pool, batch, PAGE, BLOCK_S, True)[2]
            request(caches, table, pool.to(tl.int64) * table_row, ahead[0] + tl.arange(0, _AHEAD), ahead[1], PAGE, D)
        if not BESIDE:
            gdc_wait()
        gdc_launch_dependents()
    ends = lay_out(pooled, batch, PAGE, BLOCK_S)
    at, stop = stretch(program, tl.max(ends), programs), stretch(program + 1, tl.max(ends), programs)
    while at < stop:
        b, found, keys, bounds = share_at(at, stop, ends, pool, batch, PAGE, BLOCK_S)
        top, count, start, end = found
        k_factor = scale_of(k_scale, b.to(tl.int64) * scale_strides[0] + head * scale_strides[1])
        v_factor = scale_of(v_scale, b.to(tl.int64) * scale_strides[2] + head * scale_strides[3])
        for row in range(tl.program_id(0) % tiles * ROWS, count * group, tiles * ROWS):
            rows = row + tl.arange(0, ROWS)
            numbers = tl.zeros_like(rows) if tops is None else rows // group
            heads, wanted = head * group + rows - numbers * group, rows < count * group
            places = (top + numbers).to(tl.int64) * q_strides[0] + heads.to(tl.int64) * q_strides[1]
            live = wanted[:, None] & (dims < D)[None, :]
            queries = tl.load(q + places[:, None] + dims[None, :] * q_strides[2], live, 0.0)
            queries, scales = prepared(queries, k.dtype.element_ty, scale, k_factor)

            peak, total = tl.full((ROWS,), FLOOR, tl.float32), tl.zeros((ROWS,), tl.float32)
            peak, total = with_sinks(sinks, heads, rows < tl.where(at == bounds[0], count * group, 0), peak, total)
            values = tl.zeros((ROWS, BLOCK_D // 2 if PAIRS else BLOCK_D), tl.float32)
            odd, columns, owns = tl.zeros_like(values), tl.arange(0, BLOCK_S), end - count + numbers
            for first in tl.range(keys[0], keys[1], BLOCK_S, num_stages=STAGES):
                k_tile, v_tile, there = fetch(
                    caches, table, b.to(tl.int64) * table_row, first, keys[1], PAGE, BLOCK_S, D, BLOCK_D, True, PAIRS
                )
                products = tl.dot(queries, k_tile.to(queries.dtype).T, input_precision="ieee")
                scores, factor = capped(products, peak, scales, cap, SM90)
                scores = tl.where(there[None, :], scores, float("-inf"))
                if tops is not None:
                    scores = hide_from(scores, columns, seen_until(owns, end, right) - first)
                    scores = hide_before(scores, columns, seen_from(owns, start, left) - first)
                weights, shrink, peak, total = weigh(scores, factor, peak, total)
                weights = weights.to(queries.dtype)
                if PAIRS:
                    v_tile, high = widened(v_tile)
                    odd = tl.dot(weights, high, odd * shrink[:, None])
                values = tl.dot(weights, v_tile.to(queries.dtype), values * shrink[:, None], "ieee")
                if SM90 and ROWS >= 64:
                    values = settled(values)
            result = (tl.interleave(values, odd) if PAIRS else values) * (inverse(total) * v_factor)[:, None]
            is_whole, slot = (at == bounds[0]) & (bounds[1] <= stop), slot_of(b, program, programs, SEQS)
            leave((result, peak, total), (numbers, heads, wanted), dims, is_whole, top, slot, results, D, SM90)
        at = bounds[1]
    if SM90 and BESIDE:
        gdc_wait()  # so that whatever waits for this kernel waits for both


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
    fits = staged_bytes(problem, config, rows) <= (target.shared_memory or 2**20)
    fits = fits and held <= (128 if rows == GROUP_ROWS else 64)
    if problem["layout"] == "strided":  # narrow loads go through registers, which a larger block would spill
        fits = fits and config["BLOCK_S"] * padded(problem["D"]) <= 4096
    if problem["page"] and config["BLOCK_S"] == 128:  # one program alone on an SM would wait for the table
        fits = fits and 2 * staged_bytes(problem, config, rows) <= (target.shared_memory or 2**20)
    return sensible and fits and (config["BLOCK_S"] < 128 or programs * blocks >= sms)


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


def launch(plan: Plan, config: Config, call: Ragged, out: Tensor, lse: Tensor | None, few: Few) -> None:
    block, pool = config["BLOCK_S"], shares.pool_for(call)
    if not _is_worth_pooling(call) or min(call.batch, pool) * cdiv(call.room, block) > MAX_SIZE:
        pool = 1
    seqs, blocks = min(call.batch, pool), max(1, cdiv(min(plan.problem["S"], call.left + few.queries), block))
    programs = programs_for(plan.problem, config, plan.target, few.rows, seqs, few.teams(call, pool), seqs * blocks)
    is_narrow = call.v.element_size() == 1 and plan.problem["layout"] == "rows"
    common = shares.arguments(plan, call, few, block, pool, programs)
    plan.launch(
        attend_to_share,
        (few.teams(call, pool), programs),
        **common,
        **call.operands(out, lse),
        **call.hints(),
        ROWS=few.rows,
        PAIRS=is_narrow and call.q.shape[2] > 16 and few.rows < 64 and is_sm90(plan.target),
        BESIDE=not few.alone and call.tops is not None,
        STAGES=config["num_stages"],
        num_warps=config["num_warps"],
    )
    shares.merge(plan, call, out, lse, common, programs, has_room=False)
