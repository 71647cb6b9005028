"""The modules that hold packed weights. They have no stock code to fall back on, so they widen their weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunedb import UsageError

from ...adapter import buffers_of, children_of, parameters_of
from ...checkpoints import layers
from ...moe import quant_moe
from ...quant.quant_linear import quant_linear
from ...quant.weights import QuantizedWeight, stacked
from . import calls

ROLES = "gate_proj", "up_proj", "down_proj"  # what a checkpoint usually calls an expert's three layers


class QuantizedLinear(nn.Linear):
    """It is an `nn.Linear` so that libraries will put an adapter on it."""

    weight: QuantizedWeight  # type: ignore[assignment]
    has_added_bias = False  # one that its checkpoint has, and its architecture lacks

    def forward(self, input: Tensor) -> Tensor:
        return self.with_bias(input, parameters_of(self).get("bias"))

    def with_bias(self, input: Tensor, bias: Tensor | None) -> Tensor:
        weight = children_of(self)["weight"]
        if input.size(-1) == weight.shape[1]:
            own = buffers_of(weight)
            x = input.index_select(-1, own["order"]) if "order" in own else input
            y = calls.quant_linear(x, own["data"], own["scales"], bias, None, None, weight.rounds_activations)
            if y is not None:
                return y  # type: ignore[no-any-return]
        if calls.is_plain(input) and (dtype := calls.autocast_dtype(input)):
            return quant_linear(input.to(dtype), weight, None if bias is None else bias.to(dtype))
        if input.dtype is torch.float8_e4m3fn:
            return quant_linear(input, weight, bias)
        return F.linear(input, weight.dequantize(input.dtype), bias)

    def reset_parameters(self) -> None:
        """A packed weight has no random start."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if found := _take(state, prefix, self.weight):
            self.weight = found.to(self.weight.device)
            state |= found.state_dict(prefix=f"{prefix}weight.")
        super()._load_from_state_dict(state, prefix, *rest)


class QuantizedExperts(nn.Module):
    gate_up_proj: QuantizedWeight
    down_proj: QuantizedWeight
    activation: str
    count: int
    roles: tuple[str, ...] = ROLES

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, own = hidden_states, children_of(self)
        first, second = buffers_of(own["gate_up_proj"]), buffers_of(own["down_proj"])
        weights = top_k_weights if top_k_weights.dtype is x.dtype else top_k_weights.float()  # as under autocast
        packed = first["data"], first["scales"], second["data"], second["scales"]
        args = x, *packed, weights, top_k_index, self.activation
        y = calls.quant_moe(*args)
        return quant_moe.by_unpacking(*args) if y is None else y

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        groups = {}
        for name, layers_of_it in self.layer_names(prefix).items():
            like = getattr(self, name)
            groups[name] = {layer: _take(state, f"{layer}.", like, len(layers_of_it)) for layer in layers_of_it}
        found = {layer: weight for group in groups.values() for layer, weight in group.items()}
        if any(found.values()):
            if lacking := [layer for layer, weight in found.items() if not weight]:
                raise UsageError(f"the state lacks the expert {lacking[0]}")
            weights = stacked(*([*filter(None, group.values())] for group in groups.values()))
            for name, weight in zip(groups, weights, strict=True):
                setattr(self, name, weight.to(getattr(self, name).device))
                state |= weight.state_dict(prefix=f"{prefix}{name}.")
        super()._load_from_state_dict(state, prefix, *rest)

    def layer_names(self, prefix: str) -> dict[str, list[str]]:
        return expert_layers(prefix, self.count, self.roles)


def expert_layers(prefix: str, count: int, roles: Sequence[str]) -> dict[str, list[str]]:
    """By each of a mixture's two weights: the layers that a checkpoint has in its place, in the order of its rows."""
    parts = {"gate_up_proj": roles[:2], "down_proj": roles[2:]}
    return {name: [f"{prefix}{e}.{role}" for e in range(count) for role in own] for name, own in parts.items()}


class ScaledActivation(nn.Module):
    """AWQ divides an activation's result by what it has multiplied the next layer's columns by."""

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.scales = nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(x)
        return y / self.scales.to(y.dtype)


def _take(state: dict[str, Any], prefix: str, like: QuantizedWeight, parts: int = 1) -> QuantizedWeight | None:
    """Remove a layer in compressed-tensors' form from the state, and give it."""
    names = [f"weight{ending}" for ending in ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx")]
    if f"{prefix}weight_scale" not in state:
        if any(prefix + name in state for name in ("weight", *layers.SIGNS)):
            raise UsageError(
                f"{prefix[:-1]} is quantised, and takes only its own state or compressed-tensors. "
                "Load any other before quantising, or with tunedb_kernels.from_pretrained"
            )
        return None
    tensors = {name: state.pop(prefix + name) for name in names if prefix + name in state}
    n, k = like.shape[0] // parts, like.shape[1]
    scheme = layers.guessed_scheme(tensors, n, k, like.rounds_activations)
    return layers.read(prefix[:-1], tensors, n, k, scheme)


def become_linear(module: Any, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
    """In place, so that hooks and references to the module still hold."""
    _empty(module)
    module.__class__, (module.out_features, module.in_features) = QuantizedLinear, weight.shape
    module.weight = weight
    module.register_parameter("bias", bias)


def become_experts(module: Any, weights: Iterable[QuantizedWeight], activation: str, count: int) -> None:
    _empty(module)
    module.__class__, module.activation, module.count = QuantizedExperts, activation, count
    module.gate_up_proj, module.down_proj = weights


def _empty(module: nn.Module) -> None:
    for held in (parameters_of(module), buffers_of(module), children_of(module)):
        held.clear()
    for name in ("forward", "weight", "bias", "quantization_scheme", "quantization_status"):
        vars(module).pop(name, None)


def guard_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT merges by changing `base_layer.weight.data`, which here holds codes. So its wrapper gets another `merge`."""
    is_wrapped = name == "base_layer" and child is not None and hasattr(parent, "merge")
    if is_wrapped and any(isinstance(inner, QuantizedWeight) for inner in child.modules()):  # type: ignore[union-attr]
        vars(parent)["merge"] = _refuse_merge


def _refuse_merge(*_: Any, **__: Any) -> None:
    raise UsageError(
        "an adapter cannot be merged into a quantised layer, since rounding would lose most of it. "
        "Keep it as an adapter, or merge it into the plain model and quantise that"
    )


nn.modules.module.register_module_module_registration_hook(guard_adapter)
