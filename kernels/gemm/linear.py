"""`linear`: y = activation(x @ w.T + bias) + residual, with the conventions of `torch.nn.functional.linear`."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import adapter, tf32
from ..checking import random, tolerance
from ..tensors import DTYPES, HALVES, in_rows
from . import activations, cpu, cudnn, persistent, split_k, tiled, unfused
from .family import TILING, Family
from .product import M_BUCKETS, Operands, Product
from .training import need_gradients, times

LAYOUTS = {"rows": "nt", "w_transposed": "nn", "strided": "strided"}


def _problem(
    x: Tensor, w: Tensor, bias: Tensor | None, activation: str | None = None, residual: Tensor | None = None
) -> dict[str, Any]:
    x_shape, w_shape, dtype = x.shape, w.shape, x.dtype
    if not x_shape or len(w_shape) != 2 or x_shape[-1] != w_shape[1]:
        raise UsageError(f"linear needs x of shape [..., K] and w of shape [N, K]; got {[*x_shape]} and {[*w_shape]}")
    (*leading, k), n = x_shape, w_shape[0]
    if bias is not None and bias.shape != (n,):
        raise UsageError(f"linear needs a bias of shape [{n}], one value for each row of w; got {[*bias.shape]}")
    if dtype not in DTYPES or w.dtype != dtype or (bias is not None and bias.dtype != dtype):
        got = ", ".join(str(tensor.dtype) for tensor in (x, w, bias) if tensor is not None)
        raise UsageError(f"linear needs x, w and bias in one dtype, of bfloat16, float16 and float32; got {got}")
    if residual is not None and (residual.shape != (*leading, n) or residual.dtype != dtype):
        got = f"{[*residual.shape]} in {residual.dtype}"
        raise UsageError(f"linear needs a residual like its result, {[*leading, n]} in {dtype}; got {got}")
    return {
        "M": prod(leading),
        "N": n,
        "K": k,
        "dtype": DTYPES[dtype],
        "bias": bias is not None,
        "activation": activations.require("linear", activation),
        "residual": residual is not None,
        "layout": layout_of(x, w),
        "tf32": tf32.is_used_for(dtype),
    }


def layout_of(x: Tensor, w: Tensor) -> str:
    if in_rows(x):
        return "rows" if in_rows(w) else "w_transposed" if min(w.shape) > 1 and in_rows(w.t()) else "strided"
    return "strided"


def random_operands(problem: Problem, device: torch.device, weights: int = 1) -> list[Tensor]:
    """x, and so many w. Outputs are of the size of 1 at any K, so that a check notices a missing bias."""
    m, n, k, dtype = problem["M"], problem["N"], problem["K"], getattr(torch, problem["dtype"])
    x = random((m, k + 1), dtype, device)[:, 1:] if problem["layout"] == "strided" else random((m, k), dtype, device)
    if problem["layout"] == "w_transposed":
        return [x, *(random((k, n), dtype, device, k**-0.5).t() for _ in range(weights))]
    return [x, *(random((n, k), dtype, device, k**-0.5) for _ in range(weights))]


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    x, w = random_operands(problem, device)
    bias = random([len(w)], x.dtype, device) if problem["bias"] else None
    residual = random((len(x), len(w)), x.dtype, device) if problem["residual"] else None
    return x, w, bias, problem["activation"], residual


def _tolerance(problem: Problem) -> float:
    roundings = 1 + (problem["activation"] is not None) + 2 * problem["residual"]  # a residual may cancel the rest
    return tolerance(getattr(torch, problem["dtype"]), roundings, problem["K"]) + tf32.error(problem)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, bias, ctx.activation, _ = inputs
    ctx.save_for_backward(x, w, bias if ctx.activation else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, w, bias = ctx.saved_tensors
    need_x, need_w, need_bias, _, need_residual = ctx.needs_input_grad
    inner = activations.backward(grad, F.linear(x, w, bias), ctx.activation) if ctx.activation else grad
    rows = inner.reshape(prod(x.shape[:-1]), w.shape[0])
    return (
        times(rows, w).view(x.shape) if need_x else None,
        times(rows.t(), x.reshape(rows.shape[0], w.shape[1])) if need_w else None,
        rows.sum(0) if need_bias else None,
        None,
        grad if need_residual else None,
    )


@tunedb.op(
    "linear",
    sizes={"M": M_BUCKETS, "N": "exact", "K": "exact"},
    traits={
        "dtype": [*DTYPES.values()],
        "bias": [False, True],
        "activation": activations.NAMES,
        "residual": [False, True],
        "layout": [*LAYOUTS],
        "tf32": [False, True],
    },
    trait_defaults={"bias": False, "activation": None, "residual": False, "layout": "rows", "tf32": False},
    alike={"dtype": HALVES, "bias": [False, True], "activation": activations.NAMES, "residual": [False, True]},
    problem=_problem,
    inputs=_inputs,
    tolerance=_tolerance,
    examples=[f"M={m},{weight},dtype=bfloat16" for weight in ("N=2304,K=768", "N=768,K=3072") for m in (1, 16, 64)],
    any_layout=True,
    autocast=True,
    backward=_backward,
    setup_context=_save,
)
def op(
    x: Tensor, w: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    y = activations.apply(F.linear(x, w, bias), activation)
    return y if residual is None else y + residual


@op.where
def _call(x: Tensor, w: Tensor, bias: Tensor | None, activation: str | None, _: Tensor | None) -> bool:
    """The op's backward would compute the activation's input again."""
    return activation not in activations.GATES or not need_gradients(x, w, bias)


def linear(
    x: Tensor, w: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    """`activation(x @ w.T + bias) + residual` for x of shape [..., K] and w of shape [N, K], by the tuned candidate.

    `activation` is None, "relu", "gelu", "gelu_tanh" or "silu". `bias` has shape [N], and `residual` the result's.
    """
    y = _call(x, w, bias, activation, residual)
    return _in_steps(x, w, bias, activation, residual) if y is None else y


def _in_steps(x: Tensor, w: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> Tensor:
    y = activations.apply(linear(x, w, bias), activation)
    if residual is None:
        return y
    if (residual.shape, residual.dtype) == (y.shape, y.dtype):
        return y + residual
    return op(x, w, bias, activation, residual)  # type: ignore[no-any-return]  # it casts the residual, or refuses it


def _vendor_product(plan: Plan, function: list[Any], x: Tensor, w: Tensor, **options: Any) -> Tensor:
    """What `F.linear` calls in the end. Skipping its steps on the way pays for part of the trip through tunedb."""
    (n, k), m = w.shape, plan.problem["M"]
    columns = w.as_strided((k, n), w.stride()[::-1])
    if x.ndim == 2:
        return plan.call(*function, x, columns, **options)
    rows = x.as_strided((m, k), (max(k, 1), 1)) if x.is_contiguous() else plan.call(torch.reshape, x, (m, k))
    y = plan.empty((*x.shape[:-1], n), x.dtype)
    plan.call(*function, rows, columns, **options, out=y.as_strided((m, n), (max(n, 1), 1)))
    return y


@op.backend("cublas", default=True, vendor=True, is_reference=True)
@op.backend("torch", devices=["cpu"], default=True, vendor=True, is_reference=True)
def _stock(
    plan: Plan,
    config: Config,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    """The unfused sequence."""
    y = _vendor_product(plan, [torch.mm] if bias is None else [torch.addmm, bias], x, w)
    y = y if activation is None else plan.call(activations.apply, y, activation)
    return y if residual is None else plan.call(Tensor.add_, y, residual)


def _has_vendor_epilogue(problem: Problem, config: Config, target: Target) -> bool:
    if problem["activation"] is None:
        return bool(problem.work and problem["residual"] and not problem["bias"])
    if adapter.addmm_activation is None:
        return False
    return bool(problem.work and problem["bias"] and problem["activation"] in ("relu", "gelu_tanh"))


@op.backend("cublaslt", constraint=_has_vendor_epilogue, vendor=True)
def _vendor_epilogue(
    plan: Plan,
    config: Config,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    """The epilogues that PyTorch reaches: a bias with ReLU or with GELU's tanh form, or else a residual alone."""
    if activation is None:
        return _vendor_product(plan, [torch.addmm, plan.call(torch.reshape, residual, (-1, len(w)))], x, w)
    y = _vendor_product(plan, [adapter.addmm_activation, bias], x, w, use_gelu=activation != "relu")
    return y if residual is None else plan.call(Tensor.add_, y, residual)


