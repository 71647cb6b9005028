"""Linear layers and the LM head, where we can read vLLM's own layout of the weight: 16 bits, and fp8."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from vllm import envs
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from ..models.layers import calls
from ..quant.packing import BLOCK, form_of
from ..tensors import DTYPES
from . import int4, markers, races
from .hooks import Hook
from .server import ROWS, Part, Server, doublings, rows_of, up_to

# vLLM's kernels for fp8: the form of their weights, and the back end that stands for each.
_FP8_KERNELS = {
    "CutlassFP8ScaledMMLinearKernel": ("fp8", "vllm_cutlass"),
    "CutlassFp8BlockScaledMMKernel": ("fp8_block", "vllm_cutlass"),
    "DeepGemmFp8BlockScaledMMKernel": ("fp8_block", "vllm_deep_gemm"),
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel": ("fp8_block", "vllm_deep_gemm"),
}


def multiply(x: Tensor, data: Tensor, scales: Tensor | None, bias: Tensor | None, round_x: bool) -> Tensor | None:
    """None for a call that the ops do not take."""
    if scales is None:
        return calls.linear(x, data, bias, None, None)  # type: ignore[no-any-return]
    return calls.quant_linear(x, data, scales, bias, None, None, round_x)  # type: ignore[no-any-return]


def _plain(stock: Callable[..., Tensor], method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    if is_dynamo_compiling():
        theirs = stock(method, layer, x, bias)
        return markers.product(theirs, x, layer.weight, None, bias, False, rows_of(layer)) if rows_of(layer) else theirs
    weight = layer.weight.data
    rows = getattr(layer, "tunedb_rows", ROWS)  # a layer that no loader made has not been told
    is_ours = weight.numel() and x.numel() <= rows * x.shape[-1] and not envs.VLLM_BATCH_INVARIANT
    y = multiply(x, weight, None, None if bias is None else bias.data, False) if is_ours else None
    return stock(method, layer, x, bias) if y is None else y


def _fp8(stock: Callable[..., Tensor], kernel: Any, layer: Any, x: Any, bias: Any = None, **others: Any) -> Any:
    rows = rows_of(layer)
    if not rows or others or not isinstance(x, Tensor) or x.dtype != kernel.config.out_dtype:
        return stock(kernel, layer, x, bias, **others)
    if is_dynamo_compiling():
        return markers.product(stock(kernel, layer, x, bias), x, *_fp8_weight(kernel, layer), bias, True, rows)
    y = multiply(x, *_fp8_weight(kernel, layer), bias, True) if x.numel() <= rows * x.shape[-1] else None
    return stock(kernel, layer, x, bias) if y is None else y


def _fp8_weight(kernel: Any, layer: Any) -> tuple[Tensor, Tensor]:
    """As `quant_linear` takes it."""
    if _FP8_KERNELS[type(kernel).__name__][0] == "fp8":
        return layer.weight.t(), layer.weight_scale.view(-1)
    scales = getattr(layer, "weight_scale_inv", None)
    return layer.weight, layer.weight_scale if scales is None else scales


def parts(modules: Sequence[nn.Module], server: Server) -> list[Part]:
    layers = [*(module for module in modules if isinstance(module, LinearBase)), *_heads(modules)]
    return [*_with_fp8_decided([_part(layer, server) for layer in layers], server)]


def _heads(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Some models whose head is tied have no module for it, and give their embedding to the logits' processor."""
    words = {module.org_vocab_size for module in modules if isinstance(module, LogitsProcessor)}
    tables = [module for module in modules if isinstance(module, VocabParallelEmbedding)]
    heads = [table for table in tables if isinstance(table, ParallelLMHead)]
    return heads or [table for table in tables if table.org_vocab_size in words][:1]


def _part(layer: Any, server: Server) -> Part:
    method = layer.quant_method
    if type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        return _plain_part(layer, server)
    holder = getattr(layer, "scheme", method)
    if int4.is_kernel(kernel := getattr(holder, "kernel", None)):
        return int4.part(kernel, layer, server)
    kernel = getattr(holder, "fp8_linear", kernel)
    if type(kernel).__name__ in _FP8_KERNELS:
        return _fp8_part(kernel, layer, server)
    return Part("quantised linear", f"{type(kernel or method).__name__} is not known")


