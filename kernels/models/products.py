"""What an accelerated model's layers call, read from the layers themselves."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..quant.weights import QuantizedWeight
from ..tensors import DTYPES
from . import merging
from .modules import TunedConv1D, TunedLinear, TunedMLP, TunedRMSNorm
from .quantized import QuantizedExperts, QuantizedLinear
from .workload import FAMILIES, Line, Served

OPS = "linear", "gated_linear", "quant_linear", "quant_gated_linear", "quant_moe"


class Product(NamedTuple):
    layer: nn.Module
    device: str
    op: str
    shape: dict[str, Any]  # all but M


def products_of(model: Any, dtype: str) -> Iterator[Product]:
    """`dtype` is that of the activations. A norm counts too, where `workload.py` does not write it out."""
    fused, top_k = set(), None
    for layer in model.modules():
        top_k = getattr(getattr(layer, "config", None), "num_experts_per_tok", top_k)
        if hasattr(layer, "tunedb_is_lean"):
            yield from _lean(layer, dtype)
        elif isinstance(layer, TunedMLP) and (activation := layer.fused_activation()) and (op := layer.fused_op()):
            gate, up = getattr(layer, layer.tunedb_roles.gate), getattr(layer, layer.tunedb_roles.up or "", None)
            shape: dict[str, Any] = _linear(gate, dtype)[1] | {"activation": activation}
            if up:
                shape.pop("bias", None)
                shape["N"] //= 1 + (gate is up)
            yield Product(layer, str(gate.weight.device), op, shape)
            fused |= {gate, up} if op == "gated_linear" else set()  # the others may still be multiplied one by one
        elif isinstance(layer, QuantizedExperts) and type(top_k) is int:
            (rows, n), e = layer.down_proj.shape, layer.count
            shape = {"E": e, "N": n, "K": rows // e, "top_k": top_k, "activation": layer.activation, "dtype": dtype}
            yield Product(
                layer, str(layer.down_proj.device), "quant_moe", shape | {"weights": layer.down_proj.form.name}
            )
        elif isinstance(layer, TunedLinear | TunedConv1D | QuantizedLinear) and layer not in fused:
            yield Product(layer, str(layer.weight.device), *_linear(layer, dtype))
        elif isinstance(layer, TunedRMSNorm) and type(layer).__module__.split(".")[2] not in FAMILIES:
            weight = layer.get_parameter("weight")
            shape = {
                "N": len(weight),
                "dtype": dtype,
                "wider_weight": layer.tunedb_norm.adds_one and dtype != "float32",
            }
            yield Product(layer, str(weight.device), "rms_norm", shape)


def _lean(layer: Any, dtype: str) -> Iterator[Product]:
    """Its parts are listed by themselves too, since `torch.compile` and hooks call them one by one."""
    own, device = layer.self_attn, str(layer.input_layernorm.weight.device)
    if merging.can_merge(layers := [own.q_proj, own.k_proj, own.v_proj]):
        op, shape = _linear(own.q_proj, dtype)
        yield Product(layer, device, op, shape | {"N": sum(each.weight.shape[0] for each in layers)})
    for last in (own.o_proj, isinstance(layer.mlp, TunedMLP) and layer.mlp.down_proj):
        if type(last) is TunedLinear:
            yield Product(layer, device, "linear", _linear(last, dtype)[1] | {"residual": True})
    if type(own.o_proj) is not TunedLinear:
        yield Product(layer, device, "add_rms_norm", {"N": len(layer.input_layernorm.weight), "dtype": dtype})


def _linear(layer: Any, dtype: str) -> tuple[str, dict[str, Any]]:
    weight, shape = layer.weight, dict(zip("NK", layer.weight.shape, strict=True))
    if isinstance(weight, QuantizedWeight):
        rounds = weight.rounds_activations and dtype != "float32"
        return "quant_linear", shape | {"dtype": dtype, "weights": weight.form.name, "round_x": rounds}
    if isinstance(layer, TunedConv1D):
        shape = {"N": shape["K"], "K": shape["N"], "layout": "w_transposed"}
    return "linear", shape | {"dtype": DTYPES[weight.dtype], "bias": layer.bias is not None}


def attention_of(model: Any, served: Served) -> Iterator[Line]:
    """Of the decoders that `workload.py` does not write out."""
    found = Counter[tuple[int, ...]]()
    for layer in model.modules():
        if hasattr(layer, "tunedb_heads") and layer.config.model_type not in FAMILIES:
            *counts, size = layer.tunedb_heads
            found[*(max(1, count // served.ranks) for count in counts), size] += 1
    for shape, layers in found.items():
        yield from served.attention(layers, *shape)
