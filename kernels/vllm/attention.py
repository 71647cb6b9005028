"""Attention in the graphs that decode. A step with a prompt has a new shape every time, and stays FlashAttention's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.fa_utils import is_flash_attn_varlen_func_available

from ..attention.call import HEAD_SIZES
from ..attention.varlen_attention import FEW, op, window_trait
from ..tensors import DTYPES, HALVES
from . import races
from .hooks import Hook
from .server import Part, Server, doublings

KIND = "attention"
SHORT, LONG = 1024, 16384  # keys of the longest sequence, for a large batch and for a batch of one
_READ = "q", "k", "v", "out", "cu_seqlens_q", "seqused_k", "block_table", "max_seqlen_q", "max_seqlen_k"
_OPTIONS = "softmax_scale", "causal", "window_size", "softcap", "s_aux"
_IDLE = "scheduler_metadata", "num_splits", "fa_version", "q_descale", "k_descale", "v_descale"  # in 16 bits

is_wanted = False  # by the engine that was loaded last, which is the one that captures
# The sequences and tokens of the graphs that hold our attention, and of those in which FlashAttention reads a schedule.
_captured_ours: set[tuple[int, int]] = set()
_captured_scheduled: set[tuple[int, int]] = set()


def planned_keys(batch: int, context: int) -> int:
    """A graph serves every length. It is planned for one at which the batch fills the GPU, as any longer one does."""
    return min(context, max(SHORT, LONG // (1 << (batch - 1).bit_length())))


def _wins(shape: Mapping[str, Any]) -> bool:
    return all(races.wins(op.name, {**shape, "S": keys}) for keys in (min(SHORT, shape["S"]), shape["S"]))


def _attend(stock: Callable[..., Any], *args: Any, **named: Any) -> Any:
    if not torch.cuda.is_current_stream_capturing():
        return stock(*args, **named)
    call = _call(named) if is_wanted and not args and _is_understood(named) else None
    if call and _wins(op.describe(*call)):
        op.into(named["out"], *call)
        _captured_ours.add((len(named["seqused_k"]), len(named["q"])))
        return named["out"]
    if named.get("scheduler_metadata") is not None:
        _captured_scheduled.add((len(named["cu_seqlens_q"]) - 1, len(named["q"])))
    return stock(*args, **named)


def _call(named: dict[str, Any]) -> tuple[Any, ...]:
    q, k, v, _, tops, lengths, table, longest, context = (named[name] for name in _READ)
    left, _ = named["window_size"] or (-1, -1)
    where = tops, None, lengths, table, None, longest, planned_keys(len(lengths), context)
    return q, k, v, *where, named["softmax_scale"], left, 0, float(named["softcap"]), named["s_aux"], None, None


def _build(
    stock: Callable[..., Any], builder: Any, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
) -> Any:
    """Before each step vLLM makes FlashAttention's schedule, in three launches. A graph that is all ours reads none."""
    size = common_attn_metadata.num_reqs, common_attn_metadata.num_actual_tokens
    is_unread = size in _captured_ours and size not in _captured_scheduled and common_attn_metadata.max_query_len <= FEW
    return stock(builder, common_prefix_len, common_attn_metadata, fast_build or is_unread)


def _is_understood(named: dict[str, Any]) -> bool:
    if any(named.get(name) is None for name in _READ) or not named.keys() >= {*_OPTIONS}:
        return False
    if any(named[name] is not None for name in named.keys() - {*_READ, *_OPTIONS, *_IDLE}):
        return False
    q, k, v = named["q"], named["k"], named["v"]
    is_plain = DTYPES.get(q.dtype) in HALVES and q.dtype == k.dtype == v.dtype == named["out"].dtype
    fits = k.shape == v.shape and q.shape[2] in HEAD_SIZES and named["max_seqlen_q"] <= FEW
    return bool(is_plain and fits and named["causal"] is True)


def parts(modules: Iterable[nn.Module], server: Server) -> Iterator[Part]:
    for layer in modules:
        if not isinstance(layer, Attention):
            continue
        if reason := _reason_to_leave(layer, server):
            yield Part(KIND, reason)
            continue
        shapes = [*_shapes(layer, server)]
        won = [shape for shape in shapes if _wins(shape)]
        reason = None if won else races.reason_to_leave(op.name, shapes) or races.SLOWER
        yield Part(KIND, reason, op.name, shapes[0], races.RIVAL, layer, server.rows, more=shapes[1:])


def _shapes(layer: Any, server: Server) -> Iterator[dict[str, Any]]:
    heads = {"Hq": layer.num_heads, "Hkv": layer.num_kv_heads, "D": layer.head_size, "dtype": server.dtype}
    options: dict[str, Any] = {
        "mask": "window" if layer.sliding_window else "causal",
        "softcap": bool(layer.impl.logits_soft_cap),
    }
    options |= {"window": window_trait(layer.sliding_window or 0), "sinks": layer.impl.sinks is not None}
    for batch in doublings(max(1, min(server.sequences, server.rows // server.queries))):
        for keys in {min(SHORT, server.context), planned_keys(batch, server.context)}:
            yield {"B": batch, "L": server.queries, "S": keys, "page": server.page, **heads, **options}


def _reason_to_leave(layer: Any, server: Server) -> str | None:
    if type(layer.impl).__name__ != "FlashAttentionImpl":
        return "its back end is not FlashAttention"
    if not server.has_graphs_for_decoding:
        return "decoding has no CUDA graphs of its own"
    if server.queries > FEW:
        return f"a sequence decodes over {FEW} tokens at once"
    if layer.impl.alibi_slopes is not None:
        return "it has ALiBi"
    return reason_to_leave_cache(layer, server)


def reason_to_leave_cache(layer: Any, server: Server) -> str | None:
    """Unless it is a decoder's, whole on this GPU, and in the model's own dtype."""
    if layer.attn_type != "decoder":
        return "it is not a decoder's"
    if layer.kv_cache_dtype not in ("auto", server.dtype):
        return f"its cache is in {layer.kv_cache_dtype}"
    if layer.head_size not in HEAD_SIZES or layer.head_size_v != layer.head_size:
        return "its head size is not ours"
    if layer.impl.total_cp_world_size > 1:
        return "its keys are spread over GPUs"
    return None


_FLASH = "vllm.v1.attention.backends.flash_attn"
_HOOKS = [
    Hook(_FLASH, "flash_attn_varlen_func", None, _attend),
    Hook(
        f"{_FLASH}:FlashAttentionMetadataBuilder",
        "build",
        "self, common_prefix_len, common_attn_metadata, fast_build",
        _build,
    ),
]
HOOKS = _HOOKS if is_flash_attn_varlen_func_available() else []
