"""`save_pretrained` for a model that has packed weights."""

import sys
from collections.abc import Mapping
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from tunedb import UsageError

from ...checkpoints import config as configs
from ...checkpoints.folders import replacing
from ...checkpoints.writing import Kind, written
from ...quant.weights import PARTS, QuantizedWeight
from ..layers.quantized import QuantizedExperts, QuantizedLinear, guard_adapter
from .conversions import is_of_another_library
from .widening import is_transposed


def make_saveable(model: nn.Module) -> None:
    """Each model of `transformers` in it that has packed weights. Adapters that it has already are guarded too."""
    for module in model.modules():
        guard_adapter(module, "base_layer", dict(module.named_children()).get("base_layer"))
        is_pretrained = hasattr(type(module), "save_pretrained") and hasattr(module, "base_model_prefix")
        if is_pretrained and has_packed_weights(module):
            vars(module)["save_pretrained"] = partial(save_pretrained, module)
    if has_packed_weights(model):
        vars(model)["tunedb_saveable"] = Saveable()


class Saveable:
    """Making one covers the models around a quantised part. So does unpickling it, in a process that is new."""

    def __init__(self) -> None:
        if library := sys.modules.get("transformers.modeling_utils"):
            _cover_outer_models(library.PreTrainedModel)

    def __reduce__(self) -> tuple[Any, ...]:
        return Saveable, ()


def has_packed_weights(model: nn.Module) -> bool:
    return any(isinstance(part, QuantizedLinear | QuantizedExperts) for part in model.modules())


@cache
def _cover_outer_models(base: Any) -> None:
    """A part cannot find the models around it, so each looks for packed weights as it is saved."""
    stock = base.save_pretrained

    @wraps(stock)
    def save(model: Any, *args: Any, **keywords: Any) -> Any:
        if "save_pretrained" in vars(model) or not has_packed_weights(model):
            return stock(model, *args, **keywords)
        make_saveable(model)
        return model.save_pretrained(*args, **keywords)

    base.save_pretrained = save


def save_pretrained(
    model: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, *args: Any, **keywords: Any
) -> Any:
    """As the model's own, with its packed weights as compressed-tensors. If it fails, the folder is as it was."""
    state: dict[str, Tensor] = dict(model.state_dict() if state_dict is None else state_dict)
    kinds = {}
    if not getattr(model, "_hf_peft_config_loaded", False):  # or else only the adapter is saved
        _require_saveable(model)
        kinds = _convert(model, state)
    if kinds:
        renamed = _renamed(model, state, kinds) if keywords.get("save_original_format", True) else None
        keywords["save_original_format"] = renamed is not None
        model.config.quantization_config = _config(model, state, kinds, renamed)
    save = partial(type(model).save_pretrained, model)
    try:
        if not model.should_save_on_this_rank(is_main_process):
            return save(save_directory, is_main_process, state, *args, **keywords)
        with replacing(Path(save_directory)) as draft:
            return save(draft, True, state, *args, **keywords)
    finally:
        if kinds:
            del model.config.quantization_config


def _require_saveable(model: nn.Module) -> None:
    for name, _ in model.named_modules():
        if name.endswith(".base_layer"):
            raise UsageError(
                f"{name.removesuffix('.base_layer')} has an adapter, which no reader would find. "
                "Save that with the PEFT model's save_pretrained, and this model after its unload()"
            )
    foreign = [name for name, module in model.named_modules() if is_of_another_library(module)]
    if foreign or getattr(model, "hf_quantizer", None):
        raise UsageError(
            f"{foreign[0] if foreign else 'a part of the model'} is still another library's, and one checkpoint cannot "
            "have its quantised layers and ours. Load the model with tunedb_kernels.from_pretrained, and save that"
        )


def _convert(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Kind]:
    """Put compressed-tensors' layers in place of the state's packed weights. Gives the kind of each."""
    kinds: dict[str, Kind] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for weight, names in _layers_of(name, module).items():
            if f"{weight}.header" not in state:
                continue
            packed = QuantizedWeight.from_state_dict(state, f"{weight}.")
            for part in PARTS:
                state.pop(f"{weight}.{part}", None)
            kind, layers = written(packed, len(names))
            for layer, tensors in zip(names, layers, strict=True):
                kinds[layer] = kind
                state |= {f"{layer}.{part}": tensor for part, tensor in tensors.items()}
    return kinds


def _layers_of(name: str, module: nn.Module) -> dict[str, list[str]]:
    """By each of its packed weights: the layers that a checkpoint has in its place."""
    if isinstance(module, QuantizedExperts):
        return {f"{name}.{weight}": layers for weight, layers in module.layer_names(f"{name}.").items()}
    return {f"{name}.weight": [name]} if isinstance(module, QuantizedLinear) else {}


class _Renamed(NamedTuple):
    """Names in the files."""

    quantised: dict[str, str]  # by those in the model
    plain: list[str]


def _renamed(model: Any, state: Mapping[str, Tensor], kinds: Mapping[str, Kind]) -> _Renamed | None:
    """None if the architecture's original format would join or split a quantised layer, or part its tensors."""
    from .key_names import stored_keys  # which imports transformers

    try:
        tensors, keys = stored_keys(model, state)
    except Exception:  # from joining packed tensors; the errors have no common class
        return None
    found: dict[str, str] = {}
    for key in state:
        layer, _, part = key.rpartition(".")
        if layer in kinds:
            name, _, stored_part = keys.get(key, "").rpartition(".")
            if stored_part != part or found.setdefault(layer, name) != name:
                return None
    quantised = {*found.values()}
    plain = [name for name in _matrices(tensors) if name not in quantised]
    return None if kinds.keys() & plain else _Renamed(found, plain)


def _matrices(state: Mapping[str, Tensor]) -> list[str]:
    return [key.rpartition(".")[0] for key, tensor in state.items() if tensor.ndim > 1 and "." in key]


def _config(model: Any, state: Mapping[str, Tensor], kinds: Mapping[str, Kind], renamed: _Renamed | None) -> Any:
    from .key_names import rearranges, rebuilds

    modules = dict(model.named_modules(remove_duplicate=False))
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    plain = [name for name in linear + _matrices(state) if name not in kinds]
    every_name = dict(kinds)
    if renamed is not None:
        every_name |= {name: kinds[layer] for layer, name in renamed.quantised.items()}
        plain += renamed.plain
    config = configs.config_of(every_name, plain)
    experts: list[Kind | None] = [kind for name, kind in kinds.items() if name not in modules]
    if experts or rearranges(model):
        if any(key.endswith(".down_proj") and tensor.ndim == 3 for key, tensor in state.items()):
            experts.append(None)
        configs.describe_experts(config, experts)
    if rebuilds(model):
        configs.stop_transformers(config, "transformers would look for a layer for each expert")
    if any(is_transposed(modules[name]) for name in kinds if name in modules):
        configs.stop_transformers(config, "transformers has no quantised Conv1D")
    if any(type(module).__name__ == "ScaledActivation" for module in modules.values()):
        configs.stop_all_others(config, "this model has AWQ's scales for activations")
    if any(getattr(module, "has_added_bias", False) for module in modules.values()):
        configs.stop_all_others(config, "this model has biases that its architecture lacks")
    return config
