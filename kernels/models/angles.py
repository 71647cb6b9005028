"""The tuned rotary embedding, inside a model's own attention code.

`transformers` has no interface for it. A copy of an attention's `forward` would go wrong in silence when theirs
changes, and patching their module would touch every model in the process. So their very code runs, with one of its
global names bound anew. If it stops using that name, it runs as it would have.
"""

from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..attend.rotary import op as rotary
from .modules import Overlay

NAME = "apply_rotary_pos_emb"


class TunedRotation(Overlay):
    def forward(self, *args: Any, **named: Any) -> Any:
        stock: Any = super().forward
        if is_compiling():  # the compiler can fuse the stock code with the cache's update
            return stock(*args, **named)
        return _rebound(stock.__func__)(self, *args, **named)


@cache
def _rebound(function: Any) -> Any:
    """A decorator holds the function that it wraps in its closure."""
    scope, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(_rebound(inner)) if cell.cell_contents is inner else cell for cell in cells)
    elif NAME in scope:
        scope = scope | {NAME: partial(_rotate, scope[NAME])}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rotate(stock: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    if more or named or q.requires_grad or k.requires_grad or not q.dtype == k.dtype == cos.dtype:
        return stock(q, k, cos, sin, *more, **named)
    q, k = rotary(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    return q.transpose(1, 2), k.transpose(1, 2)
