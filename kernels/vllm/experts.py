"""A mixture's experts, where vLLM would run them in Triton on one GPU's own weights. It keeps the router."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ..gemm.activations import GATES
from ..moe.experts import MAX_EXPERTS, MAX_TOP_K
from ..moe.moe import op
from . import races
from .hooks import Hook
from .server import Part, Server, doublings, rows_of, up_to

KIND = "experts"
_UNUSED = "w1_bias", "w2_bias", "w1_zp", "w2_zp", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"


def _apply(stock: Callable[..., Tensor], kernel: Any, *args: Any, **named: Any) -> Any:
    if args or not 0 < len(x := named["hidden_states"]) <= rows_of(kernel):
        return stock(kernel, *args, **named)
    is_local = type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular and named["expert_map"] is None
    if not is_local or named["apply_router_weight_on_input"]:
        return stock(kernel, **named)
    call = x, named["w1"].data, named["w2"].data, named["topk_weights"], named["topk_ids"], named["activation"].value
    return op(*call) if races.wins(op.name, op.describe(*call)) else stock(kernel, **named)


def parts(modules: Iterable[nn.Module], server: Server) -> Iterator[Part]:
    return (_part(module, server) for module in modules if isinstance(module, RoutedExperts))


def _part(layer: Any, server: Server) -> Part:
    method = layer.quant_method
    kernel_type = getattr(method, "experts_cls", None)
    if kernel_type is not TritonExperts:
        return Part(KIND, f"{(kernel_type or type(method)).__name__} is not known")
    scaled = method.get_fused_moe_quant_config(layer)
    if reason := _reason_to_leave(layer, scaled, server):
        return Part(KIND, reason)
    experts, k, n = layer.w2_weight.shape
    shape = {"E": experts, "N": n, "K": k, "top_k": layer.top_k, "dtype": server.dtype}
    shape["activation"] = layer.activation.value
    reason = races.reason_to_leave(op.name, [shape | {"M": rows} for rows in doublings(server.rows)])
    return Part(KIND, reason, op.name, shape | {"M": up_to(server.rows)}, races.RIVAL, method.moe_kernel, server.rows)


def _reason_to_leave(layer: Any, scaled: Any, server: Server) -> str | None:
    parallel, (experts, k, n) = layer.moe_config.moe_parallel_config, layer.w2_weight.shape
    if server.has_lora:
        return "they may have adapters"
    if parallel.use_ep or parallel.dp_size > 1:
        return "they are spread over GPUs"
    if layer.activation.value not in GATES or layer.apply_router_weight_on_input:
        return "their activation or their weighting is not known"
    if any(getattr(scaled, name) is not None for name in _UNUSED):
        return "they have biases or limits"
    if experts > MAX_EXPERTS or layer.top_k > MAX_TOP_K or layer.w13_weight.shape != (experts, 2 * n, k):
        return "their sizes are not ours"
    return None if scaled.weight_quant_dtype is None and scaled.quant_dtype is None else "they are quantised"


_ARGUMENTS = (
    "self, hidden_states, w1, w2, topk_weights, topk_ids, activation, global_num_experts, expert_map, "
    "apply_router_weight_on_input, shared_experts, shared_experts_input"
)
HOOKS = [Hook("vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEKernel", "apply", _ARGUMENTS, _apply)]
