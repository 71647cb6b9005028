"""`quant_linear`: y = x @ w.T + bias, for a packed w."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import adapter, stock, tf32
from ..checking import random, tolerance
from ..gemm import cpu, persistent, split_k, tiled, unfused
from ..gemm.family import FP8_SUMS, TILING, Family
from ..gemm.product import M_BUCKETS, Operands, Product, indexable
from ..targets import has_fp8
from ..tensors import DTYPES, HALVES, dense, in_rows
from . import packed, packing, rounding
from .packed import form_of
from .packing import FORMS, SCHEMES, Form
from .weights import QuantizedWeight

FP8 = torch.float8_e4m3fn
INT4 = [name for name, form in FORMS.items() if form.scheme == "int4"]


def _result_type(x: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return x.dtype if x.element_size() > 1 else out_dtype or torch.bfloat16


def _problem(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    round_x: bool = False,
) -> dict[str, Any]:
    form, dtype = require_form("quant_linear", x, data, scales), _result_type(x, out_dtype)
    (*leading, k), n = x.shape, packing.rows_of(data, scales)
    if x.dtype == FP8 and form.name != "fp8":
        raise UsageError(f"quant_linear takes fp8 activations only with fp8 weights; these are {form.name}")
    if x.dtype not in (*DTYPES, FP8) or dtype not in DTYPES:
        got = f"{x.dtype} and {dtype}"
        raise UsageError(
            f"quant_linear needs bfloat16, float16 or float32 for x and the result, or e4m3 for x; got {got}"
        )
    if x.dtype != FP8 and (x_scale is not None or out_dtype not in (None, dtype)):
        raise UsageError(f"quant_linear takes x_scale and out_dtype only for x in {FP8}; x is in {x.dtype}")
    if x_scale is not None and (x_scale.dtype != torch.float32 or x_scale.shape not in _scale_shapes(leading)):
        got = f"{[*x_scale.shape]} in {x_scale.dtype}"
        raise UsageError(
            f"quant_linear needs a float32 x_scale of one value, or of shape {leading} for the rows; got {got}"
        )
    if bias is not None and (bias.shape != (n,) or bias.dtype != dtype):
        raise UsageError(f"quant_linear needs a bias of shape [{n}] in {dtype}; got {[*bias.shape]} in {bias.dtype}")
    return {
        "M": prod(leading),
        "N": n,
        "K": k,
        "dtype": DTYPES[dtype],
        "weights": form.name,
        "fp8_x": x.dtype == FP8,
        "round_x": round_x and form.takes_8_bit_x and x.element_size() == 2,
        "layout": "rows" if in_rows(x) and data.is_contiguous() else "strided",
        "tf32": tf32.is_used_for(dtype),
    }


def require_form(op: str, x: Tensor, data: Tensor, scales: Tensor, k: int | None = None) -> Form:
    scheme = next((scheme for scheme, dtype in SCHEMES.items() if dtype == data.dtype), None)
    if not x.ndim or scheme is None or scales.dtype != torch.float32 or not scales.ndim or not scales.numel():
        raise UsageError(f"{op} needs x of shape [..., K], and the data and the scales of a QuantizedWeight")
    if not (form := packing.form_of(data, scales, x.shape[-1] if k is None else k)):
        raise UsageError(f"{op}: x of shape {[*x.shape]} does not fit {scheme} data of shape {[*data.shape]}")
    return form


def random_weights(form: Form, n: int, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Data and scales, for results of the size of 1."""
    data, scales = form.shapes(n, k)
    middle = k**-0.5 / {"int8": 74, "fp8": 1, "int4": 6.5}[form.scheme]
    return random(data, SCHEMES[form.scheme], device), _around(scales, middle, device)


def _around(shape: tuple[int, ...], middle: float, device: torch.device) -> Tensor:
    tensor = torch.empty(shape, dtype=torch.float32, device=device)
    return tensor if tensor.is_meta else tensor.uniform_(middle / 2, middle * 1.5)


def _scale_shapes(leading: list[int]) -> list[tuple[int, ...]]:
    return [(), (1,), (*leading,), (*leading, 1)]


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    """Always with a bias, and an x_scale where it may have one. They cost next to nothing, so they are not traits."""
    (m, n, k), dtype, fp8_x = (problem[size] for size in "MNK"), getattr(torch, problem["dtype"]), problem["fp8_x"]
    form, skipped = form_of(problem), int(problem["layout"] == "strided")
    x = random((m, skipped + k), FP8 if fp8_x else dtype, device)[:, skipped:]
    if problem["round_x"]:
        rounding.make_exact(x, form)
    x_scale, out_dtype = (_around((m,), 1, device), dtype) if fp8_x else (None, None)
    return x, *random_weights(form, n, k, device), random([n], dtype, device), x_scale, out_dtype, problem["round_x"]


