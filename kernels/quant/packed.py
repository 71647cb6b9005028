"""Multiplying by weights whose scale changes along K: int4, and 8 bits in groups or blocks. `moe` uses the same steps.

A word of int4 holds the values at k, k + 32, k + 64 and k + 96. The matrix unit wants pairs of neighbouring k in a
register, so two neighbouring words are four such pairs, each a shift and a mask away, and no value moves between
threads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target

from ..gemm import epilogue, split_k
from ..gemm.epilogue import finish
from ..gemm.product import Operands, Product, as_bytes, indexable
from ..gemm.unfused import multiplied
from ..gemm.widening import widen
from ..primitives import prefetch, settled
from ..targets import is_sm90, overlapped
from ..tensors import cdiv, copied, dense, row_stride
from .packing import FORMS, TILE_K, TILE_N, Form

# A nibble in the last bits of the mantissa of 128 (bf16) or 1024 (fp16) adds itself to that. So does the zero point.
_CENTRE = """{{
    .reg .b32 value, zero;
    shr.u32 value, $1, {shift}; lop3.b32 value, value, 0x000f000f, {base}, 0xea;
    prmt.b32 zero, $2, 0, 0x4040; lop3.b32 zero, zero, 0x000f000f, {base}, 0xea;
    sub.{type}x2 $0, value, zero;
}}"""
_BF16 = tl.constexpr(tuple(_CENTRE.format(shift=4 * i, base=0x43004300, type="bf16") for i in range(4)))
_FP16 = tl.constexpr(tuple(_CENTRE.format(shift=4 * i, base=0x64006400, type="f16") for i in range(4)))


@triton.jit
def _plane(
    words: tl.tensor,
    scale: tl.tensor,
    PLANE: tl.constexpr,
    dtype: tl.constexpr,
    SCALED: tl.constexpr,
    SM90: tl.constexpr,
) -> tl.tensor:
    """One nibble of each word, less the zero point in the lowest bits of its row's scale."""
    if SM90 and dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(_BF16[PLANE], "=r,r,r,r", [words, scale], tl.bfloat16, True, 2)
    elif SM90:
        values = tl.inline_asm_elementwise(_FP16[PLANE], "=r,r,r,r", [words, scale], tl.float16, True, 2)
    else:
        values = ((words >> 4 * PLANE & 15) - (scale.to(tl.int32, bitcast=True) & 15)).to(tl.float32).to(dtype)
    return values * scale.to(dtype) if SCALED else values


