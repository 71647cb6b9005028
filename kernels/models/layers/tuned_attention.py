"""The tuned attention ops behind `transformers`' attention interface. Importing this registers them.

They stand for its "sdpa". The masks are SDPA's too, so a hook or a layer that reads one sees what it always did.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import AttentionInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, AttentionMaskInterface, causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tunedb import UsageError

from ...adapter import version_of
from ...attention import attention
from . import calls
from .dry_run import Call
from .proof import Unproven, is_stock, random, require_alike, stand_in

NAME = "tunedb"
BATCHED = "read_index"  # an argument that only the calls of a continuous batch have

# What layers pass on that says nothing to SDPA. A call with anything else that is set goes to the stock code.
_IDLE = {"position_ids", "cache_position", "use_cache", "sliding_window", "num_items_in_batch", "return_dict"}
_IDLE |= {"output_hidden_states", "output_router_logits", "logits_to_keep"}


def tuned_configs(model: torch.nn.Module) -> list[Any]:
    configs = {id(module.config): module.config for module in model.modules() if "config" in vars(module)}
    return [config for config in configs.values() if getattr(config, "_attn_implementation", None) == NAME]


def prove(layer: Any) -> None:
    if (way := layer.config._attn_implementation) not in ("sdpa", NAME):
        raise Unproven(f"its implementation is {way!r}, and the tuned ops stand only for 'sdpa'")
    if not is_stock(stock := ALL_ATTENTION_FUNCTIONS["sdpa"]) or not is_stock(ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]):
        raise Unproven("something else is registered as 'sdpa'")
    q, k, v = (random(2, heads, 5, 8, seed=seed) for seed, heads in enumerate((4, 2, 2)))
    theirs = partial(stock, stand_in(layer, num_key_value_groups=2), q, k, v, None, scaling=0.3, is_causal=True)
    ours = partial(attention.op.reference, q, k, v, None, True, 0.3)
    require_alike("attention", lambda: theirs()[0], lambda: ours().transpose(1, 2))


@torch.autocast("cpu", enabled=False)  # as in the dry run that made the call
def objection(call: Call) -> str | None:
    """Why `attend` hands a call on to the stock code."""
    q, k, v, mask, others = call
    if unknown := _unknown(others):
        return f"it passes {', '.join(unknown)}, which the tuned ops do not stand for"
    if not calls.takes_attention(q, k, v, None):
        return f"attention takes no heads with keys of {k.shape[-1]} and values of {v.shape[-1]}, in {q.dtype}"
    if not calls.takes_attention(q, k, v, mask):
        return f"attention does not take its mask, which is in {mask.dtype}"
    return None


def _unknown(others: dict[str, Any]) -> list[str]:
    return [name for name, x in others.items() if name not in _IDLE and x is not None and x is not False]


def make_mask(**named: Any) -> Tensor | None:
    """SDPA's mask, which carries what the tuned ops can read in its place. It is made once for all the layers.

    `tunedb_starts` and `tunedb_ends` are for one query: where the keys that each sequence sees begin and end.
    `tunedb_prompt` is the mask up to a prompt's last key, where a static cache has more.
    """
    # A windowed layer of a graph's cache counts from a later token, so its place carries its padding.
    padding = named["attention_mask"] = getattr(named.get("q_offset"), "tunedb_padding", named.get("attention_mask"))
    is_causal = named.get("mask_function") is causal_mask_function
    mask: Any
    is_whole_prompt = padding is None and named.get("allow_is_causal_skip") and named["q_length"] == named["kv_length"]
    if is_whole_prompt and (is_causal or named["kv_length"] < (named.get("local_size") or 0)):
        return None  # which the stock function does not dare to say while it is traced or captured
    if is_causal and (mask := _mask_of_a_step(padding, named)) is not None:
        return mask
    mask = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](**named)
    if mask is None or mask.dtype != torch.bool or not (mask.is_cuda or mask.is_cpu) or mask.shape[1] != 1:
        return mask  # type: ignore[no-any-return]
    if not is_compiling():
        if mask.is_inference():  # which would not count the writes to it
            with torch.inference_mode(False):
                mask = mask.clone()
        mask.tunedb_version = version_of(mask)
    length, keys = mask.shape[2:]
    may_wait = not is_compiling() and not (mask.is_cuda and torch.cuda.is_current_stream_capturing())
    if length == 1:
        seen = mask[:, 0, 0]
        starts = seen.byte().argmax(1)
        ends = starts + seen.sum(1)
        # A pattern that the model's caller adds to a window makes `transformers` use vmap.
        is_one_stretch = is_causal or (named.get("local_size") and not named.get("use_vmap"))
        unbroken = is_one_stretch and (padding is None or hasattr(padding, "tunedb_is_left_padded"))
        if unbroken or (may_wait and torch.equal(_between(starts, ends, keys), seen)):
            mask.tunedb_starts, mask.tunedb_ends = starts.int(), ends.int()
    elif keys > length and may_wait and not mask[..., length:].any():
        mask.tunedb_prompt = mask[..., :length].contiguous()
    return mask  # type: ignore[no-any-return]


def _mask_of_a_step(padding: Tensor | None, named: dict[str, Any]) -> Tensor | None:
    """The causal mask of a graph's cache, in two launches where the general way takes twenty."""
    seen = getattr(named.get("q_offset"), "tunedb_seen", None)
    if seen is None or not (padding is None or hasattr(padding, "tunedb_is_left_padded")):
        return None
    shape = named["batch_size"], 1, named["q_length"], named["kv_length"]
    if shape != (len(seen.ends), 1, 1, len(seen.slots)) or named.get("kv_offset") != 0:
        return None
    if padding is None and len(seen.starts) > 1:  # the model has dropped the cache's padding
        return None
    with torch.inference_mode(False):  # so that it counts the writes to it
        mask: Any = seen.slots <= named["q_offset"]
        mask = (mask if padding is None else mask & padding).view(shape)
    mask.tunedb_starts, mask.tunedb_ends, mask.tunedb_version = seen.starts, seen.ends, version_of(mask)
    return mask  # type: ignore[no-any-return]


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
    mask, out = attention_mask, None
    if mask is not None and mask.shape[-1] == 1 and key.shape[2] > 1:  # on which one of SDPA's kernels faults
        mask = mask.expand(*mask.shape[:-1], key.shape[2]).contiguous()
    if not dropout and (others.keys() <= _IDLE or not _unknown(others)):
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        out = _tuned(query, key, value, mask, causal, scaling)
        if (
            out is None
            and all(calls.is_plain(x) for x in (query, key, value))
            and (dtype := calls.autocast_dtype(query))
        ):
            out = _tuned(query.to(dtype), key.to(dtype), value.to(dtype), mask, causal, scaling)
    if out is not None:
        return out, None
    if BATCHED in others:  # which has no masks, since the manager did not take this attention for SDPA
        raise UsageError("accelerate the whole model, and get its manager from its own init_continuous_batching()")
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]
    return stock(module, query, key, value, mask, dropout, scaling, is_causal, **others)  # type: ignore[no-any-return]


def _tuned(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Any:
    """The result is contiguous by tokens, as the stock one is, since some layers take a `view` of it."""
    length, starts, ends, prompt = q.shape[2], None, None, None
    if mask is not None and _is_as_made(mask) and mask.shape == (q.shape[0], 1, length, k.shape[2]):
        starts, ends = getattr(mask, "tunedb_starts", None), getattr(mask, "tunedb_ends", None)
        prompt = getattr(mask, "tunedb_prompt", None)
    if length == 1 and (mask is None or ends is not None):
        out = calls.decode_attention(q, k, v, ends, None, starts, scale)
        return None if out is None else out.transpose(1, 2)
    causal = bool(causal) and mask is None
    if (causal or prompt is not None) and k.shape[2] > length:
        k, v, mask = k[:, :, :length], v[:, :, :length], prompt
    out = calls.attention(q, k, v, mask, causal, scale, True, False)
    return None if out is None else out.transpose(1, 2).contiguous()


def _is_as_made(mask: Tensor) -> bool:
    """What a mask carries counts only until something writes to it. A compiled graph cannot tell."""
    return is_compiling() or (hasattr(mask, "tunedb_version") and mask.tunedb_version == version_of(mask))


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
