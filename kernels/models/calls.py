"""Which calls the tuned ops take. Every other goes to the stock code. These run in each call, so they are brief."""

import torch
from torch import Tensor

from ..adapter import PLAIN_TENSORS, is_transformed
from ..tensors import DTYPES


def is_plain(x: Tensor) -> bool:
    """A dense tensor of no subclass, in a dtype and on a device that the ops have, outside `torch.func`."""
    ordinary = type(x) in PLAIN_TENSORS and x.dtype in DTYPES and x.layout is torch.strided and not x.is_nested
    return ordinary and (x.is_cuda or x.is_cpu) and not is_transformed()


def goes_with(x: Tensor, other: Tensor | None) -> bool:
    """Whether `other` is an ordinary tensor in the dtype of x, which is plain."""
    return type(other) in PLAIN_TENSORS and other.dtype is x.dtype and other.layout is torch.strided  # type: ignore[union-attr]


def multiplies(x: Tensor, other: Tensor | None) -> bool:
    """The same for a product, whose operands autocast brings to one dtype."""
    return goes_with(x, other) or (other is not None and autocast_dtype(x) is not None and is_plain(other))


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
