"""What the attention ops and their back ends share."""

from math import e, gcd, log2
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tunedb import Plan, Problem, UsageError

from ..tensors import DTYPES, power_of_two

HEAD_SIZES = range(8, 257, 8)
PADDED_TO_128 = range(72, 129, 8)  # by our kernels and by cuDNN's, so these sizes take alike times
TENSOR_MASKS = ("boolean", "additive")
LENGTHS = [size for power in range(6, 18) for size in (1 << power, 3 << power - 1)]


class Attention(NamedTuple):
    """softmax(q @ k.T * scale + mask) @ v, in which query i sees the keys up to i + `reach`.

    `scale` is positive, and for powers of two. `mask` is None or [B, Hq, L, S].
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    reach: int
    scale: float


def require_heads(op: str, q: Tensor, k: Tensor, v: Tensor, cache_type: torch.dtype | None = None) -> None:
    if q.dtype not in DTYPES or not (cache_type or q.dtype) == k.dtype == v.dtype:
        got = ", ".join(str(tensor.dtype) for tensor in (q, k, v))
        raise UsageError(f"{op} needs q, k and v in one dtype, of bfloat16, float16 and float32; got {got}")
    if q.shape[-1] not in HEAD_SIZES:
        raise UsageError(f"{op} needs a head size that is a multiple of 8, up to 256; got {q.shape[-1]}")
    if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        raise UsageError(
            f"{op} needs the query heads to be a multiple of the key heads; got {q.shape[1]} and {k.shape[1]}"
        )


def require_numbers(op: str, count: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        dims = 1 + (name == "block_table")
        if tensor is not None and (
            tensor.ndim != dims or len(tensor) != count or tensor.dtype not in (torch.int32, torch.int64)
        ):
            wanted, got = f"[{count}{', pages' * (dims - 1)}]", f"{[*tensor.shape]} in {tensor.dtype}"
            raise UsageError(f"{op} needs {name} of shape {wanted}, in int32 or int64; got {got}")


def suits_grid_of_sdpa(problem: Problem) -> bool:
    """PyTorch's kernels have the batch and the heads on grid axes of 16 bits."""
    return bool(problem.work > 0 and max(problem["B"], problem["Hq"]) < 2**16)


def aligned(tensor: Tensor) -> bool:
    """Whether each head's vectors are dense, and start at multiples of 16 bytes."""
    steps = (tensor.storage_offset(), *strides_of(tensor)[:-1])
    return tensor.stride(-1) == 1 and all(step * tensor.element_size() % 16 == 0 for step in steps)


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """With zero for a size of 1, whose stride may be anything, and would only multiply the binaries."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def alignment(*tensors: Tensor) -> int:
    """For `hinted`. Triton finds multiples of 16 by itself, but heads of 72 or 104 give only multiples of 8."""
    return 8 if gcd(*(stride for tensor in tensors for stride in strides_of(tensor)[:-1]), 16) == 8 else 1


@triton.jit
def hinted(strides: tl.tensor, ALIGN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A no-op that tells the compiler how wide its loads may be."""
    return strides[0] // ALIGN * ALIGN, strides[1] // ALIGN * ALIGN, strides[2] // ALIGN * ALIGN, strides[3]


def padded(head_size: int) -> int:
    return max(16, power_of_two(head_size))


def with_positive_scale(plan: Plan, q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The kernels find a row's largest score before they scale it, so a sign has to move into q."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if scale <= 0:
        plan.call(torch.mul, q, -1 if scale else 0, out=(q := plan.empty(q.shape, q.dtype)))
    return q, abs(scale or 1.0) * log2(e)
