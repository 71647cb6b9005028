"""The tuned rotary embedding, inside a model's own attention code.

`transformers` has no interface for it. A copy of an attention's `forward` would go wrong in silence when theirs
changes, and patching their module would touch every model in the process. So their very code runs, with one of its
global names bound anew. If it stops using that name, it runs as it would have.
"""

import inspect
from functools import cache, lru_cache, partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...attention.call import HEAD_SIZES
from ...attention.rotary import op as rotary
from . import calls
from .overlays import Overlay
from .proof import Unproven, is_stock, random, require_alike

NAME = "apply_rotary_pos_emb"


class TunedRotation(Overlay):
    head_dim: int

    @classmethod
    def prove(cls, module: Any) -> None:
        function = inspect.unwrap(type(module).forward)
        if NAME not in function.__code__.co_names:
            raise Unproven(f"it does not call {NAME}")
        if any(parameter.dtype is torch.float64 for parameter in module.parameters()):
            raise Unproven("rotary takes no float64")
        if reason := _objection(function.__globals__, module.head_dim):
            raise Unproven(reason)

    def forward(self, *args: Any, **named: Any) -> Any:
        # The compiler can fuse the stock code with the cache's update.
        if is_compiling() or self._stock.forward is not self._proven[0]:
            return super().forward(*args, **named)
        return _rebound(self._proven[0])(self, *args, **named)

    def is_as_proven(self) -> bool:
        return super().is_as_proven() and not _objection(_scope_of(self._proven[0]), self.head_dim)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return _rotate(_scope_of(self._proven[0]), q, k, cos, sin)


@cache
def _scope_of(function: Any) -> dict[str, Any]:
    return inspect.unwrap(function).__globals__  # type: ignore[no-any-return]


class _Globals(dict[str, Any]):
    """One name of ours, in front of a module's. The others are read as they are now, so a later patch is seen."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({NAME: partial(_rotate, module), "__name__": module["__name__"]})
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


@cache
def _rebound(function: Any) -> Any:
    """A decorator holds the function that it wraps in its closure."""
    scope, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(_rebound(inner)) if cell.cell_contents is inner else cell for cell in cells)
    elif NAME in scope:
        scope = _Globals(scope)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rotate(scope: dict[str, Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    if not (more or named or _objection(scope, q.shape[-1])):
        rotated = calls.rotary(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        if rotated is not None:
            return rotated[0].transpose(1, 2), rotated[1].transpose(1, 2)
    return scope[NAME](q, k, cos, sin, *more, **named)


def _objection(scope: dict[str, Any], size: int) -> str | None:
    return _probe(size, scope[NAME], scope.get("rotate_half"))


@lru_cache(maxsize=64)
def _probe(size: int, *functions: Any) -> str | None:
    """Of the embedding and its helper. A program that replaces either of them has it probed again."""
    if size not in HEAD_SIZES:
        return f"rotary takes no head of {size}"
    if not all(map(is_stock, filter(None, functions))):
        return f"something else has replaced {NAME} or its helper"
    q, k, cos, sin = (random(*shape, 3, size, seed=seed) for seed, shape in enumerate([(2, 4), (2, 2), (2,), (2,)]))

    def ours() -> tuple[Tensor, ...]:
        return tuple(x.transpose(1, 2) for x in rotary.reference(q.transpose(1, 2), k.transpose(1, 2), cos, sin))

    try:
        require_alike("rotary", partial(functions[0], q, k, cos, sin), ours)
    except Unproven as reason:
        return str(reason)
    return None
