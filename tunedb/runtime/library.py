"""An op's kernels in torch.library. This is the hot path: one dictionary hit, then the plan."""

import inspect
import typing
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..errors import UsageError
from . import adapter, serving
from .binding import define
from .plan import ALIGNMENT

if TYPE_CHECKING:
    from .definition import Op

_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library

# Generated for each op, because a loop over its arguments would cost a tenth of the whole call.
# The autograd kernel runs the plan itself where it can, which saves a second trip through the dispatcher.
_KERNELS = """
def kernels():
    def on_device({parameters}):
        key = ({key})
        return (cached(key) or resolve(key, {arguments}))({arguments})

    def on_autograd(keyset, {parameters}):
        if (keyset.{bits}() not in plain and not is_plain(keyset)) or (({needs_grad}) and is_grad_enabled()):
            return differentiable(keyset, {arguments})
        key = ({key})
        return (cached(key) or resolve(key, {arguments}))({arguments})

    return on_device, on_autograd
"""
_TENSOR_KEY = f"{{0}}.shape, {{0}}.stride(), {{0}}.dtype, {{0}}.get_device(), {{0}}.data_ptr() & {ALIGNMENT - 1}"


def register(
    op: "Op",
    autocast: bool,
    fake: Callable[..., Any] | None,
    backward: Callable[..., Any] | None,
    setup_context: Callable[..., Any] | None,
) -> Any:
    """Define the op in torch.library, and return its overload."""
    texts, defaults = _spell_arguments(op)
    try:
        schema = torch.library.infer_schema(op.reference, mutates_args=())
    except ValueError as error:
        raise UsageError(f"cannot derive a schema for {op.name} from its annotations: {error}") from error
    library = torch.library.Library(op.namespace, "FRAGMENT")
    _libraries.append(library)
    library.define(op.name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(getattr(torch.ops, op.namespace), op.name).default

    plain: set[int] = set()

    def is_plain(keyset: Any) -> bool:
        if found := adapter.is_plain(keyset):
            plain.add(getattr(keyset, adapter.KEYSET_BITS)())
        return found

    scope = {
        "cached": serving.plans_of(op).get,
        "resolve": partial(serving.resolve, op),
        "plain": plain,
        "is_plain": is_plain,
        "is_grad_enabled": adapter.is_grad_enabled,
        "differentiable": adapter.autograd_kernel(overload, backward, setup_context),
        "defaults": defaults,
    }
    on_device, on_autograd = define(_KERNELS.format(bits=adapter.KEYSET_BITS, **texts), "kernels", scope)()
    library.impl(op.name, on_autograd, "Autograd", with_keyset=True)
    for device in ("cpu", "cuda"):
        library.impl(op.name, on_device, device.upper())
        library.impl(op.name, partial(_on_autocast, overload, device, autocast), f"Autocast{device.upper()}")
    torch.library.register_fake(overload, fake or partial(_fake, op.reference), lib=library)
    return overload


def _spell_arguments(op: "Op") -> tuple[dict[str, str], list[Any]]:
    """The pieces of `_KERNELS` that depend on the op's signature, and its default values."""
    hints = typing.get_type_hints(op.reference)
    signature = list(inspect.signature(op.reference).parameters.values())
    parameters, key, needs_grad = [], [], []
    for place, parameter in enumerate(signature):
        name, hint = f"a{place}", hints.get(parameter.name)
        if parameter.kind is parameter.KEYWORD_ONLY:
            raise UsageError(f"{op.name}: {parameter.name} is keyword-only; make it an ordinary parameter")
        parameters.append(name if parameter.default is parameter.empty else f"{name}=defaults[{place}]")
        if hint is torch.Tensor:
            key.append(_TENSOR_KEY.format(name))
            needs_grad.append(f"{name}.requires_grad")
        elif hint == torch.Tensor | None:
            key.append(f"{name} is None or ({_TENSOR_KEY.format(name)})")
            needs_grad.append(f"({name} is not None and {name}.requires_grad)")
        elif "Tensor" in str(hint):
            raise UsageError(f"{op.name}: {parameter.name} is a list of tensors; pass each as its own parameter")
        else:
            scalar = hint in (bool, int, float, str)
            key.append(name if scalar else f"tuple({name}) if type({name}) is list else {name}")
    if not needs_grad:
        raise UsageError(f"{op.name} has no parameter annotated as torch.Tensor, so it has no device to run on")
    texts = {
        "parameters": ", ".join(parameters),
        "arguments": ", ".join(f"a{place}" for place in range(len(signature))),
        "key": ", ".join(key) + ",",
        "needs_grad": " or ".join(needs_grad),
    }
    return texts, [parameter.default for parameter in signature]


def _fake(reference: Callable[..., Any], *args: Any) -> Any:
    result = reference(*args)
    return tuple(output.contiguous() for output in result) if isinstance(result, tuple) else result.contiguous()


def _on_autocast(overload: Any, device: str, casts: bool, *args: Any) -> Any:
    """Autocast ends here. Left on, it would change the dtype of a PyTorch back end but not of a Triton one."""
    dtype = torch.get_autocast_dtype(device)

    def eligible(arg: Any) -> bool:
        return casts and isinstance(arg, torch.Tensor) and arg.dtype in (torch.float32, torch.float16, torch.bfloat16)

    cast = [arg.to(dtype) if eligible(arg) else arg for arg in args]
    torch.set_autocast_enabled(device, False)
    try:
        return overload(*cast)
    finally:
        torch.set_autocast_enabled(device, True)
