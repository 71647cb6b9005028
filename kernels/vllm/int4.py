"""Linear layers in int4. Our kernels and vLLM's each have a layout, so a layer gets one for good as it loads."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import fields
from math import log
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.model_executor.parameter import permute_param_layout_
from vllm.scalar_type import scalar_types

from ..quant.packing import GROUP_SIZES
from ..quant.weights import QuantizedWeight
from ..tensors import DTYPES, HALVES
from . import markers, races
from .hooks import Hook
from .server import Part, Server, differs, doublings, reason_to_stay_out, rows_of, up_to

KIND = "int4 linear"
LOSS = 2  # a size at which ours is slower counts so many times as much as one at which it is faster
_RIVALS = {"MacheteLinearKernel": "vllm_machete", "MarlinLinearKernel": "vllm_marlin"}
_SHAPES = {"full_weight_shape", "partition_weight_shape"}
_KNOWN = {*_SHAPES, "weight_type", "act_type", "out_type", "group_size", "zero_points", "has_g_idx"}

loading: ContextVar[Any] = ContextVar("loading", default=None)  # the configuration of the engine that is being loaded


def is_kernel(kernel: Any) -> bool:
    return type(kernel).__name__ in _RIVALS


def part(kernel: Any, layer: nn.Module, server: Server) -> Part:
    """A model that is built only to be tuned has not loaded, and so has not decided."""
    decided: Part | None = getattr(kernel, "tunedb_part", None)
    return (decided or _decide(kernel, get_current_vllm_config()))._replace(module=layer, rows=server.rows)


def _decide(kernel: Any, config: Any) -> Part:
    if reason := _reason_to_leave(kernel.config, config):
        return Part(KIND, reason)
    server, (k, n), rival = Server.of(config), kernel.config.partition_weight_shape, _RIVALS[type(kernel).__name__]
    shape = {"N": n, "K": k, "dtype": server.dtype, "weights": f"int4_g{kernel.config.group_size}"}
    found = [races.race("quant_linear", shape | {"M": rows}, rival) for rows in doublings(server.tokens)]
    gains = [log(race.theirs / race.ours) for race in found if race]
    if not gains:
        reason = races.UNTIMED
    elif sum(gain if gain > 0 else LOSS * gain for gain in gains) <= 0:
        reason = races.SLOWER
    return Part(KIND, reason, "quant_linear", shape | {"M": up_to(server.tokens)}, rival)


def _reason_to_leave(layer: Any, config: Any) -> str | None:
    if config is None:
        return "it was loaded in another way"
    if reason := reason_to_stay_out(config):
        return reason
    if config.kernel_config.linear_backend != "auto":
        return "--linear-backend names a kernel"
    if "sharded" in str(config.load_config.load_format):
        return "its checkpoint is in vLLM's own layout"
    if unknown := {field.name for field in fields(layer)} - _KNOWN:
        return f"its option {min(unknown)} is not known"
    if layer.weight_type != (scalar_types.uint4 if layer.zero_points else scalar_types.uint4b8):
        return f"its weights are {layer.weight_type}"
    if DTYPES.get(layer.act_type) not in HALVES or layer.out_type not in (None, layer.act_type):
        return f"its activations are in {layer.act_type}"
    if getattr(layer, "has_g_idx", False):
        return "it has activation order"
    if layer.group_size not in GROUP_SIZES or layer.partition_weight_shape[0] % layer.group_size:
        return "its groups are not of 32, 64 or 128"
    return None


def _is_ours(kernel: Any) -> bool:
    decided = getattr(kernel, "tunedb_part", None)
    return decided is not None and decided.reason is None


def _pack(stock: Callable[..., None], kernel: Any, layer: Any) -> None:
    """Weights that are reloaded come here again, and get the same layout."""
    if not hasattr(kernel, "tunedb_part"):
        try:
            kernel.tunedb_part = _decide(kernel, loading.get())
        except AttributeError as error:
            kernel.tunedb_part = Part(KIND, differs(error))
    if not _is_ours(kernel):
        stock(kernel, layer)
        return
    config = kernel.config
    codes = _unpacked(getattr(layer, kernel.w_q_name), config, packed_dim=1)
    zeros = _unpacked(getattr(layer, kernel.w_zp_name), config, packed_dim=0) if config.zero_points else 8
    scales = permute_param_layout_(getattr(layer, kernel.w_s_name), input_dim=1, output_dim=0).data
    weight = QuantizedWeight.from_codes(codes, scales, "int4", config.group_size, zeros=zeros)
    setattr(layer, kernel.w_q_name, nn.Parameter(weight.data, requires_grad=False))
    setattr(layer, kernel.w_s_name, nn.Parameter(weight.scales, requires_grad=False))
    if config.zero_points:  # they are in the scales now
        setattr(layer, kernel.w_zp_name, nn.Parameter(weight.scales.new_empty(0), requires_grad=False))


def _unpacked(parameter: Any, config: Any, packed_dim: int) -> Tensor:
    """With a row for each output."""
    words = permute_param_layout_(parameter, input_dim=1, output_dim=0, packed_dim=packed_dim).data
    return unpack_quantized_values_into_int32(words, config.weight_type, packed_dim)  # type: ignore[no-any-return]


def _multiply(stock: Callable[..., Tensor], kernel: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    if not _is_ours(kernel):
        return stock(kernel, layer, x, bias)
    data, scales = getattr(layer, kernel.w_q_name), getattr(layer, kernel.w_s_name)
    y = torch.ops.tunedb.quant_linear.default(x, data, scales, bias)
    return markers.product(y, x, data, scales, bias, False, rows_of(layer)) if is_dynamo_compiling() else y


_MIXED = "vllm.model_executor.kernels.linear.mixed_precision"
HOOKS = [
    hook
    for owner in (f"{_MIXED}.machete:MacheteLinearKernel", f"{_MIXED}.marlin:MarlinLinearKernel")
    for hook in (
        Hook(owner, "process_weights_after_loading", "self, layer", _pack),
        Hook(owner, "apply_weights", "self, layer, x, bias", _multiply),
    )
]
