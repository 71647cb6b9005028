"""`rms_norm`: y = x / sqrt(mean(x²) + eps) * weight; and `add_rms_norm`, which first adds a residual to x."""

from math import prod
from typing import Any, overload

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, UsageError

from ..checking import random, tolerance
from ..tensors import DTYPES, HALVES, in_rows
from .backends import SIZES, Rows, add_backends

EPS = torch.finfo(torch.float32).eps  # PyTorch's default, for 16-bit types too


def _problem(x: Tensor, weight: Tensor | None, eps: float) -> dict[str, Any]:
    if not x.ndim or (weight is not None and weight.shape != x.shape[-1:]):
        got = " and ".join(str([*tensor.shape]) for tensor in (x, weight) if tensor is not None)
        raise UsageError(f"rms_norm needs x of shape [..., N] and a weight of shape [N]; got {got}")
    if x.dtype not in DTYPES or (weight is not None and weight.dtype not in (x.dtype, torch.float32)):
        got = " and ".join(str(tensor.dtype) for tensor in (x, weight) if tensor is not None)
        raise UsageError(
            f"rms_norm needs x in bfloat16, float16 or float32, and a weight as x or in float32; got {got}"
        )
    return {
        "M": prod(x.shape[:-1]),
        "N": x.shape[-1],
        "dtype": DTYPES[x.dtype],
        "wider_weight": weight is not None and weight.dtype != x.dtype,
        "layout": "rows" if in_rows(x) else "strided",
    }


def _inputs(problem: Problem, device: torch.device) -> tuple[Tensor, Tensor, float]:
    m, n, dtype = problem["M"], problem["N"], getattr(torch, problem["dtype"])
    strided = problem["layout"] == "strided"
    x = random((m, n + strided), dtype, device, 2)[:, int(strided) :]
    return x, random([n], torch.float32 if problem["wider_weight"] else dtype, device), 1e-5


def _normalised(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None or weight.dtype == x.dtype:
        return F.rms_norm(x, x.shape[-1:], weight, eps).contiguous()
    return F.rms_norm(x.to(weight.dtype), x.shape[-1:], weight, eps).to(x.dtype).contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    *_, weight, ctx.eps = inputs
    ctx.save_for_backward(output[1] if isinstance(output, tuple) else inputs[0], weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    x, weight = ctx.saved_tensors
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + ctx.eps)
    unit, inner = x * scale, grad.float() if weight is None else grad.float() * weight
    of_x = (inner - unit * (inner * unit).mean(-1, keepdim=True)) * scale
    return of_x.to(x.dtype), None if weight is None else (grad * unit).sum_to_size(weight.shape).to(weight.dtype), None


_DECLARED: dict[str, Any] = {
    "sizes": SIZES | {"N": "exact"},
    "traits": {"dtype": [*DTYPES.values()], "wider_weight": [False, True], "layout": ["rows", "strided"]},
    "trait_defaults": {"wider_weight": False, "layout": "rows"},
    "alike": {"dtype": HALVES, "wider_weight": [False, True]},
    "tolerance": lambda problem: tolerance(getattr(torch, problem["dtype"]), 2, problem["N"]),
    "examples": ["M=64,N=2048,dtype=bfloat16"],
    "any_layout": True,
    "setup_context": _save,
}


@tunedb.op("rms_norm", problem=_problem, inputs=_inputs, backward=_backward, **_DECLARED)
def op(x: Tensor, weight: Tensor | None = None, eps: float = EPS) -> Tensor:
    return _normalised(x, weight, eps)


@op.backend("torch", devices=["cuda", "cpu"], default=True, vendor=True)
def _stock(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(_normalised, *args)


def _add_problem(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> dict[str, Any]:
    if (residual.shape, residual.dtype) != (x.shape, x.dtype):
        got = f"{[*residual.shape]} in {residual.dtype}"
        raise UsageError(f"rms_norm needs a residual like x, {[*x.shape]} in {x.dtype}; got {got}")
    return _problem(x, weight, eps) | ({} if in_rows(residual) else {"layout": "strided"})


def _add_inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    x, *rest = _inputs(problem, device)
    return x, random(x.shape, x.dtype, device), *rest


def _add_backward(ctx: Any, grad: Tensor, of_sum: Tensor) -> tuple[Tensor | None, ...]:
    of_x, *rest = _backward(ctx, grad)
    return (total := of_x + of_sum), total, *rest


@tunedb.op("add_rms_norm", problem=_add_problem, inputs=_add_inputs, backward=_add_backward, **_DECLARED)
def add_op(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = EPS) -> tuple[Tensor, Tensor]:
    return _normalised(total := x + residual, weight, eps), total


@add_op.backend("torch", devices=["cuda", "cpu"], default=True, vendor=True)
def _stock_add(plan: Plan, config: Config, x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    total = plan.empty(x.shape, x.dtype)
    plan.call(torch.add, x, residual, out=total)
    return plan.call(_normalised, total, *rest), total


@overload
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float | None = None, *, residual: None = None) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float | None = None, *, residual: Tensor
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float | None = None, *, residual: Tensor | None = None
) -> Any:
    """`F.rms_norm` over the last dimension, by the tuned candidate.

    With a `residual` it normalises `x + residual`, and returns both: `(y, x + residual)`.
    """
    eps = EPS if eps is None else eps
    return op(x, weight, eps) if residual is None else add_op(x, residual, weight, eps)


@triton.jit
def _squares(x: tl.tensor, residual: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    total = tl.sum(x * x, 1, keep_dims=True)
    return x, tl.zeros_like(total), total


@triton.jit
def _squares_of_sum(x: tl.tensor, residual: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The sum is rounded first, so that y is the norm of the very tensor that is returned."""
    return _squares((x + residual).to(dtype).to(tl.float32), residual, inside, dtype)  # type: ignore[no-any-return]


@triton.jit
def _scaled(
    x: tl.tensor, _: tl.tensor, rescale: tl.tensor, total: tl.tensor, N: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    return x * tl.rsqrt(total / N + eps)


def _rows(x: Tensor, weight: Tensor | None, eps: float) -> Rows:
    return Rows(_squares, _scaled, x, None, weight, eps)


def _added_rows(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Rows:
    return Rows(_squares_of_sum, _scaled, x, residual, weight, eps, keeps=True)


add_backends(op, _rows)
add_backends(add_op, _added_rows)
