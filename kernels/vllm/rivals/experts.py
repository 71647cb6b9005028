"""vLLM's Triton experts, with the config that it would choose."""

from typing import Any

from torch import Tensor

from tunedb import Config, Plan

from ...moe import moe
from ..gated_product import GATES
from .common import rival, vllm

_MOE = "model_executor.layers.fused_moe"


def _in_int32(ids: Tensor) -> Tensor:
    """As its router gives them."""
    return ids.int()


def _experts(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str) -> Any:
    kind = vllm(f"{_MOE}.activation").MoEActivation(activation)
    return vllm(f"{_MOE}.fused_moe").fused_experts(x, w1, w2, weights, ids, kind)


@rival(moe.op, lambda problem, _: problem["activation"] in GATES)
def _mixture(plan: Plan, config: Config, x: Tensor, w1: Tensor, w2: Tensor, *rest: Any) -> Tensor:
    weights, ids, activation = rest
    return plan.call(_experts, x, w1, w2, weights, plan.once(_in_int32, ids), activation)
