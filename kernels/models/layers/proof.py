"""The rule for a swap: the module runs its library's own code, and on a probe that code gives what the op does.

Each half catches what the other cannot. A probe does not see a side effect, or a branch that it does not take. And the
library's own code may change from one version to the next, or call a helper that was replaced.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...gemm import activations
from ...tensors import DTYPES

M = TypeVar("M", bound=nn.Module)

LIBRARIES = ("torch", "transformers", "kernels")  # the last wraps some functions of `transformers`, if it is installed
CLOSE = 1e-4  # of the largest value. Parts of the stock code compute in float32


class Unproven(Exception):
    """Why a module is left as it is."""


def is_stock(code: Any) -> bool:
    """By the globals that it runs in, since `functools.wraps` copies its names."""
    home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None) or ""
    return home.partition(".")[0] in LIBRARIES


def require_stock(module: nn.Module, kind: type | None = None) -> None:
    """Neither its class, or `kind` beneath ours, nor any method is someone else's. How it is saved does not matter."""
    kind = kind or type(module)
    if not is_stock(kind):
        raise Unproven(f"it is of the class {kind.__module__}.{kind.__qualname__}, which may compute something else")
    for name in (name for name in (*vars(module), *vars(kind)) if not name.startswith("__") or name == "__call__"):
        method = getattr(kind, name, None)
        if inspect.isfunction(method) and name != "save_pretrained" and (name in vars(module) or not is_stock(method)):
            raise Unproven(f"something else has replaced its {name}")


def mentions(model: nn.Module, pattern: str) -> bool:
    """Whether it is in the source of a model of `transformers` that has a part in this one."""
    kinds = {*map(type, model.modules())}
    homes = {base.__module__ for kind in kinds for base in kind.__mro__}
    return any(_mentions(home, pattern) for home in homes if home.startswith("transformers.models."))


@cache
def _mentions(home: str, pattern: str) -> bool:
    return bool(re.search(pattern, inspect.getsource(sys.modules[home])))


def odd_parameters(module: nn.Module) -> str | None:
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter or type(parameter.data) is not Tensor:
            return f"its parameters are of the class {type(parameter).__name__}"
        if parameter.dtype not in DTYPES or not parameter.numel():
            return f"its parameters are {[*parameter.shape]} in {parameter.dtype}"
    return None


def stand_in(module: M, **parts: Any) -> M:
    """The module with these in place of its own. The original is not touched."""
    clone = copy.copy(module)
    vars(clone).update(parts)
    return clone


def random(*shape: int, seed: int = 0) -> Tensor:
    """On the CPU, and from a generator of its own, so that a probe leaves no trace in the program."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def at_every_scale(*shape: int) -> Tensor:
    """Rows from a thousandth to a thousand in size, which shows an epsilon or a clamp."""
    return random(*shape) * torch.logspace(-3, 3, shape[-2], dtype=torch.float32, device="cpu")[:, None]


def require_alike(what: str, theirs: Callable[[], Any], ours: Callable[[], Any]) -> None:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            given, wanted = (result if isinstance(result, tuple) else (result,) for result in (theirs(), ours()))
            alike = len(given) == len(wanted) and all(map(_are_alike, given, wanted))
    except Exception as error:
        raise Unproven(f"it cannot be compared with {what} ({type(error).__name__}: {error})") from error
    if not alike:
        raise Unproven(f"it gives another result than {what}")


def _are_alike(given: Tensor, wanted: Tensor) -> bool:
    allowed = CLOSE * wanted.abs().amax(-1, keepdim=True)
    return (given.shape, given.dtype) == (wanted.shape, wanted.dtype) and bool(
        ((given - wanted).abs() <= allowed).all()
    )


def activation_of(function: Any) -> str:
    """Which of the ops' activations it is. It is probed value by value, since two of them differ by only 0.0005."""
    if not isinstance(function, nn.Module) or [*function.children(), *function.parameters()]:
        raise Unproven(f"its activation, {function!r:.60}, is not a plain module")
    try:
        require_stock(function)
    except Unproven as reason:
        raise Unproven(f"its activation is not the library's: {reason}") from None
    x = at_every_scale(25, 40).double()
    for name in activations.GATES:
        if name and torch.allclose(function.forward(x.clone()), activations.apply(x, name), 1e-7, 1e-9):
            return name
    raise Unproven(f"no tuned op has its activation, {function!r:.60}")
