"""The split-K back end, for few rows, where the job is to stream w at full bandwidth.

w fills the wide side of the matrix unit. Splitting K gives every SM work when N alone cannot.
"""

from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target

from . import tiles
from .product import Operands, Product, cdiv

MAX_ROWS = 256

CONFIGS = tunedb.space(
    lambda config: config["BLOCK_N"] > 32 or (config["BLOCK_M"] <= 32 and config["num_stages"] < 8),
    BLOCK_M=[16, 32, 64, 128],
    BLOCK_N=[32, 64, 128],
    BLOCK_K=[64, 128, 256],
    SPLIT_K=[1, 2, 4, 8],
    num_warps=[4],
    num_stages=[3, 4, 6, 8],
)
NARROW_CONFIGS = [c for c in CONFIGS if c["BLOCK_K"] > 64]
FEWER_CONFIGS = [c for c in CONFIGS if c["BLOCK_K"] > 64 and c["num_stages"] == 4]


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    m, n, k, shares = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"], config["SPLIT_K"]
    if not tiles.fits(operands, problem, config, target) or problem["M"] > MAX_ROWS:
        return False
    if operands.x_bytes == 4 and m * n * k > 32 * 64 * 128:  # as in the tiled back end
        return False
    programs = operands.batch * cdiv(problem["M"], m) * cdiv(problem["N"], n) * shares
    worth_splitting = shares * k <= problem["K"] and programs <= 16 * (target.sm_count or 128)
    return covers(m, problem["M"]) and programs < 2**31 and (shares == 1 or worth_splitting)


def covers(block: int, rows: int) -> bool:
    """Whether one or two tiles hold the rows, with little to spare."""
    return (block == 16 or block < 2 * rows) and rows <= 2 * block


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    return tiles.launch(plan, config, product, group=MAX_ROWS, shares=config["SPLIT_K"], swap=True, ahead=512)
