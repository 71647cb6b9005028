"""`accelerate`: which of a model's modules can be switched to the tuned ops, and switching them."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor, nn

from tunedb import UsageError

from ..checkpoints.layers import SIGNS
from ..quant import weights
from ..quant.packing import FORMS
from .checkpoints.conversions import conversions, forget_the_library
from .checkpoints.saving import has_packed_weights, make_saveable
from .checkpoints.spared_layers import spared
from .checkpoints.widening import Widening, is_transposed, sizes_of
from .layers.overlays import TunedLinear, stock_class
from .layers.proof import Unproven, is_stock, odd_parameters, require_stock, stand_in
from .layers.quantized import QuantizedExperts, QuantizedLinear, become_linear
from .lines import limits_of
from .swaps import generators_of, switch
from .warm_up import warm_up

SCHEMES = {"int8": ("int8", None), "fp8": ("fp8", None), "int4": ("int4", 128)} | {
    name: ("int4", form.group_size) for name, form in FORMS.items() if form.scheme == "int4"
}


@dataclass
class Acceleration:
    """By each module's name: the op that it now calls, or why it was left as it was. Print it for a summary."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    graph_bytes: int = 0

    def __str__(self) -> str:
        def lines(title: str, modules: dict[str, str]) -> list[str]:
            counts = Counter((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), what) for name, what in modules.items())
            return [
                f"{title}: {len(modules)}",
                *(f"  {n} x {name or 'the model'}: {what}" for (name, what), n in counts.items()),
            ]

        summary = [*lines("Replaced", self.replaced), *lines("Left", self.left)]
        if self.graph_bytes:
            summary.append(f"The graphs hold {self.graph_bytes / 2**20:,.0f} MiB")
        return "\n".join(summary)


def accelerate(
    model: nn.Module,
    quantize: str | None = None,
    *,
    warmup: bool = True,
    graphs: bool = False,
    max_batch: int | None = None,
    max_context: int | None = None,
) -> Acceleration:
    """Switch the model to the tuned ops, in place, and say what was replaced and what was left.

    In any module that is each `nn.Linear`. In a model of `transformers` it is also the RMS norms, the feed-forwards
    and a decoder's attention. A Llama, Mistral, Mixtral, Qwen2, Qwen3 or Qwen3-MoE gets the most: its rotary embedding
    and experts, and fusions across each layer. A module is replaced only if it runs its library's own code, and that
    gives the op's result on a small probe.

    Layers that another library has loaded from a quantised checkpoint are converted, as by `from_pretrained`.

    quantize: "int8", "fp8", "int4" (groups of 128), "int4_g64" or "int4_g32". It replaces the weights of the linear
        layers, except the LM head, LoRA's layers, and any weight that is shared or that another module reads.
        If that leaves none, it is a `UsageError`, or for a model that is quantised already a warning.
    warmup: if the model is on a GPU, compile and load now, on all cores, what its calls may launch.
    graphs: capture CUDA graphs now, which `generate()` replays wherever a call fits them. The model must be on a GPU.
        The report's `graph_bytes` is the memory that they hold.
    max_batch, max_context: the most sequences at once, and the longest: by default 8, and 4096 or the model's limit.
        The warm-up covers those sizes, and the graphs' cache has room for that many tokens in all.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"accelerate needs a torch.nn.Module; got a {type(model).__name__}")
    if quantize not in (None, *SCHEMES):
        raise UsageError(f"accelerate cannot quantize to {quantize!r}; it takes {', '.join(map(repr, SCHEMES))}")
    for name, limit in (("max_batch", max_batch), ("max_context", max_context)):
        if limit is not None and (type(limit) is not int or limit < 1):
            raise UsageError(f"accelerate needs a {name} that is a whole number from 1 up, or None; got {limit!r}")
    report, modules = Acceleration(), dict(model.named_modules())
    # Everything that can fail comes first, so that an error leaves the model as it was.
    unconverted: dict[str, str] = {}
    steps = conversions(model, unconverted)
    obstacles = {name: _obstacle(m) for name, m in modules.items() if isinstance(m, nn.Linear)} | unconverted
    packed = {}
    if quantize:
        for name, weight in _to_quantise(model, obstacles).items():
            packed[name] = weights.quantize(weight, *SCHEMES[quantize], zero_points="int4" in quantize)
    if quantize and not packed:
        if not steps and not has_packed_weights(model):
            raise UsageError(f"the model has no linear layer that can be quantised. Leave out quantize={quantize!r}")
        logging.getLogger("tunedb").warning("quantize=%r changes nothing: the model is quantised already", quantize)
    for step in steps:
        step()
    if steps and not unconverted:
        forget_the_library(model)
    for module in modules.values():  # an earlier call's work is proved afresh
        vars(module).pop("tunedb_captured", None)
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
            module.__class__ = TunedLinear
            module.note_kind()
            report.replaced[name] = "linear (not quantised)" if quantize else "linear"
    switch(modules, report.replaced, report.left, quantised=bool(quantize), graphs=graphs)
    for name, module in modules.items():
        has_parameters = next(module.parameters(recurse=False), None) is not None
        if (has_parameters or type(module).__name__.endswith("Attention")) and name not in report.replaced:
            report.left.setdefault(name, f"no tuned op for this {type(module).__name__}")
    make_saveable(model)
    if warmup:
        warm_up(model, limits_of(model, max_batch, max_context), graphs)
    if graphs:
        _capture(modules, report, max_batch, max_context)
    report.replaced = {name: report.replaced[name] for name in modules if name in report.replaced}
    report.left = {name: report.left[name] for name in modules if name in report.left}
    return report


def _capture(modules: dict[str, nn.Module], report: Acceleration, *limits: int | None) -> None:
    generators = generators_of(modules)
    if not generators:
        report.left[""] = "no graphs: it has no generate()"
        return
    from .generation.generate import capture  # which imports transformers

    for name, model in generators.items():
        try:
            require_stock(model, stock_class(model))
            report.graph_bytes += capture(model, *limits_of(model, *limits))
            report.replaced[name] = "graphs"
        except Unproven as reason:
            report.left[name] = f"no graphs: {reason}"


def _to_quantise(model: nn.Module, obstacles: dict[str, str | None]) -> dict[str, Tensor]:
    """Each weight as [N, K]. A library's own kind of linear layer, as GPT-2 and Falcon have, must pass a probe."""
    found, exact, widening = {}, spared(model), Widening(model)
    for name, module in model.named_modules():
        if module in exact or not sizes_of(module):
            continue
        stock = stand_in(module)
        stock.__class__ = stock_class(module)
        if not (obstacles[name] if type(stock) is nn.Linear else odd_parameters(stock) or widening.reason(stock)):
            weight = module.get_parameter("weight")
            found[name] = weight.t() if is_transposed(module) else weight
    return found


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
    return odd_parameters(layer)
