"""Which modules of a `transformers` model get which overlay, from the smallest up to the model itself."""

import inspect
import sys
from functools import cache
from typing import Any

from torch import nn

from .modules import Overlay, TunedConv1D, TunedExperts, TunedLinear, TunedMLP, TunedRMSNorm, stock_class
from .proof import Unproven, odd_parameters, require_stock
from .quantized import QuantizedLinear
from .recognition import is_conv1d, is_like_a_feed_forward, is_like_a_norm, parts_of
from .workload import FAMILIES

_HOMES = tuple(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES)


def switch(
    modules: dict[str, Any], replaced: dict[str, str], left: dict[str, str], *, quantised: bool, graphs: bool
) -> set[str]:
    """Adds to the two parts of the report. Gives the ops now in use."""
    work = _Switching(modules, replaced, left)
    work.switch_parts(quantised)
    for name, model in modules.items():
        if _is_a(model, "", "transformers.models.") and hasattr(model, "set_attn_implementation"):
            work.switch_attention(name, model)
    generators = {name: m for name, m in modules.items() if hasattr(type(m), "_sample") and hasattr(m, "config")}
    for name, model in generators.items():
        work.switch_generation(name, model, graphs)
    if graphs and not generators:
        left[""] = "no graphs: it has no generate()"
    return work.ops


def _is_a(module: nn.Module, ending: str, homes: str | tuple[str, ...] = _HOMES) -> bool:
    """Of a class from there, or a subclass. By default that is a family whose whole layers are known."""
    return any(kind.__module__.startswith(homes) and kind.__name__.endswith(ending) for kind in type(module).__mro__)


class _Switching:
    def __init__(self, modules: dict[str, Any], replaced: dict[str, str], left: dict[str, str]) -> None:
        self._modules, self._replaced, self._left, self.ops = modules, replaced, left, set[str]()

    def _cover(self, overlay: type[Overlay], name: str, op: str = "") -> bool:
        try:
            require_stock(module := self._modules[name])
            if odd := odd_parameters(module):
                raise Unproven(odd)
            overlay.cover(module)
        except Unproven as reason:
            self._left[name] = "; ".join(dict.fromkeys(filter(None, [self._left.get(name), str(reason)])))
            return False
        if op:
            self._replaced[name] = ", ".join(filter(None, [op, self._replaced.get(name)]))
            self.ops.add(op.split()[0])
        return True

    def switch_parts(self, quantised: bool) -> None:
        unpacked = " (not quantised)" * quantised
        for name, module in reversed(self._modules.items()):  # children first
            if is_conv1d(module):
                self._cover(TunedConv1D, name, "linear" + unpacked)
            elif _is_a(module, "Experts"):
                self._cover(TunedExperts, name, "moe" + unpacked)
            elif _is_a(module, "", "transformers.models."):
                if is_like_a_norm(module):
                    self._cover(TunedRMSNorm, name, "rms_norm")
                elif is_like_a_feed_forward(module) and self._has_parts_to_fuse(name) and self._cover(TunedMLP, name):
                    if op := module.fused_op():
                        self._replaced[name] = op
                    else:
                        module.__class__ = stock_class(module)

    def _has_parts_to_fuse(self, name: str) -> bool:
        """If not, its layers are in the report themselves."""
        layers, _, others = parts_of(module := self._modules[name])
        is_wrapped = any(next(getattr(module, other).children(), None) for other in others)
        kinds = TunedLinear, TunedConv1D, QuantizedLinear
        return not is_wrapped and any(isinstance(getattr(module, layer), kinds) for layer in layers)

    def switch_attention(self, prefix: str, model: Any) -> None:
        """The implementation is a setting of the config, so a decoder's layers are switched together."""
        from . import interface, lean, rope_patch  # which import transformers

        inside, is_known = dict(model.named_modules(prefix=prefix)), _is_a(model, "Model") and hasattr(model, "layers")
        if is_known:
            layers = [name for name in inside if name.endswith(".self_attn")]
        else:
            layers = [name for name, module in inside.items() if hasattr(module, "is_causal")]
            if not _is_a_plain_decoder(model, [inside[name] for name in layers]):
                return
        around = {name: m for name, m in inside.items() if any(f"{layer}.".startswith(f"{name}.") for layer in layers)}
        try:
            # Each of these is handed the mask, and other code than the library's may go by the implementation's name.
            for name, module in {prefix: model, **around}.items():
                if type(module) is not nn.ModuleList:
                    _require_stock_around_attention(name, module, _HOMES if is_known else "transformers.models.")
            for name in layers:
                interface.prove(inside[name])
        except Unproven as reason:
            self._left |= dict.fromkeys(layers, str(reason))
            wanted = "sdpa" if model.config._attn_implementation == interface.NAME else None
        else:
            self._replaced |= dict.fromkeys(layers, "attention, decode_attention")
            self.ops |= {"attention", "decode_attention"}
            wanted = interface.NAME
        if wanted:
            model.set_attn_implementation(wanted)
        for name in layers if is_known else ():
            is_rotated = _is_a(inside[name], "Attention") and self._cover(rope_patch.TunedRotation, name, "rotary")
            if is_rotated and wanted == interface.NAME:
                self._cover(lean.TunedLayer, name.rpartition(".")[0], "rotary_append")

    def switch_generation(self, name: str, model: Any, graphs: bool) -> None:
        from . import generating, interface

        reason: str | None = "its attention is not the tuned one"
        if model.config._attn_implementation == interface.NAME:
            try:
                require_stock(model)
                generating.TunedGeneration.cover(model)
                reason = generating.obstacle(model)
                model.tunedb_graphs = graphs and not reason
            except Unproven as error:
                reason = str(error)
        if graphs:
            (self._left if reason else self._replaced)[name] = f"no graphs: {reason}" if reason else "graphs"


def _is_a_plain_decoder(model: Any, layers: list[Any]) -> bool:
    """An encoder is left to SDPA, which has nothing to lose to a cache or to repeated heads."""
    inner = (module is not model and hasattr(module, "set_attn_implementation") for module in model.modules())
    is_causal = all(layer.is_causal is True and getattr(layer, "config", None) is model.config for layer in layers)
    is_alone = not (any(inner) or model.config.sub_configs or model.config.is_encoder_decoder)
    home = next(kind.__module__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    return bool(layers and is_causal and is_alone and model._supports_attention_backend) and _is_neutral(home)


@cache
def _is_neutral(home: str) -> bool:
    """Whether a model's code never asks if its attention is SDPA."""
    return '"sdpa"' not in inspect.getsource(sys.modules[home])


def _require_stock_around_attention(name: str, module: nn.Module, homes: str | tuple[str, ...]) -> None:
    try:
        require_stock(module)
        if not _is_a(module, "", homes):
            raise Unproven(f"it is a {type(module).__name__}")
    except Unproven as reason:
        raise Unproven(f"{name or 'the model'} takes part in the attention, and {reason}") from None
