"""vLLM's top-k and top-p: its Triton kernel, or for a few rows a sort."""

from torch import Tensor

from tunedb import Config, Plan

from ...rows import top_k_top_p
from ...tensors import DTYPES
from .common import rival, vllm


def _mask(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    vllm("v1.sample.ops.topk_topp_sampler").apply_top_k_top_p(logits, k, p)


@rival(top_k_top_p.op, lambda *_: True, dtypes=[*DTYPES.values()])
def _masked(plan: Plan, config: Config, logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    plan.call(_mask, logits, k, p)
