"""The tiled back end of `linear`: each program computes one tile of y over the whole of K."""

import triton
import triton.language as tl
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target

from .tiles import arguments, cdiv, fits, load_bias, product


@triton.jit(do_not_specialize=["has_bias", "M", "group"])
def linear_tiled(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    has_bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row: tl.tensor,
    x_col: tl.tensor,
    w_row: tl.tensor,
    w_col: tl.tensor,
    group: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    ALIGN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """y[M, N] = x[M, K] @ w[N, K].T + bias, with y contiguous.

    Programs sweep N in bands of `group` row tiles, so those that run together share their x and w tiles in L2.
    """
    band_size = group * tl.cdiv(N, BLOCK_N)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(group, tl.cdiv(M, BLOCK_M) - band * group)
    rows = (band * group + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    blocks = tl.cdiv(K, BLOCK_K)
    total = product(x, w, rows, columns, M, N, x_row, x_col, w_row, w_col, 0, blocks, K, BLOCK_K, EVEN_K, ALIGN, PDL)
    total += load_bias(bias, has_bias, columns, N)[None, :]
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(y + rows.to(tl.int64)[:, None] * N + columns[None, :], total.to(y.dtype.element_ty), inside)


def _sensible(config: Config) -> bool:
    area, warps, stages = config["BLOCK_M"] * config["BLOCK_N"], config["num_warps"], config["num_stages"]
    if config["BLOCK_K"] == 32 and stages > 4:
        return False
    if config["BLOCK_M"] <= 32:  # for few rows, where many narrow programs are the point
        return bool(warps == 4 and config["BLOCK_N"] <= 64 and stages != 5)
    # Between 4 and 128 accumulators a thread; eight warps pay only on large tiles.
    return bool(area <= 128 * 32 * warps and (warps == 4 or area >= 128 * 64) and config["BLOCK_N"] >= 32)


CONFIGS = tunedb.space(
    _sensible,
    BLOCK_M=[16, 32, 64, 128, 256],
    BLOCK_N=[16, 32, 64, 128, 256],
    BLOCK_K=[32, 64, 128, 256],
    GROUP_M=[8],
    num_warps=[4, 8],
    num_stages=[3, 4, 5, 6],
)


def legal(problem: Problem, config: Config, target: Target) -> bool:
    m, n, k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    if not fits(problem, config, target):
        return False
    # fp32 is multiplied without tensor cores, in unrolled code that large tiles make slow to compile and to run.
    if problem["dtype"] == "float32" and (m * n * k > 128 * 64 * 32 or config["num_stages"] > 4):
        return False
    programs = cdiv(problem["M"], m) * cdiv(problem["N"], n)
    too_small = m * n < 64 * 128 and programs > 16 * (target.sm_count or 128) and m < problem["M"]
    too_tall = m > 64 and m >= 2 * problem["M"]
    return not too_small and not too_tall and programs < 2**31


def for_any_batch(problem: Problem, target: Target) -> Config:
    """One tile for every M. A row's sum then runs through the same instructions in the same order in any batch."""
    roomy = problem["dtype"] != "float32" and (target.shared_memory or 0) >= 128 << 10
    block_n = 128 if roomy and problem["N"] >= 8192 else 64
    block_k = 8192 // block_n if roomy else 32
    return {
        "BLOCK_M": 64,
        "BLOCK_N": block_n,
        "BLOCK_K": block_k,
        "GROUP_M": 8,
        "num_warps": 4,
        "num_stages": 3 + roomy,
    }


def build(plan: Plan, config: Config, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    m, n = plan.problem["M"], plan.problem["N"]
    y = plan.empty((*x.shape[:-1], n), x.dtype)
    row_tiles = cdiv(m, config["BLOCK_M"])
    grid = (row_tiles * cdiv(n, config["BLOCK_N"]),)
    plan.launch(linear_tiled, grid, y=y, group=min(config["GROUP_M"], row_tiles), **arguments(plan, config, x, w, bias))
    return y
