"""The ways in which PyTorch alone computes each op. Each function takes an op's arguments."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Ways = dict[str, Callable[..., Tensor]]
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
}
ROWWISE: dict[str, Callable[..., Tensor]] = {
    "softmax": torch.softmax,
    "softmax_backward": lambda grad, y, dim: torch._softmax_backward_data(grad, y, dim, y.dtype),
    "rms_norm": lambda x, w, eps: F.rms_norm(x, w.shape, w, eps),
    "add_rms_norm": lambda x, r, w, eps: F.rms_norm(x + r, w.shape, w, eps),
}


def linear(x: Tensor, w: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> Tensor:
    y = ACTIVATIONS[activation](F.linear(x, w, bias))
    return y if residual is None else y + residual


def linear_with_epilogue(x: Tensor, w: Tensor, bias: Any, activation: str | None, residual: Any) -> Tensor:
    if activation is None:
        return torch.addmm(residual, x, w.t())
    y = torch._addmm_activation(bias, x, w.t(), use_gelu=activation != "relu")
    return y if residual is None else y + residual


def gated_linear(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](F.linear(x, w_gate)) * F.linear(x, w_up)


def fused(op: str, shape: Mapping[str, Any]) -> Ways:
    if op == "gated_linear":
        return {"eager": gated_linear}
    activation, bias = shape.get("activation"), shape.get("bias")
    reachable = (bias and activation in ("relu", "gelu_tanh")) or (
        not bias and not activation and shape.get("residual")
    )
    return {"eager": linear, "cuBLASLt": linear_with_epilogue} if reachable else {"eager": linear}


def quantised(shape: Mapping[str, Any], copies: int) -> dict[str, tuple[Callable[..., Tensor], list[tuple[Any, ...]]]]:
    """Each way, with so many sets of arguments in its own layout. Only their sizes matter to the time."""
    (m, n, k), wide = (shape[size] for size in "MNK"), getattr(torch, shape["dtype"])

    def random(*size: int, dtype: torch.dtype = wide) -> Tensor:
        return (20 * torch.randn(size, device="cuda", dtype=torch.bfloat16)).to(dtype)

    def way(function: Callable[..., Tensor], make: Callable[[], tuple[Any, ...]]) -> Any:
        return function, [make() for _ in range(copies)]

    fp8 = torch.float8_e4m3fn
    if shape.get("fp8_x"):
        scales = torch.ones(m, 1, device="cuda"), torch.ones(1, n, device="cuda")
        rest = *scales, random(n), None, torch.bfloat16
        return {
            "_scaled_mm": way(torch._scaled_mm, lambda: (random(m, k, dtype=fp8), random(n, k, dtype=fp8).t(), *rest))
        }
    dtype = fp8 if shape["weights"] == "fp8" else torch.int8
    ways = {
        "cast": way(
            lambda x, w, s: F.linear(x, w.to(wide)) * s, lambda: (random(m, k), random(n, k, dtype=dtype), random(n))
        )
    }
    if shape["weights"] == "int8" and m == 1 and k % 32 == 0:
        ways["int8pack"] = way(torch._weight_int8pack_mm, lambda: (random(m, k), random(n, k, dtype=dtype), random(n)))
    if shape["weights"].startswith("int4") and m <= 64:  # beyond, even casting int8 is quicker, and is the baseline
        group = int(shape["weights"].partition("_g")[2])

        def packed() -> tuple[Any, ...]:
            w = torch._convert_weight_to_int4pack(random(n, k // 2, dtype=torch.int8).view(torch.uint8), 8)
            return random(m, k).bfloat16(), w, group, random(k // group, n, 2).bfloat16()  # its only dtype

        ways["int4pack"] = way(torch._weight_int4pack_mm, packed)
    return ways


def moe(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str) -> Tensor:
    """The fewest kernels that we could find, with no wait for the host."""
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w1.mT, ends).chunk(2, 1)
    results = torch._grouped_mm(ACTIVATIONS[activation](gate) * up, w2.mT, ends)
    by_token = torch.empty_like(results).index_copy_(0, order, results).view(*ids.shape, -1)
    return torch.bmm(weights.to(x.dtype)[:, None], by_token)[:, 0]
