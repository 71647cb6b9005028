"""Rounding x to 8 bits, so that the matrix unit can take both operands as they are, at twice its 16-bit speed."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target, UsageError

from .. import adapter
from ..gemm import epilogue
from ..gemm.product import Product, indexable
from ..targets import has_fp8, is_sm90, overlapped
from ..tensors import cdiv, copied, power_of_two, row_stride
from .packing import BLOCK, SCHEMES, Form

FP8 = SCHEMES["fp8"]
LARGEST = {torch.int8: 127.0, FP8: 448.0}
MAX_K = 1 << 16  # a program holds a whole row


@triton.jit(do_not_specialize=["M", "between"])
def round_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    x_row: tl.tensor,
    between: tl.tensor,
    LARGEST: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """x[m, k] is about codes[m, k] * scales[k // GROUP, m]. Rows from M on are padding, and become zeros."""
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    ks = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
    values = tl.load(x + row * x_row + ks, ks < tl.where(row < M, K, 0), 0.0).to(tl.float32)
    # The maximum skips a NaN, which the sum keeps: as in 16 bits, it must reach the result.
    scale = tl.maximum(tl.max(tl.abs(values), 1) / LARGEST, 2.0**-100) + tl.sum(values * 0, 1)
    values = tl.clamp(values / scale[:, None], -LARGEST, LARGEST)
    if codes.dtype.element_ty == tl.int8:
        values = tl.floor(values + 0.5)
    tl.store(codes + row * K + ks, values.to(codes.dtype.element_ty), ks < K)
    tl.store(scales + groups.to(tl.int64) * between + row, scale, groups * GROUP < K)


def _rounded(plan: Plan, x: Tensor, codes: Tensor, scales: Tensor, group: int, groups: int) -> None:
    m, k = plan.problem["M"], plan.problem["K"]
    x = x if x.stride(-1) == 1 and row_stride(x) is not None else copied(plan, x)
    rows, options = codes.numel() // k, overlapped(is_sm90(plan.target))
    sizes = m, k, row_stride(x), rows, LARGEST[codes.dtype], groups, group
    warps = min(max(groups * group // 512, 1), 16)
    plan.launch(round_rows, (rows, cdiv(k, groups * group)), x, codes, scales, *sizes, num_warps=warps, **options)


def by_row(plan: Plan, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    codes, scales = plan.empty(x.shape, dtype), plan.empty([plan.problem["M"]], torch.float32)
    _rounded(plan, x, codes, scales, power_of_two(plan.problem["K"]), 1)
    return codes, scales


def can_round(problem: Problem, target: Target) -> bool:
    return bool(problem["K"] <= MAX_K and (problem["weights"] == "int8" or has_fp8(target)))


def suits_blocks(problem: Problem, config: Config, target: Target) -> bool:
    """cuBLAS has such products on Hopper alone, from CUDA 12.9. It takes the blocks along K four at a time."""
    if adapter.scaled_mm is None:
        return False
    version = [int(part) for part in (target.runtime or "CUDA 13.0").removeprefix("CUDA ").split(".") if part.isdigit()]
    is_there = target.arch == "sm_90" and version >= [12, 9] and problem["layout"] == "rows"
    in_blocks = problem["weights"] == "fp8_block" and problem["N"] % BLOCK == problem["K"] % (4 * BLOCK) == 0
    return bool(is_there and in_blocks and problem["round_x"] and indexable(problem))


def multiply_blocks(plan: Plan, product: Product) -> Tensor:
    """cuBLAS wants the rows of x in multiples of four."""
    (m, n, k), w_scale = (plan.problem[size] for size in "MNK"), product.w_scale
    rows, blocks = cdiv(m, 4) * 4, k // BLOCK
    codes, scales = plan.empty((rows, k), FP8), plan.empty((blocks, rows), torch.float32)
    _rounded(plan, product.x, codes, scales, BLOCK, 16)
    if w_scale is not None and (not w_scale.is_contiguous() or w_scale.storage_offset()):
        w_scale = copied(plan, w_scale)
    padded = plan.empty((rows, n), product.dtype)
    operands = codes, product.w.t(), scales.t(), w_scale.t()  # type: ignore[union-attr]
    plan.call(adapter.scaled_mm, *operands, out_dtype=product.dtype, out=padded)
    y = padded[:m].view(product.shape)
    if product.bias is not None:
        epilogue.add_pass(plan, product._replace(w_scale=None), y, y, None, 1)
    return y


def make_exact(x: Tensor, form: Form) -> None:
    """Change x so that rounding it loses nothing. The tuner can then hold a kernel that rounds to a tight tolerance."""
    if not form.takes_8_bit_x or x.element_size() != 2:
        raise UsageError(f"round_x needs a 16-bit x, and a scale for each row or block; got {x.dtype} and {form.name}")
    if not x.is_meta and x.numel():
        dtype, unit = SCHEMES[form.scheme], 32 if form.scheme == "int8" else 128
        codes = (x.float() * unit).clamp(-LARGEST[dtype], LARGEST[dtype])
        codes = (codes.round() if form.scheme == "int8" else codes).to(dtype).float()
        codes[:, :: form.group_size or x.shape[1]] = LARGEST[dtype]
        powers = torch.randint(-1, 1, (len(x), cdiv(x.shape[1], form.group_size or x.shape[1])), device=x.device)
        x.copy_(codes * powers.exp2().repeat_interleave(form.group_size or x.shape[1], 1)[:, : x.shape[1]] / unit)
