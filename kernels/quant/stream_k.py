"""Many rows by packed weights on Hopper, with the work shared among the SMs whatever the sizes (stream-K).

`pipeline.py` has the steps, and `stretches.py` says who takes which. The program that has a tile's last step finishes
it. The others leave it their sums, which reach it through its ring, and which it adds in a fixed order. They are left
in bfloat16, as precise as the widened weights; for float16, what that misses follows as a second *layer*.

A program leaves its sums before it waits for any, and waits only for programs that started before it. So the kernel
ends even if its programs run one at a time.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target

from ..attention.turns import when_needed
from ..gemm.activations import NAMES, activate
from ..gemm.product import M_BUCKETS, Operands, Product, indexable
from ..tensors import MAX_SIZE, copied, dense, in_rows, row_stride
from ..warp_groups import ROWS, barrier, new_barriers, next_slot
from . import pipeline
from .packing import FORMS
from .pipeline import (
    STRIP,
    feed_rows,
    feed_weights,
    in_lines,
    line_columns,
    line_rows,
    multiply,
    new_lines,
    new_ring,
    of_rows,
    store_rows,
)
from .stretches import TILES, Stretches, Tile, ends_within_a_tile, own_work, piece, programs_for, quickest

# A flag is up while it holds these 64 bits, and its reader takes it down. So a new buffer needs no launch to clear it.
_UP = "0xffa5c3e17f96d2b4"
_RAISE = gl.constexpr(f"{{ .reg .pred p; setp.eq.u32 p, $2, 0; @p st.release.gpu.global.b64 [$1], {_UP}; }}")
_TAKE = gl.constexpr(f"""{{
    .reg .pred p; .reg .b64 seen;
    setp.le.s32 p, $2, 0; @p bra TAKEN;
    AGAIN: atom.acquire.gpu.global.cas.b64 seen, [$1], {_UP}, 0; setp.ne.b64 p, seen, {_UP}; @p bra AGAIN;
    TAKEN: bar.warp.sync -1; fence.proxy.async.global;
}}""")


@gluon.jit
def _strips(weights: gl.tensor, column: gl.tensor, STRIPS: gl.constexpr) -> tuple[gl.tensor, ...]:
    """With two weights, a tile has the same rows of each."""
    strips = ()
    for strip in gl.static_range(STRIPS):
        w, scales = weights[strip % len(weights)]
        top = column * STRIP if len(weights) == 2 else (column * STRIPS + strip) * STRIP
        strips += ((w, scales, top),)  # type: ignore[assignment]
    return strips


@gluon.jit
def _lanes() -> gl.tensor:
    return gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def _produce(
    x: gl.tensor,
    weights: gl.tensor,
    left: gl.tensor,
    flags: gl.tensor,
    ring: gl.tensor,
    work: gl.tensor,
    M: gl.tensor,
    scale_row: gl.tensor,
    LAYERS: gl.constexpr,
) -> None:
    """After a tile's last step, a slot holds one layer of one strip of another program's sums."""
    x_tiles, w_tiles, _, full, free = ring
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    STRIPS: gl.constexpr = w_tiles.shape[0] // x_tiles.shape[0]
    own, steps = own_work(work), work[0]
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    for turn in range(own[0]):
        row, column, first, last, opener = piece(turn, own, work)
        strips, count = _strips(weights, column, STRIPS), M - row * BLOCK_M
        count = gl.where(count > BLOCK_M * 3 // 4, BLOCK_M, count)  # so many pieces would take longer than the whole
        for step in range(first, last):
            mbarrier.wait(free.index(slot), phase)
            feed_weights(ring, slot, strips, step, scale_row)
            feed_rows(ring, slot, x, row * BLOCK_M, count, step * 128)
            slot, phase = next_slot(slot, phase, free.shape[0])
        if (first > 0) & (last == steps):
            others = opener + _lanes()
            gl.inline_asm_elementwise(_TAKE, "=r,l,r", [flags + others, gl.program_id(0) - others], gl.int32, False, 1)
            for part in range(opener * STRIPS * LAYERS, gl.program_id(0) * STRIPS * LAYERS):
                mbarrier.wait(free.index(slot), phase)
                mbarrier.arrive(full.index(slot))
                feed_rows(ring, slot, left, part * BLOCK_M, count, 0)
                slot, phase = next_slot(slot, phase, free.shape[0])


@gluon.jit
def _announce(flags: gl.tensor, written: gl.tensor, work: gl.tensor) -> None:
    """Raising a flag waits for the memory, so it has a warp of its own."""
    if ends_within_a_tile(work):
        mbarrier.wait(written.index(0), 0)
        gl.inline_asm_elementwise(_RAISE, "=r,l,r", [flags + gl.program_id(0), _lanes()], gl.int32, False, 1)


@gluon.jit
def _leave(
    exchange: gl.tensor, half: gl.tensor, totals: gl.tensor, count: gl.tensor, stage: gl.tensor, LAYERS: gl.constexpr
) -> None:
    left, written = exchange
    rows = line_rows(totals[0].shape[1])
    left += when_needed(gl.program_id(0)) * (len(totals) * LAYERS * stage.shape[1] * STRIP) + half * ROWS
    own = left + (rows * STRIP)[:, None] + line_columns()
    for strip in gl.static_range(len(totals)):
        total = totals[strip]
        for layer in gl.static_range(LAYERS):
            rounded = total.to(gl.bfloat16)
            lines = in_lines(rounded.to(stage.dtype, bitcast=True), stage)
            gl.store(own + (strip * LAYERS + layer) * stage.shape[1] * STRIP, lines, (rows < count)[:, None])
            total -= rounded.to(gl.float32)
    barrier()
    mbarrier.arrive(written.index(0))


@gluon.jit
def _collect(
    ring: gl.tensor,
    slot: gl.tensor,
    phase: gl.tensor,
    half: gl.tensor,
    totals: gl.tensor,
    opener: gl.tensor,
    LAYERS: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    x_tiles, full, free = ring[0], ring[3], ring[4]
    for _ in range(opener, gl.program_id(0)):
        added = ()
        for strip in gl.static_range(len(totals)):
            total = totals[strip]
            for _layer in gl.static_range(LAYERS):
                mbarrier.wait(full.index(slot), phase)
                lines = x_tiles.index(2 * slot + half).slice(0, total.shape[1])
                total += lines.permute((1, 0)).load(total.type.layout).to(gl.bfloat16, bitcast=True).to(gl.float32)
                barrier()
                mbarrier.arrive(free.index(slot))
                slot, phase = next_slot(slot, phase, full.shape[0])
            added += (total,)  # type: ignore[assignment]
        totals = added
    return totals, slot, phase


@gluon.jit
def _finish(
    results: gl.tensor,
    strips: gl.tensor,
    half: gl.tensor,
    totals: gl.tensor,
    top: gl.tensor,
    stage: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    y, M, N, bias, biases = results
    rows = top + when_needed(line_rows(totals[0].shape[1]))
    rows = gl.where(rows < M, rows, -1)
    if ACTIVATION:
        store_rows(y, activate(totals[0], ACTIVATION) * totals[1], rows, strips[0][2] + half * ROWS, N, stage)
    else:
        columns = ()
        for strip in gl.static_range(len(strips)):
            columns += (of_rows(bias, strips[strip][2] + half * ROWS, biases, totals[strip]),)  # type: ignore[assignment]
        for strip in gl.static_range(len(strips)):
            store_rows(y, totals[strip] + columns[strip], rows, strips[strip][2] + half * ROWS, N, stage)


@gluon.jit
def _consume(
    shared: gl.tensor,
    stage: gl.tensor,
    half: gl.constexpr,
    ACTIVATION: gl.constexpr,
    IN_BLOCKS: gl.constexpr,
    LAYERS: gl.constexpr,
) -> None:
    weights, results, exchange, ring, work = shared
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    steps, tall_rows, M, N = work[0], work[1], results[1], results[2]
    own, slot, phase = own_work(work), gl.to_tensor(0), gl.to_tensor(0)
    for turn in range(own[0]):
        row, column, first, last, opener = piece(turn, own, work)
        strips = _strips(weights, column, ring[1].shape[0] // ring[0].shape[0])
        for short in gl.static_range(2 if BLOCK_M > 64 else 1):
            if (row == tall_rows) == short:
                totals, slot, phase = multiply(
                    ring, slot, phase, strips, half, first, last, (steps, N), BLOCK_M >> short, IN_BLOCKS
                )
                if last < steps:
                    _leave(exchange, half, totals, M - row * BLOCK_M, stage, LAYERS)
                else:
                    totals, slot, phase = _collect(ring, slot, phase, half, totals, opener, LAYERS)
                    _finish(results, strips, half, totals, row * BLOCK_M, stage, ACTIVATION)


@gluon.jit(do_not_specialize=["M", "N", "biases", "scale_row", *Stretches._fields])
def multiply_in_stretches(
    x: gl.tensor,
    x_pieces: gl.tensor,
    w: gl.tensor,
    scales: gl.tensor,
    up: gl.tensor,
    up_scales: gl.tensor,
    y: gl.tensor,
    bias: gl.tensor,
    left: gl.tensor,
    left_tiles: gl.tensor,
    left_pieces: gl.tensor,
    flags: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    biases: gl.tensor,
    scale_row: gl.tensor,
    steps: gl.tensor,
    tall_rows: gl.tensor,
    columns: gl.tensor,
    tiles: gl.tensor,
    whole: gl.tensor,
    span: gl.tensor,
    short: gl.tensor,
    quota: gl.tensor,
    ACTIVATION: gl.constexpr,
    STRIPS: gl.constexpr,
    GROUPS: gl.constexpr,
    IN_BLOCKS: gl.constexpr,
    SLOTS: gl.constexpr,
    LAYERS: gl.constexpr,
) -> None:
    """y = x @ w.T + bias, or with an ACTIVATION, activation(x @ w.T) * (x @ up.T). `biases` is N, or 0 for none."""
    BLOCK_M: gl.constexpr = x.block_shape[0]
    ring, written = new_ring(x.dtype, w, BLOCK_M, STRIPS, GROUPS, SLOTS, 2), new_barriers(1, 2)
    stages = new_lines(x.dtype, 1, BLOCK_M), new_lines(x.dtype, 1, BLOCK_M)
    weights = ((w, scales), (up, up_scales)) if ACTIVATION else ((w, scales),)
    work = (steps, tall_rows, columns, tiles, whole, span, short, quota)
    shared = (weights, (y, M, N, bias, biases), (left, written), ring, work)
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()
    gl.warp_specialize(
        [
            (_consume, (shared, stages[0], 0, ACTIVATION, IN_BLOCKS, LAYERS)),
            (_consume, (shared, stages[1], 1, ACTIVATION, IN_BLOCKS, LAYERS)),
            (_produce, ((x, x_pieces), weights, (left_tiles, left_pieces), flags, ring, work, M, scale_row, LAYERS)),
            (_announce, (flags, written, work)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )


CONFIGS: list[Config] = [{}]
FEWEST_ROWS = 33  # below that, `packed.py` is quicker


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    m, n, k = (problem[size] for size in "MNK")
    if target.arch != "sm_90" or operands.x_bytes != 2 or operands.layout != "nt" or n % 8 or k % 16:
        return False
    return m >= FEWEST_ROWS and indexable(problem) and max(m, n) * max(n, k) <= 8 * MAX_SIZE


def _tile_for(m: int, n: int, k: int, weights: int, sms: int) -> Tile:
    """The same for a whole bucket of M, so that one warm-up compiles what the bucket needs."""
    top = next((rows for rows in M_BUCKETS if rows >= m), M_BUCKETS[-1])
    suitable = [tile for tile in TILES if tile.width >= weights * STRIP.value and tile.height < 2 * top]
    return min(suitable, key=lambda tile: quickest(top, weights * n, k, tile, sms)[0])


def _in_aligned_rows(plan: Plan, tensor: Tensor) -> Tensor:
    return tensor if in_rows(tensor) else copied(plan, tensor)


def build(plan: Plan, config: Config, product: Product, up_scales: Tensor | None = None) -> Tensor:
    (m, n, k), form = (plan.problem[size] for size in "MNK"), FORMS[plan.problem["weights"]]
    groups, sms = pipeline.ring_groups(form), plan.target.sm_count or 1
    assert product.w_scale is not None
    given = [product.w_scale] if up_scales is None else [product.w_scale, up_scales]
    # Halves of one weight need no copy.
    if not (groups and all(in_rows(each) and each.stride() == given[0].stride() for each in given)):
        given = [copied(plan, each) if groups else dense(plan, each) for each in given]
    x, y = _in_aligned_rows(plan, product.x), plan.empty(product.shape, product.dtype)
    w, up = pipeline.describe_weights(form, dense(plan, product.w), given[0]), (None, None)
    if product.up is not None:
        up = pipeline.describe_weights(form, dense(plan, product.up), given[1])
    tile = _tile_for(m, n, k, len(given), sms)
    _, way = quickest(m, len(given) * n, k, tile, sms)
    height, width, programs = tile.height, tile.width, programs_for(way, sms)
    layers = 1 if product.dtype == torch.bfloat16 else 2
    left = plan.empty((programs * layers * height * width // STRIP.value, STRIP.value), product.dtype)
    plan.launch(
        multiply_in_stretches,
        (programs,),
        *pipeline.describe_rows(x, [m, k], row_stride(x) or k, height),
        *w,
        *up,
        y,
        y if product.bias is None else dense(plan, product.bias),
        left,
        *pipeline.describe_rows(left, [*left.shape], STRIP.value, height),
        plan.empty([programs], torch.int64),
        M=m,
        N=n,
        biases=0 if product.bias is None else n,
        scale_row=given[0].stride(0),
        **way._asdict(),
        ACTIVATION=NAMES.index(product.activation),
        STRIPS=width // STRIP.value,
        GROUPS=groups,
        IN_BLOCKS=form.in_blocks,
        SLOTS=pipeline.slots_for(form, height, width, plan.target),
        LAYERS=layers,
        num_warps=4,
        launch_pdl=True,
    )
    return y
