"""The part of `from_pretrained` that runs inside `transformers`, as one of its quantizers."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tunedb import Quantization, UsageError

from ..checkpoints import layers
from ..checkpoints.schemes import quantization_of, refuse
from ..quant.weights import PARTS, QuantizedWeight, stacked
from .converting import drop_quantization_config, forget_quantization
from .inventory import Inventory, Stored
from .key_names import EXPERTS, expert_roles
from .modules import TunedExperts
from .proof import Unproven
from .quantized import ScaledActivation, become_experts, become_linear, expert_layers
from .widening import Widening, classes_of, is_transposed, sizes_of

METHOD = "tunedb"
ROOM = "tunedb_room"  # a buffer as large as a layer's weights. It counts in a device map, and shows where they go
ANCHOR = "tunedb_anchor"

Step = Callable[[torch.device], None]


def without_quantization(config: Any) -> tuple[Any, Quantization | None]:
    found, config = quantization_of(config), copy.deepcopy(config)
    drop_quantization_config(config)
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


@register_quantization_config(METHOD)
class Loading(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, quantization: Quantization | None = None, described: Any = None, **options: Any) -> None:
        self.described = described  # by a file beside config.json, which counts only if some layer is quantised
        self.quant_method, self.quantization, self.options = METHOD, quantization, options

    def to_dict(self) -> dict[str, Any]:
        """For printing the model's config."""
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class Loader(HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Sequence[str], **_: Any) -> None:
        """Take the quantised layers' weights out of the model, so that nothing is allocated for them."""
        self._quantization: Quantization | None = self.quantization_config.quantization
        self._later: list[Callable[[], None]] = []
        inventory = Inventory(model, _tensors_of(checkpoint_files), self.quantization_config.options)
        if inventory.quantised and (described := self.quantization_config.described):
            self._quantization = quantization_of({"quantization_config": described})
        if self._quantization and self._quantization.schemes and not inventory.quantised:
            raise refuse("a checkpoint that has a quantization_config, and no quantised layer")
        _scale_activations(model, inventory.scaled)
        self._shapes = {key: tensor.shape for key, tensor in model.state_dict().items() if key in inventory.plain}
        if inventory.quantised:
            self._prepare(model, inventory)

    def finish(self, model: Any) -> None:
        """Read the layers, and leave the model as if it had been quantised here."""
        for key, tensor in model.state_dict().items():  # beside a quantizer, transformers 5.17 takes any shape
            if tensor.shape != self._shapes.get(key, tensor.shape):
                raise UsageError(f"{key} is {[*tensor.shape]}, where the model has {[*self._shapes[key]]}")
        with torch.no_grad():
            for step in self._later:
                step()
        self._later.clear()  # which closes the files
        self.remove_quantization_config(model)
        forget_quantization(model)

    def _prepare(self, model: Any, inventory: Inventory) -> None:
        by_module: dict[str, dict[str, list[Stored]]] = defaultdict(dict)
        for key, stored in inventory.quantised.items():
            name, _, parameter = key.rpartition(".")
            by_module[name][parameter] = stored
        ties = _take_ties(model, inventory)
        widening, roles, shared = Widening(model), expert_roles(model), {*ties.values()}
        for name, own in by_module.items():
            module = model.get_submodule(name)
            size = sum(t.nbytes for each in own.values() for layer in each for t in layer.tensors.values())
            if own.keys() == {*EXPERTS}:
                step = self._experts(name, module, [layer for part in EXPERTS for layer in own[part]], roles)
            elif own.keys() != {"weight"} or module.weight.ndim != 2 or len(own["weight"]) > 1:
                raise refuse(f"{name}, a {type(module).__name__} whose {' and '.join(own)} is quantised")
            elif f"{name}.weight" in shared or widening.reason(module):
                step, size = self._widened(name, module, own["weight"][0]), module.weight.nbytes
            else:
                step = self._packed(name, module, own["weight"][0])
            self._postpone(name, module, own, size, step)
        for key, source in ties.items():
            name, _, parameter = key.rpartition(".")
            self._postpone(name, model.get_submodule(name), [parameter], 0, _tying(model, key, source))
        if next(model.parameters(), None) is None:
            self._anchor(model, module)
        # All is accounted for, so `transformers` need not list what it does not load.
        declared, model._keys_to_ignore_on_load_unexpected = model._keys_to_ignore_on_load_unexpected, {""}
        self._later.append(lambda: setattr(model, "_keys_to_ignore_on_load_unexpected", declared))

    def _anchor(self, model: Any, module: Any) -> None:
        """While it loads, `transformers` asks some parameter for the model's device."""
        module.register_parameter(ANCHOR, nn.Parameter(torch.empty(0, device="meta")))
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), ANCHOR}
        self._later.insert(0, lambda: delattr(module, ANCHOR))

    def _postpone(self, name: str, module: Any, parameters: Iterable[str], size: int, step: Step) -> None:
        """Meanwhile each parameter is a tensor with no data, for the sake of code that initialises the model."""
        for parameter in parameters:
            placeholder = getattr(module, parameter).detach()
            delattr(module, parameter)
            setattr(module, parameter, placeholder)
        module.register_buffer(ROOM, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)

        def read() -> None:
            device = getattr(module, ROOM).device
            if device.type == "meta":
                raise UsageError(f"{name} is quantised, and so cannot be offloaded. Give a device_map of GPUs, or none")
            for attribute in (ROOM, *parameters):
                delattr(module, attribute)
            step(device)

        self._later.append(read)

    def _packed(self, name: str, module: Any, stored: Stored) -> Step:
        (n, k), dtype = sizes_of(module) or (0, 0), module.weight.dtype

        def read(device: torch.device) -> None:
            weight, bias = self._read(name, module, stored, device, n, k), module.bias
            if bias is None and _has_bias(stored):
                if stored.tensors["bias"].shape != (n,):
                    raise layers.unknown(f"{stored.name}.bias")
                bias = nn.Parameter(stored.tensors["bias"].to(device, dtype, copy=True))
                module.has_added_bias = True
            become_linear(module, weight, bias)

        return read

    def _widened(self, name: str, module: Any, stored: Stored) -> Step:
        """A router, an embedding, or another layer that is more than a product."""
        like = module.weight.t() if is_transposed(module) else module.weight
        if getattr(module, "bias", None) is None and _has_bias(stored):
            raise layers.unknown(f"{stored.name}.bias")

        def read(device: torch.device) -> None:
            weight = self._read(name, module, stored, device, *like.shape).dequantize(like.dtype)
            module.weight = nn.Parameter(weight.t().contiguous() if is_transposed(module) else weight)

        return read

    def _experts(self, name: str, module: Any, stored: Sequence[Stored], roles: tuple[str, ...]) -> Step:
        try:
            activation = TunedExperts.probe(module)
        except Unproven as reason:
            raise refuse(f"the quantised experts of {name}: {reason}") from None
        count, k, n = module.down_proj.shape
        firsts, seconds = expert_layers(f"{name}.", count, roles).values()
        found = {".".join([name, *layer.name.split(".")[-2:]]): layer for layer in stored}
        if lacking := [layer for layer in firsts + seconds if layer not in found]:
            raise UsageError(f"the checkpoint lacks {lacking[0]}, of {count} experts")
        if extra := sorted(found.keys() - {*firsts, *seconds}):
            raise UsageError(f"the checkpoint has {extra[0]}, and the model has only {count} experts")
        if biased := [layer.name for layer in stored if _has_bias(layer)]:
            raise layers.unknown(f"{biased[0]}.bias")

        def read(device: torch.device) -> None:
            gate_up = [self._read(layer, module, found[layer], device, n, k) for layer in firsts]
            down = [self._read(layer, module, found[layer], device, k, n) for layer in seconds]
            try:
                become_experts(module, stacked(gate_up, down), activation, count)
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from error
            module.roles = roles

        return read

    def _read(self, name: str, module: Any, stored: Stored, device: torch.device, n: int, k: int) -> QuantizedWeight:
        if "weight.header" in stored.tensors:
            return _in_our_layout(stored.name, stored.on(device), n, k)
        if not self._quantization:
            raise UsageError(f"{stored.name} is quantised, but config.json has no quantization_config that says how")
        scheme = self._quantization.stored_as(stored.name, name, classes=classes_of(module))
        if not scheme:
            raise UsageError(f"{stored.name} is quantised, but no group of the quantization_config has it as a target")
        if is_transposed(module) and scheme.method == "fp8":
            raise refuse(f"{stored.name}, a Conv1D in FP8, since its rows cannot be told from its columns")
        return layers.read(stored.name, stored.on(device), n, k, scheme)


