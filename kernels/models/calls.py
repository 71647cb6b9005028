"""Which calls the tuned ops take. Every other goes to the stock code. These run in each call, so they are brief."""

from typing import Any

import torch
from torch import Tensor, strided

from ..adapter import PLAIN_TENSORS, is_transformed
from ..tensors import DTYPES


def is_plain(x: Tensor) -> bool:
    """A dense tensor of no subclass, in a dtype and on a device that the ops have, outside `torch.func`."""
    ordinary = type(x) in PLAIN_TENSORS and x.dtype in DTYPES and x.layout is strided and not x.is_nested
    return ordinary and (x.is_cuda or x.is_cpu) and not is_transformed()


def goes_with(x: Tensor, other: Any) -> bool:
    """Whether `other` is an ordinary tensor in the dtype of x, which is plain."""
    return type(other) in PLAIN_TENSORS and other.dtype is x.dtype and other.layout is strided


def multiplies(x: Tensor, other: Any) -> bool:
    """The same for a product, whose operands autocast brings to one dtype."""
    ordinary = type(other) in PLAIN_TENSORS and other.layout is strided
    return ordinary and (other.dtype is x.dtype or (other.dtype in DTYPES and autocast_dtype(x) is not None))


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
