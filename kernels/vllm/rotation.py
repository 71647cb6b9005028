"""All that lies between a layer's first product and its attention, in one launch: norms, rotation and the cache."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ir
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context, unified_kv_cache_update
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from ..attention import rotary_paged
from . import markers, races
from .attention import reason_to_leave_cache
from .hooks import Hook
from .server import Part, Server, up_to

KIND = "rotary embedding"
_BACKENDS = "FlashAttentionImpl", "TritonAttentionImpl"  # whose caches are laid out as ours, and which read only those

_fused = rotary_paged.op.where(rotary_paged.fits)


def rotate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    angles: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    layer_name: LayerNameType,
) -> Tensor:
    """Gives the queries by head. There is no cache yet while vLLM measures its memory."""
    _, _, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    by_head = len(q), -1, angles.shape[1]
    if (
        slots is not None
        and (done := _fused(q, k, v, positions, angles, cache, slots, q_weight, k_weight, eps)) is not None
    ):
        return done.view(by_head)  # type: ignore[no-any-return]
    q, k = q.reshape(by_head), k.reshape(by_head)
    if q_weight is not None:
        q, k = ir.ops.rms_norm(q, q_weight.data, eps), ir.ops.rms_norm(k, k_weight.data, eps)  # type: ignore[union-attr]
    queries, keys = markers.rotary(positions, q, k, angles)
    unified_kv_cache_update(keys, v.view(by_head), layer_name)
    return queries  # type: ignore[no-any-return]


def _fake(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, angles: Tensor, *_: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1] // angles.shape[1], angles.shape[1]))


direct_register_custom_op("rotate", rotate, fake_impl=_fake, target_lib=markers.LIBRARY)
ROTATE = torch.ops.tunedb_vllm.rotate.default


def is_wanted(layers: Iterable[Any]) -> bool:
    """The graph does not say which layer a node is, so they are ours all together."""
    return all(getattr(layer.impl, "tunedb_rows", 0) for layer in layers if isinstance(layer, Attention))


def parts(modules: Sequence[nn.Module], server: Server) -> Iterator[Part]:
    if not any(isinstance(module, RotaryEmbeddingBase) for module in modules):
        return
    pairs = [(parent, layer) for parent in modules for layer in parent.children() if isinstance(layer, Attention)]
    reasons = (_reason_to_leave(layer, server) for _, layer in pairs)
    reason = next(filter(None, reasons), None)
    if not reason and not any(_is_known(child) for parent, _ in pairs for child in parent.children()):
        reason = "it is of another kind"
    for parent, layer in pairs:
        yield Part(KIND, reason) if reason else _part(parent, layer, server)


def _part(parent: nn.Module, layer: Any, server: Server) -> Part:
    norms = [child for child in parent.children() if type(child) is RMSNorm and child.hidden_size == layer.head_size]
    heads = {"Hq": layer.num_heads, "Hkv": layer.num_kv_heads, "D": layer.head_size}
    shape = {"M": up_to(server.tokens), **heads, "dtype": server.dtype, "norm": len(norms) == 2}
    race = races.race(rotary_paged.op.name, shape | {"M": 1})
    reason = races.SLOWER if race and not race.is_won else None  # untimed, it is still one launch in place of two
    return Part(KIND, reason, rotary_paged.op.name, shape, races.RIVAL, layer.impl, server.tokens)


def _is_known(module: Any) -> bool:
    if not isinstance(module, RotaryEmbedding) or type(module).forward_native is not RotaryEmbedding.forward_native:
        return False
    return bool(module.is_neox_style and module.rotary_dim == module.head_size and not module.enabled())


def _reason_to_leave(layer: Any, server: Server) -> str | None:
    if not server.is_compiled:
        return "it is not compiled"
    if type(layer.impl).__name__ not in _BACKENDS:
        return f"the cache of {type(layer.impl).__name__} is not known"
    return reason_to_leave_cache(layer, server)


_ATTENTION = "vllm.model_executor.layers.attention.attention"
HOOKS = [
    Hook(_ATTENTION, "get_attention_context", "layer_name"),
    Hook(_ATTENTION, "unified_kv_cache_update", "key, value, layer_name"),
]
