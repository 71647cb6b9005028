"""Every use of a private name of torch by the built-in ops, and what happens where it is gone."""

import logging
from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_missing: list[str] = []


def _report(name: str) -> None:
    if not _missing:
        logging.getLogger("tunedb").warning("%s is gone, so the built-in ops take a slower way. Upgrade tunedb", name)
    _missing.append(name)


def _found(name: str, otherwise: Any = None) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        _report(name.replace(":", "."))
        return otherwise


def experimental(module: str, package: str | None) -> ModuleType | None:
    """A module of ours that is written against an interface which Triton may change at any time."""
    try:
        return import_module(module, package)
    except (ImportError, AttributeError) as error:
        _report(f"a part of Triton ({error})")
        return None


# Kernels that only a private name reaches. One that is gone is None, and a back end that calls it is then illegal.
addmm_activation = _found("torch:_addmm_activation")
int_mm = _found("torch:_int_mm")
scaled_mm = _found("torch:_scaled_mm")
softmax_backward = _found("torch:_softmax_backward_data")
cudnn_attention = _found("torch:_scaled_dot_product_cudnn_attention")
flash_attention = _found("torch:_scaled_dot_product_flash_attention")
packed_attention = _found("torch:ops.aten._flash_attention_forward")

# The last two stand for ordinary tensors while `torch.export` traces.
PLAIN_TENSORS = (
    Tensor,
    nn.Parameter,
    _found("torch._subclasses.fake_tensor:FakeTensor", Tensor),
    _found("torch._subclasses.functional_tensor:FunctionalTensor", Tensor),
)
_in_torch_func = _found("torch._C:_are_functorch_transforms_active")
_sees_transforms = None not in (_in_torch_func, _found("torch.autograd.forward_ad:_current_level"))


def is_transformed() -> bool:
    """Under `torch.func`, or forward-mode differentiation. Where that cannot be told, it may be so."""
    return not _sees_transforms or _in_torch_func() or forward_ad._current_level >= 0


def version_of(tensor: Tensor) -> object:
    """What changes with each write to it."""
    return tensor._version if hasattr(Tensor, "_version") else object()


def parameters_of(module: nn.Module) -> Any:
    """By name. Reading one as an attribute takes ten times as long."""
    return module._parameters


def buffers_of(module: nn.Module) -> Any:
    return module._buffers


def children_of(module: nn.Module) -> Any:
    return module._modules


def is_watched(module: nn.Module) -> bool:
    """Whether calling it does more than its class's `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or "forward" in module.__dict__ or _has_global_hooks())


_has_global_hooks = _found("torch.nn.modules.module:_has_any_global_hook", lambda: True)

# A capture that fails leaves the allocator in its pool, where it never frees cached memory. Both take a device's index
# and a pool. A build without CUDA has neither.
end_allocation_to_pool = getattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None)
release_pool = getattr(torch._C, "_cuda_releasePool", lambda *_: None)


class KeepsDtypes(torch.nn.Module):
    """A module that follows `model.to(...)` and `model.half()` to another device, but not to another dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)  # type: ignore[no-untyped-call]
