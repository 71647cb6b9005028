"""Building a model from its config alone, on the meta device, as one GPU of a group would hold it."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from tunedb import LayerScheme, Quantization, UsageError

from ...checkpoints.schemes import form_of
from ...quant.weights import blank, common_form
from ...tensors import cdiv
from ..layers.overlays import TunedExperts
from ..layers.proof import Unproven
from ..layers.quantized import become_experts, become_linear, expert_layers
from .key_names import expert_roles, stored_names
from .quantizer import model_class, without_quantization
from .widening import Widening, classes_of, sizes_of

_EXPERTS = {"gate_up_proj": -2, "down_proj": -1}  # each GPU has a share of every expert, which some plans leave unsaid


class Unbuildable(Exception):
    """What `transformers` said against a config."""


def skeleton_of(fields: Mapping[str, Any], dtype: str, ranks: int) -> Any:
    try:
        config, quantization = without_quantization(transformers.AutoConfig.for_model(**fields))
        with torch.device("meta"):
            kind = model_class(config)
            build = getattr(kind, "from_config", None) or kind._from_config
            model = build(config, dtype=getattr(torch, dtype))
    except UsageError:
        raise
    except Exception as error:  # its errors have no common class
        raise Unbuildable(str(error).strip()[:200]) from error
    if ranks > 1:
        _divide(model, ranks)
    if quantization:
        _quantise(model, quantization)
    return model


def _divide(model: Any, ranks: int) -> None:
    """By the architecture's own plan. Where there are more GPUs than heads of keys, each has one head."""
    if not (plan := model.tp_plan):
        raise UsageError(f"transformers has no plan to divide a {type(model).__name__} among GPUs")

    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or ranks
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    _share("num_attention_heads", heads, ranks)
    if ranks % kv_heads:
        _share("num_key_value_heads", kv_heads, ranks)
    for name, parameter in [*model.named_parameters(remove_duplicate=False)]:
        owner, _, own = name.rpartition(".")
        module, shape = model.get_submodule(owner), [*parameter.shape]
        axis = _divided_axis(plan, name, parameter.ndim)
        if axis is None or isinstance(module, nn.Embedding):
            continue
        if owner.endswith(("k_proj", "v_proj")) and ranks % kv_heads == 0:
            shape[axis] //= kv_heads
        elif module is model.get_output_embeddings():
            shape[axis] = cdiv(shape[axis], ranks)
        else:
            shape[axis] = _share(name, shape[axis], ranks)
        setattr(module, own, nn.Parameter(parameter.new_empty(shape)))


def _share(name: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise UsageError(f"the model's {name}, {size}, cannot be divided among {ranks} GPUs")
    return size // ranks


def _divided_axis(plan: Mapping[str, Any], name: str, dimensions: int) -> int | None:
    """Of a parameter. The plan names either that or its module. A bias goes with its weight's rows."""
    pattern = re.sub(r"\b\d+\b", "*", name)
    owner, _, own = pattern.rpartition(".")
    if owner.endswith(".experts") and own in _EXPERTS:
        return _EXPERTS[own]
    style = str(plan.get(pattern) or plan.get(owner))
    is_a_bias = dimensions == 1 or name.endswith("bias")
    if "colwise" in style:
        return -1 if is_a_bias else -2
    if "rowwise" in style and not is_a_bias:
        return -1
    return None


def _quantise(model: Any, quantization: Quantization) -> None:
    """As `from_pretrained` would, if the checkpoint has just the layers that its config calls for."""
    stored, roles, widened = stored_names(model), expert_roles(model), Widening(model)

    def scheme_of(name: str, module: nn.Module) -> LayerScheme | None:
        return quantization.scheme_of(name, stored(name), classes=classes_of(module))

    for name, module in [*model.named_modules()]:
        if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3:
            e, k, n = module.down_proj.shape
            firsts, seconds = expert_layers(f"{name}.", e, roles).values()
            layers = [(scheme_of(layer, module), n, k) for layer in firsts]
            layers += [(scheme_of(layer, module), k, n) for layer in seconds]
            if forms := [(form_of(scheme, columns), rows) for scheme, rows, columns in layers if scheme]:
                try:
                    activation = TunedExperts.probe(module)
                except Unproven as reason:
                    raise UsageError(f"tunedb cannot run the quantised experts of {name}: {reason}") from None
                form = common_form(forms)
                become_experts(module, (blank(form, e * 2 * n, k), blank(form, e * k, n)), activation, e)
        elif (sizes := sizes_of(module)) and (scheme := scheme_of(name, module)) and not widened.reason(module):
            n, k = module.weight.shape if isinstance(module, nn.Linear) else sizes
            become_linear(module, blank(form_of(scheme, k), n, k, bool(scheme.activations)), module.bias)
