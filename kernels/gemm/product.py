"""One description of a matrix product, which every op of the family gives to the same back ends."""

from typing import NamedTuple

import torch
from torch import Tensor

from tunedb import Problem, Target

from ..targets import is_sm90
from ..tensors import MAX_SIZE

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


def as_bytes(tensor: Tensor) -> Tensor:
    """An e4m3 tensor as `widen` takes it; any other as it is."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def typed_for(target: Target, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """As `multiply_add` takes them."""
    return (x, w) if x.dtype.itemsize == w.dtype.itemsize and is_sm90(target) else (as_bytes(x), as_bytes(w))


def indexable(problem: Problem) -> bool:
    return problem.work > 0 and max(problem["M"], problem["N"], problem["K"]) <= MAX_SIZE
