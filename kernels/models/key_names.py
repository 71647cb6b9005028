"""Between a model's names and its checkpoint's, which `transformers` changes as it loads and saves."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from .quantized import ROLES

EXPERTS = "gate_up_proj", "down_proj"


class Target(NamedTuple):
    key: str
    is_rearranged: bool  # as by joining or splitting


def targets(model: Any, state: Mapping[str, Any], key_mapping: Any = None) -> Callable[[str], Target]:
    """Gives what a checkpoint's key is loaded into. That need not be in the model's state."""
    transforms = get_model_conversion_mapping(model, key_mapping)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]

    def target(key: str) -> Target:
        found, by = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if found not in state and key in state:
            return Target(key, False)
        return Target(found, bool(by))

    return target


def stored_keys(model: Any, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """What `save_pretrained` would write, on the meta device; and the new key of each tensor that is only renamed."""
    given = {key: torch.empty_like(tensor, device="meta") for key, tensor in state.items()}
    written = revert_weight_conversion(model, given)
    by_identity = {id(tensor): key for key, tensor in written.items()}
    return written, {key: by_identity[id(tensor)] for key, tensor in given.items() if id(tensor) in by_identity}


def stored_names(model: Any) -> Callable[[str], str]:
    """Gives what a checkpoint calls one of the model's layers."""
    transforms = get_model_conversion_mapping(model, add_legacy=False)[::-1]
    renamings = [each.reverse_transform() for each in transforms if not isinstance(each, WeightConverter)]
    return lambda name: rename_source_key(f"{name}.weight", renamings, [])[0].removesuffix(".weight")


def rearranges(model: Any) -> bool:
    return any(isinstance(transform, WeightConverter) for transform in get_model_conversion_mapping(model))


def rebuilds(model: Any) -> bool:
    """Whether `transformers` gives it other modules for a compressed-tensors checkpoint, as it does Llama 4."""
    patches = (MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__) for module in model.modules())
    return any("compressed-tensors" in patch["quantization_methods"] for patch in patches if patch)


def expert_roles(model: Any) -> tuple[str, ...]:
    """What this architecture's checkpoints call an expert's gate, up and down layers."""
    converters = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightConverter)]
    sources = [s for name in EXPERTS for c in converters if name in str(c.target_patterns) for s in c.source_patterns]
    roles = [found[1] for source in sources if (found := re.search(r"(\w+)\\?\.weight", source))]
    return tuple(dict.fromkeys(roles)) if len({*roles}) == len(ROLES) else ROLES
