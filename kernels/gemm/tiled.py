"""The tiled back end: each program computes one tile of y over the whole of K."""

from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..tensors import cdiv
from . import tiles
from .product import Operands, Product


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
# Each combination of types and layouts compiles anew, so ops that have many take a quarter of the space.
FEWER_CONFIGS = [
    c for c in CONFIGS if c["BLOCK_K"] in (64, 128) and c["num_stages"] == (4 if c["BLOCK_K"] == 64 else 3)
]


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    m, n, k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    if not tiles.fits(operands, problem, config, target):
        return False
    # fp32 is multiplied without tensor cores, in unrolled code that large tiles make slow to compile and to run.
    if operands.x_bytes == 4 and (m * n * k > 128 * 64 * 32 or config["num_stages"] > 4):
        return False
    programs = operands.batch * cdiv(problem["M"], m) * cdiv(problem["N"], n)
    too_small = m * n < 64 * 128 and programs > 16 * (target.sm_count or 128) and m < problem["M"]
    too_tall = m > 64 and m >= 2 * problem["M"]
    return not too_small and not too_tall and programs < 2**31


def for_any_batch(operands: Operands, problem: Problem, target: Target) -> Config:
    """One tile for every M. A row's sum then runs through the same instructions in the same order in any batch."""
    roomy = operands.x_bytes < 4 and (target.shared_memory or 0) >= 128 << 10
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


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    swap = product.w.dtype.itemsize < product.x.dtype.itemsize
    return tiles.launch(plan, config, product, group=config["GROUP_M"], shares=1, swap=swap, ahead=0)
