"""An op's kernels in torch.library: the device's, autograd's, autocast's and the fake one."""

import inspect
import typing
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import call
from typing import Any

import torch

from ..core.errors import TunedbError, UsageError
from . import devices, dispatcher, serving
from .destination import with_destination
from .fake import Fake
from .hot_path import HotPath, Parameter
from .op import Op

_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


def register(
    op: Op,
    autocast: bool,
    backward: Callable[..., Any] | None,
    setup_context: Callable[..., Any] | None,
) -> tuple[Any, Callable[..., HotPath]]:
    """Define the op in torch.library. Gives its overload, and a maker of hot paths that skip the dispatcher."""
    parameters = _parameters(op)
    try:
        schema = torch.library.infer_schema(op.reference, mutates_args=op.mutates)
    except ValueError as error:
        raise UsageError(f"cannot derive a schema for {op.name} from its annotations: {error}") from error
    library = torch.library.Library(op.namespace, "FRAGMENT")
    _libraries.append(library)

    checked: set[tuple[object, ...]] = set()  # kinds of arguments that the dispatcher has passed, and so leaves alone

    def on_device(*args: Any) -> Any:
        checked.add(_kinds(args))  # in inference mode, no call comes by autograd's kernel
        return serving.resolve(op, args, device_path)(*args)

    def on_autograd(*args: Any) -> Any:
        tensors = _tensors(args)
        checked.add(_kinds(args))
        needs_gradients = _need_gradients(tensors)
        if not (has_tangents := dispatcher.may_have_tangents(tensors)):
            route = dispatcher.route(tensors)
            if all(route) if needs_gradients else route.ends_at_the_device:  # which saves a trip through the dispatcher
                return serving.resolve(op, args, autograd_path, recorded if needs_gradients else None)(*args)
        return differentiable(*args, below_autograd) if needs_gradients or has_tangents else below_autograd(*args)

    def below_autograd(*args: Any) -> Any:
        with dispatcher.below_autograd():
            return overload(*args)

    def direct(accepts: Callable[..., bool] | None, kind: Callable[..., Hashable] | None) -> HotPath:
        def on_call(*args: Any) -> Any:
            if dispatcher.has_default_device():
                return dispatcher.without_default_device(path.kernel, args)
            if accepts and not accepts(*args):
                return None
            if _kinds(args) in checked and _are_ordinary(tensors := _tensors(args)):
                return serving.resolve(op, args, path, recorded if _need_gradients(tensors) else None)(*args)
            return overload(*args)

        path = HotPath(parameters, on_call, dispatcher.INTERCEPTORS, kind)
        return path

    op.call_into = with_destination(op, parameters)
    device_path, autograd_path = HotPath(parameters, on_device), HotPath(parameters, on_autograd)

    library.define(op.name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(getattr(torch.ops, op.namespace), op.name).default
    torch.library.register_fake(overload, Fake(op), lib=library)
    function = _function(op, backward, setup_context)
    differentiable, recorded = (_applying(op, f) for f in (function.apply, dispatcher.bare_apply(function)))
    library.impl(op.name, autograd_path.kernel, "Autograd")
    for device in devices.TYPES:
        library.impl(op.name, device_path.kernel, device.upper())
        library.impl(op.name, partial(_on_autocast, op, device, autocast), f"Autocast{device.upper()}")
    return overload, direct


def _tensors(args: Sequence[Any]) -> list[torch.Tensor]:
    return [arg for arg in args if isinstance(arg, torch.Tensor)]


def _kinds(args: Sequence[Any]) -> tuple[object, ...]:
    return tuple([frozenset(map(type, arg)) if type(arg) is list else type(arg) for arg in args])


def _are_ordinary(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the dispatcher would do nothing but call autograd's kernel, and that the device's."""
    if not tensors or any(map(call, dispatcher.INTERCEPTORS)) or dispatcher.may_have_tangents(tensors):
        return False
    return {*map(type, tensors)} <= {torch.Tensor, torch.nn.Parameter} and all(dispatcher.route(tensors))


def _need_gradients(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _parameters(op: Op) -> list[Parameter]:
    hints = typing.get_type_hints(op.reference)
    parameters = []
    for name, parameter in inspect.signature(op.reference).parameters.items():
        hint, default = hints.get(name), ... if parameter.default is parameter.empty else parameter.default
        if parameter.kind is parameter.KEYWORD_ONLY:
            raise UsageError(f"{op.name}: {name} is keyword-only; make it an ordinary parameter")
        if hint in (torch.Tensor, torch.Tensor | None):
            parameters.append(Parameter("tensor" if hint is torch.Tensor else "optional tensor", default))
        elif "Tensor" in str(hint):
            raise UsageError(f"{op.name}: {name} is a list of tensors; pass each as its own parameter")
        else:
            parameters.append(Parameter("scalar" if hint in (bool, int, float, str, str | None) else "other", default))
    if not any(parameter.kind == "tensor" for parameter in parameters):
        raise UsageError(f"{op.name} has no parameter annotated as torch.Tensor, so it has no device to run on")
    tensors = [name for name, parameter in zip(op.parameters, parameters, strict=True) if "tensor" in parameter.kind]
    if odd := [name for name in op.mutates if name not in tensors]:
        raise UsageError(f"{op.name}: mutates names {odd[0]!r}, but its tensor parameters are {', '.join(tensors)}")
    return parameters


def _function(
    op: Op, formula: Callable[..., Any] | None, setup: Callable[..., Any] | None
) -> type[torch.autograd.Function]:
    """It is applied to the op's arguments and then to a function that computes it, which the formula never sees."""

    class Tuned(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            args, compute = args[:-1], args[-1]
            ctx.needs_input_grad = ctx.needs_input_grad[:-1]
            output = compute(*args)
            if setup:
                setup(ctx, args, output)
            if not op.mutates:
                return output
            # Autograd must learn that these now depend on the op, or it would go on to give their old gradients.
            written = _written(op, args)
            ctx.mark_dirty(*written)
            outputs = [*output] if isinstance(output, tuple) else [] if output is None else [output]
            return *outputs, *written

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            if formula is None:
                way = "It writes into an argument, so" if op.mutates else "Give `backward` to tunedb.op, or"
                raise TunedbError(f"{op.namespace}::{op.name} has no backward formula. {way} detach its inputs")
            found = formula(ctx, *grads)
            return (*found, None) if isinstance(found, tuple) else (found, None)

    return Tuned


def _written(op: Op, args: Sequence[Any]) -> list[torch.Tensor]:
    return [arg for name, arg in zip(op.parameters, args, strict=False) if name in op.mutates and arg is not None]


def _applying(op: Op, apply: Callable[..., Any]) -> Callable[..., Any]:
    """`apply`, less the written arguments that it returns for autograd's sake."""

    def writing(*args: Any) -> Any:
        # Autograd refuses this too, but only after the write.
        if torch.is_grad_enabled() and any(map(dispatcher.is_of_a_trained_leaf, _written(op, args))):
            raise RuntimeError(f"{op.name} would write into a leaf that requires grad, or a view of one; detach it")
        outputs = apply(*args)
        return outputs[: len(parts)] if (parts := typing.get_args(hint)) else None if hint is type(None) else outputs[0]

    hint = typing.get_type_hints(op.reference)["return"]
    return writing if op.mutates else apply


def _on_autocast(op: Op, device: str, casts: bool, *args: Any) -> Any:
    """Autocast ends here. Left on, it would change the dtype of a PyTorch back end but not of a Triton one."""
    dtype = torch.get_autocast_dtype(device)

    def eligible(name: str, arg: Any) -> bool:
        floating = isinstance(arg, torch.Tensor) and arg.dtype in (torch.float32, torch.float16, torch.bfloat16)
        return casts and floating and name not in op.mutates  # a write into a cast copy would be lost

    cast = [arg.to(dtype) if eligible(name, arg) else arg for name, arg in zip(op.parameters, args, strict=False)]
    torch.set_autocast_enabled(device, False)
    try:
        return op.overload(*cast)
    finally:
        torch.set_autocast_enabled(device, True)
