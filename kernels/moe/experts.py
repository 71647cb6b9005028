"""What `moe` is in plain PyTorch, whether its experts are packed or not."""

from collections.abc import Callable
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from tunedb import Problem, UsageError

from .. import tf32
from ..checking import tolerance
from ..gemm import activations
from ..tensors import DTYPES

MAX_EXPERTS, MAX_TOP_K = 1024, 64


def tolerance_of(problem: Problem, roundings: int) -> float:
    """As in `gated_linear`, TF32's error counts three times in the first product, and then once in the second."""
    length = problem["N"] + problem["K"]
    return tolerance(getattr(torch, problem["dtype"]), roundings, length) + 4 * tf32.error(problem)


def require_routing(x: Tensor, experts: int, weights: Tensor, ids: Tensor) -> None:
    if x.dtype not in DTYPES:
        raise UsageError(f"moe needs x in bfloat16, float16 or float32; got {x.dtype}")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        got = f"{[*weights.shape]} and {[*ids.shape]}"
        raise UsageError(f"moe needs topk_weights and topk_ids of shape {[*x.shape[:-1]]} + [top_k]; got {got}")
    if ids.dtype not in (torch.int32, torch.int64) or weights.dtype not in (torch.float32, x.dtype):
        got = f"{weights.dtype} and {ids.dtype}"
        raise UsageError(f"moe needs topk_weights in float32 or {x.dtype}, and topk_ids in int32 or int64; got {got}")
    if experts > MAX_EXPERTS or ids.shape[-1] > MAX_TOP_K:
        raise UsageError(
            f"moe takes up to {MAX_EXPERTS} experts, and {MAX_TOP_K} a token; got {experts} and {ids.shape[-1]}"
        )


def uneven_routing(m: int, experts: int, top_k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Weights and ids under which an expert's popularity falls with the root of its rank, in a random order."""
    if device.type == "meta":
        return tuple(torch.empty((m, top_k), dtype=dtype, device=device) for dtype in (torch.float32, torch.int64))  # type: ignore[return-value]
    popularity = (1 + torch.randperm(experts, device=device)).float().rsqrt()
    ids = torch.multinomial(popularity.expand(m, -1), top_k, replacement=top_k > experts)
    return torch.randn(m, top_k, dtype=torch.float32, device=device).softmax(1), ids


def gate(both: Tensor, activation: str) -> Tensor:
    n = both.shape[-1] // 2
    return activations.apply(both[..., :n], activation) * both[..., n:]


def expert_by_expert(
    x: Tensor,
    experts: int,
    w1: Callable[[int], Tensor],
    w2: Callable[[int], Tensor],
    weights: Tensor,
    ids: Tensor,
    activation: str,
    upcast: bool = False,
) -> Tensor:
    """`w1` and `w2` give an expert's weights."""
    wide = torch.promote_types(x.dtype, torch.float32)
    dtype, m = wide if upcast else x.dtype, prod(x.shape[:-1])
    rows, ids, weights = (tensor.reshape(m, tensor.shape[-1]) for tensor in (x, ids, weights))
    y = rows.new_zeros(rows.shape, dtype=wide)
    for expert in ids[(ids >= 0) & (ids < experts)].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        hidden = gate(F.linear(rows[tokens].to(dtype), w1(expert).to(dtype)), activation)
        y.index_add_(
            0, tokens, F.linear(hidden, w2(expert).to(dtype)).to(wide) * weights[tokens, choices, None].to(wide)
        )
    return y.to(x.dtype).view(x.shape)
