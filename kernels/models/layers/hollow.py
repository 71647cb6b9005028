"""Running a model's code without its weights, on a hollow copy of it.

The copy has the model's modules and settings, but no hooks, and its tensors are on the meta device. They count as
zeros. What is small is really computed, on the CPU, since a model's code may branch on a mask or on its routing. Of the
rest only the shapes are worked out. So a run costs little for any size and device of model, and leaves no trace in it.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .proof import is_stock

TOKENS = 3
LARGE = 1 << 18  # elements. What involves a larger tensor is not computed
HUGE = 1 << 21  # a larger result stays on the meta device


def prompts(model: Any, batch: int = 1, length: int = TOKENS) -> Iterator[dict[str, Tensor]]:
    """Tokens, and for a decoder that leaves it to another module to embed them, vectors."""
    ones = torch.ones(batch, length, dtype=torch.long, device="cpu")
    yield {"input_ids": ones, "attention_mask": ones}
    width = getattr(model.config, "hidden_size", None)
    if isinstance(width, int):
        vectors = torch.zeros(batch, length, width, dtype=model.dtype, device="cpu")
        yield {"inputs_embeds": vectors, "attention_mask": ones}


def is_ordinary(value: Any) -> bool:
    """Whether it is a tensor that its sizes and strides describe."""
    if type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_quantized)


class Hollow:
    """Makes the copy and runs it. A subclass looks on, through `call` and `see`."""

    def __init__(self) -> None:
        self.errors: dict[nn.Module, str] = {}  # by the real model's modules
        self._copies: dict[int, Any] = {}
        self._storages: dict[tuple[torch.UntypedStorage, torch.dtype], Tensor] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Whatever modes the caller is in."""
        with (
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            _Shapes(self),
        ):
            yield

    def class_of(self, module: nn.Module) -> Any:
        """That of its copy."""
        return type(module)

    def see(self, op: Any, args: Any, named: dict[str, Any]) -> None:
        """A call of an op that is not PyTorch's own. None of those is run, so none is looked up or counted."""

    def call(self, module: nn.Module, hollow: Any, /, *args: Any, **named: Any) -> Any:
        """A module that cannot run here, as one with a kernel for the GPU, hands its input on to the next."""
        x = next((each for each in (*args, *named.values()) if isinstance(each, Tensor)), None)
        try:
            if x is not None and _is_another_librarys_linear(hollow):
                return x.new_zeros(*x.shape[:-1], hollow.out_features)
            return hollow.forward(*args, **named)
        except Exception as error:
            self.errors.setdefault(module, f"{type(error).__name__}: {error!s:.200}")
            return x

    @torch.inference_mode(False)
    def copy_of(self, thing: Any) -> Any:
        return self._copy(thing)

    def _copy(self, thing: Any) -> Any:
        if id(thing) in self._copies:
            return self._copies[id(thing)]
        if isinstance(thing, nn.Parameter):
            return nn.Parameter(self._tensor(thing), requires_grad=False)
        if isinstance(thing, Tensor):
            return self._tensor(thing)
        if isinstance(thing, nn.Module):
            return self._module(thing)
        if type(thing) in (list, tuple, set):
            return type(thing)(map(self._copy, thing))
        if type(thing) is dict:
            return {key: self._copy(value) for key, value in thing.items()}
        if hasattr(type(thing), "sub_configs"):  # a config of `transformers`, which need not be installed
            return self._copies.setdefault(id(thing), copy.copy(thing))
        return thing

    def _tensor(self, tensor: Tensor) -> Tensor:
        """Neighbours in one allocation stay so, since a lean layer multiplies by them at once."""
        if nn.parameter.is_lazy(tensor) or tensor.is_nested:
            return torch.empty(0, device="meta")
        if not is_ordinary(tensor):
            return torch.empty(tensor.shape, dtype=torch.uint8 if tensor.is_quantized else tensor.dtype, device="meta")
        storage, dtype = tensor.untyped_storage(), tensor.dtype
        if (storage, dtype) not in self._storages:
            self._storages[storage, dtype] = torch.empty(storage.nbytes() // dtype.itemsize, dtype=dtype, device="meta")
        return self._storages[storage, dtype].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _module(self, module: nn.Module) -> Any:
        kind = self.class_of(module)
        hollow = self._copies[id(module)] = object.__new__(kind)
        own = vars(hollow)
        own.update(vars(nn.Module()))  # for tables of hooks that are empty, and its own
        for name, value in vars(module).items():
            is_a_replaced_method = callable(value) and callable(getattr(kind, name, None))
            if name in ("_parameters", "_buffers", "_modules"):
                own[name] = self._copy(dict(value))
            elif name not in own and not is_a_replaced_method:
                own[name] = self._copy(value)
        # A module calls `_compiled_call_impl` in place of its hooks, the global ones too, and its `forward`.
        own.update(training=False, _compiled_call_impl=partial(self.call, module, hollow))
        return hollow


def _is_another_librarys_linear(module: nn.Module) -> bool:
    """PyTorch's needs no running, and a quantising library's may hand raw pointers to its kernels."""
    kind = type(module)
    if not hasattr(module, "out_features") or kind.__module__.startswith("tunedb_kernels."):
        return False
    return kind is nn.Linear or not is_stock(kind)


class _Shapes(TorchDispatchMode):
    """Gives zeros for what is large, random or not PyTorch's own."""

    def __init__(self, hollow: Hollow) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hollow = hollow

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        is_own = op.namespace == "aten"
        if not is_own:
            self._hollow.see(op, args, kwargs)
        is_large = any(isinstance(x, Tensor) and x.numel() > LARGE for x in tree_leaves((args, kwargs)))
        is_computed = is_own and not is_large and torch.Tag.nondeterministic_seeded not in op.tags
        args, kwargs = tree_map_only(Tensor, _filled if is_computed else _emptied, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = "cpu" if is_computed else "meta"
        return tree_map_only(Tensor, _filled, op(*args, **kwargs))


def _emptied(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _filled(tensor: Tensor) -> Tensor:
    """Zeros in place of a tensor that has no data."""
    if tensor.is_meta and tensor.numel() <= HUGE:
        return torch.zeros_like(tensor, device="cpu")
    return tensor
