"""Which modules of a `transformers` model get which overlay, from the smallest up to the model itself."""

from contextlib import suppress
from typing import Any

from torch import nn

from .layers.hollow import prompts
from .layers.overlays import Overlay, TunedConv1D, TunedExperts, TunedLinear, TunedMLP, TunedRMSNorm, stock_class
from .layers.proof import Unproven, mentions, odd_parameters, require_stock
from .layers.quantized import QuantizedLinear
from .layers.recognition import is_conv1d, is_like_a_feed_forward, is_like_a_norm, is_like_experts, is_whisper, parts_of

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")  # whose whole layers are known
_HOMES = tuple(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES)
_ASKS_FOR_SDPA = '(?<!: str = )"sdpa"'  # other than as an argument's default


def switch(
    modules: dict[str, Any], replaced: dict[str, str], left: dict[str, str], *, quantised: bool, graphs: bool
) -> None:
    """Adds to the two parts of the report."""
    work = _Swaps(modules, replaced, left)
    work.switch_parts(quantised)
    for name, model in modules.items():
        if _is_a_model(model):
            work.switch_attention(name, model, graphs)
    for model in generators_of(modules).values():
        _switch_generation(model, graphs)


def generators_of(modules: dict[str, Any]) -> dict[str, Any]:
    return {name: m for name, m in modules.items() if hasattr(type(m), "_sample") and hasattr(m, "config")}


def _switch_generation(model: Any, graphs: bool) -> None:
    from .generation import continuous_batching, generate
    from .layers import tuned_attention

    with suppress(Unproven):
        require_stock(model)
        is_tuned = model.config.get_text_config(decoder=True)._attn_implementation == tuned_attention.NAME
        if is_tuned or (graphs and is_whisper(model)):
            generate.TunedGeneration.cover(model)
            return
    if tuned_attention.tuned_configs(model):
        continuous_batching.TunedBatching.cover(model)


def _is_a(module: nn.Module, ending: str, homes: str | tuple[str, ...] = _HOMES) -> bool:
    """Of a class from there, or a subclass. By default that is a family whose whole layers are known."""
    return any(kind.__module__.startswith(homes) and kind.__name__.endswith(ending) for kind in type(module).__mro__)


def _is_a_model(module: nn.Module) -> bool:
    return _is_a(module, "", "transformers.models.") and hasattr(module, "set_attn_implementation")


def _holds(outer: str, inner: str) -> bool:
    """By their names. A module holds itself."""
    return not outer or f"{inner}.".startswith(f"{outer}.")


