"""`accelerate`: which of a model's modules can be switched to the tuned ops, and switching them."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tunedb import UsageError

from ..checkpoints.layers import SIGNS
from ..quant import weights
from ..quant.packing import FORMS
from ..tensors import DTYPES
from .converting import conversions, forget_the_library
from .modules import Overlay, TunedExperts, TunedLinear, TunedMLP, TunedRMSNorm, stock_class
from .proof import Unproven, is_stock, require_stock
from .quant_skip import spared
from .quantized import QuantizedExperts, QuantizedLinear, become_linear
from .saving import make_saveable
from .warm_up import warm_up
from .workload import FAMILIES

OVERLAYS: dict[str, tuple[type[Overlay], str]] = {  # by the end of a class's name
    "RMSNorm": (TunedRMSNorm, "rms_norm"),
    "MLP": (TunedMLP, "gated_linear"),
    "Experts": (TunedExperts, "moe"),
}
SCHEMES = {"int8": ("int8", None), "fp8": ("fp8", None), "int4": ("int4", 128)} | {
    name: ("int4", form.group_size) for name, form in FORMS.items() if form.scheme == "int4"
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


def accelerate(model: nn.Module, quantize: str | None = None, *, warmup: bool = True) -> Acceleration:
    """Switch the model to the tuned ops, in place, and say what was replaced and what was left.

    In any module that is each `nn.Linear`. In a Llama, Mistral, Mixtral, Qwen2, Qwen3 or Qwen3-MoE of `transformers`
    it is also the attention, the rotary embedding, the norms, the feed-forwards and the experts. A module is
    replaced only if it runs its library's own code, and that gives the op's result on a small probe.

    Layers that another library has loaded from a quantised checkpoint are converted, as by `from_pretrained`.

    quantize: "int8", "fp8", "int4" (groups of 128), "int4_g64" or "int4_g32". It replaces the weights of the linear
    layers, but for the LM head, LoRA's layers, and any weight that is shared or that another module reads.
    warmup: if the model is on a GPU, compile and load now, on all cores, what its calls may launch.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"accelerate needs a torch.nn.Module; got a {type(model).__name__}")
    if quantize not in (None, *SCHEMES):
        raise UsageError(f"accelerate cannot quantize to {quantize!r}; it takes {', '.join(map(repr, SCHEMES))}")
    report, modules = Acceleration(), dict(model.named_modules())
    exact = spared(model) if quantize else set()
    # Everything that can fail comes first, so that an error leaves the model as it was.
    steps = conversions(model, unconverted := dict[str, str]())
    obstacles = {name: _obstacle(m) for name, m in modules.items() if isinstance(m, nn.Linear)} | unconverted
    packed = {
        name: weights.quantize(
            modules[name].get_parameter("weight"), *SCHEMES[quantize], zero_points="int4" in quantize
        )
        for name, obstacle in obstacles.items()
        if quantize and not obstacle and modules[name] not in exact
    }
    for step in steps:
        step()
    if steps and not unconverted:
        forget_the_library(model)
    for module in modules.values():  # an earlier call's work is proved afresh
        if stock_class(module) is not type(module):
            module.__class__ = stock_class(module)
    for name, module in modules.items():
        if name in packed:
            become_linear(module, packed[name], module.bias)
        if isinstance(module, QuantizedLinear):
            report.replaced[name] = f"quant_linear, {module.weight.scheme}"
        elif isinstance(module, QuantizedExperts):
            report.replaced[name] = f"quant_moe, {module.down_proj.scheme}"
        elif obstacle := obstacles.get(name):
            report.left[name] = obstacle
        elif name in obstacles:
            module.__class__, report.replaced[name] = TunedLinear, "linear" + " (not quantised)" * bool(quantize)
    ops = _switch_attention(modules, report)
    for name, module in modules.items():
        for overlay, op in (found for ending, found in OVERLAYS.items() if _is_a(module, ending)):
            if _has_parts_to_fuse(module) and _cover(overlay, name, module, report):
                is_packed = isinstance(getattr(module, "gate_proj", None), QuantizedLinear)
                report.replaced[name] = "quant_" * is_packed + op + " (not quantised)" * bool(quantize and op == "moe")
                ops.add(op)
        is_notable = next(module.parameters(recurse=False), None) is not None or type(module).__name__.endswith(
            "Attention"
        )
        if is_notable and name not in report.replaced:
            report.left.setdefault(name, f"no tuned op for this {type(module).__name__}")
    report.replaced, report.left = (
        {n: found[n] for n in modules if n in found} for found in (report.replaced, report.left)
    )
    if not unconverted:
        make_saveable(model)
    if warmup:
        warm_up(model, ops)
    return report


