"""All that a graph has baked in of a model: its modules, their code and settings, and where their tensors lie.

What a tensor holds is not part of it, since a replay reads that afresh. A snapshot keeps no tensor or module alive.
"""

import sys
from collections.abc import Collection, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

import tunedb

from ...adapter import version_of
from ...quant.weights import QuantizedWeight

_SCALARS = {type(None), bool, int, float, str, torch.dtype, torch.device}
# What programs and `transformers` itself set on a model or its config, and no step depends on.
_IDLE = {"generation_config", "name_or_path", "_name_or_path", "architectures", "transformers_version", "dtype"}
_IDLE |= {"pad_token_id", "bos_token_id", "eos_token_id", "use_cache", "_experts_implementation_internal"}
# Each request leaves this on a vision-language model, for a step that gets no positions.
_FOR_POSITIONS = "rope_deltas"


class Snapshot:
    def __init__(self, model: Any, towers: Iterable[nn.Module]) -> None:
        """No graph runs the `towers`, so they may change."""
        self._towers = WeakSet(towers)
        # `generate()` and programs hang their own things on the model itself, so only its present names count.
        self._names = [name for name in vars(model) if name not in _IDLE]
        self._facts = _facts(model, self._names, self._towers)

    def is_of(self, model: Any) -> bool:
        """As it is now."""
        return _facts(model, self._names, self._towers) == self._facts


def _facts(model: Any, names: Collection[str], towers: Iterable[nn.Module]) -> list[object]:
    facts: list[object] = [tunedb.is_batch_invariant(), type(model)]
    if model.dtype is torch.float32:
        facts.append(torch.backends.cuda.matmul.fp32_precision)
    kinds, seen = {type(model): None}, {id(model), *map(id, towers)}

    def add(values: Iterable[Any]) -> None:
        for value in values:
            if (kind := type(value)) in _SCALARS:
                facts.append(value)
            elif isinstance(value, dict):
                if value:
                    facts.extend(value)
                    add(value.values())
            elif kind is set:
                facts.extend(value)
            elif (kind is nn.Parameter or kind is Tensor) and value.layout is torch.strided:
                facts.append((value.data_ptr(), value.shape, value.stride(), value.dtype))
            elif isinstance(value, nn.Module):
                facts.append(kind)
                if id(value) not in seen:
                    seen.add(id(value))
                    kinds[kind] = None
                    own = vars(value)
                    add((own | {_FOR_POSITIONS: None} if _FOR_POSITIONS in own else own).values())
                    if type(value) is QuantizedWeight and not value.scales.is_inference():  # a lean layer has a copy
                        facts.append(version_of(value.scales))
            elif isinstance(value, list | tuple):
                facts.append(len(value))
                add(value)
            elif isinstance(value, PreTrainedConfig):
                if id(value) not in seen:
                    seen.add(id(value))
                    add([{name: each for name, each in vars(value).items() if name not in _IDLE}])
            else:
                facts.append((id(value), value))  # which is equal only to itself

    add(map(vars(model).get, names))
    return facts + _code_of(kinds)


def _code_of(kinds: Iterable[type]) -> list[object]:
    """Each `forward`, and the functions in its file, which is where libraries patch a model."""
    bases = dict.fromkeys(base for kind in kinds for base in kind.__mro__ if "forward" in vars(base))
    files = dict.fromkeys(base.__module__ for base in bases if base.__module__.startswith("transformers.models."))
    code: list[object] = [vars(base)["forward"] for base in bases]
    for name in files:
        code += filter(callable, [*vars(sys.modules[name]).values()])
    return code
