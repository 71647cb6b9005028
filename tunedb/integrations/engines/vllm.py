"""vLLM's kernels, as the ops `vllm_moe_kernel` and `vllm_block_fp8_kernel`."""

import os
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tunedb import Config, Plan, Problem, Target

from . import block_fp8, moe, scaling, shipped
from .excerpt import QUIET, Excerpt, capability_of, folder_of
from .recording import Recording

_LAYERS = folder_of("vllm") / "model_executor/layers"
_MOE = Excerpt(
    _LAYERS / "fused_moe/fused_moe.py",
    "invoke_fused_moe_triton_kernel",
    "_prepare_expert_assignment",
    "get_moe_configs",
    "get_default_config",
)
_SWAP = Excerpt(_LAYERS / "fused_moe/utils.py", *["enable_swap_ab"] * ("enable_swap_ab" in _MOE.text))
_PRODUCT = "w8a8_triton_block_scaled_mm"
_FP8 = Excerpt(_LAYERS / "quantization/utils/fp8_utils.py", _PRODUCT)


def _surroundings(target: Target) -> dict[str, Any]:
    """What the excerpts take from the rest of vLLM, on this GPU and with its default settings."""
    capability = capability_of(target)
    platform = SimpleNamespace(
        get_device_name=lambda: shipped.device_name(target),
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        is_integrated_gpu=lambda index: False,
        is_device_capability=lambda other: other == capability,
        is_device_capability_family=lambda other: other // 10 == capability // 10,
    )
    folder = os.environ.get("VLLM_TUNED_CONFIG_FOLDER")
    return {
        "current_platform": platform,
        "enable_swap_ab": _SWAP.bound(current_platform=platform).get("enable_swap_ab"),
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=folder),
        "get_device_name_as_file_name": lambda: shipped.device_name(target),
        "resolve_moe_use_td": lambda: False,
    } | dict.fromkeys(["logger", "set_triton_allocator", "warn_if_moe_use_td_ineffective"], QUIET)


class _Moe(moe.Engine):
    source, files = _MOE.text + _SWAP.text, _MOE.path.with_name("configs")

    def own_config(self, problem: Problem, target: Target) -> Config:
        names, block = _MOE.bound(**_surroundings(target)), scaling.block_of(problem["scales"])
        dtype = None if problem["scales"] is None else "fp8_w8a8"
        if configs := names["get_moe_configs"](problem["E"], problem["N"], dtype, *(block or (0, 0))):
            return shipped.nearest(configs, problem["M"])
        config: Config = names["get_default_config"](*(problem[size] for size in (*"MENK", "top_k")), dtype, block)
        return config

    def product(self, recording: Recording, plan: Plan, routing: moe.Routing, arguments: dict[str, Any]) -> None:
        def aligned(ids: Tensor, height: int, experts: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
            length = min(ids.numel() + experts * (height - 1), ids.numel() * height)
            return routing.pairs[:length], routing.experts, routing.length

        problem, names = (
            plan.problem,
            _MOE.bound(recording.wrap, **_surroundings(plan.target), moe_align_block_size=aligned),
        )
        pairs, experts, length = names["_prepare_expert_assignment"](
            routing.topk_ids, arguments["config"], problem["M"], problem["top_k"], problem["E"], None
        )
        length = routing.unsorted_length if pairs is None else length
        names["invoke_fused_moe_triton_kernel"](
            **arguments, sorted_token_ids=pairs, expert_ids=experts, num_tokens_post_padded=length
        )


moe.declare("vllm_moe_kernel", _Moe())
block_fp8.declare("vllm_block_fp8_kernel", _FP8, _PRODUCT, _surroundings)