def _tolerance(problem: Problem) -> float:
    """Weights that are scaled before the product are rounded twice on the way, and so may x be."""
    dtype = getattr(torch, problem["dtype"])
    short_sums = FP8_SUMS if problem["fp8_x"] or problem["round_x"] else 0
    return tolerance(dtype, 3, problem["K"]) + short_sums + tf32.error(problem)


def _fake(
    x: Tensor, data: Tensor, scales: Tensor, bias: Any = None, x_scale: Any = None, out_dtype: Any = None, *_: bool
) -> Tensor:
    return x.new_empty((*x.shape[:-1], packing.rows_of(data, scales)), dtype=_result_type(x, out_dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, scales, _, x_scale, *_ = inputs
    if any(
        tensor is not None and tensor.requires_grad for tensor in (data, scales, x_scale, x if x.dtype == FP8 else None)
    ):
        raise UsageError("quant_linear has gradients only for a 16- or 32-bit x and for the bias; detach the rest")
    ctx.k = x.shape[-1]
    ctx.save_for_backward(data, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    need_x, _, _, need_bias, *_ = ctx.needs_input_grad
    data, scales = ctx.saved_tensors
    of_x = grad @ packing.unpack(data, scales, ctx.k, grad.dtype) if need_x else None
    return of_x, None, None, grad.sum_to_size(grad.shape[-1:]) if need_bias else None, None, None, None


def _unpack_and_multiply(
    x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None, x_scale: Tensor | None, out_dtype: Any, *_: bool
) -> Tensor:
    dtype = _result_type(x, out_dtype)
    if x_scale is not None:
        x = (x.to(x_scale.dtype).reshape(-1, x.shape[-1]) * x_scale.reshape(-1, 1)).view(x.shape)
    return F.linear(x.to(dtype), packing.unpack(data, scales, x.shape[-1], dtype), bias).contiguous()


@tunedb.op(
    "quant_linear",
    sizes={"M": M_BUCKETS, "N": "exact", "K": "exact"},
    traits={
        "dtype": [*DTYPES.values()],
        "weights": [*FORMS],
        "fp8_x": [False, True],
        "round_x": [False, True],
        "layout": ["rows", "strided"],
        "tf32": [False, True],
    },
    trait_defaults={"fp8_x": False, "round_x": False, "layout": "rows", "tf32": False},
    alike={"dtype": HALVES, "weights": INT4, "round_x": [False, True]},
    problem=_problem,
    inputs=_inputs,
    tolerance=_tolerance,
    examples=["M=16,N=1536,K=768,dtype=bfloat16,weights=int4_g128"],
    any_layout=True,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
)
def op(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    round_x: bool = False,
) -> Tensor:
    return _unpack_and_multiply(x, data, scales, bias, x_scale, out_dtype)


def quant_linear(
    x: Tensor,
    w: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ w.dequantize().T + bias` for x of shape [..., K], in x's dtype, by the tuned candidate.

    With fp8 weights, x may be in float8_e4m3fn too. It is then multiplied by `x_scale`, which is one float32 value or
    one for each row, and the result is in `out_dtype`, by default bfloat16.
    """
    if not isinstance(w, QuantizedWeight):
        raise UsageError(f"quant_linear needs a w from quantize(); got a {type(w).__name__}")
    if x.shape[-1:] != w.shape[1:]:
        raise UsageError(f"quant_linear needs x of shape [..., {w.shape[1]}] for this weight; got {[*x.shape]}")
    x = x if w.order is None else x.index_select(-1, w.order)
    return op(x, w.data, w.scales, bias, x_scale, out_dtype, w.rounds_activations)  # type: ignore[no-any-return]


def _product(
    plan: Plan, x: Tensor, data: Tensor, scales: Tensor, bias: Any, x_scale: Tensor | None, out_dtype: Any, _: bool
) -> Product:
    if x_scale is not None:
        m = plan.problem["M"]
        x_scale = x_scale.as_strided((m,), (0,)) if x_scale.numel() == 1 else dense(plan, x_scale).view(m)
    shape = (*x.shape[:-1], plan.problem["N"])
    return Product(shape, _result_type(x, out_dtype), x, data, bias, x_scale=x_scale, w_scale=scales)


def _operands(problem: Problem) -> Operands:
    x_bytes = 1 if problem["fp8_x"] else 4 if problem["dtype"] == "float32" else 2
    return Operands(x_bytes, 1, "nt" if problem["layout"] == "rows" else "strided")


def _family(takes: Callable[[Form], object]) -> Family:
    return Family(op, _product, lambda problem: _operands(problem) if takes(form_of(problem)) else None)


_8_bit, _4_bit = _family(lambda form: not form.group_size), _family(lambda form: form.scheme == "int4")
_grouped = _family(lambda form: form.group_size and form.scheme != "int4")
_8_bit.add("triton_split_k", split_k, split_k.NARROW_CONFIGS, default=True, splits={"K": "SPLIT_K"}, **TILING)
_4_bit.add("triton_int4", packed, default=True, splits={"K": "SPLIT_K"}, **TILING)
_grouped.add("triton_groups", packed, default=True, splits={"K": "SPLIT_K"}, **TILING)


def _rounded_product(plan: Plan, *args: Any) -> Product:
    """With x in 8 bits, unless it came so."""
    if (product := _product(plan, *args)).x.element_size() == 1:
        return product
    x, x_scale = rounding.by_row(plan, product.x, product.w.dtype)
    return product._replace(x=x, x_scale=x_scale)


def _if_rounded(problem: Problem) -> Operands | None:
    return (
        Operands(1, 1)
        if problem["round_x"] and problem["layout"] == "rows" and not form_of(problem).group_size
        else None
    )


def _has_scaled_mm(problem: Problem, config: Config, target: Target) -> bool:
    if adapter.scaled_mm is None:
        return False
    aligned = problem["N"] % 16 == problem["K"] % 16 == 0 and problem["layout"] == "rows"
    in_fp8 = problem["weights"] == "fp8" and (problem["fp8_x"] or problem["round_x"])
    return bool(indexable(problem) and in_fp8 and problem["dtype"] == "bfloat16" and aligned and has_fp8(target))


@op.backend("cublaslt", constraint=_has_scaled_mm, default=True, vendor=True)
def _vendor_fp8(plan: Plan, config: Config, *args: Any) -> Tensor:
    product = _rounded_product(plan, *args)
    return plan.call(_scaled, product.x, product.w, dense(plan, product.x_scale), product.w_scale, product.bias)


def _scaled(x: Tensor, data: Tensor, x_scale: Tensor | None, scales: Tensor, bias: Tensor | None) -> Tensor:
    def aligned(vector: Tensor) -> Tensor:
        return vector.clone() if vector.data_ptr() % 16 else vector.contiguous()

    rows = x.reshape(-1, x.shape[-1]).contiguous()
    left = scales.new_ones(len(rows)) if x_scale is None else aligned(x_scale)
    bias = None if bias is None else aligned(bias)
    y = adapter.scaled_mm(rows, data.t(), left.view(-1, 1), aligned(scales).view(1, -1), bias, out_dtype=torch.bfloat16)
    return y.view(*x.shape[:-1], -1)  # type: ignore[no-any-return]


@op.backend("cublas_triton", constraint=lambda problem, *_: indexable(problem), default=True)
def _expanded(plan: Plan, config: Config, *args: Any) -> Tensor:
    product = _product(plan, *args)
    if form_of(plan.problem).group_size:
        return packed.expand_then_multiply(plan, product)
    if product.x_scale is not None and product.x.ndim != 2:
        product = product._replace(x=dense(plan, product.x).view(-1, plan.problem["K"]))
    return unfused.build(plan, config, product)


@op.backend("cublas", default=True, vendor=True, heuristic=stock.default_where(stock.lacks_matrix_unit))
@op.backend("torch", devices=["cpu"], default=True, vendor=True)
def _stock(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(_unpack_and_multiply, *args)


_8_bit.add("triton", tiled, tiled.FEWER_CONFIGS, **TILING)
_8_bit.add("triton_tma", persistent, **TILING)
_8_bit.add("torch_blocked", cpu, devices=["cpu"])
if _hopper := adapter.experimental(".hopper", __package__):
    _family(lambda form: form.scheme == "int4" or not form.group_size).add(
        "gluon", _hopper, splits={"K": "SPLIT_K"}, **TILING
    )
if _few_rows := adapter.experimental(".few_rows", __package__):
    _family(lambda form: True).add("gluon_few_rows", _few_rows, **TILING)
if _stream_k := adapter.experimental(".stream_k", __package__):
    _family(lambda form: True).add("gluon_stream_k", _stream_k)
_rounded = Family(op, _rounded_product, _if_rounded, rounding.can_round)
_rounded.add("triton_rounded", tiled, tiled.FEWER_CONFIGS, **TILING)
_rounded.add("triton_tma_rounded", persistent, **TILING)


@op.backend("cublaslt_blocks", constraint=rounding.suits_blocks)
def _vendor_blocks(plan: Plan, config: Config, *args: Any) -> Tensor:
    return rounding.multiply_blocks(plan, _product(plan, *args))
