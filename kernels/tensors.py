"""What every op needs to know of its tensors' sizes and layouts."""

from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from tunedb import Plan

T = TypeVar("T", Tensor, Tensor | None)


DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
HALVES = ["bfloat16", "float16"]  # which run alike


MAX_SIZE = 2**31 - 2**16  # a row or column index, rounded up to a tile, stays in int32; offsets are int64


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def row_stride(tensor: Tensor) -> int | None:
    """The stride between rows once the leading dimensions are merged, or None if no one stride reaches them all."""
    if tensor.is_contiguous():
        return tensor.shape[-1]
    leading = [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(leading)):
        return None
    return leading[-1][1] if leading else tensor.shape[-1]


def in_rows(tensor: Tensor) -> bool:
    """Whether it reads as fast as a contiguous tensor: dense rows, evenly spaced, that start as aligned."""
    if tensor.storage_offset() * tensor.element_size() % 16:
        return False
    if tensor.is_contiguous():
        return True
    stride = row_stride(tensor)
    return tensor.stride(-1) == 1 and stride is not None and stride * tensor.element_size() % 16 == 0


def copied(plan: Plan, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    copy = plan.empty(tensor.shape, dtype or tensor.dtype)
    plan.call(Tensor.copy_, copy, tensor)
    return copy


def dense(plan: Plan, tensor: T) -> T:
    return tensor if tensor is None or tensor.is_contiguous() else copied(plan, tensor)


def power_of_two(size: int) -> int:
    """The least that is not below `size`."""
    return 1 << max(size - 1, 0).bit_length()
