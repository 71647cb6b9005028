"""Nodes that mark what may become ours in the graph that vLLM traces. One that stays becomes vLLM's own code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ..moe.experts import gate
from .hooks import Hook
from .server import rows_of

LIBRARY = torch.library.Library("tunedb_vllm", "FRAGMENT")


def _marker(function: Callable[..., Any]) -> Any:
    LIBRARY.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
    LIBRARY.impl(function.__name__, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.tunedb_vllm, function.__name__).default


@_marker
def product(
    y: Tensor, x: Tensor, data: Tensor, scales: Tensor | None, bias: Tensor | None, round_x: bool, rows: int
) -> Tensor:
    """y is the product of x and that weight, which is ours up to so many rows."""
    return y.clone()


@_marker
def activation(both: Tensor, name: str) -> Tensor:
    return gate(both, name)


@_marker
def rotary(positions: Tensor, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    size = angles.shape[1]
    return RotaryEmbedding.forward_static(positions, q, k, size, size, angles, True)  # type: ignore[no-any-return]


def _silu(stock: Callable[..., Tensor], x: Tensor) -> Any:
    return activation(x, "silu") if is_dynamo_compiling() else stock(x)


def _gelu(stock: Callable[..., Tensor], module: Any, x: Tensor) -> Any:
    return activation(x, gelu_name(module)) if is_dynamo_compiling() and rows_of(module) else stock(module, x)


def gelu_name(module: Any) -> str:
    return "gelu_tanh" if module.approximate == "tanh" else "gelu"


def _rotary(
    stock: Callable[..., Any],
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    rotary_dim: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> Any:
    if (
        is_dynamo_compiling()
        and key is not None
        and is_neox_style
        and head_size == rotary_dim == cos_sin_cache.shape[1]
    ):
        return rotary(positions, query, key, cos_sin_cache)
    return stock(positions, query, key, head_size, rotary_dim, cos_sin_cache, is_neox_style)


_LAYERS = "vllm.model_executor.layers"
HOOKS = [
    Hook(f"{_LAYERS}.activation:SiluAndMul", "forward_native", "x", _silu),
    Hook(f"{_LAYERS}.activation:GeluAndMul", "forward_native", "self, x", _gelu),
    Hook(
        f"{_LAYERS}.rotary_embedding:RotaryEmbedding",
        "forward_static",
        "positions, query, key, head_size, rotary_dim, cos_sin_cache, is_neox_style",
        _rotary,
    ),
]
