"""`matmul`: a @ b with the shapes of `torch.matmul`, where either operand may be an 8-bit type."""

from math import prod
from typing import Any

import torch
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import adapter, stock, tf32
from ..checking import random, tolerance
from ..targets import has_fp8, has_matrix_unit, is_sm80
from ..tensors import DTYPES, HALVES, copied, row_stride
from . import cpu, persistent, split_k, tiled, unfused
from .family import FP8_SUMS, TILING, Family
from .product import M_BUCKETS, Operands, Product

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in (*DTYPES, torch.int8, *FP8)}


def result_type(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    narrow, wide = (a, b) if a.itemsize <= b.itemsize else (b, a)
    if a == b and a in DTYPES:
        return a
    if narrow in (torch.int8, *FP8) and wide in (torch.float16, torch.bfloat16):
        return wide
    if a in FP8 and b in FP8:
        return torch.bfloat16
    if a == b == torch.int8:
        return torch.int32
    raise UsageError(
        f"matmul cannot multiply {a} by {b}. It takes float16 or bfloat16 with int8, float8_e4m3fn or float8_e5m2; "
        "two of one of these types, or of float32; and the two fp8 types together"
    )


def _shapes(a: Tensor, b: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The batch and the result. A `b` without a batch takes all the rows of `a` as one matrix."""
    a_shape, b_shape = a.shape, b.shape
    pairs = list(zip(a_shape[-3::-1], b_shape[-3::-1], strict=False))[::-1] if min(a.ndim, b.ndim) > 2 else []
    if not a_shape or not b_shape or a_shape[-1] != b_shape[-min(2, b.ndim)] or any(1 != i != j != 1 for i, j in pairs):
        raise UsageError(
            "matmul needs a of shape [..., M, K] and b of shape [..., K, N], with batches that broadcast; "
            f"got {[*a_shape]} and {[*b_shape]}"
        )
    longer = max(a_shape, b_shape, key=len)[:-2]
    batch = (*longer[: len(longer) - len(pairs)], *(j if i == 1 else i for i, j in pairs))
    shape = (*batch, *a_shape[-2:-1], *(b_shape[-1:] if b.ndim > 1 else ()))
    return () if b.ndim < 3 and row_stride(a) is not None else batch, shape


def _order(matrices: Tensor) -> str:
    """`n` for dense rows and `t` for dense columns, if they start as aligned as a contiguous tensor's. Or else `s`."""
    width = matrices.element_size()
    views = {"n": matrices, "t": matrices.mT} if min(matrices.shape[-2:]) > 1 else {"n": matrices}
    for order, view in views.items():
        outer = [stride for size, stride in zip(view.shape[:-1], view.stride(), strict=False) if size > 1]
        if view.is_contiguous() or (view.stride(-1) == 1 and all(stride * width % 16 == 0 for stride in outer)):
            return "s" if matrices.storage_offset() * width % 16 else order
    return "s"


def _problem(a: Tensor, b: Tensor) -> dict[str, Any]:
    result_type(a.dtype, b.dtype)
    (batch, _), k = _shapes(a, b), a.shape[-1]
    a, b = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    layout = _order(a) + _order(b)
    return {
        "batch": prod(batch),
        "M": a.shape[-2] if batch else prod(a.shape[:-1]),
        "N": b.shape[-1],
        "K": k,
        "a": NAMES[a.dtype],
        "b": NAMES[b.dtype],
        "layout": "strided" if "s" in layout else layout,
        "tf32": tf32.is_used_for(a.dtype),
    }


def _types(problem: Problem) -> tuple[torch.dtype, torch.dtype]:
    return getattr(torch, problem["a"]), getattr(torch, problem["b"])


def _inputs(problem: Problem, device: torch.device) -> tuple[Tensor, Tensor]:
    (m, n, k), (a, b), layout = (problem[size] for size in "MNK"), _types(problem), problem["layout"]
    result_type(a, b)
    batch = [problem["batch"]] if problem["batch"] > 1 else []
    scale = k**-0.5 if a != b else k**-0.25

    def matrices(rows: int, columns: int, dtype: torch.dtype, order: str) -> Tensor:
        if order == "t":
            return random((*batch, columns, rows), dtype, device, scale).mT
        skipped = int(order == "s")
        return random((*batch, rows, skipped + columns), dtype, device, scale)[..., skipped:]

    return matrices(m, k, a, layout[0]), matrices(k, n, b, "n" if layout == "strided" else layout[1])


def _tolerance(problem: Problem) -> float:
    dtype = result_type(*_types(problem))
    both_fp8 = all(operand in FP8 for operand in _types(problem))
    if dtype == torch.int32:
        return 0.0
    return tolerance(dtype, 1, problem["K"]) + (FP8_SUMS if both_fp8 else 0) + tf32.error(problem)


def _fake(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(_shapes(a, b)[1], dtype=result_type(a.dtype, b.dtype))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (need_a, need_b) = ctx.saved_tensors, ctx.needs_input_grad
    right, grad = (b, grad) if b.ndim > 1 else (b[:, None], grad[..., None])
    left, grad = (a, grad) if a.ndim > 1 else (a[None], grad[..., None, :])
    return (
        (grad @ right.to(grad.dtype).mT).sum_to_size(left.shape).reshape(a.shape) if need_a else None,
        (left.to(grad.dtype).mT @ grad).sum_to_size(right.shape).reshape(b.shape) if need_b else None,
    )


def _cast_and_multiply(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == b.dtype == torch.int8:  # PyTorch has no general integer product on a GPU; this one is exact
        return (a.double() @ b.double()).long().int()
    dtype = torch.bfloat16 if a.dtype in FP8 and b.dtype in FP8 else a.dtype if a.element_size() > 1 else b.dtype
    return (a.to(dtype) @ b.to(dtype)).contiguous()


@tunedb.op(
    "matmul",
    sizes={"batch": "pow2", "M": M_BUCKETS, "N": "exact", "K": "exact"},
    traits={
        "a": [*NAMES.values()],
        "b": [*NAMES.values()],
        "layout": ["nn", "nt", "tn", "tt", "strided"],
        "tf32": [False, True],
    },
    trait_defaults={"layout": "nn", "tf32": False},
    alike={"a": HALVES, "b": HALVES},
    problem=_problem,
    inputs=_inputs,
    tolerance=_tolerance,
    examples=["batch=1,M=16,N=1536,K=768,a=bfloat16,b=int8,layout=nt"],
    any_layout=True,
    autocast=True,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
)
def op(a: Tensor, b: Tensor) -> Tensor:
    return _cast_and_multiply(a, b)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with the shapes and the broadcasting of `torch.matmul`, by the tuned candidate.

    One operand may be int8, float8_e4m3fn or float8_e5m2 and the other float16 or bfloat16, which the result then has.
    Two fp8 operands give bfloat16, and two int8 operands int32.
    """
    return op(a, b)  # type: ignore[no-any-return]


@op.backend("cublas", default=True, vendor=True)
@op.backend("torch", devices=["cpu"], default=True, vendor=True)
def _stock(plan: Plan, config: Config, a: Tensor, b: Tensor) -> Tensor:
    return plan.call(_cast_and_multiply, a, b)


def _has_vendor_kernel(problem: Problem, config: Config, target: Target) -> bool:
    is_plain = problem.work and problem["batch"] == 1 and problem["layout"] == "nt"
    if not is_plain or problem["N"] % 16 or problem["K"] % 16:
        return False
    if _is_int8_pair(problem):
        return adapter.int_mm is not None and problem["M"] > 16
    return adapter.scaled_mm is not None and has_fp8(target) and {*_types(problem)} in ({FP8[0]}, {*FP8})


def _is_int8_pair(problem: Problem) -> bool:
    """`cublas` multiplies those in float64, at which most GPUs are hundreds of times slower. So it is no default."""
    return _types(problem) == (torch.int8, torch.int8)


def _suits_int_mm(problem: Problem, target: Target) -> bool:
    return _is_int8_pair(problem) and is_sm80(target) and _has_vendor_kernel(problem, {}, target)


@op.backend("cublaslt", constraint=_has_vendor_kernel, vendor=True, heuristic=stock.default_where(_suits_int_mm))
def _vendor_8_bit(plan: Plan, config: Config, a: Tensor, b: Tensor) -> Tensor:
    return plan.call(_multiply_8_bit, a, b, _shapes(a, b)[1])


def _multiply_8_bit(a: Tensor, b: Tensor, shape: tuple[int, ...]) -> Tensor:
    a, b = a.reshape(-1, a.shape[-1]).contiguous(), b.reshape(b.shape[-2:])
    if a.dtype == torch.int8:
        return adapter.int_mm(a, b).view(shape)  # type: ignore[no-any-return]
    one = torch.ones((), dtype=torch.float32, device=a.device)
    return adapter.scaled_mm(a, b, one, one, out_dtype=torch.bfloat16).view(shape)  # type: ignore[no-any-return]


def _product(plan: Plan, a: Tensor, b: Tensor) -> Product:
    (batch, shape), dtype = _shapes(a, b), result_type(a.dtype, b.dtype)
    x, w = a if a.ndim > 1 else a[None], b.mT if b.ndim > 1 else b[None]

    def stacked(matrices: Tensor) -> Tensor:
        matrices = matrices.expand(*batch, *matrices.shape[-2:])
        stride = row_stride(matrices[..., 0, :1])
        if stride is None:
            return stacked(copied(plan, matrices) if matrices.stride(-1) == 1 else copied(plan, matrices.mT).mT)
        return matrices.as_strided((prod(batch), *matrices.shape[-2:]), (stride, *matrices.stride()[-2:]))

    if prod(batch) == 1:
        return Product(shape, dtype, x, w.as_strided(w.shape[-2:], w.stride()[-2:]))
    return Product(shape, dtype, stacked(x), stacked(w))


def _operands(problem: Problem) -> Operands:
    a, b = _types(problem)
    return Operands(a.itemsize, b.itemsize, problem["layout"], batch=problem["batch"])


def _unless_int8_pair(problem: Problem) -> Operands | None:
    return None if _is_int8_pair(problem) else _operands(problem)


def _if_mixed(problem: Problem) -> Operands | None:
    operands = _operands(problem)
    return operands if operands.x_bytes != operands.w_bytes else None


_INT8_TILE = {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 64, "GROUP_M": 8, "num_warps": 8, "num_stages": 4}


def _suits_int8_tile(problem: Problem, target: Target) -> bool:
    return (
        _is_int8_pair(problem)
        and has_matrix_unit(target)
        and tiled.legal(_operands(problem), problem, _INT8_TILE, target)
    )


_family = Family(op, _product, _operands)
_family.add("triton", tiled, tiled.FEWER_CONFIGS, heuristic=stock.default_where(_suits_int8_tile, _INT8_TILE), **TILING)
_family.add("triton_split_k", split_k, split_k.FEWER_CONFIGS, splits={"K": "SPLIT_K"}, **TILING)
_family.add("triton_tma", persistent, **TILING)
Family(op, _product, _if_mixed).add("cublas_triton", unfused)
Family(op, _product, _unless_int8_pair).add("torch_blocked", cpu, devices=["cpu"])
