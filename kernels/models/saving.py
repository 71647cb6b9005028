"""`save_pretrained` for a model that has packed weights."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from ..checkpoints.writing import Kind, config_of, written
from ..quant.weights import PARTS, QuantizedWeight
from .quantized import QuantizedExperts, QuantizedLinear


def make_saveable(model: nn.Module) -> None:
    """Each model of `transformers` in it that has packed weights."""
    for module in model.modules():
        is_packed = any(isinstance(part, QuantizedLinear | QuantizedExperts) for part in module.modules())
        if is_packed and hasattr(type(module), "save_pretrained") and hasattr(module, "base_model_prefix"):
            vars(module)["save_pretrained"] = partial(save_pretrained, module)


def save_pretrained(
    model: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, *args: Any, **keywords: Any
) -> Any:
    """As the model's own, with its packed weights as compressed-tensors."""
    state: dict[str, Tensor] = dict(model.state_dict() if state_dict is None else state_dict)
    kinds: dict[str, Kind] = {}
    others = []
    for name, module in model.named_modules():
        for weight, names in _layers_of(name, module).items():
            if f"{weight}.header" in state:
                packed = QuantizedWeight.from_state_dict(state, f"{weight}.")
                for part in PARTS:
                    state.pop(f"{weight}.{part}", None)
                kind, layers = written(packed, len(names))
                kinds |= dict.fromkeys(names, kind)
                state |= {f"{n}.{part}": t for n, layer in zip(names, layers, strict=True) for part, t in layer.items()}
        own = [parameter.ndim for parameter in module.parameters(recurse=False)]
        if name not in kinds and not isinstance(module, nn.Embedding):
            others += [name] * (2 in own) + [rf"re:{name}\..*"] * (3 in own)  # a reader has a layer for each expert
    if kinds:
        model.config.quantization_config = config_of(kinds, others)
    try:
        return type(model).save_pretrained(model, save_directory, is_main_process, state, *args, **keywords)
    finally:
        vars(model.config).pop("quantization_config", None)


def _layers_of(name: str, module: nn.Module) -> dict[str, list[str]]:
    """By each of its packed weights: the layers that a checkpoint has in its place."""
    if isinstance(module, QuantizedExperts):
        parts = {"gate_up_proj": module.roles[:2], "down_proj": module.roles[2:]}
        return {f"{name}.{p}": [f"{name}.{e}.{role}" for e in range(module.count) for role in parts[p]] for p in parts}
    return {f"{name}.weight": [name]} if isinstance(module, QuantizedLinear) else {}
