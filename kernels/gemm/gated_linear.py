"""`gated_linear`: y = activation(x @ w_gate.T) * (x @ w_up.T), the first half of a SwiGLU or GeGLU feed-forward."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, UsageError

from .. import adapter, tf32
from ..checking import tolerance
from ..tensors import DTYPES, HALVES
from . import activations, cpu, persistent, split_k, tiled, unfused
from .family import TILING, Family
from .linear import LAYOUTS, layout_of, linear, operands_of, random_operands
from .product import M_BUCKETS, Product
from .training import need_gradients


def _problem(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str) -> dict[str, Any]:
    if not x.ndim or w_gate.ndim != 2 or x.shape[-1] != w_gate.shape[1] or w_up.shape != w_gate.shape:
        got = ", ".join(str([*tensor.shape]) for tensor in (x, w_gate, w_up))
        raise UsageError(f"gated_linear needs x of shape [..., K], and w_gate and w_up of shape [N, K]; got {got}")
    if x.dtype not in DTYPES or not x.dtype == w_gate.dtype == w_up.dtype:
        got = ", ".join(str(tensor.dtype) for tensor in (x, w_gate, w_up))
        raise UsageError(f"gated_linear needs its tensors in one dtype, of bfloat16, float16 and float32; got {got}")
    layout = layout_of(x, w_gate)
    return {
        "M": prod(x.shape[:-1]),
        "N": w_gate.shape[0],
        "K": w_gate.shape[1],
        "dtype": DTYPES[x.dtype],
        "activation": activations.require("gated_linear", activation, activations.GATES),
        "layout": layout if layout == layout_of(x, w_up) else "strided",
        "tf32": tf32.is_used_for(x.dtype),
    }


def _tolerance(problem: Problem) -> float:
    """Each factor's error is multiplied by the other, which may be several times the typical result."""
    return 3 * (tolerance(getattr(torch, problem["dtype"]), 1, problem["K"]) + tf32.error(problem))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, w_gate, w_up = ctx.saved_tensors
    need_x, need_gate, need_up, _ = ctx.needs_input_grad
    rows = x.reshape(prod(x.shape[:-1]), x.shape[-1])
    gate, up = F.linear(rows, w_gate), F.linear(rows, w_up)
    grad = grad.reshape(gate.shape)
    of_gate, of_up = (
        activations.backward(grad * up, gate, ctx.activation),
        grad * activations.apply(gate, ctx.activation),
    )
    return (
        (of_gate @ w_gate + of_up @ w_up).reshape(x.shape) if need_x else None,
        of_gate.t() @ rows if need_gate else None,
        of_up.t() @ rows if need_up else None,
        None,
    )


@tunedb.op(
    "gated_linear",
    sizes={"M": M_BUCKETS, "N": "exact", "K": "exact"},
    traits={"dtype": [*DTYPES.values()], "activation": activations.GATES, "layout": [*LAYOUTS], "tf32": [False, True]},
    trait_defaults={"layout": "rows", "tf32": False},
    alike={"dtype": HALVES, "activation": activations.GATES},
    problem=_problem,
    inputs=lambda problem, device: (*random_operands(problem, device, weights=2), problem["activation"]),
    tolerance=_tolerance,
    examples=["M=16,N=1536,K=768,dtype=bfloat16,activation=silu"],
    any_layout=True,
    autocast=True,
    backward=_backward,
    setup_context=_save,
)
def op(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str = "silu") -> Tensor:
    return activations.apply(F.linear(x, w_gate), activation) * F.linear(x, w_up)


@op.where
def _call(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str) -> bool:
    """The op's backward would compute both products again."""
    is_valid = activation in activations.GATES and w_gate.shape == w_up.shape
    return not (is_valid and need_gradients(x, w_gate, w_up))


def gated_linear(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(x @ w_gate.T) * (x @ w_up.T)` for x of shape [..., K] and weights of shape [N, K].

    "silu" makes it SwiGLU, "gelu" or "gelu_tanh" GeGLU, and "relu" ReGLU. The weights may be halves of one tensor.
    """
    y = _call(x, w_gate, w_up, activation)
    if y is None:
        return activations.apply(linear(x, w_gate), activation) * linear(x, w_up)
    return y  # type: ignore[no-any-return]


@op.backend("cublas", default=True, vendor=True, is_reference=True)
@op.backend("torch", devices=["cpu"], default=True, vendor=True, is_reference=True)
def _stock(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(_unfused, *args)


def _unfused(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str) -> Tensor:
    return activations.apply(F.linear(x, w_gate), activation).mul_(F.linear(x, w_up))


def _product(plan: Plan, x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str) -> Product:
    return Product((*x.shape[:-1], len(w_gate)), x.dtype, x, w_gate, activation=activation, up=w_up)


_family = Family(op, _product, lambda problem: operands_of(problem, weights=2))
_family.add("triton", tiled, tiled.FEWER_CONFIGS, **TILING)
_family.add("triton_split_k", split_k, splits={"K": "SPLIT_K"}, **TILING)
_family.add("triton_tma", persistent, **TILING)
if _few_rows := adapter.experimental(".few_rows", __package__):
    _family.add("gluon_few_rows", _few_rows, **TILING)
_family.add("cublas_triton", unfused)
_family.add("torch_blocked", cpu, devices=["cpu"])
