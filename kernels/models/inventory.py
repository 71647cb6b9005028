"""Accounting for each tensor of a checkpoint before any is loaded. `transformers` drops or casts what does not fit."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key

from tunedb import UsageError

from ..checkpoints import layers
from ..checkpoints.schemes import refuse
from ..quant.weights import PARTS
from .key_names import EXPERTS, targets
from .widening import sizes_of

OPTIONS = "key_mapping", "ignore_mismatched_sizes", "num_hidden_layers"  # which bear on what is expected
_PART = re.compile(rf"(.*?)\.?(weight\.(?:{'|'.join(PARTS)})|[^.]*)")
# What a model works out for itself, and older versions of its code stored; and the scales of a rounded cache.
_NEEDLESS = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_extra_state|num_batches_tracked)$"
    r"|(^|\.)(attn|attention|crossattention)\.bias$"
    rf"|\.((q|k|v|kv|prob)_(scale|zero_point)|{'|'.join(layers.FOR_ACTIVATIONS)})$"
)
# Heads for other tasks, and what drafts further tokens. Nothing else uses their results.
_HEADS = re.compile(r"(lm_head|v_head|score|classifier|pooler|seq_relationship|mtp\w*)\.")
_DRAFTS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"
_SCALED = re.compile(r".*\.(act|gelu_impl)\.scales")  # the activations that AWQ scales


class Stored(NamedTuple):
    """A quantised layer of the checkpoint: its name there, and its tensors, which are not yet read from their files."""

    name: str
    tensors: Mapping[str, Tensor]

    def on(self, device: torch.device) -> dict[str, Tensor]:
        return {part: tensor.to(device, copy=True) for part, tensor in self.tensors.items()}


class Inventory:
    """Raises `UsageError` for a tensor that has no place in the model, or is not of the kind that its place needs."""

    def __init__(self, model: Any, tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> None:
        """`options` are the caller's keywords to `from_pretrained`."""
        self.quantised: dict[str, list[Stored]] = defaultdict(list)  # by the parameter that they stand for
        self.plain: set[str] = set()  # the model's keys that `transformers` will load
        self.scaled: dict[str, int] = {}  # each activation that has scales, and how many
        self._options = options
        self._model, self._state, self._modules = model, model.state_dict(keep_vars=True), dict(model.named_modules())
        self._target = targets(model, self._state, options.get("key_mapping"))
        by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key in sorted(tensors, key=dot_natural_key):
            name, part = _PART.fullmatch(key).groups()  # type: ignore[union-attr]
            by_layer[name][part] = tensors[key]
        quantised = {name for name, parts in by_layer.items() if parts.keys() & {*layers.SIGNS, "weight.header"}}
        self._is_quantised = bool(quantised)
        for name, parts in by_layer.items():
            if name in quantised:
                self._add_layer(Stored(name, parts))
                continue
            for part, tensor in parts.items():
                self._add_plain(f"{name}.{part}" if name else part, tensor)
        if both := sorted(self.plain & self.quantised.keys()):
            raise refuse(f"{both[0]}, of which some is quantised and some is not")

    def _add_layer(self, stored: Stored) -> None:
        key, is_rearranged = self._target(f"{stored.name}.weight")
        if key not in self._state:
            self._require_needless(f"{stored.name}.{min(stored.tensors)}", key)
        elif is_rearranged and not key.endswith(EXPERTS):
            raise refuse(f"{stored.name}, which is quantised, and which this architecture rearranges as it is loaded")
        elif is_rearranged:
            self.quantised[key].append(stored)
        else:  # its bias is loaded as usual, and so is whatever else a router holds
            prefix = key.removesuffix("weight")
            own = {part for part in stored.tensors if part != "weight" and prefix + part in self._state}
            for part in own:
                self._add_plain(f"{stored.name}.{part}", stored.tensors[part])
            self.quantised[key].append(Stored(stored.name, {p: t for p, t in stored.tensors.items() if p not in own}))

    def _add_plain(self, stored: str, tensor: Any) -> None:
        key, is_rearranged = self._target(stored)
        if key in self._state:
            holds_codes = not tensor.is_floating_point() or tensor.element_size() == 1
            if holds_codes and isinstance(self._state[key], nn.Parameter) and self._state[key].is_floating_point():
                raise refuse(f"{stored}, which is in {tensor.dtype} and has no scale of its own that tunedb knows")
            may_differ = is_rearranged or self._options.get("ignore_mismatched_sizes")
            if tensor.shape != (shape := self._state[key].shape) and not may_differ:
                raise UsageError(f"{stored} is {[*tensor.shape]}, where the model has {[*shape]}")
            self.plain.add(key)
        elif _SCALED.fullmatch(key) and self._is_an_activation(name := key.removesuffix(".scales"), tensor):
            self.scaled[name] = len(tensor)
        elif self._is_quantised or self._may_change_a_layer(key, tensor):
            is_idle = key.endswith(".bias") and key.removesuffix(".bias") in self._modules and not tensor.any()
            if not is_idle:
                self._require_needless(stored, key)

    def _is_an_activation(self, name: str, scales: Tensor) -> bool:
        if name not in self._modules or self._modules[name].state_dict() or not scales.is_floating_point():
            return False
        beside = filter(None, map(sizes_of, self._modules[name.rpartition(".")[0]].children()))
        return any(scales.shape == (n,) for n, _ in beside)

    def _may_change_a_layer(self, key: str, tensor: Any) -> bool:
        """Plain checkpoints often have parts for other tasks, and tables of indices. `transformers` lists those."""
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            return False
        owner = self._owner(key)
        return bool(sizes_of(self._modules[owner])) or _is_in_a_layer(owner)

    def _owner(self, key: str) -> str:
        """The innermost of the model's modules that it lies in."""
        while key not in self._modules:
            key = key.rpartition(".")[0]
        return key

    def _require_needless(self, stored: str, key: str) -> None:
        owner = self._owner(key)
        rest = key.removeprefix(owner).lstrip(".")
        is_declared = any(re.search(pattern, key) for pattern in self._model._keys_to_ignore_on_load_unexpected or ())
        is_derived = rest in self._modules[owner]._non_persistent_buffers_set
        is_head = _HEADS.match(rest) and not _is_in_a_layer(owner)
        if not (is_declared or is_derived or is_head or _NEEDLESS.search(key) or self._is_past_the_end(owner, rest)):
            raise layers.unknown(stored)

    def _is_past_the_end(self, owner: str, rest: str) -> bool:
        """In a layer that the caller has cut off, or in one with which an engine may guess further tokens."""
        stack, index = self._modules[owner], rest.partition(".")[0]
        if not isinstance(stack, nn.ModuleList) or not index.isdigit():
            return False
        config = self._model.config.get_text_config()
        drafts = max(getattr(config, name, None) or 0 for name in _DRAFTS)
        return "num_hidden_layers" in self._options or int(index) < len(stack) + drafts


def _is_in_a_layer(name: str) -> bool:
    return any(word.isdigit() for word in name.split("."))
