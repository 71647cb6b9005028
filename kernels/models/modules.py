"""The classes that a model's modules are turned into. Each keeps the attributes, and so the state, that it had."""

from torch import Tensor, nn

from ..experts.moe import moe
from ..gemm.gated_linear import gated_linear
from ..gemm.linear import linear
from ..quant.quant_linear import quant_linear
from ..quant.weights import QuantizedWeight
from ..rows.rms_norm import rms_norm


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


class TunedExperts(nn.Module):
    gate_up_proj: Tensor
    down_proj: Tensor
    activation: str

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if top_k_weights.dtype != hidden_states.dtype:  # as under autocast
            top_k_weights = top_k_weights.float()
        return moe(hidden_states, self.gate_up_proj, self.down_proj, top_k_weights, top_k_index, self.activation)
