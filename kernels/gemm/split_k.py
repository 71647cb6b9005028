"""The split-K back end, for few rows, where the job is to stream w at full bandwidth.

w fills the wide side of the matrix unit. Splitting K gives every SM work when N alone cannot.
"""

from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..tensors import cdiv
from . import tiles
from .product import Operands, Product

MAX_ROWS = 256
SHORTEST = 512  # K below which the second launch costs more than splitting gains
AHEAD = 256  # about what memory can deliver while the kernel before ends; more only gets in its way

CONFIGS = tunedb.space(
    lambda config: config["BLOCK_N"] > 32 or (config["BLOCK_M"] <= 32 and config["num_stages"] < 8),
    BLOCK_M=[16, 32, 64, 128],
    BLOCK_N=[32, 64, 128],
    BLOCK_K=[64, 128, 256],
    SPLIT_K=[1, 2, 4, 8],
    num_warps=[4],
    num_stages=[3, 4, 6, 8],
)
FEWER_CONFIGS = [c for c in CONFIGS if c["BLOCK_K"] > 64 and c["num_stages"] == 4]


def spreads_well(config: Config) -> bool:
    """Whether each warp has its own rows of w, so that no two widen the same; and a fair share of the sums."""
    m, n, warps = config["BLOCK_M"], config["BLOCK_N"], config["num_warps"]
    return bool({32: warps == 2 and m <= 16, 64: warps == 4, 128: warps == (8 if m >= 64 else 4) and m >= 16}[n])


# For weights that must be widened. The first legal one is a fair default.
NARROW_CONFIGS = tunedb.space(
    lambda config: spreads_well(config) and (config["BLOCK_M"] <= 32 or config["num_stages"] <= 4),
    BLOCK_M=[128, 64, 32, 16, 8],
    BLOCK_N=[64, 32, 128],
    BLOCK_K=[128, 256],
    SPLIT_K=[4, 2, 1, 8],
    num_warps=[2, 4, 8],
    num_stages=[4, 3, 5, 6],
)


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    m, n, k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    if not tiles.fits(operands, problem, config, target) or problem["M"] > MAX_ROWS:
        return False
    if operands.x_bytes == 4 and m * n * k > 32 * 64 * 128:  # as in the tiled back end
        return False
    return covers(m, problem["M"]) and splits_well(operands, problem, config, target)


def covers(block: int, rows: int) -> bool:
    """Whether one or two tiles hold the rows, with little to spare."""
    return rows <= block if block < 16 else (block == 16 or block < 2 * rows) and rows <= 2 * block


def splits_well(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    shares = config["SPLIT_K"]
    programs = operands.batch * cdiv(problem["M"], config["BLOCK_M"]) * cdiv(problem["N"], config["BLOCK_N"]) * shares
    if shares == 1:
        return bool(programs < 2**31)
    return bool(max(shares * config["BLOCK_K"], SHORTEST) <= problem["K"] and programs <= 16 * (target.sm_count or 128))


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    return tiles.launch(plan, config, product, group=MAX_ROWS, shares=config["SPLIT_K"], swap=True, ahead=AHEAD)
