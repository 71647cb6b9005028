"""The kernel that reads through pointers, and so takes any strides on any GPU. Two back ends launch it."""

from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target

from ..primitives import locate, prefetch
from ..targets import is_sm90, overlapped
from ..tensors import cdiv, copied, row_stride
from . import epilogue
from .epilogue import finish
from .product import Operands, Product, indexable, typed_for
from .widening import multiply_add, zeros_for


@triton.jit
def load_rows(pointers: tl.tensor, live: tl.tensor, left: tl.tensor, EVEN_K: tl.constexpr) -> tl.tensor:
    inside = live[:, None]
    if not EVEN_K:
        inside &= tl.arange(0, pointers.shape[1])[None, :] < left
    return tl.load(pointers, inside, 0.0)


@triton.jit(do_not_specialize=["activation", "M", "group"])
def multiply_tiles(
    x: tl.tensor,
    w: tl.tensor,
    up: tl.tensor,
    y: tl.tensor,
    up_shares: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    biases: tl.tensor,
    activation: tl.tensor,
    residual: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_batch: tl.tensor,
    x_row: tl.tensor,
    x_col: tl.tensor,
    w_batch: tl.tensor,
    w_row: tl.tensor,
    w_col: tl.tensor,
    group: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    ALIGN: tl.constexpr,
    SWAP: tl.constexpr,
    AHEAD: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A `Product`, into a contiguous y[share, batch, M, N]. A program computes one tile over one share of K.

    `up` has w's strides. With several shares there is no epilogue, and its sums go to `up_shares`. The first AHEAD
    bytes of each row of w are requested before the kernel that precedes this one has ended.
    """
    if ALIGN > 1:  # a no-op that tells the compiler how wide its loads may be
        K, x_row, w_row = K // ALIGN * ALIGN, x_row // ALIGN * ALIGN, w_row // ALIGN * ALIGN
    tile, row_tiles, column_tiles = tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    matrix = tl.program_id(1).to(tl.int64)
    share, shares, blocks = tl.program_id(1), tl.num_programs(1), tl.cdiv(K, BLOCK_K)
    if x_batch is not None:
        tiles = row_tiles * column_tiles
        batch, tile = (tile // tiles).to(tl.int64), tile % tiles
        x += batch * x_batch
        w += batch * w_batch
        matrix = matrix * (tl.num_programs(0) // tiles) + batch
    row_tile, column_tile = locate(tile, row_tiles, column_tiles, group)
    rows, columns = row_tile * BLOCK_M + tl.arange(0, BLOCK_M), column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    first, last = share * blocks // shares, (share + 1) * blocks // shares
    tl.assume(first < last)  # allowing for an empty loop makes ptxas wait for each matrix instruction in turn

    if AHEAD:
        lines = first * BLOCK_K + tl.arange(0, AHEAD // 128) * (1024 // w.dtype.element_ty.primitive_bitwidth)
        lines = tl.minimum(columns, N - 1).to(tl.int64)[:, None] * w_row + tl.minimum(lines, K - 1)[None, :]
        prefetch(w + lines)
        if up is not None:
            prefetch(up + lines)
    ks = tl.arange(0, BLOCK_K).to(tl.int64)[None, :]
    x += rows.to(tl.int64)[:, None] * x_row + ks * x_col
    places = columns.to(tl.int64)[:, None] * w_row + ks * w_col
    total = zeros_for(x.dtype.element_ty, w.dtype.element_ty, BLOCK_M, BLOCK_N, SWAP)
    up_total = None if up is None else total
    if SM90:
        if w_scale is not None:
            prefetch(w_scale + tl.minimum(columns, N - 1))
        gdc_wait()
        gdc_launch_dependents()
    for block in range(first, last):
        left, k = K - block * BLOCK_K, tl.cast(block, tl.int64) * BLOCK_K
        x_tile = load_rows(x + k * x_col, rows < M, left, EVEN_K)
        total = multiply_add(total, x_tile, load_rows(w + places + k * w_col, columns < N, left, EVEN_K), SWAP, SM90)
        if up is not None:
            up_tile = load_rows(up + places + k * w_col, columns < N, left, EVEN_K)
            up_total = multiply_add(up_total, x_tile, up_tile, SWAP, SM90)

    if SWAP:
        total, up_total = total.T, None if up_total is None else up_total.T
    live, rows = rows < M, matrix * M + rows
    places, inside = rows[:, None] * N + columns[None, :], live[:, None] & (columns < N)[None, :]
    if up_shares is None:
        total = finish(total, up_total, rows, columns, live, N, x_scale, w_scale, bias, biases, activation, residual)
    else:
        tl.store(up_shares + places, up_total, inside)
    tl.store(y + places, total.to(y.dtype.element_ty), inside)


def fits(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    """Whether the sizes can be indexed, the sums fit in registers, and the pipeline's tiles in shared memory."""
    m, n = config["BLOCK_M"], config["BLOCK_N"] * operands.weights
    staged = (m * operands.x_bytes + n * operands.w_bytes) * config["BLOCK_K"] * config["num_stages"]
    sums = m * n * (2 if operands.x_bytes == operands.w_bytes == 1 else 1)
    most = 64 if problem["K"] * operands.x_bytes % 4 else 128  # a thread; rows that are so ragged load via registers
    return indexable(problem) and sums <= most * 32 * config["num_warps"] and staged <= (target.shared_memory or staged)


def launch(plan: Plan, config: Config, product: Product, *, group: int, shares: int, swap: bool, ahead: int) -> Tensor:
    """`ahead` counts the values of each row of w that are fetched early."""
    problem, sm90 = plan.problem, is_sm90(plan.target)
    (m, n, k), x, w, up = (problem["M"], problem["N"], problem["K"]), product.x, product.w, product.up
    if up is not None and up.stride() != w.stride():
        w, up = copied(plan, w), copied(plan, up)
    if w.ndim == 3:
        batch, (x_batch, x_row, _), (w_batch, w_row, w_col) = len(w), x.stride(), w.stride()
    else:
        x = x if row_stride(x) is not None else copied(plan, x)
        batch, x_batch, x_row, w_batch, (w_row, w_col) = 1, None, row_stride(x) or 0, None, w.stride()
    x, w = typed_for(plan.target, x, w)

    shares = min(shares, cdiv(k, config["BLOCK_K"]))
    out = y = plan.empty(product.shape, product.dtype)
    up_shares = None
    if shares > 1:
        out = plan.empty((shares, batch * m, n), torch.float32 if y.dtype.is_floating_point else y.dtype)
        up_shares = None if up is None else plan.empty(out.shape, out.dtype)
    row_tiles, align = cdiv(m, config["BLOCK_M"]), gcd(k, x_row, w_row, 16)
    named: dict[str, Any] = {
        **(epilogue.arguments(plan, product, y) if shares == 1 else epilogue.nothing()),
        "M": m,
        "N": n,
        "K": k,
        "x_batch": x_batch,
        "x_row": x_row,
        "x_col": x.stride(-1),
        "w_batch": w_batch,
        "w_row": w_row,
        "w_col": w_col,
        "group": min(group, row_tiles),
        "BLOCK_M": config["BLOCK_M"],
        "BLOCK_N": config["BLOCK_N"],
        "BLOCK_K": config["BLOCK_K"],
        "EVEN_K": k % config["BLOCK_K"] == 0,
        "ALIGN": align if align < 16 else 1,  # Triton finds multiples of 16 by itself
        "SWAP": swap,
        "AHEAD": ahead * w.element_size() if sm90 and w_col == 1 else 0,
        "num_warps": config["num_warps"],
        "num_stages": config["num_stages"],
        **overlapped(sm90),
    }
    grid = (batch * row_tiles * cdiv(n, config["BLOCK_N"]), shares)
    plan.launch(multiply_tiles, grid, x, w, up, out, up_shares, **named)
    if shares > 1:
        epilogue.add_pass(plan, product, y, out, up_shares, shares)
    return y
