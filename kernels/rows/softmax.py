"""`softmax`, and `softmax_backward`, the op that autograd calls for its gradient."""

from math import prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import adapter
from ..checking import random, tolerance
from ..primitives import LOWEST
from ..tensors import DTYPES, HALVES, in_rows
from .backends import SIZES, Rows, add_backends

_DTYPES = DTYPES | {torch.float64: "float64"}
_DECLARED: dict[str, Any] = {
    "sizes": SIZES,
    "traits": {"dtype": [*_DTYPES.values()], "layout": ["rows", "columns", "strided"]},
    "trait_defaults": {"layout": "rows"},
    "alike": {"dtype": HALVES},
    "examples": ["M=64,N=2048,dtype=bfloat16"],
    "any_layout": True,
}


def _problem(x: Tensor, dim: int) -> dict[str, Any]:
    shape = x.shape or (1,)
    if not -len(shape) <= dim < len(shape):
        raise UsageError(f"softmax needs a dim from {-len(shape)} to {len(shape) - 1} for {[*x.shape]}; got {dim}")
    if x.dtype not in _DTYPES:
        raise UsageError(f"softmax needs bfloat16, float16, float32 or float64; got {x.dtype}")
    dim %= len(shape)
    before, after = prod(shape[:dim]), prod(shape[dim + 1 :])
    layout = "columns" if after > 1 else "rows" if in_rows(x) else "strided"
    return {"M": before * after, "N": shape[dim], "dtype": _DTYPES[x.dtype], "layout": layout}


def _inputs(problem: Problem, device: torch.device) -> tuple[Tensor, int]:
    m, n, dtype = problem["M"], problem["N"], getattr(torch, problem["dtype"])
    if problem["layout"] == "columns":
        return random((n, m), dtype, device, 2), 0
    strided = problem["layout"] == "strided"
    return random((m, n + strided), dtype, device, 2)[:, int(strided) :], -1


def _tolerance(problem: Problem) -> float:
    """A long row's results are subnormal in fp16."""
    dtype, n = getattr(torch, problem["dtype"]), problem["N"]
    return tolerance(dtype, 2, n) + n * torch.finfo(dtype).tiny * torch.finfo(dtype).eps  # type: ignore[no-any-return]


def _has_kernels(problem: Problem) -> bool:
    return bool(problem["layout"] != "columns" and problem["dtype"] != "float64")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dim = inputs[1]
    ctx.save_for_backward(output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    if adapter.softmax_backward is None:  # then some problems have no legal back end
        return backward_op.reference(grad, *ctx.saved_tensors, ctx.dim), None
    return backward_op(grad, *ctx.saved_tensors, ctx.dim), None


@tunedb.op(
    "softmax",
    problem=_problem,
    inputs=_inputs,
    tolerance=_tolerance,
    backward=_backward,
    setup_context=_save,
    **_DECLARED,
)
def op(x: Tensor, dim: int = -1) -> Tensor:
    return torch.softmax(x, dim)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.softmax(x, dim)`, by the tuned candidate. Its gradient is tuned too."""
    return op(x, dim)  # type: ignore[no-any-return]


@op.backend("torch", devices=["cuda", "cpu"], default=True, vendor=True)
def _stock(plan: Plan, config: Config, x: Tensor, dim: int) -> Tensor:
    return plan.call(torch.softmax, x, dim)


@triton.jit
def _exponentials(x: tl.tensor, _: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    x = tl.where(inside, x, float("-inf"))
    peak = tl.maximum(tl.max(x, 1, keep_dims=True), LOWEST)
    powers = tl.exp2((x - peak) * 1.4426950408889634)
    return powers, peak, tl.sum(powers, 1, keep_dims=True)


@triton.jit
def _shares(
    powers: tl.tensor, _: tl.tensor, rescale: tl.tensor, total: tl.tensor, N: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    return powers * (rescale / total)


def _rows(x: Tensor, dim: int) -> Rows:
    return Rows(_exponentials, _shares, x)


add_backends(op, _rows, _has_kernels)


def _backward_problem(grad: Tensor, y: Tensor, dim: int) -> dict[str, Any]:
    if (grad.shape, grad.dtype) != (y.shape, y.dtype):
        got = f"{[*grad.shape]} in {grad.dtype}"
        raise UsageError(f"softmax_backward needs a gradient like y, {[*y.shape]} in {y.dtype}; got {got}")
    return _problem(grad, dim)


def _backward_inputs(problem: Problem, device: torch.device) -> tuple[Tensor, Tensor, int]:
    grad, dim = _inputs(problem, device)
    y = random(grad.shape, grad.dtype, device, 0.25)
    return (grad, y, dim) if y.is_meta else (grad.add_(1), y.softmax(dim), dim)  # so that the row's sum matters


def _save_both(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.dim = inputs
    ctx.save_for_backward(*tensors)


def _second_backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    grad, y = ctx.saved_tensors
    of_y = outer * (grad - (grad * y).sum(ctx.dim, keepdim=True)) - grad * (outer * y).sum(ctx.dim, keepdim=True)
    return backward_op(outer, y, ctx.dim), of_y, None


@tunedb.op(
    "softmax_backward",
    problem=_backward_problem,
    inputs=_backward_inputs,
    tolerance=lambda problem: 4 * _tolerance(problem),  # PyTorch rounds `grad * y`, and then subtracts from it
    backward=_second_backward,
    setup_context=_save_both,
    **_DECLARED,
)
def backward_op(grad: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    return y * (grad - (grad * y).sum(dim, keepdim=True))


def _has_stock_backward(problem: Problem, config: Config, target: Target) -> bool:
    return adapter.softmax_backward is not None


@backward_op.backend("torch", constraint=_has_stock_backward, devices=["cuda", "cpu"], default=True, vendor=True)
def _stock_backward(plan: Plan, config: Config, grad: Tensor, y: Tensor, dim: int) -> Tensor:
    return plan.call(adapter.softmax_backward, grad, y, dim, y.dtype)


@triton.jit
def _products(grad: tl.tensor, y: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    total = tl.sum(grad * y, 1, keep_dims=True)
    return grad, tl.zeros_like(total), total


@triton.jit
def _gradients(
    grad: tl.tensor, y: tl.tensor, rescale: tl.tensor, total: tl.tensor, N: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    return y * (grad - total)


def _backward_rows(grad: Tensor, y: Tensor, dim: int) -> Rows:
    return Rows(_products, _gradients, grad, y)


add_backends(backward_op, _backward_rows, _has_kernels)
