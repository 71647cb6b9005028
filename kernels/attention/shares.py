"""Sharing out the keys of sequences that have few queries, and merging the shares.

The blocks of keys of a *pool* of sequences are laid end to end, and cut into equal stretches, one for each program of a
*team*. So no length matters but their sum. A team has one head of keys and one tile of rows. Program p leaves its share
of the sequence s in slot p + s, which no other pair has, and a second kernel merges the shares.

Every program works all of this out for itself from the lengths. A `batch` is the arguments of `extent`, and then `few`
and whether the kernel is `alone`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Plan

from ..tensors import cdiv, power_of_two
from .call import padded
from .online import FLOOR, LOG2_E, inverse
from .ragged import EXTENTS, Ragged, clear_rows, extent
from .scores import log_of

POOLS = 64, 256, 512  # sequences whose keys are shared out together: the first that holds the batch, or else the last
RULES = ["few", "alone"]  # arguments that would each multiply the binaries
BESIDE = 12  # programs of the merge that an SM holds beside a kernel which leaves room
MERGED = 1024  # values that a warp reads at once


@triton.jit
def _find(b: tl.tensor, batch: tl.tensor, PAGE: tl.constexpr, EARLY: tl.constexpr) -> tuple[tl.tensor, ...]:
    return extent(b, batch[0], batch[1], batch[2], batch[3], batch[4], PAGE, EARLY)  # type: ignore[no-any-return]


@triton.jit
def lay_out(
    pooled: tl.tensor, batch: tl.tensor, PAGE: tl.constexpr, BLOCK_S: tl.constexpr, EARLY: tl.constexpr = False
) -> tl.tensor:
    """Where the blocks of each of these sequences end. One with no key has a block, so that its zeros are written.

    One with more queries than were announced counts as a block too, if no other kernel takes it. So it is not shared.
    """
    few, alone = batch[5:]
    _, count, start, end = _find(pooled, batch, PAGE, EARLY)
    blocks = tl.where(count > 0, tl.maximum(tl.cdiv(end - start, BLOCK_S), 1), 0)
    return tl.cumsum(tl.where(count > few, alone, blocks), 0)


@triton.jit
def stretch(program: tl.tensor, blocks: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Where a program's stretch begins. The first programs take a block more than the others."""
    return program * (blocks // programs) + tl.minimum(program, blocks % programs)


@triton.jit
def _owner(block: tl.tensor, blocks: tl.tensor, programs: tl.tensor) -> tl.tensor:
    each, longer = blocks // programs, blocks % programs
    return tl.where(block < longer * (each + 1), block // (each + 1), (block - longer) // tl.maximum(each, 1))


@triton.jit
def share_at(
    at: tl.tensor,
    stop: tl.tensor,
    ends: tl.tensor,
    pool: tl.tensor,
    batch: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """The share that begins at the block `at` of a stretch.

    That is its sequence and that one's `extent`; its first key and the one after its last; and the blocks at which the
    sequence begins and ends.
    """
    b = pool * ends.shape[0] + tl.sum((ends <= at).to(tl.int32), 0)
    before, after = tl.max(tl.where(ends <= at, ends, 0), 0), tl.min(tl.where(ends > at, ends, 2**31 - 1), 0)
    found = _find(b, batch, PAGE, EARLY)
    start, end = found[2], found[3]
    last = tl.where(after <= stop, end, start + (stop - before) * BLOCK_S)
    return b, found, (start + (at - before) * BLOCK_S, last), (before, after)


@triton.jit
def slot_of(b: tl.tensor, program: tl.tensor, programs: tl.tensor, SEQS: tl.constexpr) -> tl.tensor:
    return (b // SEQS).to(tl.int64) * (programs - 1) + b + program


@triton.jit
def slots_for(B: tl.tensor, programs: tl.tensor, SEQS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(B, SEQS).to(tl.int64) * (programs - 1) + B


@triton.jit
def leave(
    sums: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    is_whole: tl.tensor,
    top: tl.tensor,
    slot: tl.tensor,
    results: tl.tensor,
    D: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """Write a share's normalised values, peaks and totals: as the result if it `is_whole`, and else into its slot.

    A row's slots lie side by side, so that the merge needs one address for them all.
    """
    values, peak, total = sums
    numbers, heads, wanted = rows
    out, lse, shares, logs, T, all_heads, slots = results
    live = wanted[:, None] & (dims < D)[None, :]
    if is_whole:
        tokens = (top + numbers).to(tl.int64)
        tl.store(out + (tokens * all_heads + heads)[:, None] * D + dims[None, :], values.to(out.dtype.element_ty), live)
        if lse is not None:
            tl.store(lse + heads.to(tl.int64) * T + tokens, log_of(peak, total, SM90), wanted)
    else:
        spots = (numbers * all_heads + heads) * slots + slot
        tl.store(shares + spots[:, None] * D + dims[None, :], values, live)
        tl.store(logs + spots, log_of(peak, total, SM90), wanted)


@triton.jit
def _job(
    pool: tl.tensor,
    job: tl.tensor,
    jobs: tl.tensor,
    programs: tl.tensor,
    batch: tl.tensor,
    SEQS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    EARLY: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Its sequence's first token, queries to merge, first slot and count of shares; and the token after the batch."""
    tops, sizes, places = batch[0], batch[4], tl.arange(0, SEQS)
    pooled = tl.max_contiguous(pool * SEQS + places, 1)  # so that neighbouring threads read neighbouring lengths
    ends = lay_out(pooled, batch, PAGE, BLOCK_S, EARLY)
    blocks = tl.max(ends)
    place = tl.where(jobs < programs, job, tl.sum((ends < stretch(job + 1, blocks, programs)).to(tl.int32)))
    before, after = tl.max(tl.where(places < place, ends, 0)), tl.max(tl.where(places <= place, ends, 0))
    first = _owner(before, blocks, programs)
    count = tl.where(after > before, _owner(after - 1, blocks, programs) - first + 1, 0)
    b = pool * SEQS + place
    top, queries, _, _ = extent(b, tops, None, None, None, sizes, PAGE, EARLY)
    queries = tl.where((count > 1) & ((jobs < programs) | (first == job)), queries, 0)
    last = extent(b * 0 + sizes[0] - 1, tops, None, None, None, sizes, PAGE, EARLY)
    return top, queries, slot_of(b, first, programs, SEQS), count, last[0] + last[1]


@triton.jit(do_not_specialize=[*EXTENTS, *RULES, "heads", "lanes", "programs", "jobs", "early"])
def merge_shares(
    tops: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    shares: tl.tensor,
    logs: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    S: tl.tensor,
    left: tl.tensor,
    few: tl.tensor,
    alone: tl.tensor,
    heads: tl.tensor,
    lanes: tl.tensor,
    programs: tl.tensor,
    jobs: tl.tensor,
    early: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    AT_ONCE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    SEQS: tl.constexpr,
    PAGE: tl.constexpr,
    EAGER: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """One head's shares, averaged by their totals, for BLOCK_D of its values. `lanes` divide a sequence's queries.

    A pool has so many `jobs`: one for each sequence, or if they are fewer, for the sequence that each program begins
    and does not end. If it is `early`, a program finds its job before the shares are written: the lengths are final
    once the kernel before this one has waited for them, and only then does this one start. Such reads pass the L1 and
    queue for the same few lines of the L2, so they gain only while that kernel still runs.

    If it is EAGER, the next kernel's programs take each SM as soon as the shares' kernel leaves it.

    It also gives zeros to the tokens that follow the last sequence.
    """
    worker, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    lane, pool, job = worker % lanes, worker // lanes // jobs, worker // lanes % jobs
    dims, slots = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :], slots_for(B, programs, SEQS)
    batch = (tops, offsets, lengths, starts, (B, T, S, left), few, alone)
    if EAGER:
        gdc_launch_dependents()
    if early != 0:
        top, queries, slot, count, unused = _job(pool, job, jobs, programs, batch, SEQS, PAGE, BLOCK_S, True)
    else:
        if SM90:
            gdc_wait()
        top, queries, slot, count, unused = _job(pool, job, jobs, programs, batch, SEQS, PAGE, BLOCK_S, False)
    for number in range(lane, queries, lanes):
        spot, token = (number * heads + head) * slots + slot, (top + number).to(tl.int64)
        if SM90:  # inside the loop, or the assembler would move it above all that comes before
            gdc_wait()
            gdc_launch_dependents()
        peak, total, values = tl.full((), FLOOR, tl.float32), 0.0, tl.zeros((1, BLOCK_D), tl.float32)
        for merged in range(0, count, AT_ONCE):
            taken = tl.arange(0, AT_ONCE)[:, None]
            there = taken < count - merged
            tile = tl.load(shares + (spot + merged) * D + (taken * D + dims), there & (dims < D), 0.0)
            theirs = tl.load(logs + (spot + merged) + taken, there, float("-inf")) * LOG2_E
            higher = tl.maximum(peak, tl.max(theirs))
            weights, shrink, peak = tl.exp2(theirs - higher), tl.exp2(peak - higher), higher
            total = total * shrink + tl.sum(weights)
            values = values * shrink + tl.sum(weights * tile, 0, keep_dims=True)
        tl.store(out + (token * heads + head) * D + dims, (values * inverse(total)).to(out.dtype.element_ty), dims < D)
        if lse is not None:
            tl.store(lse + head.to(tl.int64) * T + token, log_of(peak, total, SM90))
    if SM90:
        gdc_wait()
    if tops is not None:
        clear_rows(out, lse, unused + worker, tl.num_programs(0) // heads, (head, heads, dims, T), D)


class Few(NamedTuple):
    """The sequences whose keys are shared out: those of at most so many `queries`.

    A tile has so many `rows`. Unless they are `alone`, the launch for the other sequences comes just before theirs.
    """

    rows: int = 16
    queries: int = 1
    alone: bool = True

    def teams(self, call: Ragged, pool: int) -> int:
        kv_heads = call.k.shape[1]
        return cdiv(call.batch, pool) * kv_heads * cdiv(self.queries * (call.q.shape[1] // kv_heads), self.rows)


def pool_for(call: Ragged) -> int:
    return next((pool for pool in POOLS if call.batch <= pool), POOLS[-1])


def arguments(plan: Plan, call: Ragged, few: Few, block: int, pool: int, programs: int) -> dict[str, Any]:
    """Those that a kernel with so many `programs` for each team has in common with its merge."""
    (_, heads, size), pools = call.q.shape, cdiv(call.batch, pool)
    count = (pools * (programs - 1) + call.batch) * few.queries * heads if programs > 1 else 1
    work = plan.empty((count * size + count,), torch.float32)  # one allocation is quicker than two
    rules = {"few": few.queries, "alone": int(few.alone)}
    return {"shares": work, "logs": work[-count:], "BLOCK_S": block, "SEQS": pool, **rules, **call.extents(plan)}


def merge(
    plan: Plan,
    call: Ragged,
    out: Tensor,
    lse: Tensor | None,
    common: dict[str, Any],
    programs: int,
    *,
    has_room: bool,
) -> None:
    """If it `has_room` beside the kernel that leaves the shares, it starts while that runs."""
    (_, heads, size), pool, sms = call.q.shape, common["SEQS"], plan.target.sm_count or 1
    pools, seqs = cdiv(call.batch, pool), min(call.batch, pool)
    # One warp a program needs no barrier. Where a sequence has many shares, its heads are cut so that all come at once.
    likely = programs if seqs == 1 else 2 * sms // (power_of_two(call.batch) * call.k.shape[1])
    at_once = next((count for count in (8, 16, 64) if likely <= count), 128)
    width, jobs = min(padded(size), MERGED // at_once), min(seqs, programs)
    lanes = common["few"] if common["alone"] else 1  # beside long sequences, most of the others have one query
    sizes = {"heads": heads, "lanes": lanes, "programs": programs, "jobs": jobs, "D": size, "BLOCK_D": width}
    grid = (pools * jobs * lanes * heads if programs > 1 or call.tops is not None else 0, cdiv(size, width))
    is_beside = has_room and grid[0] * grid[1] <= BESIDE * sms
    sizes["early"] = int(common["SM90"] and (is_beside or pool == 1))
    sizes["EAGER"] = has_room
    launch_options = {"num_warps": 1, "num_stages": 1}
    if common["SM90"]:
        launch_options["maxnreg"] = 80  # with the 64 that the assembler would aim for, half of the loads come late
    plan.launch(merge_shares, grid, out=out, lse=lse, **common, **sizes, AT_ONCE=at_once, **launch_options)
