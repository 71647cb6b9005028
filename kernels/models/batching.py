"""`varlen_attention` behind the continuous batching of `transformers`. Importing this registers it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import PagedAttentionCache

from tunedb import UsageError

from ..attention.varlen_attention import varlen_attention
from . import interface

# Later versions of `transformers` have each layer update the cache. Earlier ones leave that to a "paged|" attention.
LAYERS_UPDATE = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters
NAME = "paged|" * (not LAYERS_UPDATE) + "tunedb_flash"  # by "flash" it knows one that takes lengths in place of a mask


def manager(model: Any, start: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """What `start` gives, with the model on this attention until the manager stops."""
    if model.config._attn_implementation != interface.NAME:
        return start(model, *args, **named)
    model.config._attn_implementation = NAME
    try:
        started = start(model, *args, **named)
    except BaseException:
        model.config._attn_implementation = interface.NAME
        raise
    started._original_attn_impl = interface.NAME
    return started


def attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **named: Any,
) -> tuple[Tensor, None]:
    (batch, _, length, _), tops = q.shape, named.get("cu_seq_lens_q")
    if tops is not None:
        kind = "sliding_attention" if sliding_window else "full_attention"
        longest = (named.get(f"max_length_{side}", named.get(f"max_seqlen_{side}")) for side in "qk")
        lengths: Any = [x[kind] if isinstance(x, dict) else x for x in (named["cu_seq_lens_k"], *longest)]
    elif LAYERS_UPDATE and mask is None and length == k.shape[2]:  # as when the manager looks what the model caches
        lengths = [tops := torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length, length, length]
    else:
        raise UsageError("the model is serving a continuous batch. Stop its manager before calling it in another way")
    if LAYERS_UPDATE:
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in (k, v))
    else:
        k, v = named["cache"].update(k, v, module.layer_idx, named["read_index"], named["write_index"])
    options: Any = 0.0, scaling, True, ((sliding_window or 0) - 1, 0), softcap or 0.0
    out = varlen_attention(q.transpose(1, 2).flatten(0, 1), k, v, tops, *lengths, *options, sinks=s_aux)
    return out.unflatten(0, (batch, length)), None


AttentionInterface.register(NAME, attend)
if LAYERS_UPDATE:
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["flash_attention_2"])
