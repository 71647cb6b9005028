"""The tuned attention ops behind `transformers`' attention interface. Importing this registers them."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, causal_mask_function, sdpa_mask

from ..attend.attention import attention
from ..attend.decode_attention import decode_attention

NAME = "tunedb"


def make_mask(**named: Any) -> Tensor | None:
    """SDPA's mask, less what the tuned ops need not read. It is made once for all the layers.

    A prompt's mask ends at its last key, and not at a static cache's end. For one query it becomes each sequence's
    start and length, in an int32 tensor of [2, 1, 1, B], padded so that both halves are aligned.
    """
    unbroken = named.get("attention_mask") is None and named.get("mask_function") is causal_mask_function
    if unbroken and named.get("allow_is_causal_skip") and named["q_length"] == named["kv_length"]:
        return None  # which `sdpa_mask` does not dare to say while it is traced or captured
    if (mask := sdpa_mask(**named)) is None:
        return None
    batch, _, length, keys = mask.shape
    may_wait = not torch.compiler.is_compiling() and not (mask.is_cuda and torch.cuda.is_current_stream_capturing())
    if length > 1:
        return mask[..., :length].contiguous() if keys > length and may_wait and not mask[..., length:].any() else mask  # type: ignore[no-any-return]
    seen = mask[:, 0, 0]
    starts = seen.byte().argmax(1)
    ends = starts + seen.sum(1)
    if not unbroken and not (may_wait and torch.equal(_between(starts, ends, keys), seen)):
        return mask  # type: ignore[no-any-return]
    return torch.nn.functional.pad(torch.stack([starts, ends]).int(), (0, -batch % 4))[:, None, None]


def _between(starts: Tensor, ends: Tensor, keys: int) -> Tensor:
    places = torch.arange(keys, device=starts.device)
    return (places >= starts[:, None]) & (places < ends[:, None])


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    mask, starts, ends, (batch, _, length, _) = attention_mask, None, None, query.shape
    if mask is not None and mask.dtype == torch.int32 and mask.shape[:3] == (2, 1, 1):
        starts, ends = mask[:, 0, 0, :batch]
        mask = None
    causal = mask is None and length > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if (keys := length if causal else key.shape[2] if mask is None else mask.shape[3]) < key.shape[2]:
        key, value = key[:, :, :keys], value[:, :, :keys]

    if dropout or query.requires_grad or key.requires_grad or value.requires_grad:  # ours have no backward
        if starts is not None and ends is not None:
            mask = _between(starts, ends, keys)[:, None, None]
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, is_causal, **others)  # type: ignore[no-any-return]
    if length == 1 and mask is None:
        out = decode_attention(query, key, value, ends, starts=starts, scale=scaling)
    else:
        out = attention(query, key, value, mask, is_causal=causal, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
