"""The classes that a model's modules are turned into. Each keeps the attributes, and so the state, that it had."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..experts.moe import moe
from ..gemm.gated_linear import gated_linear
from ..gemm.linear import linear
from ..quant.quant_linear import quant_linear
from ..quant.weights import QuantizedWeight
from ..rows.rms_norm import rms_norm


class Overlay(nn.Module):
    """A class that goes on top of a module's stock one, whose `forward` stays within reach of `super()`."""

    @classmethod
    def cover(cls: Any, module: Any) -> None:
        module.__class__ = _subclass(cls, module.__class__)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        """The class is made at run time, so a pickle names its two bases."""
        return _blank, type(self).__bases__, self.__getstate__()


@cache
def _subclass(overlay: Any, stock: Any) -> Any:
    """`transformers` finds a model's layers by their class, and by its name."""
    return type(stock.__name__, (overlay, stock), {})


def _blank(overlay: Any, stock: Any) -> object:
    return object.__new__(_subclass(overlay, stock))


class TunedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class QuantizedLinear(nn.Module):
    weight: QuantizedWeight
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return quant_linear(input, self.weight, self.bias)


class TunedRMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)


class TunedMLP(nn.Module):
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    act_fn: nn.Module
    activation: str

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if type(gate) is TunedLinear and type(up) is TunedLinear:  # an adapter may have wrapped them since
            hidden = gated_linear(x, gate.weight, up.weight, self.activation)
        else:
            hidden = self.act_fn(gate(x)) * up(x)
        return self.down_proj(hidden)  # type: ignore[no-any-return]


class TunedExperts(Overlay):
    gate_up_proj: Tensor
    down_proj: Tensor
    activation: str

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_weights, self.gate_up_proj, self.down_proj
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):  # `moe` has no backward
            return super().forward(hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
        if top_k_weights.dtype != hidden_states.dtype:  # as under autocast
            top_k_weights = top_k_weights.float()
        return moe(hidden_states, self.gate_up_proj, self.down_proj, top_k_weights, top_k_index, self.activation)
