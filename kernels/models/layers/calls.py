"""The ops as a model's modules call them. Each gives None for a call that it does not take, and the stock code runs."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ...adapter import PLAIN_TENSORS, is_transformed
from ...attention import attention as _attention
from ...attention import decode_attention as _decode_attention
from ...attention import rotary as _rotary
from ...attention import rotary_append as _rotary_append
from ...attention.call import HEAD_SIZES
from ...gemm import gated_linear as _gated_linear
from ...gemm import linear as _linear
from ...gemm.training import need_gradients
from ...moe import moe as _moe
from ...moe import quant_moe as _quant_moe
from ...moe.experts import MAX_EXPERTS, MAX_TOP_K
from ...quant import quant_gated_linear as _quant_gated_linear
from ...quant import quant_linear as _quant_linear
from ...quant.packing import rows_of
from ...rows import rms_norm as _rms_norm
from ...tensors import DTYPES

_FILES = _linear, _gated_linear, _quant_linear, _quant_gated_linear, _moe, _quant_moe, _rms_norm
_FILES_OF_ATTENTION = _attention, _decode_attention, _rotary, _rotary_append
_OPS = [file.op for file in (*_FILES, *_FILES_OF_ATTENTION)] + [_rms_norm.add_op]
OPS = {op.overload: op for op in _OPS}  # as the dispatcher knows them


def is_plain(x: Any) -> bool:
    """A dense tensor of no subclass, in a dtype and on a device that the ops have, outside `torch.func`.

    A hollow copy's weights are on the meta device, where the ops give shapes.
    """
    ordinary = type(x) in PLAIN_TENSORS and x.dtype in DTYPES and x.layout is torch.strided and not x.is_nested
    return ordinary and (x.is_cuda or x.is_cpu or x.is_meta) and not is_transformed()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _are_alike(x: Any, *others: Any) -> bool:
    return is_plain(x) and all(is_plain(other) and other.dtype is x.dtype for other in others)


def _are_factors(x: Any, *others: Any) -> bool:
    """Autocast brings a product's operands to one dtype."""
    return _are_alike(x, *others) or (all(is_plain(t) for t in (x, *others)) and autocast_dtype(x) is not None)


def _takes_linear(x: Any, w: Any, bias: Any, activation: str | None, residual: Any) -> bool:
    if not _are_factors(x, w) or w.ndim != 2:
        return False
    if bias is not None and not (_are_factors(x, w, bias) and bias.shape == w.shape[:1]):
        return False
    if residual is not None and not (_are_alike(x, residual) and residual.shape == (*x.shape[:-1], len(w))):
        return False
    return activation is None or not need_gradients(x, w, bias)


def kind_of_layer(w: Any, bias: Any) -> int:
    """A number, since a tuple takes longer to look up. Two that clash would only send a call to the stock product."""
    return hash((w.shape, w.dtype, w.device, bias is None))


def _kind_of_call(x: Any, w: Any, bias: Any, *_: None) -> Hashable:
    is_real = type(x) is Tensor and type(w) is Parameter
    return kind_of_layer(w, bias) + x.numel() if is_real else None


linear = _linear.op.where(_takes_linear)
linear_unless_stock = _linear.op.where(_takes_linear, _kind_of_call)
left_to_stock = linear_unless_stock.left  # type: ignore[attr-defined]


def _are_gated(x: Any, gate: Any, up: Any) -> bool:
    return _are_factors(x, gate, up) and gate.shape == up.shape


@_gated_linear.op.where
def _gated(x: Any, gate: Any, up: Any, activation: str) -> bool:
    return _are_gated(x, gate, up) and not need_gradients(x, gate, up)


def gated_linear(x: Any, gate: Any, up: Any, activation: str) -> Tensor | None:
    y = _gated(x, gate, up, activation)
    return _gated_linear.gated_linear(x, gate, up, activation) if y is None and _are_gated(x, gate, up) else y


@_quant_linear.op.where
def quant_linear(x: Any, data: Tensor, scales: Tensor, bias: Any, *_: Any) -> bool:
    return (is_plain(x) if bias is None else _are_alike(x, bias)) and autocast_dtype(x) in (None, x.dtype)


