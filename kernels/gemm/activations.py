"""The activations: in PyTorch, their derivatives, and in Triton."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tunedb import UsageError

NAMES = (None, "relu", "gelu", "gelu_tanh", "silu")  # a kernel knows each by its place here
GATES = NAMES[1:]
_RELU, _GELU, _GELU_TANH, _SILU = map(tl.constexpr, range(1, 5))


def require(op: str, activation: str | None, allowed: tuple[str | None, ...] = NAMES) -> str | None:
    if activation not in allowed:
        raise UsageError(f"{op} has no activation {activation!r}; it takes {', '.join(map(repr, allowed))}")
    return activation


def apply(z: Tensor, activation: str | None) -> Tensor:
    if activation in ("gelu", "gelu_tanh"):
        return F.gelu(z, approximate="none" if activation == "gelu" else "tanh")
    return z if activation is None else z.relu() if activation == "relu" else F.silu(z)


def backward(grad: Tensor, z: Tensor, activation: str) -> Tensor:
    aten = torch.ops.aten
    if activation == "silu" and not torch.is_grad_enabled():
        return aten.silu_backward(grad, z)  # type: ignore[no-any-return]
    if activation == "silu":  # spelt out, since PyTorch's kernel for it has no second derivative
        sigmoid = z.sigmoid()
        return grad * (sigmoid * (1 + z * (1 - sigmoid)))
    if activation == "relu":
        return grad * (z > 0)
    return aten.gelu_backward(grad, z, approximate="none" if activation == "gelu" else "tanh")  # type: ignore[no-any-return]


@triton.jit
def _times_sigmoid(z: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """z / (1 + 2^exponent). A reciprocal root, squared, is two instructions where a division is several."""
    root = tl.rsqrt(1 + tl.exp2(exponent))
    return z * root * root


@triton.jit
def _gelu(z: tl.tensor) -> tl.tensor:
    """relu(z) - |z| Q(|z|), where Q is the normal distribution's tail. It is within 1e-7, at half the cost of erf.

    The polynomial is a weighted minimax fit to log2 Q up to 6, beyond which the second term is under 1e-8.
    """
    a = tl.minimum(tl.abs(z), 6.0)
    fit = ((4.7887329e-06 * a - 2.0646337e-05) * a - 0.00053362875) * a + 0.0075669208
    fit = (((fit * a - 0.052824633) * a - 0.45911088) * a - 1.1511145) * a - 1
    return tl.where(z < 0, z * 0.0, z) - a * tl.exp2(fit)  # as in PyTorch, minus infinity gives NaN


@triton.jit
def activate(z: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """Of fp32 values. `activation` is a place in NAMES, known when compiling or only at run time."""
    if activation == _RELU:
        z = tl.where(z < 0, 0.0, z)  # unlike a maximum, this keeps NaN
    elif activation == _GELU:
        z = _gelu(z)
    elif activation == _GELU_TANH:  # (1 + tanh u) / 2 is sigmoid(2u)
        z = _times_sigmoid(z, z * (-2.3022082 - 0.10294324 * z * z))
    elif activation == _SILU:
        z = _times_sigmoid(z, z * -1.44269504)
    return z
