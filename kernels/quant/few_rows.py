"""Packed weights in the product for few rows."""

from torch import Tensor

from tunedb import Config, Plan, Problem, Target

from ..gemm import few_rows
from ..gemm.few_rows import CONFIGS, Coding, Weight
from ..gemm.product import Operands, Product, as_bytes
from ..tensors import copied, dense
from .packed import form_of, unpack_piece

__all__ = ["CONFIGS", "build", "legal"]


def _coding(problem: Problem) -> Coding:
    form = form_of(problem)
    return Coding(4 if form.scheme == "int4" else 8, unpack_piece, form.group_size or 0, form.in_blocks)


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    return few_rows.legal(operands, problem, config, target, _coding(problem))


def _weight(plan: Plan, data: Tensor | None, scales: Tensor | None) -> Weight:
    """Halves of one weight need no copy."""
    if data is None or scales is None:
        return Weight()
    scales = scales if scales.stride(-1) == 1 else copied(plan, scales)
    return Weight(as_bytes(dense(plan, data)), plan.problem["K"], scales, scales.stride(0))


def build(plan: Plan, config: Config, product: Product, up_scales: Tensor | None = None) -> Tensor:
    weight, up = _weight(plan, product.w, product.w_scale), _weight(plan, product.up, up_scales)
    return few_rows.launch(plan, config, product, _coding(plan.problem), weight, up)
