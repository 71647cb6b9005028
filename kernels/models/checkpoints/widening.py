"""Which layers are linear, and which of a checkpoint's quantised layers need their weights as plain tensors."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..layers.proof import Unproven, at_every_scale, random, require_alike, require_stock, stand_in
from .spared_layers import read_directly

_SIZES = ("out_features", "in_features"), ("outfeatures", "infeatures"), ("nf", "nx")


def sizes_of(module: nn.Module) -> tuple[int, int] | None:
    """N and K, if it is a linear layer of some library."""
    found = ([getattr(module, name, None) for name in names] for names in _SIZES)
    return next(((n, k) for n, k in found if type(n) is type(k) is int), None)


def classes_of(module: nn.Module) -> list[str]:
    """What a config may call it. In a checkpoint, a router or an expert's layer is a `Linear`."""
    names = [kind.__name__ for kind in type(module).__mro__]
    return names if isinstance(module, nn.Embedding) else [*names, "Linear"]


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` holds its weight as [K, N], and its checkpoints' quantised layers are [N, K]."""
    return hasattr(module, "nf") and hasattr(module, "nx")


class Widening:
    def __init__(self, model: nn.Module) -> None:
        self._read = read_directly(model)

    def reason(self, module: nn.Module) -> str | None:
        """Why a plain module of the model cannot become a `QuantizedLinear`."""
        if self.is_read(module):
            return "another module reads its weight"
        if type(module) is nn.Linear:
            return None
        try:
            _prove_linear(module)
        except Unproven as reason:
            return str(reason)
        return None

    def is_read(self, module: nn.Module) -> bool:
        return module in self._read


def _prove_linear(module: Any) -> None:
    """A subclass may be a router, or multiply in groups."""
    own = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if not sizes_of(module) or own - {"weight", "bias"}:
        raise Unproven(f"a {type(module).__name__} is no linear layer")
    require_stock(module)
    x, weight, bias = at_every_scale(2, 7, 32), random(8, 32, seed=1), random(8, seed=2)
    held = weight.t() if is_transposed(module) else weight
    theirs = stand_in(module, weight=held, bias=bias, nf=8).forward
    require_alike("linear", partial(theirs, x), partial(F.linear, x, weight, bias))
