"""What happens to a product before it is stored: inside the kernel that made it, or in a pass of its own."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Plan

from ..targets import is_sm90, overlapped
from ..tensors import cdiv, dense
from .activations import NAMES, activate
from .product import Product

PASS_COLUMNS = 512


@triton.jit
def finish(
    total: tl.tensor,
    up_total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    N: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    biases: tl.tensor,
    activation: tl.tensor,
    residual: tl.tensor,
) -> tl.tensor:
    """activation(total * x_scale * w_scale + bias) * up_total + residual, less the parts that are None.

    `rows` are int64, and `live` marks those that exist. `biases` is N, or 0 for no bias: deciding that at run time
    halves the number of binaries.
    """
    if x_scale is not None:
        total *= tl.load(x_scale + rows, live, 0.0)[:, None]
    if w_scale is not None:
        total *= tl.load(w_scale + columns, columns < N, 0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < biases, 0.0).to(tl.float32)[None, :]
    if activation is not None:
        total = activate(total, activation)
    if up_total is not None:
        total *= up_total
    if residual is not None:
        inside = live[:, None] & (columns < N)[None, :]
        total += tl.load(residual + rows[:, None] * N + columns[None, :], inside, 0.0).to(tl.float32)
    return total


@triton.jit
def _sum(shares: tl.tensor, inside: tl.tensor, stride: tl.tensor, SHARES: tl.constexpr) -> tl.tensor:
    """In a fixed order, so that results repeat bit for bit."""
    total = tl.load(shares, inside, 0)
    if total.dtype != tl.int32:
        total = total.to(tl.float32)
    for _ in tl.static_range(1, SHARES):
        shares += stride
        total += tl.load(shares, inside, 0)
    return total


@triton.jit(do_not_specialize=["activation", "M"])
def finish_shares(
    shares: tl.tensor,
    up_shares: tl.tensor,
    y: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    biases: tl.tensor,
    activation: tl.tensor,
    residual: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    SHARES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """y[M, N] = finish(the sum over s of shares[s, M, N]). With one share, that may be y itself."""
    if SM90:
        gdc_launch_dependents()  # the next kernel still waits for this one, but can fetch its weights meanwhile
    blocks = tl.cdiv(N, COLUMNS)
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    places, inside = rows[:, None] * N + columns[None, :], (rows < M)[:, None] & (columns < N)[None, :]
    stride = M.to(tl.int64) * N
    if SM90:
        gdc_wait()
    total = _sum(shares + places, inside, stride, SHARES)
    up_total = None if up_shares is None else _sum(up_shares + places, inside, stride, SHARES)
    total = finish(total, up_total, rows, columns, rows < M, N, x_scale, w_scale, bias, biases, activation, residual)
    tl.store(y + places, total.to(y.dtype.element_ty), inside)


def nothing() -> dict[str, Any]:
    return {"x_scale": None, "w_scale": None, "bias": None, "biases": 0, "activation": None, "residual": None}


def arguments(plan: Plan, product: Product, y: Tensor) -> dict[str, Any]:
    """What a kernel passes on to `finish`."""
    bias = product.bias
    return {
        "x_scale": dense(plan, product.x_scale),
        "w_scale": dense(plan, product.w_scale),
        "bias": dense(plan, bias) if bias is not None else y if y.dtype.is_floating_point else None,
        "biases": 0 if bias is None else bias.shape[0],
        "activation": NAMES.index(product.activation) or None,
        "residual": dense(plan, product.residual),
    }


def add_pass(plan: Plan, product: Product, y: Tensor, shares: Tensor, up_shares: Tensor | None, count: int) -> None:
    """Fill y from `count` partial sums of the product."""
    n = plan.problem["N"]
    m, rows = y.numel() // n, 1 if count > 1 else 2
    grid = (cdiv(m, rows) * cdiv(n, PASS_COLUMNS),)
    sizes = {"M": m, "N": n, "SHARES": count, "ROWS": rows, "COLUMNS": PASS_COLUMNS}
    options = overlapped(is_sm90(plan.target))
    plan.launch(finish_shares, grid, shares, up_shares, y, **arguments(plan, product, y), **sizes, **options)
