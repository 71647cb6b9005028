"""A product for a decoding step's few rows, in one launch, by weights in 16, 8 or 4 bits. It is written in Gluon.

A program has 16 or 32 rows of w over the whole of K, and its warps share K. Their sums meet in shared memory, where
those of `split_k` need a second launch. The weights go from memory straight to the registers that the matrix
instruction reads. Nothing is staged, so it is the many warps of an SM that keep the memory busy.

The norm before it stays a launch of its own, which costs 1 µs where kernels overlap. Inside it, every program would
repeat that work, for about the same time. One launch for both products of a feed-forward is 2 to 4 µs slower than two.

Tensors have the axes [warp, row of w, k] or [warp, k, row of x]. A *piece* is 32 values along K, of which each thread
holds 8 neighbours. That order differs from the instruction's own, which a sum does not notice.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..primitives import prefetch
from ..tensors import copied, power_of_two, row_stride
from . import epilogue
from .activations import activate
from .product import Operands, Product, indexable


@gluon.constexpr_function
def _sums(warps: int) -> Any:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def _axes(SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, ...]:
    first = gl.arange(0, SHAPE[0], gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    second = gl.arange(0, SHAPE[1], gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    third = gl.arange(0, SHAPE[2], gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return first, second, third


@gluon.jit
def _load(row: gl.tensor, place: gl.tensor, inside: gl.tensor, RAGGED: gl.constexpr, POLICY: gl.constexpr) -> gl.tensor:
    """A warp that is past the end reads the row's start, which is cheaper than a mask. Its x then becomes zero."""
    if RAGGED:
        values = gl.load(row + place * inside.to(gl.int32), eviction_policy=POLICY)
        if values.dtype == gl.float16 or values.dtype == gl.bfloat16:  # so do weights that may be infinite
            values = gl.where(inside, values, gl.zeros_like(values))
    else:
        values = gl.load(row + place, eviction_policy=POLICY)
    return values


@gluon.jit
def _along_k(data: gl.tensor, start: gl.tensor) -> gl.tensor:
    """In int4 `start` must begin a tile. That is 64 rows of 32 words, and each word has a value of four pieces."""
    return start * 16 if data.dtype.element_ty == gl.int16 else start


