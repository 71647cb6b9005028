"""The products that an accelerated model's layers call, read from the layers themselves."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..quant.weights import QuantizedWeight
from ..tensors import DTYPES
from .modules import TunedLinear, TunedMLP
from .quantized import QuantizedExperts, QuantizedLinear

OPS = "linear", "gated_linear", "quant_linear", "quant_gated_linear", "quant_moe"


class Product(NamedTuple):
    layer: nn.Module
    device: str
    op: str
    shape: dict[str, Any]  # all but M


def products_of(model: Any, dtype: str) -> Iterator[Product]:
    """`dtype` is that of the activations."""
    fused, top_k = set(), None
    for layer in model.modules():
        top_k = getattr(getattr(layer, "config", None), "num_experts_per_tok", top_k)
        if isinstance(layer, TunedMLP) and (activation := layer.fused_activation()):
            gate: Any = layer.gate_proj
            op, shape = _linear(gate, dtype)
            shape.pop("bias", None)
            shape["activation"] = activation
            yield Product(layer, str(gate.weight.device), op.replace("linear", "gated_linear"), shape)
            # Packed ones may still be multiplied one by one.
            fused |= {gate, layer.up_proj} if isinstance(gate, TunedLinear) else set()
        elif isinstance(layer, QuantizedExperts) and type(top_k) is int:
            (rows, n), e = layer.down_proj.shape, layer.count
            shape = {"E": e, "N": n, "K": rows // e, "top_k": top_k, "activation": layer.activation, "dtype": dtype}
            yield Product(
                layer, str(layer.down_proj.device), "quant_moe", shape | {"weights": layer.down_proj.form.name}
            )
        elif isinstance(layer, TunedLinear | QuantizedLinear) and layer not in fused:
            yield Product(layer, str(layer.weight.device), *_linear(layer, dtype))


def _linear(layer: Any, dtype: str) -> tuple[str, dict[str, Any]]:
    weight, shape = layer.weight, dict(zip("NK", layer.weight.shape, strict=True))
    if isinstance(weight, QuantizedWeight):
        rounds = weight.rounds_activations and dtype != "float32"
        return "quant_linear", shape | {"dtype": dtype, "weights": weight.form.name, "round_x": rounds}
    return "linear", shape | {"dtype": DTYPES[weight.dtype], "bias": layer.bias is not None}
