"""`accelerate`: which of a model's modules can be switched to the tuned ops, and switching them."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tunedb import UsageError

from ..attend.call import HEAD_SIZES
from ..quant import weights
from ..quant.packing import GROUP_SIZES
from ..tensors import DTYPES
from .angles import TunedRotation
from .modules import QuantizedLinear, TunedExperts, TunedLinear, TunedMLP, TunedRMSNorm
from .sparing import spared

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
SCHEMES = {"int8": ("int8", None), "fp8": ("fp8", None), "int4": ("int4", 128)} | {
    f"int4_g{size}": ("int4", size) for size in GROUP_SIZES
}


@dataclass
class Acceleration:
    """By each module's name: the op that it now calls, or why it was left as it was. Print it for a summary."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        def lines(title: str, modules: dict[str, str]) -> list[str]:
            counts = Counter((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), what) for name, what in modules.items())
            return [
                f"{title}: {len(modules)}",
                *(f"  {n} x {name or 'the model'}: {what}" for (name, what), n in counts.items()),
            ]

        return "\n".join([*lines("Replaced", self.replaced), *lines("Left", self.left)])


def accelerate(model: nn.Module, quantize: str | None = None) -> Acceleration:
    """Switch the model to the tuned ops, in place, and say what was replaced and what was left.

    In any module that is each `nn.Linear`. In a Llama, Mistral, Mixtral, Qwen2, Qwen3 or Qwen3-MoE of `transformers`
    it is also the attention, the rotary embedding, the norms, the feed-forwards and the experts.

    quantize: "int8", "fp8", "int4" (groups of 128), "int4_g64" or "int4_g32". It replaces the weights of the linear
    layers, but for the LM head and any weight that is shared, or that another module reads.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"accelerate needs a torch.nn.Module; got a {type(model).__name__}")
    if quantize not in (None, *SCHEMES):
        raise UsageError(f"accelerate cannot quantize to {quantize!r}; it takes {', '.join(map(repr, SCHEMES))}")
    report, modules = Acceleration(), dict(model.named_modules())
    exact = spared(model) if quantize else set()
    linears = {name: m for name, m in modules.items() if type(m) in (nn.Linear, TunedLinear) and not _obstacle(m)}
    # Everything that can fail comes first, so that an error leaves the model as it was.
    packed = {
        name: weights.quantize(module.get_parameter("weight"), *SCHEMES[quantize], zero_points="int4" in quantize)
        for name, module in linears.items()
        if quantize and module not in exact
    }
    config = getattr(model, "config", None)
    for name, module in modules.items():
        if name in packed:
            del module.weight
            module.__class__, module.weight = QuantizedLinear, packed[name]
        elif name in linears:
            module.__class__ = TunedLinear
        elif _is_known(module) and not _obstacle(module):
            _convert(module, ACTIVATIONS.get(getattr(getattr(module, "config", config), "hidden_act", "")))
    for name, module in modules.items():  # what a feed-forward calls depends on what became of its layers
        if op := _op_of(module):
            report.replaced[name] = op + " (not quantised)" * bool(quantize and op in ("linear", "moe"))
        elif next(module.parameters(recurse=False), None) is not None:
            report.left[name] = _obstacle(module) or f"no tuned op for this {type(module).__name__}"
    _switch_attention(modules, report)
    return report


def _obstacle(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "something else has replaced its forward"
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter or type(parameter.data) is not torch.Tensor:
            return f"its parameters are of the class {type(parameter).__name__}"
        if parameter.dtype not in DTYPES or not parameter.numel():
            return f"its parameters are {[*parameter.shape]} in {parameter.dtype}"
    return None


def _is_known(module: nn.Module) -> bool:
    """Another family's class of a like name may compute something else."""
    return type(module).__module__ in [f"transformers.models.{family}.modeling_{family}" for family in FAMILIES]


def _convert(module: Any, activation: str | None) -> None:
    kind = type(module).__name__
    if kind.endswith("RMSNorm"):
        module.__class__ = TunedRMSNorm
    elif kind.endswith("MLP") and activation and module.gate_proj.bias is None:
        module.__class__, module.activation = TunedMLP, activation
    elif kind.endswith("Experts") and activation and (module.down_proj.is_cpu or module.down_proj.element_size() == 2):
        TunedExperts.cover(module)
        module.activation = activation


def _op_of(module: nn.Module) -> str | None:
    if isinstance(module, TunedMLP):
        return "gated_linear" if type(module.gate_proj) is TunedLinear else None
    if isinstance(module, QuantizedLinear):
        return f"quant_linear, {module.weight.scheme}"
    if isinstance(module, TunedExperts):
        return "moe"
    return {TunedLinear: "linear", TunedRMSNorm: "rms_norm"}.get(type(module))


def _switch_attention(modules: dict[str, Any], report: Acceleration) -> None:
    layers = {name: module for name, module in modules.items() if type(module).__name__.endswith("Attention")}
    for module in modules.values():
        if _is_known(module) and hasattr(module, "set_attn_implementation"):
            own = [name for name, layer in layers.items() if getattr(layer, "config", None) is module.config]
            if all(layers[name].head_dim in HEAD_SIZES for name in own) and module.dtype in DTYPES:
                from . import interface  # which imports transformers

                module.set_attn_implementation(interface.NAME)
                for name in own:
                    if _is_known(layers[name]) and not _obstacle(layers[name]):
                        TunedRotation.cover(layers[name])
                    rotates = isinstance(layers[name], TunedRotation)
                    report.replaced[name] = "rotary, " * rotates + "attention, decode_attention"
    for name in layers.keys() - report.replaced.keys() - report.left.keys():
        report.left[name] = f"no tuned op for this {type(layers[name]).__name__}"
    report.left = {name: report.left[name] for name in modules if name in report.left}