def _product(plan: Plan, x: Tensor, w: Tensor, *rest: Any) -> Product:
    return Product((*x.shape[:-1], w.shape[0]), x.dtype, x, w, *rest)


def operands_of(problem: Problem, weights: int = 1) -> Operands:
    width = 4 if problem["dtype"] == "float32" else 2
    return Operands(width, width, LAYOUTS[problem["layout"]], weights)


def _if_fused(problem: Problem) -> Operands | None:
    return operands_of(problem) if problem["activation"] or problem["residual"] else None


def _for_any_batch(problem: Problem, target: Target) -> Config:
    return tiled.for_any_batch(operands_of(problem), problem, target)


_family, _fused = Family(op, _product, operands_of), Family(op, _product, _if_fused)
_family.add("triton", tiled, batch_invariant=_for_any_batch, **TILING)
_family.add("triton_split_k", split_k, splits={"K": "SPLIT_K"}, **TILING)
_family.add("triton_tma", persistent, **TILING)
if _few_rows := adapter.experimental(".few_rows", __package__):
    _family.add("gluon_few_rows", _few_rows, **TILING)
_fused.add("cublas_triton", unfused)
_fused.add("cudnn", cudnn)
_family.add("torch_blocked", cpu, devices=["cpu"])


@op.backend("torch_by_row", constraint=lambda *_: False, devices=["cpu"], batch_invariant=lambda *_: {})
def _row_by_row(plan: Plan, config: Config, x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    y = plan.empty((*x.shape[:-1], len(w)), x.dtype)
    plan.call(_each_row, y, x, w, *rest)
    return y


def _each_row(
    y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> None:
    """Only for batch-invariant mode. Each row is copied first, since a BLAS sums differently at another alignment."""
    for row, out in zip(x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1]), strict=True):
        out.copy_(activations.apply(F.linear(row.clone(memory_format=torch.contiguous_format), w, bias), activation))
    if residual is not None:
        y.add_(residual)
