"""The split-K back end of `linear`, for few rows, where the job is to stream w at full bandwidth."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import tunedb
from tunedb import Config, Plan, Problem, Target

from .tiles import arguments, cdiv, fits, load_bias, product

MAX_ROWS = 256
SUM_BLOCK = 512


@triton.jit(do_not_specialize=["has_bias", "M"])
def linear_split_k(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    has_bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row: tl.tensor,
    x_col: tl.tensor,
    w_row: tl.tensor,
    w_col: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    ALIGN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[s, M, N] = x[M, K_s] @ w[N, K_s].T, where K_s is the s-th share of K. The first share adds the bias.

    The tile is computed transposed, as w @ x.T: the matrix unit wants at least 64 rows on its left and as few as 8
    columns on its right, so w fills the wide side. Splitting K gives every SM work when N alone cannot.
    """
    row_tiles = tl.cdiv(M, BLOCK_M)
    rows = tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) // row_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    share, shares, blocks = tl.program_id(1), tl.num_programs(1), tl.cdiv(K, BLOCK_K)
    first, last = share * blocks // shares, (share + 1) * blocks // shares
    total = product(w, x, columns, rows, N, M, w_row, w_col, x_row, x_col, first, last, K, BLOCK_K, EVEN_K, ALIGN, PDL)
    total += load_bias(bias, has_bias * (share == 0), columns, N)[:, None]
    inside = (columns[:, None] < N) & (rows[None, :] < M)
    out += (share * M + rows).to(tl.int64)[None, :] * N + columns[:, None]
    tl.store(out, total.to(out.dtype.element_ty), inside)


@triton.jit
def sum_shares(
    shares: tl.tensor, y: tl.tensor, count: tl.tensor, SPLIT_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """y[i] = the sum of shares[s, i], in fp32 and in a fixed order, so that results repeat bit for bit."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    total = tl.zeros((BLOCK,), tl.float32)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    shares += places
    for _ in tl.static_range(SPLIT_K):
        total += tl.load(shares, inside, 0.0)
        shares += count
    tl.store(y + places, total.to(y.dtype.element_ty), inside)


CONFIGS = tunedb.space(
    lambda config: config["BLOCK_N"] > 32 or (config["BLOCK_M"] <= 32 and config["num_stages"] < 8),
    BLOCK_M=[16, 32, 64, 128],
    BLOCK_N=[32, 64, 128],
    BLOCK_K=[64, 128, 256],
    SPLIT_K=[1, 2, 4, 8],
    num_warps=[4],
    num_stages=[3, 4, 6, 8],
)


def legal(problem: Problem, config: Config, target: Target) -> bool:
    m, n, k, shares = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"], config["SPLIT_K"]
    if not fits(problem, config, target) or problem["M"] > MAX_ROWS:
        return False
    if problem["dtype"] == "float32" and m * n * k > 32 * 64 * 128:  # as in the tiled back end
        return False
    covers = (m == 16 or m < 2 * problem["M"]) and problem["M"] <= 2 * m
    tiles = cdiv(problem["M"], m) * cdiv(problem["N"], n)
    worth_splitting = shares * k <= problem["K"] and tiles * shares <= 16 * (target.sm_count or 128)
    return bool(covers and (shares == 1 or worth_splitting))


def build(plan: Plan, config: Config, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    m, n, split = plan.problem["M"], plan.problem["N"], config["SPLIT_K"]
    y = plan.empty((*x.shape[:-1], n), x.dtype)
    out = y if split == 1 else plan.empty((split, m, n), torch.float32)
    shared = arguments(plan, config, x, w, bias)
    plan.launch(linear_split_k, (cdiv(m, config["BLOCK_M"]) * cdiv(n, config["BLOCK_N"]), split), out=out, **shared)
    if split > 1:
        overlap = {name: shared[name] for name in ("PDL", "launch_pdl") if name in shared}
        plan.launch(sum_shares, (cdiv(m * n, SUM_BLOCK),), out, y, m * n, split, SUM_BLOCK, **overlap)
    return y