@triton.jit
def _beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def unpack_tile(
    words: tl.tensor, scales: tl.tuple, SCALED: tl.constexpr, dtype: tl.constexpr, SM90: tl.constexpr
) -> tl.tensor:
    """[rows, 128], given a column of scales for each group."""
    planes = [_plane(words, scales[i * len(scales) // 4], i, dtype, SCALED, SM90) for i in (0, 1, 2, 3)]
    return _beside(_beside(planes[0], planes[1]), _beside(planes[2], planes[3]))


@triton.jit
def unpack_piece(codes: tl.tuple, scale: tl.tensor, PIECE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """32 values along K, not yet scaled, from Hopper on. Each of the `codes` has four such pieces in int4, or one."""
    if codes[0].dtype == tl.int16:
        values = _plane(codes[PIECE // 4], scale, PIECE % 4, dtype, False, True)
    else:
        values = widen(codes[PIECE], dtype, True, True)
    return values


@triton.jit
def point_at(
    data: tl.tensor, scales: tl.tensor, rows: tl.tensor, K: tl.tensor, IN_BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Columns of pointers to the first values and the first scales of these rows, which must all exist."""
    if data.dtype.element_ty == tl.int16:
        data += (rows // 64).to(tl.int64)[:, None] * tl.cdiv(K, 128) * 2048 + (rows % 64)[:, None] * 32
    else:
        data += rows.to(tl.int64)[:, None] * K
    return data, scales + (rows // 128 * tl.cdiv(K, 128) if IN_BLOCKS else rows)[:, None]


@triton.jit
def _scaled(values: tl.tensor, scales: tl.tuple) -> tl.tensor:
    """[rows, 128], given a column of scales for each group."""
    factors, group = scales[0], tl.arange(0, 128)[None, :] // (128 // len(scales))
    for i in tl.static_range(1, len(scales)):
        factors = tl.where(group == i, scales[i], factors)
    return (values.to(tl.float32) * factors).to(values.dtype)


@triton.jit
def add_tile(
    total: tl.tensor,
    x_tile: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    tile: tl.tensor,
    K: tl.tensor,
    between: tl.tensor,
    GROUP: tl.constexpr,
    EVEN_K: tl.constexpr,
    SM90: tl.constexpr,
) -> tl.tensor:
    """`total + w @ x_tile.T` over one tile of 128 along K, transposed so that w goes from registers to the unit.

    A row's scales are `between` apart. With a GROUP of 0 it has only one, which is left to the caller. Where a tile is
    one group, its sum is scaled, which is cheaper than scaling its weights while x has few rows.
    """
    SUMS: tl.constexpr = GROUP == 128 and x_tile.shape[0] <= 64
    if GROUP:
        groups = scales + tl.cast(tile * (128 // GROUP), tl.int64) * between
        factors = [tl.load(groups + tl.cast(i, tl.int64) * between) for i in (0, 1, 2, 3)[: 128 // GROUP]]
    if data.dtype.element_ty == tl.int16:
        words = tl.load(data + tl.cast(tile, tl.int64) * 2048 + tl.arange(0, 32)[None, :])
        values = unpack_tile(words, factors, not SUMS, x_tile.dtype, SM90)
    else:
        ks = tile * 128 + tl.arange(0, 128)[None, :]
        codes = tl.load(data + ks) if EVEN_K else tl.load(data + ks, ks < K, 0.0)
        values = widen(codes, x_tile.dtype, SM90, total.shape[0] < 64 or total.shape[1] < 16)
        if GROUP and not SUMS:
            values = _scaled(values, factors)
    if SUMS:
        total += tl.dot(values, x_tile.T) * factors[0]
    else:
        total = tl.dot(values, x_tile.T, total)
        total = settled(total) if SM90 else total
    return total


@triton.jit
def _fetch_early(
    data: tl.tensor, scales: tl.tensor, first: tl.tensor, K: tl.tensor, between: tl.tensor, GROUP: tl.constexpr
) -> None:
    """Two tiles of each row, while the kernel before this one ends. More get in that one's way."""
    tiles = tl.minimum(first + tl.arange(0, 2), tl.cdiv(K, 128) - 1).to(tl.int64)[None, :]
    prefetch(data + tiles * (2048 if data.dtype.element_ty == tl.int16 else 128))
    if GROUP:
        prefetch(scales + tiles * (128 // GROUP) * between)


@triton.jit(do_not_specialize=["M"])
def multiply_packed(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    up_data: tl.tensor,
    up_scales: tl.tensor,
    y: tl.tensor,
    up_shares: tl.tensor,
    bias: tl.tensor,
    biases: tl.tensor,
    activation: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row: tl.tensor,
    scale_row: tl.tensor,
    GROUP: tl.constexpr,
    IN_BLOCKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    STAGES: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A `Product`, into y[share, M, N]. A program computes one tile over one share of K.

    With several shares there is no epilogue, and the sums of `up_data` go to `up_shares`.
    """
    row_tiles = tl.cdiv(M, BLOCK_M)
    rows = tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) // row_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    share, shares, blocks = tl.program_id(1), tl.num_programs(1), tl.cdiv(K, BLOCK_K)
    first, last = share * blocks // shares, (share + 1) * blocks // shares
    tl.assume(first < last)
    stored, between = tl.minimum(columns, N - 1), 1 if IN_BLOCKS else scale_row
    data, scales = point_at(data, scales, stored, K, IN_BLOCKS)
    if up_data is not None:
        up_data, up_scales = point_at(up_data, up_scales, stored, K, IN_BLOCKS)
    x += rows.to(tl.int64)[:, None] * x_row
    if SM90:
        if BLOCK_M <= 16:
            _fetch_early(data, scales, first * (BLOCK_K // 128), K, between, GROUP)
            if up_data is not None:
                _fetch_early(up_data, up_scales, first * (BLOCK_K // 128), K, between, GROUP)
        gdc_wait()
        if up_data is None:  # a gated product leaves room on a few SMs, and the next one's programs would crowd there
            gdc_launch_dependents()
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up_total = None if up_data is None else total
    for block in tl.range(first, last, num_stages=STAGES):
        for inner in tl.static_range(BLOCK_K // 128):
            tile = block * (BLOCK_K // 128) + inner
            ks = tile * 128 + tl.arange(0, 128)[None, :]
            x_tile = tl.load(x + ks, (rows < M)[:, None] if EVEN_K else (rows < M)[:, None] & (ks < K), 0.0)
            total = add_tile(total, x_tile, data, scales, tile, K, between, GROUP, EVEN_K, SM90)
            if up_data is not None:
                up_total = add_tile(up_total, x_tile, up_data, up_scales, tile, K, between, GROUP, EVEN_K, SM90)
    if SM90 and up_data is not None:
        gdc_launch_dependents()
    if not GROUP:
        total *= tl.load(scales)
        if up_data is not None:
            up_total *= tl.load(up_scales)
    total, up_total = total.T, None if up_total is None else up_total.T
    live, rows = rows < M, share.to(tl.int64) * M + rows
    places, inside = rows[:, None] * N + columns[None, :], live[:, None] & (columns < N)[None, :]
    if up_shares is None:
        total = finish(total, up_total, rows, columns, live, N, None, None, bias, biases, activation, None)
    else:
        tl.store(up_shares + places, up_total, inside)
    tl.store(y + places, total.to(y.dtype.element_ty), inside)


@triton.jit
def expand_int4(
    data: tl.tensor,
    scales: tl.tensor,
    w: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    GROUP: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """w[N, K] = the weights that the packed ones stand for. A program expands one tile."""
    tiles, place = tl.cdiv(K, 128), tl.program_id(0)
    tile, lanes = place % tiles, tl.arange(0, 32)[None, :]
    rows = (place // tiles * 64).to(tl.int64) + tl.arange(0, 64)[:, None]
    if SM90:
        gdc_wait()
    words = tl.load(data + place.to(tl.int64) * 2048 + tl.arange(0, 64)[:, None] * 32 + lanes)
    for plane in tl.static_range(4):
        scale = tl.load(scales + ((tile * 128 + plane * 32) // GROUP).to(tl.int64) * N + rows, rows < N, 0.0)
        values = _plane(words, scale, plane, tl.float16, False, SM90).to(tl.float32) * scale
        ks = tile * 128 + plane * 32 + lanes
        tl.store(w + rows * K + ks, values.to(w.dtype.element_ty), (rows < N) & (ks < K))


@triton.jit
def expand_8_bit(
    data: tl.tensor,
    scales: tl.tensor,
    w: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    GROUP: tl.constexpr,
    IN_BLOCKS: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """The same for 8 bits."""
    tiles, place = tl.cdiv(K, 128), tl.program_id(0)
    rows, tile = place // tiles * 64 + tl.arange(0, 64), place % tiles
    data, scales = point_at(data, scales, tl.minimum(rows, N - 1), K, IN_BLOCKS)
    if SM90:
        gdc_wait()
    for group in tl.static_range(128 // GROUP):
        ks = tile * 128 + group * GROUP + tl.arange(0, GROUP)[None, :]
        scale = tl.load(scales + (tile * (128 // GROUP) + group).to(tl.int64) * (1 if IN_BLOCKS else N))
        values = widen(tl.load(data + ks, ks < K, 0.0), tl.float16, SM90, True).to(tl.float32) * scale
        places = rows.to(tl.int64)[:, None] * K + ks
        tl.store(w + places, values.to(w.dtype.element_ty), (rows < N)[:, None] & (ks < K))


CONFIGS = [config for config in split_k.NARROW_CONFIGS if config["BLOCK_K"] == 128 or config["BLOCK_M"] <= 32]
MAX_ROWS = 1024  # from there on, expanding the weights first is quicker


def form_of(problem: Problem) -> Form:
    return FORMS[problem["weights"]]


def constants(form: Form) -> dict[str, Any]:
    return {"GROUP": form.group_size or 0, "IN_BLOCKS": form.in_blocks}


def staged_bytes(form: Form, rows: int, columns: int, k: int, stages: int) -> int:
    return (2 * rows + columns // (2 if form.scheme == "int4" else 1)) * k * stages


def fits(form: Form, rows: int, columns: int, k: int, stages: int, target: Target) -> bool:
    """In shared memory. With 8 bits in small groups, a float32 factor for each weight of a tile passes through it."""
    needed = staged_bytes(form, rows, columns, k, stages)
    if form.scheme != "int4" and form.group_size and form.group_size < TILE_K:
        scales = 4 * columns * (k // form.group_size) * (stages - 1)
        needed = max(needed, staged_bytes(form, rows, columns, k, stages - 1) + scales + 4 * columns * TILE_K)
    return needed <= (target.shared_memory or needed)


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    m, n, k, rows = config["BLOCK_M"], config["BLOCK_N"] * operands.weights, config["BLOCK_K"], problem["M"]
    if not indexable(problem) or operands.x_bytes != 2:
        return False
    if not fits(form_of(problem), m, n, k, config["num_stages"], target):
        return False
    covered = split_k.covers(m, rows) or (m == 128 and m < rows <= MAX_ROWS)
    whole_steps = cdiv(problem["K"], TILE_K) % (k // TILE_K) == 0
    return bool(covered and whole_steps and split_k.splits_well(operands, problem, config, target))


def _scale_row(form: Form, scales: Tensor | None, up_scales: Tensor | None) -> int | None:
    """The distance between a row's scales, if it is one for both weights. So halves of one weight need no copy."""
    if scales is None or up_scales is None or not form.group_size or form.in_blocks:
        return None
    return scales.stride(0) if scales.stride() == up_scales.stride() and scales.stride(1) == 1 else None


def build(plan: Plan, config: Config, product: Product, up_scales: Tensor | None = None) -> Tensor:
    (m, n, k), x = (plan.problem[size] for size in "MNK"), product.x
    shares = min(config["SPLIT_K"], cdiv(k, config["BLOCK_K"]))
    x = x if x.stride(-1) == 1 and row_stride(x) is not None else copied(plan, x)
    data, up_data = (None if w is None else as_bytes(dense(plan, w)) for w in (product.w, product.up))
    scales = product.w_scale
    scale_row = _scale_row(form_of(plan.problem), scales, up_scales)
    if scale_row is None:
        scales, up_scales = dense(plan, scales), dense(plan, up_scales)
    plain, up_shares = product._replace(w_scale=None), None
    out = y = plan.empty(product.shape, product.dtype)
    if shares > 1:
        out = plan.empty((shares, m, n), torch.float32)
        up_shares = None if product.up is None else plan.empty(out.shape, out.dtype)
    ending = epilogue.arguments(plan, plain, y) if shares == 1 else epilogue.nothing()
    named: dict[str, Any] = {
        **{name: ending[name] for name in ("bias", "biases", "activation")},
        "M": m,
        "N": n,
        "K": k,
        "x_row": row_stride(x),
        "scale_row": n if scale_row is None else scale_row,
        **constants(form_of(plan.problem)),
        "EVEN_K": k % TILE_K == 0,
        "STAGES": config["num_stages"],
        **{name: config[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")},
        **overlapped(is_sm90(plan.target)),
    }
    grid = (cdiv(m, config["BLOCK_M"]) * cdiv(n, config["BLOCK_N"]), shares)
    plan.launch(multiply_packed, grid, x, data, scales, up_data, up_scales, out, up_shares, **named)
    if shares > 1:
        epilogue.add_pass(plan, plain, y, out, up_shares, shares)
    return y


def expand_then_multiply(plan: Plan, product: Product) -> Tensor:
    n, k, form = plan.problem["N"], plan.problem["K"], form_of(plan.problem)
    w, packed = plan.empty((n, k), product.dtype), (as_bytes(dense(plan, product.w)), dense(plan, product.w_scale))
    grid, options = (cdiv(n, TILE_N) * cdiv(k, TILE_K),), overlapped(is_sm90(plan.target))
    if form.scheme == "int4":
        plan.launch(expand_int4, grid, *packed, w, n, k, form.group_size, **options)
    else:
        plan.launch(expand_8_bit, grid, *packed, w, n, k, **constants(form), **options)
    return multiplied(plan, product, product.x, w, product.bias)
