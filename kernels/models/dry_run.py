"""What a model's layers really hand their attention, seen by running the model's code on a hollow copy of it.

The copy has the model's modules and settings, but no hooks, and its tensors are zeros on the CPU. A large one is a
single zero, stretched to its shape. So a run costs little for any size and device of model, and leaves no trace in it.
"""

import copy
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from .modules import stock_class
from .proof import is_stock

NAME = "tunedb_dry_run"
TOKENS = 3
LARGE = 1 << 18  # elements. What involves a larger tensor is not computed


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    others: dict[str, Any]


class DryRun(NamedTuple):
    """Both are by the real model's modules."""

    calls: dict[nn.Module, list[Call]]
    errors: dict[nn.Module, str]


def dry_run(model: nn.Module, configs: Collection[Any], **inputs: Any) -> DryRun:
    """Call the model with tensors on the CPU, and note the attention of the layers that have one of these configs."""
    run = DryRun({}, {})
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        hollow = _Copier(run, configs).copy_of(model)
        with _Shapes():  # type: ignore[no-untyped-call]
            hollow(**inputs)
    return run


def prompts(model: Any) -> Iterator[dict[str, Tensor]]:
    """Tokens, and for a decoder that leaves it to another module to embed them, vectors."""
    ones = torch.ones(1, TOKENS, dtype=torch.long, device="cpu")
    yield {"input_ids": ones, "attention_mask": ones}
    if width := getattr(model.config, "hidden_size", None):
        yield {"inputs_embeds": torch.zeros(1, TOKENS, width, dtype=model.dtype, device="cpu"), "attention_mask": ones}


class _Copier:
    def __init__(self, run: DryRun, configs: Collection[Any]) -> None:
        self._run, self._noted = run, {*map(id, configs)}
        self._copies: dict[int, Any] = {}

    def copy_of(self, thing: Any) -> Any:
        if isinstance(thing, Tensor):
            return _zeros(thing)
        if type(thing) in (list, tuple, set):
            return type(thing)(map(self.copy_of, thing))
        if type(thing) is dict:
            return {key: self.copy_of(value) for key, value in thing.items()}
        if not isinstance(thing, nn.Module | PreTrainedConfig):
            return thing
        if id(thing) in self._copies:
            return self._copies[id(thing)]
        return self._module(thing) if isinstance(thing, nn.Module) else self._config(thing)

    def _config(self, config: Any) -> Any:
        hollow = self._copies[id(config)] = copy.copy(config)
        if id(config) in self._noted:
            hollow._attn_implementation_internal = NAME
        return hollow

    def _module(self, module: nn.Module) -> Any:
        kind = stock_class(module)
        hollow = self._copies[id(module)] = object.__new__(kind)
        own = vars(hollow)
        own.update(vars(nn.Module()))  # for tables of hooks that are empty, and its own
        for name, value in vars(module).items():
            is_a_replaced_method = callable(value) and callable(getattr(kind, name, None))
            if name in ("_parameters", "_buffers", "_modules"):
                own[name] = self.copy_of(dict(value))
            elif name not in own and not is_a_replaced_method:
                own[name] = self.copy_of(value)
        # A module calls `_compiled_call_impl` in place of its hooks, the global ones too, and its `forward`.
        own.update(training=False, _compiled_call_impl=partial(self._call, module, hollow))
        own["tunedb_note"] = partial(self._note, module)
        return hollow

    def _note(self, module: nn.Module, call: Call) -> None:
        self._run.calls.setdefault(module, []).append(call)

    def _call(self, module: nn.Module, hollow: Any, /, *args: Any, **named: Any) -> Any:
        """A module that cannot run here, as one with a kernel for the GPU, hands its input on to the next."""
        x = next((each for each in (*args, *named.values()) if isinstance(each, Tensor)), None)
        kind = type(hollow)
        try:
            if hasattr(hollow, "out_features") and (kind is nn.Linear or not is_stock(kind)) and x is not None:
                return x.new_zeros(*x.shape[:-1], hollow.out_features)
            if kind.__module__.startswith(__package__):  # no op is to be looked up or counted
                return x
            return hollow.forward(*args, **named)
        except Exception as error:
            self._run.errors.setdefault(module, f"{type(error).__name__}: {error!s:.200}")
            return x


def _zeros(like: Tensor) -> Tensor:
    if like.numel() > LARGE:
        return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)
    return torch.zeros(like.shape, dtype=like.dtype, device="cpu")


class _Shapes(TorchDispatchMode):
    """Gives zeros for what is large or random."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_large = any(isinstance(x, Tensor) and x.numel() > LARGE for x in tree_leaves((args, kwargs)))
        if op.is_view or not (is_large or torch.Tag.nondeterministic_seeded in op.tags):
            return op(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, partial(torch.empty_like, device="meta"), (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = "meta"
        return tree_map_only(Tensor, _zeros, op(*args, **kwargs))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    module.tunedb_note(Call(query, key, value, attention_mask, others | {"dropout": dropout or None}))
    batch, heads, length, _ = query.shape
    return query.new_zeros(batch, length, heads, value.shape[-1]), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