@gluon.jit
def _weight_at(
    weight: gl.tensor,
    top: gl.tensor,
    K: gl.tensor,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    GROUP: gl.constexpr,
    IN_BLOCKS: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """A weight from that row on. The L2 is asked for its first step, 64 bytes at a time."""
    data, w_row, scales, scale_row = weight
    IN_A_LINE: gl.constexpr = 512 // data.dtype.element_ty.primitive_bitwidth
    SPAN: gl.constexpr = 128 if data.dtype.element_ty == gl.int16 else IN_A_LINE
    line = gl.arange(0, BLOCK_N * BLOCK_K // SPAN, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    if data.dtype.element_ty == gl.int16:
        data += (top // 64).to(gl.int64) * gl.cdiv(K, 128) * 2048 + top % 64 * 32
        row, start, w_row = line % BLOCK_N, line // BLOCK_N * SPAN, 32
    else:
        data += top.to(gl.int64) * w_row
        row, start = line // (BLOCK_K // SPAN), line % (BLOCK_K // SPAN) * SPAN
    start = gl.where(start < K, start, 0)
    prefetch(data + row.to(gl.int64) * w_row + _along_k(data, start))
    if IN_BLOCKS:
        scales, scale_row = scales + top // 128 * scale_row, 1
        prefetch(scales + start // GROUP)
    elif GROUP:
        scales += top
        prefetch(scales + start // GROUP * scale_row + row)
    return data, w_row, scales, scale_row


@gluon.jit
def _load_weight(
    weight: gl.tensor,
    start: gl.tensor,
    K: gl.tensor,
    BLOCK_N: gl.constexpr,
    PIECES: gl.constexpr,
    GROUP: gl.constexpr,
    IN_BLOCKS: gl.constexpr,
    RAGGED: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Each warp's codes, and the scales of its groups."""
    data, w_row, scales, scale_row = weight
    warp, row, k = _axes((gl.num_warps(), BLOCK_N, 32), gl.DotOperandLayout(0, _sums(gl.num_warps()), 8))
    rows, codes, factors = data + row.to(gl.int64) * w_row + k, (), ()
    start += warp * (32 * PIECES)
    for piece in gl.static_range(0, PIECES, 4 if data.dtype.element_ty == gl.int16 else 1):
        place = _along_k(data, start).to(gl.int64) + _along_k(data, 32 * piece)
        codes += (_load(rows, place, start + 32 * piece < K, RAGGED, "evict_first"),)  # type: ignore[assignment]
    if GROUP:
        rows = scales + row * (0 if IN_BLOCKS else 1)
        for group in gl.static_range(32 * PIECES // GROUP):
            place = (start // GROUP + group) * scale_row
            factors += (_load(rows, place, start + group * GROUP < K, RAGGED, ""),)  # type: ignore[assignment]
    return codes, factors


@gluon.jit
def _add(total: gl.tensor, weight: gl.tensor, xs: gl.tensor, UNPACK: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """With so few rows of x, scaling a group's sum is cheaper than scaling its weights."""
    codes, factors = weight
    if GROUP:
        for group in gl.static_range(len(factors)):
            part = gl.zeros_like(total)
            for piece in gl.static_range(group * GROUP // 32, (group + 1) * GROUP // 32):
                part = mma_v2(UNPACK(codes, factors[group], piece, xs[0].dtype), xs[piece], part)
            total += part * gl.convert_layout(factors[group], total.type.layout, assert_trivial=True)
    else:
        for piece in gl.static_range(len(xs)):
            total = mma_v2(UNPACK(codes, None, piece, xs[0].dtype), xs[piece], total)
    return total


@gluon.jit
def _step(
    totals: gl.tensor,
    x: gl.tensor,
    weights: gl.tensor,
    start: gl.tensor,
    K: gl.tensor,
    PIECES: gl.constexpr,
    UNPACK: gl.constexpr,
    GROUP: gl.constexpr,
    IN_BLOCKS: gl.constexpr,
    RAGGED: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """All is requested before any is used. A RAGGED step reaches past the end of K.

    The next kernel may start once every program is in its last step. Any sooner, that kernel's programs would crowd
    onto the few SMs that have room, and could take twice as long.
    """
    loaded, xs, sums = (), (), ()
    for i in gl.static_range(len(weights)):
        loaded += (_load_weight(weights[i], start, K, totals[i].shape[1], PIECES, GROUP, IN_BLOCKS, RAGGED),)  # type: ignore[assignment]
    own = start + _axes(x.shape, gl.DotOperandLayout(1, _sums(gl.num_warps()), 8))[0] * (32 * PIECES)
    for piece in gl.static_range(PIECES):
        xs += (_load(x, own.to(gl.int64) + 32 * piece, own + 32 * piece < K, RAGGED, ""),)  # type: ignore[assignment]
    if start + gl.num_warps() * 32 * PIECES >= K:
        gdc_launch_dependents()
    for i in gl.static_range(len(weights)):
        sums += (_add(totals[i], loaded[i], xs, UNPACK, GROUP),)  # type: ignore[assignment]
    return sums


@gluon.jit(do_not_specialize=["activation", "M"])
def multiply_few_rows(
    x: gl.tensor,
    data: gl.tensor,
    w_row: gl.tensor,
    scales: gl.tensor,
    scale_row: gl.tensor,
    up_data: gl.tensor,
    up_row: gl.tensor,
    up_scales: gl.tensor,
    up_scale_row: gl.tensor,
    y: gl.tensor,
    bias: gl.tensor,
    biases: gl.tensor,
    activation: gl.tensor,
    residual: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    x_row: gl.tensor,
    UNPACK: gl.constexpr,
    GROUP: gl.constexpr,
    IN_BLOCKS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
) -> None:
    """A `Product`, into a contiguous y. `Weight` and `Coding` describe the arguments."""
    WARPS: gl.constexpr = gl.num_warps()
    PIECES: gl.constexpr = BLOCK_K // WARPS // 32
    BY_ROW: gl.constexpr = not GROUP and data.dtype.element_ty.primitive_bitwidth == 8
    GATHERED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 4, 8], [1, WARPS, 1], [2, 1, 0])
    top = gl.program_id(0) * BLOCK_N
    weights = (_weight_at((data, w_row, scales, scale_row), top, K, BLOCK_N, BLOCK_K, GROUP, IN_BLOCKS),)
    totals = (gl.zeros((WARPS, BLOCK_N, BLOCK_M), gl.float32, _sums(WARPS)),)
    if up_data is not None:
        up = _weight_at((up_data, up_row, up_scales, up_scale_row), top, K, BLOCK_N, BLOCK_K, GROUP, IN_BLOCKS)
        weights, totals = (weights[0], up), (totals[0], totals[0])  # type: ignore[assignment]
    warp, k, row = _axes((WARPS, 32, BLOCK_M), gl.DotOperandLayout(1, _sums(WARPS), 8))
    x += gl.minimum(row, M - 1).to(gl.int64) * x_row + k + warp * 0
    n = top + gl.arange(0, BLOCK_N, gl.SliceLayout(1, gl.SliceLayout(0, GATHERED)))[:, None]
    m = gl.arange(0, BLOCK_M, gl.SliceLayout(0, gl.SliceLayout(0, GATHERED)))[None, :]
    gdc_wait()

    # What the epilogue reads is requested now. There, the wait would be a tenth of a small product's time.
    shift = gl.load(bias + n, n < biases, 0.0)
    if residual is not None:
        added = gl.load(residual + m * N + n, m < M)
    if BY_ROW:
        row_scales = gl.load(scales + n), gl.load((scales if up_data is None else up_scales) + n)

    for step in range(K // BLOCK_K):
        totals = _step(totals, x, weights, step * BLOCK_K, K, PIECES, UNPACK, GROUP, IN_BLOCKS, False)
    if K % BLOCK_K != 0:
        totals = _step(totals, x, weights, K // BLOCK_K * BLOCK_K, K, PIECES, UNPACK, GROUP, IN_BLOCKS, True)

    sums = ()
    for i in gl.static_range(len(totals)):
        total = gl.sum(gl.convert_layout(totals[i], GATHERED), 0)
        sums += (total * row_scales[i] if BY_ROW else total,)  # type: ignore[assignment]
    total = sums[0] + shift.to(gl.float32)  # type: ignore[misc]
    if activation is not None:
        total = activate(total, activation)
    if up_data is not None:
        total *= sums[1]  # type: ignore[misc]
    if residual is not None:
        total += added.to(gl.float32)
    gl.store(y + m * N + n, total.to(y.dtype.element_ty), m < M)


@gluon.jit
def _as_stored(codes: gl.tensor, scale: gl.tensor, PIECE: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    return codes[PIECE]


class Coding(NamedTuple):
    """`unpack(codes, scale, PIECE, dtype)` gives a piece's values, unscaled. A `group` of 0 is the whole row."""

    bits: int = 16
    unpack: Any = _as_stored
    group: int = 0
    in_blocks: bool = False


class Weight(NamedTuple):
    """Each tensor, with the stride of its first dimension. Without scales, the data stand in their place."""

    data: Tensor | None = None
    row: int = 0
    scales: Tensor | None = None
    scale_row: int = 0


PLAIN = Coding()
CONFIGS = tunedb.space(
    lambda config: config["BLOCK_K"] // config["num_warps"] in (64, 128, 256),
    BLOCK_M=[8, 16],  # with more, x would not stay in the L1 after a kernel that takes much shared memory
    BLOCK_N=[16, 32],
    BLOCK_K=[256, 512, 1024, 2048, 4096],
    num_warps=[4, 8, 16],
)
MAX_SIDE = 1 << 24
BUSY = 0.9  # of the SMs. Fewer programs time well only back to back, where the next launch fills the other SMs
THIN = 1.3  # waves. Up to so many, the second holds too few programs
SM_REGISTERS = 2048  # for each of the 32 lanes of its warps
SPARE_REGISTERS = 32  # of a thread: for addresses, and for weights as they are widened


def _registers(config: Config, weights: int, coding: Coding) -> int:
    """What a thread may use. It is a power of two, so that whole programs fill an SM."""
    span, rows = config["BLOCK_K"] // config["num_warps"], weights * config["BLOCK_N"]
    loaded = span * (rows * coding.bits + config["BLOCK_M"] * 16) // 1024
    scales = span // coding.group * rows // 8 if coding.group and not coding.in_blocks else 0
    return power_of_two(loaded + scales + rows * config["BLOCK_M"] // 32 + SPARE_REGISTERS)


def legal(operands: Operands, problem: Problem, config: Config, target: Target, coding: Coding = PLAIN) -> bool:
    (m, n, k), rows, warps = (problem[size] for size in "MNK"), config["BLOCK_M"], config["num_warps"]
    if rows != max(8, power_of_two(m)):
        return False
    if target.arch != "sm_90" or operands.x_bytes != 2 or operands.layout != "nt" or not indexable(problem):
        return False
    if n % config["BLOCK_N"] or k % 32 or max(n, k) > MAX_SIDE or n * k >= 1 << 35:  # most offsets are 32-bit
        return False
    if coding.bits < 16 and config["BLOCK_K"] < 128 * warps:  # a warp takes whole tiles and groups
        return False
    registers = _registers(config, operands.weights, coding)
    if registers > (128 if rows == 8 else 256) or registers * warps > SM_REGISTERS or config["BLOCK_K"] >= 2 * k:
        return False
    return _keeps_the_memory_busy(problem, config, SM_REGISTERS // (registers * warps), target.sm_count or 1)


def _keeps_the_memory_busy(problem: Problem, config: Config, resident: int, sms: int) -> bool:
    """An SM holds `resident` programs at once. A few programs that run by themselves cannot fill the memory."""
    programs, k = problem["N"] // config["BLOCK_N"], problem["K"]
    if config["BLOCK_N"] > 16 and programs < BUSY * sms:
        return False
    if resident == 1:  # nothing runs beside a second wave's start, or a further, ragged step
        return bool(programs <= sms and (k % config["BLOCK_K"] == 0 or k < config["BLOCK_K"]))
    return not 1 < programs / (resident * sms) < THIN


def launch(plan: Plan, config: Config, product: Product, coding: Coding, weight: Weight, up: Weight) -> Tensor:
    (m, n, k), x = (plan.problem[size] for size in "MNK"), product.x
    x = x if x.stride(-1) == 1 and row_stride(x) is not None else copied(plan, x)
    y = plan.empty(product.shape, product.dtype)
    ending = epilogue.arguments(plan, product._replace(w_scale=None), y)
    named: dict[str, Any] = {
        **{name: ending[name] for name in ("bias", "biases", "activation", "residual")},
        "M": m,
        "N": n,
        "K": k,
        "x_row": row_stride(x),
        "UNPACK": coding.unpack,
        "GROUP": coding.group,
        "IN_BLOCKS": coding.in_blocks,
        **config,
        "maxnreg": min(255, _registers(config, 1 if up.data is None else 2, coding)),
        "launch_pdl": True,
    }
    plan.launch(multiply_few_rows, (n // config["BLOCK_N"],), x, *weight, *up, y, **named)
    return y


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    weight, up = (Weight() if w is None else Weight(w, w.stride(0), w) for w in (product.w, product.up))
    return launch(plan, config, product, PLAIN, weight, up)
