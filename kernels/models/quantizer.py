"""The part of `from_pretrained` that runs inside `transformers`. All uses of its loading internals are here."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tunedb import UsageError

from ..checkpoints import layers
from ..checkpoints.config import Quantization, quantization_of, refuse
from ..quant.weights import PARTS, QuantizedWeight, stacked
from .converting import sizes_of
from .modules import TunedExperts
from .proof import Unproven
from .quantized import ROLES, become_experts, become_linear

METHOD = "tunedb"
ROOM = "tunedb_room"  # a buffer as large as a layer's weights. It counts in a device map, and shows where they go
EXPERTS = "gate_up_proj", "down_proj"


def without_quantization(config: Any) -> tuple[Any, Quantization | None]:
    found, config = quantization_of(config), copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    return config, found


def model_class(config: Any) -> Any:
    """The one that the config names; or else the most likely."""
    if (
        "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
        and "transformers_modules" in type(config).__module__
    ):
        return transformers.AutoModelForCausalLM
    named = (getattr(transformers, name, None) for name in getattr(config, "architectures", None) or ())
    likely = transformers.AutoModelForCausalLM if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None
    return next(filter(None, named), likely or transformers.AutoModel)


def expert_roles(model: Any) -> tuple[str, ...]:
    """What this architecture's checkpoints call an expert's gate, up and down layers."""
    converters = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightConverter)]
    sources = [s for name in EXPERTS for c in converters if name in str(c.target_patterns) for s in c.source_patterns]
    roles = [found[1] for source in sources if (found := re.search(r"(\w+)\\?\.weight", source))]
    return tuple(dict.fromkeys(roles)) if len({*roles}) == len(ROLES) else ROLES


@register_quantization_config(METHOD)
class Loading(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, quantization: Quantization | None = None) -> None:
        self.quant_method, self.quantization = METHOD, quantization


class Stored(NamedTuple):
    """A quantised layer of the checkpoint: its name there, and the file of each of its tensors."""

    name: str
    files: Mapping[str, Any]

    def on(self, device: torch.device) -> dict[str, Tensor]:
        return {part: file.get_tensor(f"{self.name}.{part}").to(device, copy=True) for part, file in self.files.items()}

    @property
    def size(self) -> int:
        slices = (file.get_slice(f"{self.name}.{part}") for part, file in self.files.items())
        return sum(
            torch.Size(s.get_shape()).numel() * int(re.findall(r"\d+", s.get_dtype() + "8")[0][:2]) // 8 for s in slices
        )


@register_quantizer(METHOD)
class Loader(HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Sequence[str], **_: Any) -> None:
        """Take the quantised layers' weights out of the model, so that nothing is allocated for them."""
        self._open, self._later = ExitStack(), list[Callable[[], None]]()
        self._quantization: Quantization | None = self.quantization_config.quantization
        files = [self._open.enter_context(safe_open(f, "pt")) for f in checkpoint_files if f.endswith(".safetensors")]
        found: dict[str, list[Stored]] = defaultdict(list)
        for target, stored in _targets(model, _quantised_layers(files)):
            found[target].append(stored)
        if self._quantization and not found:
            raise refuse("a checkpoint that has a quantization_config, and no quantised layer in safetensors files")
        for owner in dict.fromkeys(target.rpartition(".")[0] for target in found):
            own = {t.rpartition(".")[2]: stored for t, stored in found.items() if t.rpartition(".")[0] == owner}
            self._prepare(model, owner, own)
            model._keys_to_ignore_on_load_unexpected.add(rf"(^|\.){re.escape(owner)}\.")
        model._keys_to_ignore_on_load_unexpected.add(r"\.[kv]_scale$")  # of a quantised cache, which ours is not

    def finish(self, model: Any) -> None:
        """Read the layers, and leave the model as if it had been quantised here."""
        with self._open, torch.no_grad():
            for step in self._later:
                step()
        self.remove_quantization_config(model)
        for part in (*model.modules(), *(getattr(module, "config", None) for module in model.modules())):
            for name in ("quantization_config", "_is_quantized") if part is not None else ():
                vars(part).pop(name, None)

    def _prepare(self, model: Any, name: str, stored: Mapping[str, list[Stored]]) -> None:
        module = model.get_submodule(name)
        if stored.keys() == {*EXPERTS}:
            step = self._experts(name, module, stored, expert_roles(model))
        elif stored.keys() == {"weight"} and module.weight.ndim == 2:
            step = self._layer(name, module, stored["weight"][0])
        else:
            raise refuse(f"{name}, a {type(module).__name__} whose {' and '.join(stored)} is quantised")
        for parameter in stored:
            delattr(module, parameter)
        size = sum(layer.size for each in stored.values() for layer in each)
        module.register_buffer(ROOM, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
        module._is_hf_initialized = True

        def read() -> None:
            device = getattr(module, ROOM).device
            if device.type == "meta":
                raise UsageError(f"{name} is quantised, and so cannot be offloaded. Give a device_map of GPUs, or none")
            delattr(module, ROOM)
            step(device)

        self._later.append(read)

    def _layer(self, name: str, module: Any, stored: Stored) -> Callable[[torch.device], None]:
        sizes, (n, k), dtype = sizes_of(module), module.weight.shape, module.weight.dtype

        def read(device: torch.device) -> None:
            weight = self._read(name, stored, tensors := stored.on(device), *(sizes or (n, k)))
            if not sizes:  # a router or an embedding, whose own code reads its weight
                module.weight = nn.Parameter(weight.dequantize(dtype))
                return
            bias = getattr(module, "bias", None)
            if bias is None and "bias" in tensors and tensors["bias"].any():  # AutoGPTQ gives every layer one
                bias = nn.Parameter(tensors["bias"].to(dtype))
            become_linear(module, weight, bias)

        return read

    def _experts(
        self, name: str, module: Any, stored: Mapping[str, list[Stored]], roles: tuple[str, ...]
    ) -> Callable[[torch.device], None]:
        try:
            activation = TunedExperts.probe(module)
        except Unproven as reason:
            raise refuse(f"the quantised experts of {name}: {reason}") from None
        count, k, n = module.down_proj.shape
        if [len(stored[part]) for part in EXPERTS] != [2 * count, count]:
            raise UsageError(f"the checkpoint lacks some of the {count} experts of {name}, or has them unquantised")

        def place(layer: Stored) -> tuple[int, int]:
            *_, expert, role = layer.name.split(".")
            return int(expert), roles.index(role)

        def read(device: torch.device) -> None:
            weights = [
                stacked(
                    [self._read(name, layer, layer.on(device), *sizes) for layer in sorted(stored[part], key=place)]
                )
                for part, sizes in zip(EXPERTS, ((n, k), (k, n)), strict=True)
            ]
            become_experts(module, weights, activation, count)
            module.roles = roles

        return read

    def _read(self, name: str, stored: Stored, tensors: Mapping[str, Tensor], n: int, k: int) -> QuantizedWeight:
        if "weight.header" in tensors:  # as version 0.1 saved a model
            if (weight := QuantizedWeight.from_state_dict(tensors, "weight.")).shape != (n, k):
                raise UsageError(f"{stored.name} is {[*weight.shape]}, where the model has {[n, k]}")
            return weight
        if not (quantization := self._quantization) or not quantization.targets:
            raise UsageError(f"{stored.name} is quantised, but config.json has no quantization_config that says how")
        scheme = quantization.scheme_of(stored.name) or quantization.scheme_of(name) or quantization.targets[-1][1]
        return layers.read(stored.name, tensors, n, k, scheme)


def _quantised_layers(files: Sequence[Any]) -> list[Stored]:
    by_layer: dict[str, dict[str, Any]] = defaultdict(dict)
    for file, key in ((each, key) for each in files for key in each.keys()):  # noqa: SIM118 (it is no dict)
        name, part = re.fullmatch(rf"(.*?)\.?((?:weight\.(?:{'|'.join(PARTS)}))|[^.]*)", key).groups()  # type: ignore[union-attr]
        by_layer[name][part] = file
    found = [Stored(name, parts) for name, parts in by_layer.items() if {*layers.SIGNS, "weight.header"} & parts.keys()]
    for name in by_layer.keys() - {stored.name for stored in found}:
        for part, file in by_layer[name].items():  # `transformers` would cast these, and drop their scales
            if (dtype := file.get_slice(key := f"{name}.{part}".lstrip(".")).get_dtype()).startswith(
                ("F8", "F4", "I8")
            ):
                raise refuse(f"{key}, which is in {dtype} and has no scale of its own that tunedb knows")
    return found


def _targets(model: Any, stored: Sequence[Stored]) -> Iterator[tuple[str, Stored]]:
    """The parameter that each would have been loaded into. Those of a part that the model lacks are left out."""
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    for layer in stored:
        key, by = rename_source_key(f"{layer.name}.weight", renamings, converters, model.base_model_prefix, state)
        if by and not key.endswith(EXPERTS):
            raise refuse(f"{layer.name}, which is quantised, and which this architecture rearranges as it is loaded")
        if key in state or (key := f"{layer.name}.weight") in state:
            yield key, layer
