"""One description of a matrix product, which every op of the family gives to the same back ends."""

from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tunedb import Plan, Problem, Target

T = TypeVar("T", Tensor, Tensor | None)

DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
MAX_SIZE = 2**31 - 2**16  # a row or column index, rounded up to a tile, stays in int32; offsets are int64

# Tiles along M are powers of two, so small buckets are too. Further up, the last wave matters: half octaves.
M_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)


class Product(NamedTuple):
    """y = activation(x @ w.T * x_scale * w_scale + bias) * (x @ up.T) + residual, less the parts that are None.

    Either x is [..., K] and w is [N, K], or they are [batch, M, K] and [batch, N, K]. `shape` and `dtype` are y's.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    x: Tensor
    w: Tensor
    bias: Tensor | None = None
    activation: str | None = None
    residual: Tensor | None = None
    up: Tensor | None = None
    x_scale: Tensor | None = None
    w_scale: Tensor | None = None


class Operands(NamedTuple):
    """What a constraint needs to know of a problem, besides M, N and K."""

    x_bytes: int
    w_bytes: int
    layout: str = "nt"  # of x and of w.T, as BLAS has it: `n` for dense rows, `t` for dense columns; or `strided`
    weights: int = 1
    batch: int = 1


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


def as_bytes(tensor: Tensor) -> Tensor:
    """An e4m3 tensor as `widen` takes it; any other as it is."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def typed_for(target: Target, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """As `multiply_add` takes them."""
    return (x, w) if x.dtype.itemsize == w.dtype.itemsize and is_sm90(target) else (as_bytes(x), as_bytes(w))


def is_sm90(target: Target) -> bool:
    """Hopper or later, where a kernel may start while the one before it drains, and there is bf16 arithmetic."""
    return _sm(target.arch) >= 90


def has_fp8(target: Target) -> bool:
    return _sm(target.arch) >= 89


@cache
def _sm(arch: str | None) -> int:
    return int(arch[3:]) if arch and arch.startswith("sm_") else 0


def overlapped(sm90: bool) -> dict[str, Any]:
    """For a kernel that calls `gdc_wait`, under `SM90`, before it touches memory."""
    return {"SM90": True, "launch_pdl": True} if sm90 else {"SM90": False}


def indexable(problem: Problem) -> bool:
    return problem.work > 0 and max(problem["M"], problem["N"], problem["K"]) <= MAX_SIZE
