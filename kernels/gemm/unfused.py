"""cuBLAS for the product, with one Triton pass before it to widen an operand, and one after it for the epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from tunedb import Config, Plan, Problem, Target

from ..targets import is_sm90, overlapped
from ..tensors import cdiv, copied, dense
from . import epilogue
from .product import Operands, Product, as_bytes, indexable
from .widening import widen

CONFIGS: list[Config] = [{}]
BLOCK = 2048


@triton.jit
def widen_rows(
    narrow: tl.tensor, wide: tl.tensor, scale: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, SM90: tl.constexpr
) -> None:
    """wide[i, j] = narrow[i, j] * scale[i], both contiguous with rows of `length`. `scale` may be None."""
    blocks = tl.cdiv(length, BLOCK)
    row, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    columns = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row.to(tl.int64) * length + columns, columns < length
    if SM90:
        gdc_wait()
    values = widen(
        tl.load(narrow + places, inside, 0.0, eviction_policy="evict_first"), wide.dtype.element_ty, SM90, True
    )
    if scale is not None:
        values = (values.to(tl.float32) * tl.load(scale + row)).to(values.dtype)
    tl.store(wide + places, values, inside)


def widened(plan: Plan, tensor: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> Tensor:
    """A copy in `dtype`, laid out as the original is. `scale` has a value for each row."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.ndim == 3 and len(tensor) > 1 and not tensor.stride(0):
        return widened(plan, tensor[:1], dtype).expand(tensor.shape)
    if scale is None and not tensor.is_contiguous() and tensor.ndim > 1 and tensor.mT.is_contiguous():
        return widened(plan, tensor.mT, dtype).mT
    wide, length = plan.empty(tensor.shape, dtype), tensor.numel() if scale is None else tensor.shape[-1]
    grid = (tensor.numel() // length * cdiv(length, BLOCK),)
    narrow, options = as_bytes(dense(plan, tensor)), overlapped(is_sm90(plan.target))
    plan.launch(widen_rows, grid, narrow, wide, dense(plan, scale), length, BLOCK, **options)
    return wide


def multiplied(plan: Plan, product: Product, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """x @ w.T + bias, by cuBLAS."""
    y = plan.empty(product.shape, product.dtype)
    if w.ndim == 3:
        plan.call(torch.bmm, x, w.mT, out=y.view(*x.shape[:2], -1))
    else:
        rows = x if x.ndim == 2 else (x if x.is_contiguous() else copied(plan, x)).view(-1, x.shape[-1])
        function = [torch.mm] if bias is None else [torch.addmm, bias]
        plan.call(*function, rows, w.mT, out=y.view(-1, len(w)))
    return y


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    return indexable(problem)


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    x = widened(plan, product.x, product.dtype, product.x_scale)
    w = widened(plan, product.w, product.dtype, product.w_scale)
    if product.activation is None and product.residual is None:
        return multiplied(plan, product, x, w, product.bias)
    y = multiplied(plan, product, x, w, None)
    up = None if product.up is None else multiplied(plan, product, x, product.up, None)
    epilogue.add_pass(plan, product, y, y, up, 1)
    return y
