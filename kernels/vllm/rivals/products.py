"""vLLM's products: a gated layer in two steps, and its kernels for int4 and fp8.

Those for fp8 are timed with the rounding of x. vLLM fuses some of that into the kernel before, but then pays about as
much in that kernel, which the plug-in would make quicker or do without.
"""

from typing import Any

import torch
from torch import Tensor

from tunedb import Config, Plan, Problem, Target

from ...gemm import gated_linear
from ...quant import codes, quant_gated_linear, quant_linear
from ...quant.packing import BLOCK, FORMS, form_of
from ...targets import has_fp8, is_sm80
from ..gated_product import GATES, product_then_gate
from .common import rival, vllm

CENTRE = 8  # the zero point of symmetric int4, which most checkpoints have, and vLLM is quickest at


def _joined(first: Tensor, second: Tensor, axis: int = 0) -> Tensor:
    vllm("_custom_ops")  # which loads its kernels
    return torch.cat([first, second], axis)


@rival(gated_linear.op, lambda problem, _: problem["activation"] in GATES)
def _gated(plan: Plan, config: Config, x: Tensor, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return plan.call(product_then_gate, x, plan.once(_joined, gate, up), None, activation, False)


@rival(quant_gated_linear.op, lambda problem, _: problem["activation"] in GATES and problem["N"] % BLOCK == 0)
def _quant_gated(plan: Plan, config: Config, x: Tensor, gate: Tensor, of_gate: Tensor, *rest: Any) -> Tensor:
    up, of_up, activation, round_x = rest
    scales = plan.once(_joined, of_gate, of_up, 0 if FORMS[plan.problem["weights"]].in_blocks else -1)
    return plan.call(product_then_gate, x, plan.once(_joined, gate, up), scales, activation, round_x)


def _codes(data: Tensor, scales: Tensor, k: int) -> codes.Codes:
    form = form_of(data, scales, k)
    assert form
    return codes.unpack(codes.Packed(form, data, scales), k)


def _as_a_checkpoint(data: Tensor, scales: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Words of [K / 8, N], and scales of [groups, N]."""
    found = _codes(data, scales, x.shape[-1])
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
    nibbles = (found.codes.int() + CENTRE).unflatten(1, (-1, 8)) << shifts
    return nibbles.sum(2, dtype=torch.int32).t(), found.scales.t().to(x.dtype).contiguous()


def _add_the_rest(y: Tensor, x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    """What the zero points and the bias add to the symmetric product."""
    found = _codes(data, scales, x.shape[-1])
    sums = x.float().unflatten(1, (found.scales.shape[1], -1)).sum(2)
    rest = -(sums.double() @ (found.scales * found.zeros).double().t())
    y.copy_(y + rest if bias is None else y + rest + bias)


def _is_whole_int4(problem: Problem) -> bool:
    return bool(FORMS[problem["weights"]].scheme == "int4" and problem["N"] % BLOCK == problem["K"] % BLOCK == 0)


def _int4_type() -> Any:
    return vllm("scalar_type").scalar_types.uint4b8


def _for_machete(data: Tensor, scales: Tensor, x: Tensor) -> dict[str, Any]:
    words, scales = _as_a_checkpoint(data, scales, x)
    packed = vllm("_custom_ops").machete_prepack_B(words, x.dtype, _int4_type(), group_scales_type=x.dtype)
    return {"b_q": packed, "b_type": _int4_type(), "b_group_scales": scales, "b_group_size": x.shape[1] // len(scales)}


def _by_machete(x: Tensor, ready: dict[str, Any]) -> Any:
    return vllm("_custom_ops").machete_mm(x, **ready)


def _suits_machete(problem: Problem, target: Target) -> bool:
    return _is_whole_int4(problem) and problem["weights"] != "int4_g32" and target.arch == "sm_90"


@rival(quant_linear.op, _suits_machete, "vllm_machete")
def _machete(plan: Plan, config: Config, x: Tensor, data: Tensor, scales: Tensor, bias: Any, *_: Any) -> Tensor:
    y = plan.call(_by_machete, x, plan.once(_for_machete, data, scales, x))
    plan.untimed(_add_the_rest, y, x, data, scales, bias)
    return y


def _marlin_tools() -> Any:
    return vllm("model_executor.layers.quantization.utils.marlin_utils")


def _for_marlin(data: Tensor, scales: Tensor, x: Tensor) -> dict[str, Any]:
    (words, scales), tools = _as_a_checkpoint(data, scales, x), _marlin_tools()
    k, n, nothing = x.shape[1], words.shape[1], tools.marlin_make_empty_g_idx(x.device)
    return {
        "weight": vllm("_custom_ops").gptq_marlin_repack(words.contiguous(), nothing, k, n, 4),
        "weight_scale": tools.marlin_permute_scales(scales, k, n, k // len(scales)),
        **dict.fromkeys(("weight_zp", "g_idx", "g_idx_sort_indices"), nothing),
        "workspace": tools.marlin_make_workspace_new(x.device),
        "wtype": _int4_type(),
        "output_size_per_partition": n,
        "input_size_per_partition": k,
        "is_k_full": True,
    }


def _by_marlin(x: Tensor, ready: dict[str, Any]) -> Any:
    return _marlin_tools().apply_gptq_marlin_linear(x, **ready)


@rival(quant_linear.op, lambda problem, target: _is_whole_int4(problem) and is_sm80(target), "vllm_marlin")
def _marlin(plan: Plan, config: Config, x: Tensor, data: Tensor, scales: Tensor, bias: Any, *_: Any) -> Tensor:
    y = plan.call(_by_marlin, x, plan.once(_for_marlin, data, scales, x))
    plan.untimed(_add_the_rest, y, x, data, scales, bias)
    return y


def _rounded_in_groups(x: Tensor, **options: Any) -> Any:
    tools = vllm("model_executor.layers.quantization.utils.fp8_utils")
    return tools.per_token_group_quant_fp8(x, BLOCK, column_major_scales=True, use_ue8m0=False, **options)


def _by_cutlass(x: Tensor, data: Tensor, scales: Tensor) -> Any:
    ops = vllm("_custom_ops")
    if scales.ndim == 1:
        (rounded, of_x), scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True), scales[:, None]
    else:
        (rounded, of_x), scales = _rounded_in_groups(x), scales.t()
    return ops.cutlass_scaled_mm(rounded, data.t(), of_x, scales, x.dtype)


def _by_deep_gemm(x: Tensor, data: Tensor, scales: Tensor, y: Tensor) -> None:
    rounded = _rounded_in_groups(x, tma_aligned_scales=True)
    vllm("utils.deep_gemm").fp8_gemm_nt(rounded, (data, scales), y, is_deep_gemm_e8m0_used=False)


def _add_bias(y: Tensor, bias: Tensor | None) -> None:
    if bias is not None:
        y.add_(bias)


def _suits_cutlass(problem: Problem, target: Target) -> bool:
    is_whole = problem["N"] % BLOCK == problem["K"] % BLOCK == 0
    has_kernel = problem["weights"] in ("fp8", "fp8_block") and has_fp8(target)
    return bool(is_whole and problem["round_x"] and has_kernel)


@rival(quant_linear.op, _suits_cutlass, "vllm_cutlass")
def _cutlass(plan: Plan, config: Config, x: Tensor, data: Tensor, scales: Tensor, bias: Any, *_: Any) -> Tensor:
    y = plan.call(_by_cutlass, x, data, scales)
    plan.untimed(_add_bias, y, bias)
    return y


def _suits_deep_gemm(problem: Problem, target: Target) -> bool:
    is_its_kind = (problem["weights"], problem["dtype"], target.arch) == ("fp8_block", "bfloat16", "sm_90")
    return is_its_kind and _suits_cutlass(problem, target)


@rival(quant_linear.op, _suits_deep_gemm, "vllm_deep_gemm")
def _deep_gemm(plan: Plan, config: Config, x: Tensor, data: Tensor, scales: Tensor, bias: Any, *_: Any) -> Tensor:
    y = plan.empty((len(x), len(data)), x.dtype)
    plan.call(_by_deep_gemm, x, data, scales, y)
    plan.untimed(_add_bias, y, bias)
    return y
