"""The Hopper back end, for large shapes: one or two programs an SM, fed by the tensor memory accelerator (TMA)."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from tunedb import Config, Plan, Problem, Target

from ..primitives import locate, prefetch
from ..targets import has_tma, is_sm90, overlapped
from ..tensors import cdiv, copied, row_stride
from . import epilogue, tiles
from .epilogue import finish
from .product import Operands, Product, typed_for
from .widening import multiply_add, zeros_for

MIN_ROWS = 48


@triton.jit
def _load_tile(
    matrices: tl.tensor, batch: tl.tensor, row: tl.tensor, k: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """A [rows, K] tile, with zeros beyond the edges."""
    shape: tl.constexpr = matrices.block_shape[1:]
    if TRANSPOSED:
        tile = matrices.load([batch, k, row]).reshape(shape).T
    else:
        tile = matrices.load([batch, row, k]).reshape(shape)
    return tile


@triton.jit
def _halves(total: tl.tensor, SWAP: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Cut where each thread holds a part of both, so that no value moves; then put right way up."""
    one, other = total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()
    if SWAP:
        one, other = one.T, other.T
    return one, other


@triton.jit
def _prefetch_tile(
    residual: tl.tensor,
    tile: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    group: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """All programs reach their epilogues together, and would wait for memory there with the matrix units idle."""
    row_tiles, column_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    row, column = locate(tl.minimum(tile, row_tiles * column_tiles - 1), row_tiles, column_tiles, group)
    rows = tl.minimum(row * BLOCK_M + tl.arange(0, BLOCK_M), M - 1).to(tl.int64)
    lines = tl.minimum(column * BLOCK_N + tl.arange(0, BLOCK_N // 64) * 64, N - 1)
    prefetch(residual + rows[:, None] * N + lines[None, :])


@triton.jit(do_not_specialize=["M", "batches", "x_batched", "w_batched", "group"])
def multiply_persistently(
    x: tl.tensor,
    w: tl.tensor,
    up: tl.tensor,
    y: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    biases: tl.tensor,
    activation: tl.constexpr,
    residual: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    batches: tl.tensor,
    x_batched: tl.tensor,
    w_batched: tl.tensor,
    group: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    X_TRANSPOSED: tl.constexpr,
    W_TRANSPOSED: tl.constexpr,
    SWAP: tl.constexpr,
    SM90: tl.constexpr,
    FLAT: tl.constexpr,
) -> None:
    """A `Product`, with x, w, up and y as descriptors of three dimensions.

    With FLAT the two loops run as one, so a tile's first loads are under way during the epilogue of the tile before.
    y is stored in halves, which leaves more shared memory for the pipeline.
    """
    row_tiles, column_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    tiles = row_tiles * column_tiles
    tl.assume(K > 0)
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
        if residual is not None:
            _prefetch_tile(residual, tl.program_id(0), M, N, group, BLOCK_M, BLOCK_N)
    count = tiles if batches is None else batches * tiles
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=FLAT):
        batch = 0 if batches is None else tile // tiles
        row, column = locate(tile - batch * tiles, row_tiles, column_tiles, group)
        row, column = row * BLOCK_M, column * BLOCK_N
        total = zeros_for(x.dtype, w.dtype, BLOCK_M, BLOCK_N, SWAP)
        up_total = None if up is None else total
        for block in range(tl.cdiv(K, BLOCK_K)):
            x_tile = _load_tile(x, batch * x_batched, row, block * BLOCK_K, X_TRANSPOSED)
            w_tile = _load_tile(w, batch * w_batched, column, block * BLOCK_K, W_TRANSPOSED)
            total = multiply_add(total, x_tile, w_tile, SWAP, SM90)
            if up is not None:
                up_tile = _load_tile(up, 0, column, block * BLOCK_K, W_TRANSPOSED)
                up_total = multiply_add(up_total, x_tile, up_tile, SWAP, SM90)
        halves = _halves(total, SWAP)
        for half in tl.static_range(2):
            part, up_part = halves[half], None if up is None else _halves(up_total, SWAP)[half]
            top, left = row + half * (BLOCK_M - part.shape[0]), column + half * (BLOCK_N - part.shape[1])
            rows, columns = top + tl.arange(0, part.shape[0]), left + tl.arange(0, part.shape[1])
            live, rows = rows < M, rows.to(tl.int64)
            part = finish(part, up_part, rows, columns, live, N, x_scale, w_scale, bias, biases, activation, residual)
            y.store([batch, top, left], part.to(y.dtype).reshape(y.block_shape))
        if SM90 and residual is not None:
            _prefetch_tile(residual, tile + tl.num_programs(0), M, N, group, BLOCK_M, BLOCK_N)


CONFIGS = [
    {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP_M": 8, "num_warps": warps, "num_stages": stages}
    for m, n, k, warps, depths in [
        (128, 256, 64, 8, (3, 4)),
        (256, 128, 64, 8, (3, 4)),
        (128, 128, 64, 8, (4, 6)),
        (128, 128, 64, 4, (3, 5)),
        (128, 128, 128, 8, (3,)),
        (256, 64, 64, 8, (4,)),
        (64, 256, 64, 4, (4,)),
        (64, 128, 128, 4, (4,)),
        (128, 64, 128, 8, (4,)),
        (128, 64, 64, 4, (4, 6)),
        (64, 64, 128, 4, (3, 6)),
    ]
    for stages in depths
]


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    (m, n, k), layout = (problem[size] for size in "MNK"), operands.layout
    if not has_tma(target) or layout == "strided" or operands.x_bytes == 4:
        return False
    if m < MIN_ROWS or m <= config["BLOCK_M"] // 2:
        return False
    if operands.x_bytes == operands.w_bytes == 1 and layout != "nt":  # the unit transposes only wider types
        return False
    lines = (k if layout[0] == "n" else m) * operands.x_bytes, (k if layout[1] == "t" else n) * operands.w_bytes, 2 * n
    count = operands.batch * cdiv(m, config["BLOCK_M"]) * cdiv(n, config["BLOCK_N"])
    return all(line % 16 == 0 for line in lines) and count < 2**30 and tiles.fits(operands, problem, config, target)


def _describe(plan: Plan, tensor: Tensor, sizes: tuple[int, int, int], tile: list[int], transposed: bool) -> Any:
    """`tensor` as [batch, rows, K], or as the transposes. A batch that repeats one matrix has length 1."""
    (batch, height, width), strides = sizes, tensor.stride()
    between, stride, step = strides if batch > 1 else (0, row_stride(tensor), strides[-1])
    if stride is None:
        return _describe(plan, copied(plan, tensor), sizes, tile, transposed)
    batch = batch if between else 1
    if transposed:
        height, width, stride, step, tile = width, height, step, stride, tile[::-1]
    stride = stride if height > 1 else width
    if step != 1 or stride < width or (stride | between) * tensor.element_size() % 16:
        tensor = copied(plan, tensor.as_strided((batch, height, width), (between, stride, step)))
        stride, between = width, height * width
    return TensorDescriptor(tensor, [batch, height, width], [between or height * stride, stride, 1], [1, *tile])


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    m, n, k = plan.problem["M"], plan.problem["N"], plan.problem["K"]
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    (x, w), up = typed_for(plan.target, product.x, product.w), product.up
    batch, swap = len(w) if w.ndim == 3 else 1, w.dtype.itemsize < x.dtype.itemsize
    x_transposed, w_transposed = x.stride(-1) != 1, w.stride(-1) != 1
    y = plan.empty(product.shape, product.dtype)
    x_tiles = _describe(plan, x, (batch, m, k), [block_m, block_k], x_transposed)
    w_tiles = _describe(plan, w, (batch, n, k), [block_n, block_k], w_transposed)
    up_tiles = None if up is None else _describe(plan, up, (1, n, k), [block_n, block_k], w_transposed)
    half = [1, block_m // 2, block_n] if swap else [1, block_m, block_n // 2]
    named: dict[str, Any] = {
        **epilogue.arguments(plan, product, y),
        **({"bias": None} if product.bias is None else {}),  # few binaries, and here adding zeros would show
        "M": m,
        "N": n,
        "K": k,
        "batches": batch if batch > 1 else None,
        "x_batched": int(x_tiles.shape[0] > 1),
        "w_batched": int(w_tiles.shape[0] > 1),
        "group": min(config["GROUP_M"], cdiv(m, block_m)),
        "X_TRANSPOSED": x_transposed,
        "W_TRANSPOSED": w_transposed,
        "SWAP": swap,
        "FLAT": up is None and x.element_size() == w.element_size(),  # otherwise Triton serialises the products
        **{name: config[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")},
        **overlapped(is_sm90(plan.target)),
    }
    staged = (block_m * x.element_size() + block_n * w.element_size() * (1 + (up is not None))) * block_k
    shared = staged * config["num_stages"] + block_m * block_n + 2048  # with half a tile of y, and the GPU's own share
    resident = 2 if config["num_warps"] == 4 and 2 * shared <= (plan.target.shared_memory or 0) else 1
    programs = min(batch * cdiv(m, block_m) * cdiv(n, block_n), resident * (plan.target.sm_count or 2))
    y_tiles = TensorDescriptor(y, [batch, m, n], [m * n, n, 1], half)
    plan.launch(multiply_persistently, (programs,), x_tiles, w_tiles, up_tiles, y_tiles, **named)
    return y
