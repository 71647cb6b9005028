"""Attention and decoder layers with fewer small kernels. They subclass the model's own, which it finds by class."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..attend.rotary import op as rotary
from ..rows.rms_norm import rms_norm
from .interface import NAME
from .modules import TunedRMSNorm


class _Fused(nn.Module):
    def __reduce__(self: Any) -> tuple[Any, ...]:
        """The class is made at run time, so a pickle names its two bases."""
        return _blank, type(self).__bases__, self.__getstate__()


@cache
def _subclass(fused: type, stock: type) -> Any:
    return type(stock.__name__, (fused, stock), {})


def fuse(module: Any, fused: type) -> None:
    module.__class__ = _subclass(fused, module.__class__)


def _blank(fused: type, stock: type) -> object:
    return object.__new__(_subclass(fused, stock))


class FusedAttention(_Fused):
    """With the rotary embedding as one op. That has no backward, so training takes the model's own way."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **others: Any,
    ) -> Any:
        if self.training or torch.is_grad_enabled() or self.config._attn_implementation != NAME:
            return super().forward(hidden_states, position_embeddings, attention_mask, past_key_values, **others)
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(hidden_states).unflatten(-1, (-1, self.head_dim)) for project in projections)
        if hasattr(self, "q_norm"):
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (x.transpose(1, 2) for x in (*rotary(q, k, *position_embeddings), v))
        if past_key_values is not None:
            k, v = past_key_values.update(k, v, self.layer_idx)
        out, weights = ALL_ATTENTION_FUNCTIONS[NAME](self, q, k, v, attention_mask, scaling=self.scaling, **others)
        return self.o_proj(out.flatten(2)), weights


class FusedLayer(_Fused):
    """With the first residual sum inside the norm that follows it."""

    def forward(self: Any, hidden_states: Tensor, *rest: Any, **others: Any) -> Any:
        norm = self.post_attention_layernorm
        # The families order their other parameters differently. Under autocast, the two terms differ in type.
        if rest or type(norm) is not TunedRMSNorm or torch.is_autocast_enabled(hidden_states.device.type):
            return super().forward(hidden_states, *rest, **others)
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **others)
        normal, total = rms_norm(attended, norm.weight, norm.variance_epsilon, residual=hidden_states)
        return total + self.mlp(normal)
