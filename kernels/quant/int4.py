"""The Triton back ends for int4 weights.

A word holds the values at k, k + 32, k + 64 and k + 96. The matrix unit wants pairs of neighbouring k in a register,
so two neighbouring words are four such pairs, each a shift and a mask away, and no value moves between threads.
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
from ..gemm.product import Operands, Product, indexable
from ..gemm.unfused import multiplied
from ..primitives import settled
from ..targets import is_sm90, overlapped
from ..tensors import cdiv, copied, dense, row_stride
from .packing import TILE_K, TILE_N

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
def _unpack(
    words: tl.tensor, scales: tl.tuple, SCALED: tl.constexpr, dtype: tl.constexpr, SM90: tl.constexpr
) -> tl.tensor:
    """[rows, 128], given a column of scales for each group."""
    planes = [_plane(words, scales[i * len(scales) // 4], i, dtype, SCALED, SM90) for i in (0, 1, 2, 3)]
    return _beside(_beside(planes[0], planes[1]), _beside(planes[2], planes[3]))


@triton.jit(do_not_specialize=["M"])
def multiply_int4(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    biases: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    STAGES: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """y[share, M, N] = x @ w.T over one share of K, computed transposed so that w goes from registers to the unit.

    With SCALE_SUMS each group's sum is scaled, which is cheaper than scaling its weights while the rows are few.
    """
    row_tiles, tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(K, 128)
    rows = tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) // row_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    share, shares, blocks = tl.program_id(1), tl.num_programs(1), tl.cdiv(K, BLOCK_K)
    first, last = share * blocks // shares, (share + 1) * blocks // shares
    tl.assume(first < last)
    stored = columns
    if BLOCK_N > 64:  # past the last tile, read the same again
        stored = tl.minimum(columns // 64, (N - 1) // 64) * 64 + columns % 64
    data += (stored // 64).to(tl.int64)[:, None] * tiles * 2048 + (stored % 64)[:, None] * 32
    scales += tl.minimum(columns, N - 1)[:, None]
    x += rows.to(tl.int64)[:, None] * x_row
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    dtype: tl.constexpr = x.dtype.element_ty
    for block in tl.range(first, last, num_stages=STAGES):
        for inner in tl.static_range(BLOCK_K // 128):
            tile = block * (BLOCK_K // 128) + inner
            words = tl.load(data + tl.cast(tile, tl.int64) * 2048 + tl.arange(0, 32)[None, :])
            groups = scales + tl.cast(tile * (128 // GROUP), tl.int64) * N
            factors = [tl.load(groups + tl.cast(i, tl.int64) * N) for i in (0, 1, 2, 3)[: 128 // GROUP]]
            ks = tile * 128 + tl.arange(0, 128)[None, :]
            x_tile = tl.load(x + ks, (rows < M)[:, None] if EVEN_K else (rows < M)[:, None] & (ks < K), 0.0)
            values = _unpack(words, factors, not SCALE_SUMS, dtype, SM90)
            if SCALE_SUMS:
                total += tl.dot(values, x_tile.T) * factors[0]
            else:
                total = tl.dot(values, x_tile.T, total)
                total = settled(total) if SM90 else total
    live, rows = rows < M, share.to(tl.int64) * M + rows
    total = finish(total.T, None, rows, columns, live, N, None, None, bias, biases, None, None)
    inside = live[:, None] & (columns < N)[None, :]
    tl.store(y + rows[:, None] * N + columns[None, :], total.to(y.dtype.element_ty), inside)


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


CONFIGS = [config for config in split_k.NARROW_CONFIGS if config["BLOCK_K"] == 128 or config["BLOCK_M"] <= 32]
MAX_ROWS = 1024  # from there on, expanding the weights first is quicker


def group_size(problem: Problem) -> int | None:
    """None unless the weights are int4."""
    return int(problem["weights"].partition("_g")[2] or 0) or None


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    m, k, rows = config["BLOCK_M"], config["BLOCK_K"], problem["M"]
    staged = (2 * m + config["BLOCK_N"] // 2) * k * config["num_stages"]
    if not indexable(problem) or operands.x_bytes != 2 or staged > (target.shared_memory or staged):
        return False
    covered = split_k.covers(m, rows) or (m == 128 and m < rows <= MAX_ROWS)
    whole_steps = cdiv(problem["K"], TILE_K) % (k // TILE_K) == 0
    return bool(covered and whole_steps and split_k.splits_well(operands, problem, config, target))


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    (m, n, k), x = (plan.problem[size] for size in "MNK"), product.x
    shares = min(config["SPLIT_K"], cdiv(k, config["BLOCK_K"]))
    x = x if x.stride(-1) == 1 and row_stride(x) is not None else copied(plan, x)
    data, scales, plain = dense(plan, product.w), dense(plan, product.w_scale), product._replace(w_scale=None)
    out = y = plan.empty(product.shape, product.dtype)
    if shares > 1:
        out = plan.empty((shares, m, n), torch.float32)
    ending = epilogue.arguments(plan, plain, y) if shares == 1 else epilogue.nothing()
    named: dict[str, Any] = {
        "GROUP": group_size(plan.problem),
        "EVEN_K": k % TILE_K == 0,
        "STAGES": config["num_stages"],
        "SCALE_SUMS": group_size(plan.problem) == TILE_K and config["BLOCK_M"] <= 64,
        **{name: config[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")},
        **overlapped(is_sm90(plan.target)),
    }
    grid = (cdiv(m, config["BLOCK_M"]) * cdiv(n, config["BLOCK_N"]), shares)
    plan.launch(
        multiply_int4, grid, x, data, scales, out, ending["bias"], ending["biases"], m, n, k, row_stride(x), **named
    )
    if shares > 1:
        epilogue.add_pass(plan, plain, y, out, None, shares)
    return y


def expand_then_multiply(plan: Plan, product: Product) -> Tensor:
    n, k = plan.problem["N"], plan.problem["K"]
    w, packed = plan.empty((n, k), product.dtype), (dense(plan, product.w), dense(plan, product.w_scale))
    grid, options = (cdiv(n, TILE_N) * cdiv(k, TILE_K),), overlapped(is_sm90(plan.target))
    plan.launch(expand_int4, grid, *packed, w, n, k, group_size(plan.problem), **options)
    return multiplied(plan, product, product.x, w, product.bias)
