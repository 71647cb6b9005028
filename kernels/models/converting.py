"""Taking over the quantised layers of a model that another library has loaded.

Such a library may have rearranged its tensors for a kernel, under the same names. So a layer must give our result.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunedb import UsageError

from ..checkpoints import layers
from ..checkpoints.config import Scheme, Zeros, quantization_of
from ..quant.weights import QuantizedWeight, stacked
from .proof import Unproven, activation_of, random
from .quantized import QuantizedLinear, become_experts, become_linear

CLOSE = 0.1  # of the result's norm. The library may round its activations to 8 bits; a misreading is off by far more
_SIZES = ("out_features", "in_features"), ("outfeatures", "infeatures"), ("nf", "nx")
_GATE_OPTIONS = "swiglu_alpha", "limit", "gate_softcap"


def sizes_of(module: nn.Module) -> tuple[int, int] | None:
    """N and K, if it is a linear layer of some library."""
    found = ([getattr(module, name, None) for name in names] for names in _SIZES)
    return next(((n, k) for n, k in found if type(n) is type(k) is int), None)


def conversions(model: nn.Module, left: dict[str, str]) -> list[Callable[[], None]]:
    """The steps that convert it. Nothing is changed yet. `left` is told why a layer cannot be converted."""
    steps: list[Callable[[], None]] = []
    for name, module in model.named_modules():
        tensors = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
        is_experts = "gate_up_proj_scale_inv" in tensors
        if not is_experts and not (sizes_of(module) and tensors.keys() & {*layers.SIGNS}):
            continue
        try:
            scheme = _scheme_of(model, name)
            with torch.no_grad():
                steps.append((_experts if is_experts else _linear)(name, module, tensors, scheme))
        except (Unproven, UsageError) as reason:
            left[name] = str(reason)
    return steps


def _scheme_of(model: nn.Module, name: str) -> Scheme:
    """By the outermost config around it that has one."""
    parts = name.split(".")
    for depth in range(len(parts)):
        config = getattr(model.get_submodule(".".join(parts[:depth])), "config", None)
        if config is not None and (found := quantization_of(config)) and found.targets:
            return found.scheme_of(".".join(parts[depth:])) or found.targets[-1][1]
    raise Unproven("it is quantised, and no quantization_config says how")


def _linear(name: str, module: Any, tensors: dict[str, Tensor], scheme: Scheme) -> Callable[[], None]:
    (n, k), bias = sizes_of(module) or (0, 0), getattr(module, "bias", None)
    if tensors.get("weight") is not None and tensors["weight"].element_size() > 1:
        raise Unproven("its library has widened its weights. Call accelerate before the model's first call")
    # These two leave the checkpoint's tensors as they are, and cannot run them without more libraries or widening them.
    is_as_stored = type(module) is nn.Linear or type(module).__name__ == "FP8Linear"
    for zeros in dict.fromkeys([scheme.zeros, *(get_args(Zeros) if scheme.method == "gptq" else ())]):
        weight = layers.read(name, {part: t.data for part, t in tensors.items()}, n, k, scheme._replace(zeros=zeros))
        if is_as_stored or _agrees(module, weight, bias):
            bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias, requires_grad=False)
            return partial(become_linear, module, weight, bias)
    raise Unproven(
        f"it gives another result than its tensors do as {scheme.method}. Use tunedb_kernels.from_pretrained"
    )


def _agrees(module: Any, weight: QuantizedWeight, bias: Tensor | None) -> bool:
    x = random(8, weight.shape[1]).to(weight.device, getattr(module, "scales", weight).dtype)
    with suppress(Exception):
        theirs = module.forward(x).float() - (0 if bias is None else bias)
        ours = F.linear(x.float(), weight.dequantize())
        return bool((theirs - ours).norm() <= CLOSE / (1 if weight.rounds_activations else 5) * ours.norm())
    return False


def _experts(name: str, module: Any, tensors: dict[str, Tensor], scheme: Scheme) -> Callable[[], None]:
    """The FP8 experts of `transformers`."""
    if type(module).__name__ != "FP8Experts" or any(getattr(module, option, None) for option in _GATE_OPTIONS):
        raise Unproven("its experts are gated in a way that moe lacks")
    weights = []
    for part in ("gate_up_proj", "down_proj"):
        each = zip(tensors[part].data, tensors[f"{part}_scale_inv"].data, strict=True)
        halves = 2 if part == "gate_up_proj" else 1
        pairs = [pair for w, s in each for pair in zip(w.chunk(halves), s.chunk(halves), strict=True)]
        n, k = pairs[0][0].shape
        weights.append(
            stacked([layers.read(name, {"weight": w, "weight_scale_inv": s}, n, k, scheme) for w, s in pairs])
        )
    return partial(become_experts, module, weights, activation_of(module.act_fn), len(tensors["down_proj"]))


def forget_the_library(model: nn.Module) -> None:
    """Once none of its layers is left, it must not save the model, or widen it at the first call."""
    for module in model.modules():
        if (quantizer := getattr(module, "hf_quantizer", None)) and any(
            isinstance(m, QuantizedLinear) for m in module.modules()
        ):
            if hook := vars(module).pop("ct_decompress_hook", None):
                hook.remove()
            quantizer.remove_quantization_config(module)
