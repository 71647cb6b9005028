"""Taking over the quantised layers of a model that another library has loaded.

Such a library may have rearranged its tensors for a kernel, under the same names. So a layer must give our result.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunedb import LayerScheme, Quantization, UsageError

from ..checkpoints import layers
from ..checkpoints.schemes import GPTQ_LAYOUTS, quantization_of
from ..gemm import activations
from ..quant.weights import QuantizedWeight, stacked
from .proof import Unproven, activation_of, at_every_scale, random, require_alike
from .quantized import QuantizedExperts, QuantizedLinear, become_experts, become_linear
from .widening import Widening, classes_of, sizes_of

CLOSE = 0.1  # of the result's norm. The library may round its activations to 8 bits; a misreading is off by far more

Step = Callable[[], None]


def conversions(model: nn.Module, left: dict[str, str]) -> list[Step]:
    """The steps that convert it. Nothing is changed yet. `left` is told why a layer cannot be converted."""
    quantised = {name: module for name, module in model.named_modules() if is_of_another_library(module)}
    if not quantised:
        return []
    steps, widening = [], Widening(model)
    quantization_at = cache(partial(_quantization_at, model))
    for name, module in quantised.items():
        tensors = {part: tensor.data for part, tensor in module.state_dict().items()}
        try:
            scheme = _scheme_of(name, module, quantization_at)
            if any(tensor.is_meta for tensor in tensors.values()):
                raise Unproven("its weights are offloaded")
            if widening.is_read(module):
                raise Unproven("another module reads its weight. Use tunedb_kernels.from_pretrained")
            with torch.no_grad():
                convert = _experts if "gate_up_proj_scale_inv" in tensors else _linear
                steps.append(convert(name, module, tensors, scheme))
        except (Unproven, UsageError) as reason:
            left[name] = str(reason)
    return steps


def is_of_another_library(module: nn.Module) -> bool:
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return any(name in (*layers.SIGNS, "gate_up_proj_scale_inv") for name, _ in own)


def _quantization_at(model: nn.Module, name: str) -> Quantization | None:
    return quantization_of(vars(model.get_submodule(name)).get("config"))


def _scheme_of(name: str, module: nn.Module, quantization_at: Callable[[str], Quantization | None]) -> LayerScheme:
    """By the outermost config around it that has one."""
    parts = name.split(".")
    for depth in range(len(parts)):
        found = quantization_at(".".join(parts[:depth]))
        inner = ".".join(parts[depth:]).removesuffix(".base_layer")
        if found and (scheme := found.stored_as(inner, classes=classes_of(module))):
            return scheme
    raise Unproven("it is quantised, and no quantization_config says how")


def _linear(name: str, module: Any, tensors: dict[str, Tensor], scheme: LayerScheme) -> Step:
    sizes, bias = sizes_of(module), getattr(module, "bias", None)
    if not sizes:
        raise Unproven(f"a quantised {type(module).__name__} is no linear layer. Use tunedb_kernels.from_pretrained")
    if "weight" in tensors and tensors["weight"].element_size() > 1:
        raise Unproven("its library has widened its weights. Call accelerate before the model's first call")
    # These two leave the checkpoint's tensors as they are, and cannot run them without more libraries or widening them.
    is_as_stored = type(module) is nn.Linear or type(module).__name__ == "FP8Linear"
    readings = [scheme]
    if scheme.method == "gptq" and not is_as_stored:  # its library may have changed the zero points' convention
        readings = [replace(scheme, layout=layout, symmetric=None) for layout in (scheme.layout, *GPTQ_LAYOUTS)]
    for reading in dict.fromkeys(readings):
        weight = layers.read(name, tensors, *sizes, reading)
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
        allowed = CLOSE if weight.rounds_activations else CLOSE / 5
        return bool(theirs.shape == ours.shape and (theirs - ours).norm() <= allowed * ours.norm())
    return False


def _experts(name: str, module: Any, tensors: dict[str, Tensor], scheme: LayerScheme) -> Step:
    """The FP8 experts of `transformers`."""
    parts = {"gate_up_proj": 2, "down_proj": 1}  # and how many layers each has for an expert
    if type(module).__name__ != "FP8Experts":
        raise Unproven(f"it is a {type(module).__name__}, whose experts tunedb does not know")
    known = {part + ending for part in parts for ending in ("", "_scale_inv", "_activation_scale")}
    if others := tensors.keys() - known:
        raise layers.unknown(f"{name}.{min(others)}")
    activation, x = activation_of(module.act_fn), at_every_scale(7, 64)
    gate, up = x.chunk(2, -1)
    require_alike("moe's gate", partial(module._apply_gate, x), lambda: activations.apply(gate, activation) * up)
    groups = []
    for part, count in parts.items():
        weights, scales = tensors[part], tensors[f"{part}_scale_inv"]
        n, k = weights.shape[1] // count, weights.shape[2]
        if count > 1 and n % scheme.block_rows and scales.shape[1] % count:
            raise Unproven("a block of its scales is for both a gate and an up layer")
        pairs = zip(weights.flatten(0, 1).split(n), scales.flatten(0, 1).chunk(count * len(weights)), strict=True)
        groups.append([layers.read(name, {"weight": w, "weight_scale_inv": s}, n, k, scheme) for w, s in pairs])
    return partial(become_experts, module, stacked(*groups), activation, len(tensors["down_proj"]))


def forget_the_library(model: nn.Module) -> None:
    """Once none of its layers is left, it must not save the model, or widen it at the first call."""
    for module in model.modules():
        quantizer = getattr(module, "hf_quantizer", None)
        if quantizer and any(isinstance(part, QuantizedLinear | QuantizedExperts) for part in module.modules()):
            if hook := vars(module).pop("ct_decompress_hook", None):
                hook.remove()
            quantizer.remove_quantization_config(module)
            forget_quantization(module)


def forget_quantization(model: nn.Module) -> None:
    """Remove what `transformers` keeps of a checkpoint's format."""
    for module in model.modules():
        vars(module).pop("_is_quantized", None)
        vars(module).pop("_weight_conversions", None)
        drop_quantization_config(getattr(module, "config", None))


def drop_quantization_config(config: Any) -> None:
    """From its parts too."""
    fields = getattr(config, "__dict__", {})
    for name in ("quantization_config", "_is_quantized"):
        fields.pop(name, None)
    if isinstance(fields.get("compression_config"), dict):
        del fields["compression_config"]
    for name in getattr(config, "sub_configs", ()):
        drop_quantization_config(getattr(config, name, None))