class _Swaps:
    def __init__(self, modules: dict[str, Any], replaced: dict[str, str], left: dict[str, str]) -> None:
        self._modules, self._replaced, self._left = modules, replaced, left
        self._is_an_encoder = {bool(m.is_causal) for m in modules.values() if hasattr(m, "is_causal")} == {False}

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
        return True

    def switch_parts(self, quantised: bool) -> None:
        unpacked = " (not quantised)" if quantised else ""
        for name, module in reversed(self._modules.items()):  # children first
            if is_conv1d(module):
                self._cover(TunedConv1D, name, "linear" + unpacked)
            elif _is_a(module, "", "transformers.models."):
                if is_like_experts(module):
                    self._cover(TunedExperts, name, "moe" + unpacked)
                elif is_like_a_norm(module):
                    self._cover(TunedRMSNorm, name, "rms_norm")
                elif is_like_a_feed_forward(module) and self._has_parts_to_fuse(name):
                    self._fuse(name)

    def _fuse(self, name: str) -> None:
        if not self._cover(TunedMLP, name):
            return
        module = self._modules[name]
        op = module.fused_op()
        # Next to an encoder's products a fused activation saves the GPU nothing, and it costs the host more.
        if op and not (op == "linear" and self._is_an_encoder):
            self._replaced[name] = op
        else:
            module.__class__ = stock_class(module)

    def _has_parts_to_fuse(self, name: str) -> bool:
        """If not, its layers are in the report themselves."""
        layers, _, others = parts_of(module := self._modules[name])
        is_wrapped = any(next(getattr(module, other).children(), None) for other in others)
        kinds = TunedLinear, TunedConv1D, QuantizedLinear
        return not is_wrapped and any(isinstance(getattr(module, layer), kinds) for layer in layers)

    def switch_attention(self, prefix: str, model: Any, graphs: bool) -> None:
        """The implementation is a setting of the config, so a decoder's layers are switched together."""
        from .layers import lean, rotary, tuned_attention  # which import transformers

        inside, is_known = dict(model.named_modules(prefix=prefix)), _is_a(model, "Model") and hasattr(model, "layers")
        if is_known:
            layers = [name for name in inside if name.endswith(".self_attn")]
        else:
            layers = [name for name, module in inside.items() if hasattr(module, "is_causal")]
            if not _is_a_plain_decoder(model, [inside[name] for name in layers]):
                return
        around = {name: m for name, m in inside.items() if any(_holds(name, layer) for layer in layers)}
        try:
            if not is_known and mentions(model, _ASKS_FOR_SDPA):
                raise Unproven("its model's code asks whether its attention is SDPA")
            # Each of these is handed the mask, and other code than the library's may go by the implementation's name.
            for name, module in around.items():
                if type(module) is not nn.ModuleList:
                    _require_stock_around_attention(name, module, _HOMES if is_known else "transformers.models.")
            for name in layers:
                tuned_attention.prove(inside[name])
        except Unproven as reason:
            self._left |= dict.fromkeys(layers, str(reason))
            is_tuned = False
        else:
            # Graphs need this implementation, which is exact for the calls that it hands on, too.
            is_tuned = self._report_attention(prefix, layers) or graphs
        if is_tuned:
            model.set_attn_implementation(tuned_attention.NAME)
        elif model.config._attn_implementation == tuned_attention.NAME:
            model.set_attn_implementation("sdpa")
        if not is_known:
            return
        for name in layers:
            if not _is_a(inside[name], "Attention"):
                continue
            is_rotated = self._cover(rotary.TunedRotation, name, "rotary")
            if is_rotated and is_tuned:
                self._cover(lean.TunedLayer, name.rpartition(".")[0], "rotary_append")

    def _report_attention(self, decoder: str, layers: list[str]) -> bool:
        """By what each layer really hands its attention. Gives whether the ops take any of that."""
        from .layers import tuned_attention

        run = self._dry_run(decoder, layers)
        for name in layers:
            calls = run.calls.get(self._modules[name], [])
            reasons = [*filter(None, map(tuned_attention.objection, calls))]
            if len(reasons) < len(calls):
                self._replaced[name] = "attention, decode_attention"
            elif reasons:
                self._left[name] = reasons[0]
            else:
                error = run.errors.get(self._modules[name]) or next(iter(run.errors.values()), "no error")
                self._left[name] = f"a dry run of the model did not reach its attention ({error})"
        return any(name in self._replaced for name in layers)

    def _dry_run(self, decoder: str, layers: list[str]) -> Any:
        """Of the outermost model that runs on text alone, since each may add to the arguments of those within."""
        from .layers import dry_run, tuned_attention

        config = self._modules[decoder].config
        for name, model in self._modules.items():
            if _is_a_model(model) and _holds(name, decoder):
                for inputs in prompts(model):
                    run = dry_run.DryRun(model, [config, *tuned_attention.tuned_configs(model)], **inputs)
                    if any(self._modules[layer] in run.calls for layer in layers):
                        return run
        return run


def _is_a_plain_decoder(model: Any, layers: list[Any]) -> bool:
    """An encoder is left to SDPA, which has nothing to lose to a cache or to repeated heads."""
    inner = (module is not model and hasattr(module, "set_attn_implementation") for module in model.modules())
    is_causal = all(layer.is_causal is True and getattr(layer, "config", None) is model.config for layer in layers)
    is_alone = not (any(inner) or model.config.sub_configs or model.config.is_encoder_decoder)
    return bool(layers and is_causal and is_alone and model._supports_attention_backend)


def _require_stock_around_attention(name: str, module: nn.Module, homes: str | tuple[str, ...]) -> None:
    try:
        require_stock(module)
        if not _is_a(module, "", homes):
            raise Unproven(f"it is a {type(module).__name__}")
    except Unproven as reason:
        raise Unproven(f"{name or 'the model'} takes part in the attention, and {reason}") from None
