"""The modules that hold packed weights. They have no stock code to fall back on, so they widen their weights."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunedb import UsageError

from ..adapter import buffers_of, children_of, parameters_of
from ..checkpoints import layers
from ..moe import quant_moe
from ..quant.quant_linear import quant_linear
from ..quant.weights import QuantizedWeight, stacked
from . import calls

ROLES = "gate_proj", "up_proj", "down_proj"  # what a checkpoint usually calls an expert's three layers


class QuantizedLinear(nn.Linear):
    """It is an `nn.Linear` so that libraries will put an adapter on it."""

    weight: QuantizedWeight  # type: ignore[assignment]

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
        args = (
            x,
            first["data"],
            first["scales"],
            second["data"],
            second["scales"],
            weights,
            top_k_index,
            self.activation,
        )
        y = calls.quant_moe(*args)
        return quant_moe.by_unpacking(*args) if y is None else y

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, roles in (("gate_up_proj", self.roles[:2]), ("down_proj", self.roles[2:])):
            prefixes = [f"{prefix}{expert}.{role}." for expert in range(self.count) for role in roles]
            parts = [_take(state, each, weight := getattr(self, name), len(prefixes)) for each in prefixes]
            if any(parts):
                if lacking := [each for each, part in zip(prefixes, parts, strict=True) if not part]:
                    raise UsageError(f"the state lacks the expert {lacking[0][:-1]}")
                setattr(self, name, found := stacked([*filter(None, parts)]).to(weight.device))
                state |= found.state_dict(prefix=f"{prefix}{name}.")
        super()._load_from_state_dict(state, prefix, *rest)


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
    scheme = layers.guessed_scheme(tensors, n, k)._replace(rounds_activations=like.rounds_activations)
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
