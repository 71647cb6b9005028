"""What the Triton back ends of `linear` share: the inner loop, the epilogue, and their arguments."""

from itertools import pairwise
from math import gcd
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Config, Plan, Problem, Target

MAX_SIZE = 2**31 - 2**16  # a row or column index, rounded up to a tile, stays in int32; offsets are int64


@triton.jit
def product(
    a: tl.tensor,
    b: tl.tensor,
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    a_count: tl.tensor,
    b_count: tl.tensor,
    a_row: tl.tensor,
    a_col: tl.tensor,
    b_row: tl.tensor,
    b_col: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    ALIGN: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """`a[a_rows] @ b[b_rows].T` in fp32, summed over the blocks `first` to `last` of K."""
    if ALIGN > 1:  # a no-op that tells the compiler how wide its loads may be
        K, a_row, b_row = K // ALIGN * ALIGN, a_row // ALIGN * ALIGN, b_row // ALIGN * ALIGN
    ks = tl.arange(0, BLOCK_K)
    start = (first * BLOCK_K + ks).to(tl.int64)
    a += a_rows.to(tl.int64)[:, None] * a_row + start[None, :] * a_col
    b += b_rows.to(tl.int64)[None, :] * b_row + start[:, None] * b_col
    a_inside, b_inside = a_rows[:, None] < a_count, b_rows[None, :] < b_count
    total = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    if PDL:
        gdc_wait()
    for block in range(first, last):
        if EVEN_K:
            a_tile, b_tile = tl.load(a, a_inside, 0.0), tl.load(b, b_inside, 0.0)
        else:
            inside = ks < K - block * BLOCK_K
            a_tile, b_tile = tl.load(a, a_inside & inside[None, :], 0.0), tl.load(b, b_inside & inside[:, None], 0.0)
        total = tl.dot(a_tile, b_tile, total, input_precision="ieee")
        a += tl.cast(a_col, tl.int64) * BLOCK_K
        b += tl.cast(b_col, tl.int64) * BLOCK_K
    if PDL:
        gdc_launch_dependents()
    return total


@triton.jit
def load_bias(bias: tl.tensor, has_bias: tl.tensor, columns: tl.tensor, N: tl.tensor) -> tl.tensor:
    """Zeros where there is no bias. Deciding that at run time halves the number of binaries."""
    return tl.load(bias + columns, (columns < N) & (has_bias != 0), 0.0).to(tl.float32)


def row_stride(tensor: Tensor) -> int | None:
    """The stride between rows once the leading dimensions are merged, or None if no one stride reaches them all."""
    if tensor.is_contiguous():
        return tensor.shape[-1]
    leading = [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(leading)):
        return None
    return leading[-1][1] if leading else tensor.shape[-1]


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def overlaps_launches(target: Target) -> bool:
    """From Hopper on, a kernel may start while the one before it drains (programmatic dependent launch)."""
    arch = target.arch or ""
    return arch.startswith("sm_") and int(arch[3:]) >= 90


def _copy(plan: Plan, tensor: Tensor) -> Tensor:
    dense = plan.empty(tensor.shape, tensor.dtype)
    plan.call(Tensor.copy_, dense, tensor)
    return dense


def arguments(plan: Plan, config: Config, x: Tensor, w: Tensor, bias: Tensor | None) -> dict[str, Any]:
    """The arguments and launch options that both kernels take."""
    if row_stride(x) is None:
        x = _copy(plan, x)
    if bias is not None and not bias.is_contiguous():
        bias = _copy(plan, bias)
    (n, k), x_row, (w_row, w_col) = w.shape, row_stride(x) or 0, w.stride()
    align, pdl = gcd(k, x_row, w_row, 16), overlaps_launches(plan.target)
    return {
        "x": x,
        "w": w,
        "bias": w if bias is None else bias,
        "has_bias": int(bias is not None),
        "M": plan.problem["M"],
        "N": n,
        "K": k,
        "x_row": x_row,
        "x_col": x.stride(-1),
        "w_row": w_row,
        "w_col": w_col,
        "EVEN_K": k % config["BLOCK_K"] == 0,
        "ALIGN": align if align < 16 else 1,  # Triton finds multiples of 16 by itself
        "PDL": pdl,
        **{name: config[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")},
        **({"launch_pdl": True} if pdl else {}),
    }


def fits(problem: Problem, config: Config, target: Target) -> bool:
    """Whether the sizes can be indexed, and the pipeline's tiles fit in shared memory."""
    if not problem.work or max(problem["M"], problem["N"], problem["K"]) > MAX_SIZE:
        return False
    width = 4 if problem["dtype"] == "float32" else 2
    staged = (config["BLOCK_M"] + config["BLOCK_N"]) * config["BLOCK_K"] * width * config["num_stages"]
    return bool(staged <= (target.shared_memory or staged))