@_quant_gated_linear.op.where
def quant_gated_linear(x: Any, gate: Tensor, gate_scales: Tensor, up: Tensor, up_scales: Tensor, *_: Any) -> bool:
    is_alike = (gate.shape, gate.dtype, gate_scales.shape) == (up.shape, up.dtype, up_scales.shape)
    return is_alike and is_plain(x) and not need_gradients(x) and autocast_dtype(x) in (None, x.dtype)


@_quant_moe.op.where
def quant_moe(
    x: Any, w1: Tensor, scales1: Tensor, w2: Tensor, scales2: Tensor, weights: Tensor, ids: Tensor, _: str
) -> bool:
    if not (is_plain(x) and is_plain(weights)) or need_gradients(x, weights):
        return False
    within = rows_of(w2, scales2) <= MAX_EXPERTS * x.shape[-1] and ids.shape[-1] <= MAX_TOP_K
    return within and (x.is_cpu or x.element_size() == 2)


@_rms_norm.op.where
def rms_norm(x: Any, weight: Any, eps: float) -> bool:
    """With a wider weight, the stock module's result is wider too."""
    return _are_alike(x, weight) and x.shape[-1:] == weight.shape and not need_gradients(x, weight)


def rms_norm_for_training(x: Any, weight: Any, eps: float, widened: bool) -> Tensor | None:
    """PyTorch's, whose backward is fused too. With `widened`, the result has x's dtype whatever the weight's."""
    is_alike = is_plain(x) if widened else _are_alike(x, weight)
    if not is_alike or x.shape[-1:] != weight.shape or autocast_dtype(x):
        return None
    return torch.nn.functional.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


@_rms_norm.op.where
def rms_norm_in_float32(x: Any, weight: Tensor, eps: float) -> bool:
    return is_plain(x) and x.shape[-1:] == weight.shape and not need_gradients(x, weight)


@_rms_norm.add_op.where
def add_rms_norm(x: Any, residual: Any, weight: Any, eps: float) -> bool:
    return _are_alike(x, residual, weight) and x.shape == residual.shape and x.shape[-1:] == weight.shape


@_moe.op.where
def moe(x: Any, first: Any, second: Any, weights: Tensor, ids: Tensor, activation: str) -> bool:
    if not (_are_alike(x, first, second) and is_plain(weights)) or need_gradients(x, first, second, weights):
        return False
    within = len(first) <= MAX_EXPERTS and ids.shape[-1] <= MAX_TOP_K
    return within and (x.is_cpu or x.element_size() == 2)


@_rotary.op.where
def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not _are_alike(q, k, cos, sin) or need_gradients(q, k, cos, sin) or not q.ndim == k.ndim == 4:
        return False
    batch, length, _, size = q.shape
    return cos.shape == sin.shape and cos.shape in ((1, length, size), (batch, length, size))


@_rotary_append.op.where
def rotary_append(*args: Any) -> bool:
    *tensors, _, q_weight, k_weight, _ = args
    tensors += [weight for weight in (q_weight, k_weight) if weight is not None]
    return _are_alike(*tensors) and not need_gradients(*tensors) and _rotary_append.fits(*args)


def _are_heads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not _are_alike(q, k, v) or need_gradients(q, k, v) or autocast_dtype(q) not in (None, q.dtype):
        return False
    (batch, heads, _, size), (_, kv_heads, keys, _) = q.shape, k.shape
    return (batch, kv_heads, keys, size) == k.shape == v.shape and size in HEAD_SIZES and heads % kv_heads == 0


@_decode_attention.op.where
def decode_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> bool:
    return _are_heads(q, k, v)


def takes_attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, *_: Any) -> bool:
    """Only a boolean mask, which is the kind that a model is tuned and warmed up for."""
    if not _are_heads(q, k, v):
        return False
    if mask is None:
        return True
    scores = k.shape[2], q.shape[2], q.shape[1], q.shape[0]
    boolean = type(mask) in PLAIN_TENSORS and mask.dtype is torch.bool and mask.ndim <= 4
    return boolean and all(n == 1 or n == full for n, full in zip(mask.shape[::-1], scores, strict=False))


attention = _attention.op.where(takes_attention)
