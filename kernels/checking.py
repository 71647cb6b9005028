"""Inputs and tolerances for the tuner's check."""

from collections.abc import Iterable
from math import sqrt

import torch
from torch import Tensor


def tolerance(dtype: torch.dtype, roundings: int, length: int) -> float:
    """As the tuner's own bound, for a stock sequence that rounds to `dtype` more than once on its way."""
    return (1 + roundings) * torch.finfo(dtype).eps + 4 * torch.finfo(torch.float32).eps * sqrt(max(length, 16))


def random(shape: Iterable[int], dtype: torch.dtype, device: torch.device, scale: float = 1.0) -> Tensor:
    """Normal values. 8-bit types ignore `scale`: int8 fills its range, and fp8 reaches from subnormals up."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    if tensor.is_meta:  # arithmetic on meta takes seconds to import
        return tensor
    if not dtype.is_floating_point:
        return tensor.random_(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    if dtype.itemsize == 1:
        return tensor.copy_(torch.randn(tensor.shape, dtype=torch.float16, device=device))
    return tensor.normal_(0, scale)
