"""`linear`: y = x @ w.T + bias, with the conventions of `torch.nn.functional.linear`."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, UsageError

from . import cpu, split_k, tiled
from .tiles import row_stride

DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}

# Tiles along M are powers of two, so small buckets are too. Further up, the last wave matters: half octaves.
M_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)


def _problem(x: Tensor, w: Tensor, bias: Tensor | None) -> dict[str, Any]:
    x_shape, w_shape, dtype = x.shape, w.shape, x.dtype
    if not x_shape or len(w_shape) != 2 or x_shape[-1] != w_shape[1]:
        raise UsageError(f"linear needs x of shape [..., K] and w of shape [N, K]; got {[*x_shape]} and {[*w_shape]}")
    (*leading, k), n = x_shape, w_shape[0]
    if bias is not None and bias.shape != (n,):
        raise UsageError(f"linear needs a bias of shape [{n}], one value for each row of w; got {[*bias.shape]}")
    if dtype not in DTYPES or w.dtype != dtype or (bias is not None and bias.dtype != dtype):
        got = ", ".join(str(tensor.dtype) for tensor in (x, w, bias) if tensor is not None)
        raise UsageError(f"linear needs x, w and bias in one dtype, of bfloat16, float16 and float32; got {got}")
    return {
        "M": prod(leading),
        "N": n,
        "K": k,
        "dtype": DTYPES[dtype],
        "bias": bias is not None,
        "layout": _layout(x, w),
    }


def _layout(x: Tensor, w: Tensor) -> str:
    if _in_rows(x):
        return "rows" if _in_rows(w) else "w_transposed" if _in_rows(w.t()) else "strided"
    return "strided"


def _in_rows(tensor: Tensor) -> bool:
    """Whether it reads as fast as a contiguous tensor: dense rows, evenly spaced, that start as aligned."""
    if tensor.storage_offset() * tensor.element_size() % 16:
        return False
    if tensor.is_contiguous():
        return True
    stride = row_stride(tensor)
    return tensor.stride(-1) == 1 and stride is not None and stride * tensor.element_size() % 16 == 0


def _inputs(problem: Problem, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
    m, n, k = problem["M"], problem["N"], problem["K"]

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        tensor = torch.empty(shape, dtype=getattr(torch, problem["dtype"]), device=device)
        return tensor if tensor.is_meta else tensor.normal_(0, scale)  # arithmetic on meta takes seconds to import

    # Outputs are then of the same size as the bias at any K, so that a check notices a missing one.
    x = random(m, k + 1)[:, 1:] if problem["layout"] == "strided" else random(m, k)
    w = random(k, n, scale=k**-0.5).t() if problem["layout"] == "w_transposed" else random(n, k, scale=k**-0.5)
    return x, w, random(n) if problem["bias"] else None


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    rows = grad.reshape(prod(x.shape[:-1]), w.shape[0])
    need_x, need_w, need_bias = ctx.needs_input_grad
    return (
        grad @ w if need_x else None,
        rows.t() @ x.reshape(rows.shape[0], w.shape[1]) if need_w else None,
        rows.sum(0) if need_bias else None,
    )


@tunedb.op(
    "linear",
    sizes={"M": M_BUCKETS, "N": "exact", "K": "exact"},
    traits={"dtype": [*DTYPES.values()], "bias": [False, True], "layout": ["rows", "w_transposed", "strided"]},
    trait_defaults={"bias": False, "layout": "rows"},
    problem=_problem,
    inputs=_inputs,
    reduction="K",
    examples=[f"M={m},{weight},dtype=bfloat16" for weight in ("N=2304,K=768", "N=768,K=3072") for m in (1, 16, 64)],
    autocast=True,
    backward=_backward,
    setup_context=_save,
)
def op(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, w, bias)


def linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias` for x of shape [..., K], w of shape [N, K] and bias of shape [N], by the tuned candidate."""
    return _overload(x, w) if bias is None else _overload(x, w, bias)  # type: ignore[no-any-return]


_overload = torch.ops.tunedb.linear.default


@op.backend("cublas", default=True, vendor=True)
@op.backend("torch", devices=["cpu"], default=True, vendor=True)
def _stock(plan: Plan, config: Config, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """What `F.linear` calls in the end. Skipping its steps on the way pays for part of the trip through tunedb."""
    if x.ndim != 2 and not x.is_contiguous():
        return plan.call(F.linear, x, w, bias)
    (n, k), m = w.shape, plan.problem["M"]
    columns = w.as_strided((k, n), w.stride()[::-1])
    product: list[Any] = [torch.mm] if bias is None else [torch.addmm, bias]
    if x.ndim == 2:
        return plan.call(*product, x, columns)
    y = plan.empty((*x.shape[:-1], n), x.dtype)
    plan.call(*product, x.as_strided((m, k), (max(k, 1), 1)), columns, out=y.as_strided((m, n), (max(n, 1), 1)))
    return y


_TILING: dict[str, Any] = {"tiles": {"M": "BLOCK_M", "N": "BLOCK_N"}, "steps": {"K": "BLOCK_K"}}
op.backend("triton", configs=tiled.CONFIGS, constraint=tiled.legal, batch_invariant=tiled.for_any_batch, **_TILING)(
    tiled.build
)
op.backend("triton_split_k", configs=split_k.CONFIGS, constraint=split_k.legal, splits={"K": "SPLIT_K"}, **_TILING)(
    split_k.build
)
op.backend("torch_blocked", configs=cpu.CONFIGS, constraint=cpu.legal, devices=["cpu"])(cpu.blocked)
op.backend("torch_by_row", constraint=lambda *_: False, devices=["cpu"], batch_invariant=lambda *_: {})(cpu.by_row)
