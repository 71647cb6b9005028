"""What torch's dispatcher would do with a call, and the ways past it."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from . import devices
from .private import private

below_autograd = torch._C._AutoDispatchBelowAutograd

# Skipping the dispatcher is safe only if all of its state can be read, so these serve together or not at all.
_STATE = (
    _Key := private("torch._C:DispatchKey"),
    _keys_of := private("torch._C:_dispatch_keys"),
    _excluded := private("torch._C:_dispatch_tls_local_exclude_set"),
    _included := private("torch._C:_dispatch_tls_local_include_set"),
    _after_autograd := private("torch._C:_after_autograd_keyset"),
    _TensorGuards := private("torch._C:_dynamo.guards.TensorGuards"),
    _dispatch_modes := private("torch._C:_len_torch_dispatch_stack"),
    _function_modes := private("torch._C:_is_torch_function_mode_enabled"),
    _profiling := private("torch._C:_autograd._profiler_enabled"),
    _bits_of := private("torch._C:DispatchKeySet.raw_repr"),
    private("torch.autograd.forward_ad:_current_level"),
)
SEES_DISPATCHER = all(found is not None for found in _STATE)

dispatch_modes: Callable[[], object] = _dispatch_modes if SEES_DISPATCHER else lambda: True
# Each is true while something that shows in no dispatch key wants to see calls, before they reach autograd.
INTERCEPTORS = (dispatch_modes, _function_modes, _profiling) if SEES_DISPATCHER else (dispatch_modes,)

# Forward-mode tangents show in no dispatch key. The hot path reads this expression itself, which saves a call.
FORWARD_LEVEL, FORWARD_SCOPE = "forward_ad._current_level", {"forward_ad": forward_ad}


def may_have_tangents(tensors: Sequence[torch.Tensor]) -> bool:
    if SEES_DISPATCHER:
        return forward_ad._current_level >= 0
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


class Route(NamedTuple):
    """The way that the dispatcher would take."""

    starts_at_autograd: bool  # no autocast, `vmap` or tracer comes first
    ends_at_the_device: bool  # no tracing, functionalisation or lazy negation comes after


_DEVICE_KEYS = {device.upper() for device in devices.TYPES}
_routes: dict[tuple[int, ...], Route] = {}


def route(tensors: Sequence[torch.Tensor]) -> Route:
    if not SEES_DISPATCHER:
        return Route(False, False)
    sets = [_excluded(), _included(), *map(_keys_of, tensors)]
    if (bits := tuple(map(_bits_of, sets))) not in _routes:
        keys = (reduce(or_, sets[1:]) - sets[0]).remove(_Key.ADInplaceOrView).remove(_Key.BackendSelect)
        first, below = keys.highestPriorityTypeId(), (keys & _after_autograd).highestPriorityTypeId()
        _routes[bits] = Route(first.name.removeprefix("Autograd") in _DEVICE_KEYS, below.name in _DEVICE_KEYS)
    return _routes[bits]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less the steps in Python, which serve only `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


_MODE_STACK = (
    _DeviceContext := private("torch.utils._device:DeviceContext"),
    _mode_at := private("torch._C:_get_function_stack_at"),
    _mode_count := private("torch._C:_len_torch_function_stack"),
    _pop_mode := private("torch._C:_pop_torch_function_stack"),
    _push_mode := private("torch._C:_push_on_torch_function_stack"),
)
_SEES_MODES = SEES_DISPATCHER and all(found is not None for found in _MODE_STACK)


def has_default_device() -> bool:
    """Whether the only function mode is that of `torch.set_default_device`, which passes an op's call on as it is."""
    return _SEES_MODES and _mode_count() == 1 and type(_mode_at(0)) is _DeviceContext


def without_default_device(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """As the mode itself would call it. Left on, the mode would run in Python for every look at a tensor."""
    mode = _pop_mode()
    try:
        return function(*args)
    finally:
        _push_mode(mode)


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that tensors have these ones' type, dtype, device, shape, strides, `requires_grad` and dispatch keys."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


@cache
def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty(shape, strides, dtype)` on the current device, without the dispatcher."""

    def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return private(f"torch._C:_dynamo.guards._empty_strided_{device.type}", empty)  # type: ignore[no-any-return]


@cache
def restrider() -> Callable[..., torch.Tensor]:
    """`view(tensor, shape, strides, offset)`, without the dispatcher. The offset adds to the tensor's own."""

    def view(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
        return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)

    return private("torch._C:_dynamo.guards._reinterpret_tensor", view)  # type: ignore[no-any-return]


def is_of_a_trained_leaf(tensor: torch.Tensor) -> bool:
    """Whether it is a leaf that requires grad, or a view of one."""
    return any(each is not None and each.is_leaf and each.requires_grad for each in (tensor, tensor._base))