def _is_a(module: nn.Module, ending: str) -> bool:
    """Of a known family's class, or a subclass. Another family's class of a like name may compute something else."""
    homes = [f"transformers.models.{family}.modeling_{family}" for family in FAMILIES]
    return any(kind.__module__ in homes and kind.__name__.endswith(ending) for kind in type(module).__mro__)


def _obstacle(layer: nn.Linear) -> str | None:
    """What keeps a linear layer as it is."""
    if stock_class(layer) is not nn.Linear:
        return f"no tuned op for this {type(layer).__name__}"
    if "forward" in vars(layer) or not is_stock(nn.Linear.forward):
        return "something else has replaced its forward"
    if any(hasattr(layer, name) for name in SIGNS):
        return "another library has quantised it"
    if "weight" not in dict(layer.named_parameters(recurse=False)):
        return "its weight is computed, as after pruning"
    return _odd_parameters(layer)


def _odd_parameters(module: nn.Module) -> str | None:
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter or type(parameter.data) is not torch.Tensor:
            return f"its parameters are of the class {type(parameter).__name__}"
        if parameter.dtype not in DTYPES or not parameter.numel():
            return f"its parameters are {[*parameter.shape]} in {parameter.dtype}"
    return None


def _has_parts_to_fuse(module: nn.Module) -> bool:
    """Not a feed-forward whose layers differ, are wrapped or have a bias. They are in the report themselves."""
    layers: list[Any] = [layer for name, layer in module.named_children() if name in ("gate_proj", "up_proj")]
    if {*map(type, layers)} == {QuantizedLinear}:
        gate, up = (layer.weight for layer in layers)
        return gate.form == up.form and gate.order is up.order is None and all(layer.bias is None for layer in layers)
    return all(type(layer) is TunedLinear and layer.bias is None for layer in layers)


def _cover(overlay: type[Overlay], name: str, module: nn.Module, report: Acceleration) -> bool:
    try:
        require_stock(module)
        if odd := _odd_parameters(module):
            raise Unproven(odd)
        overlay.cover(module)
    except Unproven as reason:
        report.left[name] = "; ".join(dict.fromkeys(filter(None, [report.left.get(name), str(reason)])))
        return False
    return True


def _switch_attention(modules: dict[str, Any], report: Acceleration) -> set[str]:
    """Gives the ops now in use. The implementation is a setting of the config, so its layers are switched together."""
    ops = set()
    models = {name: module for name, module in modules.items() if _is_a(module, "Model") and hasattr(module, "layers")}
    for prefix, model in models.items():
        from . import interface, rope_patch  # which import transformers

        inside = dict(model.named_modules(prefix=prefix))
        layers = {name: module for name, module in inside.items() if name.endswith(".self_attn")}
        try:
            # Each of these is handed the mask, and other code than the library's may go by the implementation's name.
            for name in (prefix, *(name.rpartition(".")[0] for name in layers), *layers):
                _require_stock_around_attention(name, inside[name])
            for layer in layers.values():
                interface.prove(layer)
        except Unproven as reason:
            report.left |= dict.fromkeys(layers, str(reason))
            wanted = "sdpa" if model.config._attn_implementation == interface.NAME else None
        else:
            report.replaced |= dict.fromkeys(layers, "attention, decode_attention")
            ops |= {"attention", "decode_attention"}
            wanted = interface.NAME
        if wanted:
            model.set_attn_implementation(wanted)
        for name, layer in layers.items():
            if _is_a(layer, "Attention") and _cover(rope_patch.TunedRotation, name, layer, report):
                report.replaced[name] = ", ".join(filter(None, ["rotary", report.replaced.get(name)]))
                ops.add("rotary")
    return ops


def _require_stock_around_attention(name: str, module: nn.Module) -> None:
    try:
        require_stock(module)
        if not _is_a(module, ""):
            raise Unproven(f"it is a {type(module).__name__}")
    except Unproven as reason:
        raise Unproven(f"{name or 'the model'} takes part in the attention, and {reason}") from None