def _plain_part(layer: Any, server: Server) -> Part:
    kind = "LM head" if isinstance(layer, VocabParallelEmbedding) else "linear"
    weight = layer.weight
    if weight.ndim != 2 or not weight.numel() or DTYPES.get(weight.dtype) != server.dtype:
        return Part(kind, "its weight is not a matrix in the model's dtype")
    has_bias = getattr(layer, "bias", None) is not None and not getattr(layer, "skip_bias_add", False)
    shape = {"M": up_to(server.rows), "N": len(weight), "K": weight.shape[1], "dtype": server.dtype, "bias": has_bias}
    return Part(kind, None, "linear", shape, "cublas", layer, server.rows)


def _fp8_part(kernel: Any, layer: Any, server: Server) -> Part:
    (form, rival), (n, k) = _FP8_KERNELS[type(kernel).__name__], kernel.config.weight_shape
    group = kernel.config.weight_quant_key.scale.group_shape
    is_scaled_so = tuple(group) == (BLOCK, BLOCK) if form == "fp8_block" else not group.is_per_tensor()
    if not is_scaled_so or server.dtype == "float32":
        return Part("fp8 linear", "its scales are for neither rows nor blocks of 128")
    if not layer.weight.is_meta and not _is_readable(*_fp8_weight(kernel, layer), form, n, k):
        return Part("fp8 linear", "vLLM has changed its layout")
    shape = {"M": up_to(server.rows), "N": n, "K": k, "dtype": server.dtype, "weights": form, "round_x": True}
    return Part("fp8 linear", None, "quant_linear", shape, rival, layer, server.rows)


def _is_readable(data: Tensor, scales: Tensor, form: str, n: int, k: int) -> bool:
    found = form_of(data, scales, k)
    is_dense = data.is_contiguous() and scales.is_contiguous()
    return (
        is_dense and data.shape == (n, k) and data.dtype == torch.float8_e4m3fn and bool(found and found.name == form)
    )


class _Weight(NamedTuple):
    shape: tuple[tuple[str, Any], ...]
    rival: str


def _with_fp8_decided(found: list[Part], server: Server) -> Iterator[Part]:
    """They are ours together, up to one size: beyond it vLLM's compiled code, with its fusions, stays whole."""
    in_fp8 = [part for part in found if part.kind == "fp8 linear" and part.op]
    weights = Counter(_Weight(tuple(part.shape.items()), part.rival) for part in in_fp8 if part.shape and part.rival)
    rows, reason = _rows_won(weights, server)
    for part in found:
        if part.kind != "fp8 linear" or not part.shape:
            yield part
        elif rows:
            yield part._replace(rows=rows)
        else:
            yield part._replace(reason=reason)


def _rows_won(weights: Counter[_Weight], server: Server) -> tuple[int, str]:
    """With the reason that it is no more."""
    won = 0
    for rows in doublings(server.rows):
        theirs = ours = 0.0
        for weight, count in weights.items():
            race = races.race("quant_linear", dict(weight.shape) | {"M": rows}, weight.rival)
            if race is None:
                return won, races.UNTIMED
            theirs, ours = theirs + count * race.theirs, ours + count * race.ours
        if ours >= theirs:
            break
        won = rows
    return won, races.SLOWER


_LAYERS, _SCALED = "vllm.model_executor.layers", "vllm.model_executor.kernels.linear.scaled_mm"
_APPLY = "self, layer, x, bias"
HOOKS = [
    Hook(f"{_LAYERS}.linear:UnquantizedLinearMethod", "apply", _APPLY, _plain),
    Hook(f"{_LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod", "apply", _APPLY, _plain),
]
_FP8_HOOKS = [
    Hook(f"{_SCALED}.cutlass:CutlassFP8ScaledMMLinearKernel", "apply_weights", _APPLY, _fp8),
    Hook(
        f"{_SCALED}.BlockScaledMMLinearKernel:Fp8BlockScaledMMLinearKernel", "apply_weights", f"{_APPLY}, kwargs", _fp8
    ),
]
HOOKS += _FP8_HOOKS if find_spec(_SCALED) else []  # in vLLM 0.36 they are other classes, which are not known
