"""The calls that an accelerated model makes of the ops, seen by running a hollow copy of it."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tunedb import Problem

from ..adapter import buffers_of, is_watched, parameters_of
from ..tensors import DTYPES
from .layers.calls import OPS
from .layers.hollow import Hollow, is_ordinary, prompts
from .layers.overlays import TunedConv1D, TunedExperts, TunedLinear, TunedMLP, TunedRMSNorm
from .layers.proof import Unproven
from .layers.quantized import QuantizedExperts, QuantizedLinear
from .layers.recognition import is_whisper

BATCH = 2  # since a dimension of 1 hides its stride


class Call(NamedTuple):
    problem: Problem
    device: str  # of the real module that makes it
    is_for_logits: bool


class _Run(NamedTuple):
    """Of one module."""

    result: Any
    calls: list[Call]
    were_reached: list[bool]  # for each module in it


class Recorder(Hollow):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._pairs = model, [(module, self.copy_of(module)) for module in model.modules()]
        for _, hollow in self._pairs:
            if isinstance(hollow, TunedLinear):
                hollow.note_kind()  # or it would skip the op where the real layer does
        self._dtype = _dtype_of(model, torch.bfloat16)
        self._heads = [part.get_output_embeddings() for part in model.modules() if _generates(part)]  # type: ignore[operator]
        self._kind_of = cache(self._describe)
        self._running: list[nn.Module] = []
        self._reached: set[nn.Module] = set()  # those in which an op was called
        self._calls: list[Call] = []
        self._results: dict[object, _Run] = {}

    def calls(self, length: int) -> Counter[Call]:
        """For `BATCH` sequences of so many tokens: with lean layers, and with their parts called one by one."""
        return self._run(length, in_parts=False) | self._run(length, in_parts=True)

    def step(self) -> list[Problem]:
        """Those for one token with lean layers, in their order."""
        self._run(1, in_parts=False)
        return [call.problem for call in self._calls]

    def calls_of_graphs(self) -> Counter[Call]:
        """Of a step that is not the model's own code, as Whisper's."""
        self._calls, self._results = [], {}
        for model in filter(is_whisper, self._model.modules()):
            from .generation.whisper_steps import WhisperSteps  # which imports transformers

            steps, self._running = WhisperSteps(self.copy_of(model)), [model]
            with suppress(Unproven):
                steps.require_known()
                with self.running():
                    zeros = torch.zeros(BATCH, 1, dtype=torch.int64)
                    steps.replayed(steps.empty_cache(BATCH, "meta"), input_ids=zeros, position_ids=zeros)
        self._running = []
        return Counter(self._calls)

    def _run(self, length: int, in_parts: bool) -> Counter[Call]:
        for module, hollow in self._pairs:
            # A hook keeps a module from being fused, even one that is never called.
            if in_parts and (is_watched(module) or hasattr(module, "is_causal")):
                hollow._forward_hooks[0] = None
            else:
                hollow._forward_hooks.clear()
        self._reached, self._calls, self._results = set(), [], {}
        with self.running():
            for module in _outermost_first(self._model):
                if hasattr(type(module), "set_attn_implementation"):
                    self._run_a_model(module, length)
                elif in_parts and module not in self._reached:
                    self._run_alone(module, length)
        return Counter(self._calls)

    def _run_a_model(self, model: nn.Module, length: int) -> None:
        for inputs in prompts(model, BATCH, length):
            if model not in self._reached:
                self.copy_of(model)(**inputs)

    def _run_alone(self, module: nn.Module, length: int) -> None:
        """For what text does not reach: a vision tower, or a layer of a module whose inputs are not known."""
        if width := _width_of(module):
            self.copy_of(module)(torch.zeros(BATCH, length, width, dtype=_dtype_of(module, self._dtype)))

    def call(self, module: nn.Module, hollow: Any, /, *args: Any, **named: Any) -> Any:
        """Of layers that are alike and get like arguments, only the first is run."""
        key = self._kind_of(module), *map(_form_of, tree_leaves((args, named)))
        self._running.append(module)
        if key in self._results:
            result, calls, were_reached = self._results[key]
            self._calls += calls
            self._reached.update(compress(module.modules(), were_reached))
            if calls:
                self._reached.update(self._running)
        else:
            first = len(self._calls)
            result = super().call(module, hollow, *args, **named)
            were_reached = [part in self._reached for part in module.modules()]
            self._results[key] = _Run(result, self._calls[first:], were_reached)
        self._running.pop()
        return result

    def see(self, op: Any, args: Any, named: dict[str, Any]) -> None:
        if op not in OPS:
            return
        given = inspect.signature(OPS[op].reference).bind(*args, **named)
        given.apply_defaults()
        module = self._running[-1]
        device = next(chain(module.parameters(), module.buffers())).device
        self._calls.append(Call(OPS[op].problem(given.args), str(device), module in self._heads))
        self._reached.update(self._running)

    def _describe(self, module: nn.Module) -> tuple[object, ...]:
        """All that its calls depend on. Its place among the layers is not part of that."""
        settings = [
            (name, value)
            for name, value in vars(module).items()
            if isinstance(value, bool | str) or (isinstance(value, int) and "layer" not in name)
        ]
        tensors = [_form_of(tensor) for tensor in (*parameters_of(module).values(), *buffers_of(module).values())]
        children = [self._kind_of(child) for child in module.children()]
        return type(module), is_watched(module), module in self._heads, *settings, *tensors, *children


def _generates(module: nn.Module) -> bool:
    return hasattr(type(module), "can_generate") and module.can_generate()  # type: ignore[operator]


def _dtype_of(module: nn.Module, otherwise: torch.dtype) -> torch.dtype:
    return next((parameter.dtype for parameter in module.parameters() if parameter.dtype in DTYPES), otherwise)


def _form_of(value: Any) -> object:
    if not is_ordinary(value):
        return type(value)
    return value.shape, value.dtype, value.device, value.is_contiguous()


def _outermost_first(module: nn.Module) -> Iterator[nn.Module]:
    """Less the layers of a `gated_linear`. Those of `quant_gated_linear` stay, since one back end calls each."""
    yield module
    if not (isinstance(module, TunedMLP) and module.fused_op() == "gated_linear"):
        for child in module.children():
            yield from _outermost_first(child)


def _width_of(module: Any) -> int | None:
    """Of its input, if it is one of ours or routes tokens to our experts."""
    experts = getattr(module, "experts", None)
    if isinstance(experts, TunedExperts | QuantizedExperts):
        return int(experts.gate_up_proj.shape[-1])  # type: ignore[index]
    if isinstance(module, TunedMLP):
        return _width_of(getattr(module, module.tunedb_roles.gate))
    if isinstance(module, TunedLinear | QuantizedLinear):
        return module.weight.shape[1]
    if isinstance(module, TunedConv1D | TunedRMSNorm):
        return len(module.get_parameter("weight"))
    return None
