"""Products under gradients: what the backward needs is kept, and its own products are tuned too."""

from collections.abc import Callable

import torch
from torch import Tensor

from tunedb import MissError

from ..tensors import DTYPES
from . import matmul


def need_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def unless_missed(wanted: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    """A database that must hold every call may have been tuned for the other way alone."""
    try:
        return wanted()
    except MissError:
        return otherwise()


@matmul.op.where
def _tuned(a: Tensor, b: Tensor) -> bool:
    """A compiler that traces the backward chooses its products itself."""
    return type(a) is Tensor and a.is_cuda and a.dtype is b.dtype and a.dtype in DTYPES


def times(a: Tensor, b: Tensor) -> Tensor:
    return unless_missed(lambda: a @ b if (y := _tuned(a, b)) is None else y, lambda: a @ b)
