"""FlashAttention as vLLM builds it, with its schedule made beforehand."""

from typing import Any

from torch import Tensor

from tunedb import Config, Plan, Problem, Target

from ...attention import varlen_attention
from .common import pair, rival, vllm

SPLITS = 32  # the most that vLLM lets it make in a graph


def _scheduled(q: Tensor, k: Tensor, tops: Tensor, offsets: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """All of its arguments by name."""
    version, lengths = vllm("v1.attention.backends.fa_utils").get_flash_attn_version(), offsets.diff()
    named = options | {"cu_seqlens_q": tops, "seqused_k": lengths, "fa_version": version, "causal": True}
    if version != 3:
        return named
    schedule = vllm("vllm_flash_attn").get_scheduler_metadata(
        batch_size=len(lengths),
        max_seqlen_q=options["max_seqlen_q"],
        max_seqlen_k=options["max_seqlen_k"],
        num_heads_q=q.shape[1],
        num_heads_kv=k.shape[2],
        headdim=q.shape[2],
        cache_seqlens=lengths,
        qkv_dtype=q.dtype,
        cu_seqlens_q=tops,
        page_size=k.shape[1],
        causal=True,
        window_size=options["window_size"],
        has_softcap=options["softcap"] > 0,
        num_splits=SPLITS,
    )
    return named | {"scheduler_metadata": schedule, "num_splits": SPLITS}


def _attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor, named: dict[str, Any]) -> Any:
    return vllm("vllm_flash_attn").flash_attn_varlen_func(q, k, v, block_table=table, return_softmax_lse=True, **named)


def _decodes_from_pages(problem: Problem, target: Target) -> bool:
    is_paged = problem["page"] and problem["page"] % 16 == 0 and not problem["fp8_cache"]
    return bool(is_paged and problem["mask"] and problem["L"] <= varlen_attention.FEW)


@rival(varlen_attention.op, _decodes_from_pages)
def _flash(plan: Plan, config: Config, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    tops, offsets, _, table, _, longest, keys, scale, left, right, softcap, sinks, *_ = rest
    options = {"max_seqlen_q": longest, "max_seqlen_k": keys, "softmax_scale": scale, "softcap": softcap}
    options |= {"window_size": (left, right) if left >= 0 else (-1, -1), "s_aux": sinks}
    return pair(plan, plan.call(_attend, q, k, v, table, plan.once(_scheduled, q, k, tops, offsets, options)))
