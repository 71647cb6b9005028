"""SGLang's kernels, as the ops `sglang_moe_kernel` and `sglang_block_fp8_kernel`."""

from types import SimpleNamespace
from typing import Any

from tunedb import Config, Plan, Problem, Target, UsageError

from . import block_fp8, moe, scaling, shipped
from .excerpt import QUIET, Excerpt, capability_of, folder_of
from .recording import Recording

_ROOT = folder_of("sglang")
_MOE = Excerpt(_ROOT / "kernels/ops/moe/fused_moe_triton_kernels.py", "invoke_fused_moe_kernel")
_CHOICE = Excerpt(
    _ROOT / "srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py", "get_moe_configs", "get_default_config"
)
_PRODUCT = "w8a8_block_fp8_matmul_triton"
_FP8 = Excerpt(_ROOT / "kernels/ops/gemm/fp8_kernel.py", _PRODUCT)

# For few rows on Hopper, it has a second kernel that can swap the operands and split the sum.
_HOPPER = [
    shipped.plain(config | {"SWAP_AB": swap, "SPLIT_K": splits})
    for config in block_fp8.CONFIGS
    if config["GROUP_SIZE_M"] == 1 and config["num_warps"] == 4 and config["num_stages"] in (3, 4)
    for swap in [config["BLOCK_SIZE_M"] < 64 <= config["BLOCK_SIZE_N"]]
    for splits in (1, 2, 4, 8, 16)
    if swap or splits > 1
]


def _surroundings(target: Target) -> dict[str, Any]:
    """What the excerpts take from the rest of SGLang, on this GPU and with its default settings."""
    capability = capability_of(target)
    settings = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
    return {
        "_is_cuda": True,
        **dict.fromkeys(["_is_hip", "_is_xpu", "_is_gfx1250", "_use_aiter"], False),
        **dict.fromkeys(["logger", "log_info_on_rank0"], QUIET),
        "_get_cuda_shared_memory_per_block_optin": lambda: target.shared_memory,
        "get_context": lambda: SimpleNamespace(is_config_namespace_published=lambda name: False),
        "get_device_name": lambda: shipped.device_name(target),
        "get_exec": lambda: settings,
        "get_platform": lambda: SimpleNamespace(is_sm90=capability == 90),
        "is_arch_support_pdl": lambda: capability >= 90,
        "is_batch_invariant_mode_enabled": lambda: False,
        "is_sm90_supported": lambda: capability == 90,
        "padding_size": 0,
        "scaled_fp8_quant": lambda x, scale, **_: (x, scale),  # the op's inputs are quantised already
    }


class _Moe(moe.Engine):
    source, files = _MOE.text, _CHOICE.path.with_name("configs")

    def own_config(self, problem: Problem, target: Target) -> Config:
        names, block = _CHOICE.bound(**_surroundings(target)), scaling.block_of(scales := problem["scales"])
        dtype = None if scales is None else "fp8_w8a8"
        file = problem["E"], problem["N"], dtype, *(block or (0, 0)), scales == "channel"
        if names["get_moe_configs"](*file, down_moe=True, reuse_up_config=False):
            raise UsageError(
                f"SGLang has two files for E={problem['E']},N={problem['N']} on this GPU, one for each product, and a "
                "single file might be slower. To tune only the dense layers, name the op sglang_block_fp8_kernel"
            )
        if configs := names["get_moe_configs"](*file):
            return shipped.without_tma(shipped.nearest(configs, problem["M"]))
        sizes = (problem[size] for size in (*"MENK", "top_k"))
        config: Config = names["get_default_config"](*sizes, dtype, False, block)
        return config

    def product(self, recording: Recording, plan: Plan, routing: moe.Routing, arguments: dict[str, Any]) -> None:
        count, height = routing.topk_ids.numel(), arguments["config"]["BLOCK_SIZE_M"]
        length = min(count + (plan.problem["E"] + 1) * (height - 1), count * height)
        _MOE.bound(recording.wrap, **_surroundings(plan.target))["invoke_fused_moe_kernel"](
            **arguments,
            bias=None,
            B_zp=None,
            topk_ids=routing.topk_ids,
            sorted_token_ids=routing.pairs[: -(-length // 4) * 4],
            expert_ids=routing.experts,
            num_tokens_post_padded=routing.length,
            filter_expert=False,
        )


moe.declare("sglang_moe_kernel", _Moe())
block_fp8.declare("sglang_block_fp8_kernel", _FP8, _PRODUCT, _surroundings, _HOPPER)