def _tensors_of(files: Sequence[str]) -> dict[str, Tensor]:
    """`transformers` takes a tensor from any shard that has it, whatever the index says."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        for key, tensor in load_state_dict(file).items():
            first = tensors.setdefault(key, tensor)
            if first is not tensor and not (first.dtype == tensor.dtype and first.equal(tensor)):
                raise UsageError(f"{key} is in {file}, and with other values in another shard. Remove the wrong one")
    return tensors


def _in_our_layout(name: str, tensors: Mapping[str, Tensor], n: int, k: int) -> QuantizedWeight:
    """As a `state_dict` has it, and as version 0.1 saved a model."""
    if others := tensors.keys() - {"bias", *(f"weight.{part}" for part in PARTS)}:
        raise layers.unknown(f"{name}.{min(others)}")
    weight = QuantizedWeight.from_state_dict({f"{name}.{part}": t for part, t in tensors.items()}, f"{name}.weight.")
    if weight.shape != (n, k):
        raise UsageError(f"{name} is {[*weight.shape]}, where the model has {[n, k]}")
    return weight


def _has_bias(stored: Stored) -> bool:
    """AutoGPTQ gives every layer one, of zeros if it had none."""
    return "bias" in stored.tensors and bool(stored.tensors["bias"].any())


def _scale_activations(model: Any, scaled: Mapping[str, int]) -> None:
    """In every layer if in one, so that scales that the checkpoint lacks are missed."""
    sizes = {re.sub(r"\.\d+\.", ".*.", name): size for name, size in scaled.items()}
    for name, module in [*model.named_modules()]:
        if size := scaled.get(name) or sizes.get(re.sub(r"\.\d+\.", ".*.", name)):
            model.set_submodule(name, ScaledActivation(module, torch.empty(size, device="meta")))


def _take_ties(model: Any, inventory: Inventory) -> dict[str, str]:
    """Leave `transformers` only the ties between plain weights. Gives each absent weight, and its quantised twin."""
    ties = {}
    for key, source in [*model.all_tied_weights_keys.items()]:
        if key in inventory.quantised or source in inventory.quantised:
            del model.all_tied_weights_keys[key]
            for one, other in ((key, source), (source, key)):
                if one not in inventory.quantised and one not in inventory.plain:
                    ties[one] = other
    return ties


def _tying(model: Any, key: str, source: str) -> Step:
    name, _, parameter = key.rpartition(".")

    def tie(_: torch.device) -> None:
        setattr(model.get_submodule(name), parameter, model.get_parameter(source))
        model.all_tied_weights_keys[key] = source

    return tie
