"""Products under gradients: what the backward needs is kept, and its own products are tuned too."""

import torch
from torch import Tensor

from ..tensors import DTYPES
from . import matmul


def need_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


@matmul.op.where
def _tuned(a: Tensor, b: Tensor) -> bool:
    """A compiler that traces the backward chooses its products itself."""
    return type(a) is Tensor and (a.is_cuda or a.is_xpu) and a.dtype is b.dtype and a.dtype in DTYPES


def times(a: Tensor, b: Tensor) -> Tensor:
    y = _tuned(a, b)
    return a @ b if y is None else y
