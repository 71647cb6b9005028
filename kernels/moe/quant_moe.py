"""`quant_moe`: `moe` for packed experts. Each weight has all the experts' rows, one expert after another."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import adapter, stock, tf32
from ..checking import random
from ..gemm import activations
from ..gemm.product import M_BUCKETS
from ..makers import tuned_over
from ..quant import packed, packing
from ..quant.packing import FORMS, TILE_K
from ..quant.quant_linear import INT4, random_weights, require_form
from ..tensors import DTYPES, HALVES, MAX_SIZE, cdiv
from . import grouped
from .experts import expert_by_expert, require_routing, tolerance_of, uneven_routing


def _sizes(x: Tensor, w1: Tensor, scales1: Tensor, w2: Tensor, scales2: Tensor) -> tuple[int, int, int]:
    """E, N and K."""
    k = x.shape[-1]
    experts = packing.rows_of(w2, scales2) // max(k, 1)
    return experts, packing.rows_of(w1, scales1) // max(2 * experts, 1), k


def _problem(
    x: Tensor, w1: Tensor, scales1: Tensor, w2: Tensor, scales2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> dict[str, Any]:
    form, (e, n, k) = require_form("moe", x, w1, scales1), _sizes(x, w1, scales1, w2, scales2)
    shapes = [(tensor.shape, scales.shape) for tensor, scales in ((w1, scales1), (w2, scales2))]
    if not n or w1.dtype != w2.dtype or shapes != [form.shapes(e * 2 * n, k), form.shapes(e * k, n)]:
        raise UsageError("moe needs a w1 of shape [E * 2 N, K] and a w2 of shape [E * K, N] that are packed alike")
    require_routing(x, e, weights, ids)
    return {
        "M": prod(x.shape[:-1]),
        "E": e,
        "N": n,
        "K": k,
        "top_k": ids.shape[-1],
        "dtype": DTYPES[x.dtype],
        "weights": form.name,
        "activation": activations.require("moe", activation, activations.GATES),
        "tf32": tf32.is_used_for(x.dtype),
    }


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    (m, e, n, k), form = (problem[size] for size in "MENK"), packed.form_of(problem)
    weights = *random_weights(form, e * 2 * n, k, device), *random_weights(form, e * k, n, device)
    x = random((m, k), getattr(torch, problem["dtype"]), device)
    return x, *weights, *uneven_routing(m, e, problem["top_k"], device), problem["activation"]


def by_unpacking(
    x: Tensor, w1: Tensor, scales1: Tensor, w2: Tensor, scales2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Tensor:
    """One expert at a time. It waits for the host, and has gradients."""
    e, n, k = _sizes(x, w1, scales1, w2, scales2)

    def unpacking(data: Tensor, scales: Tensor, rows: int, columns: int) -> Callable[[int], Tensor]:
        return lambda expert: packing.unpack(data, scales, columns, x.dtype, (expert * rows, (expert + 1) * rows))

    return expert_by_expert(
        x, e, unpacking(w1, scales1, 2 * n, k), unpacking(w2, scales2, k, n), weights, ids, activation
    )


@tunedb.op(
    "quant_moe",
    sizes={"M": M_BUCKETS, "E": "exact", "N": "exact", "K": "exact", "top_k": "exact"},
    traits={"dtype": [*DTYPES.values()], "weights": [*FORMS], "activation": activations.GATES, "tf32": [False, True]},
    trait_defaults={"activation": "silu", "tf32": False},
    alike={"dtype": HALVES, "weights": INT4, "activation": activations.GATES},
    problem=_problem,
    inputs=_inputs,
    tolerance=lambda problem: tolerance_of(problem, 9),
    examples=["M=16,E=8,N=256,K=512,top_k=2,dtype=bfloat16,weights=fp8_block"],
    any_layout=True,
    fake=lambda x, *_: x.new_empty(x.shape),
)
def op(
    x: Tensor,
    w1: Tensor,
    scales1: Tensor,
    w2: Tensor,
    scales2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
) -> Tensor:
    return by_unpacking(x, w1, scales1, w2, scales2, topk_weights, topk_ids, activation)


# The first legal one is the default: the tallest tile that suits an expert's share of the rows.
CONFIGS = tunedb.space(
    lambda c: (
        c["num_warps"] == (8 if c["BLOCK_SIZE_M"] >= 64 and c["BLOCK_SIZE_N"] > 64 else 4)
        and (c["BLOCK_SIZE_M"] <= 32 or c["BLOCK_SIZE_K"] == 128)
    ),
    BLOCK_SIZE_M=[128, 64, 32, 16],
    BLOCK_SIZE_N=[128, 64],
    BLOCK_SIZE_K=[128, 256],
    GROUP_SIZE_M=[16],
    num_warps=[4, 8],
    num_stages=[3, 4, 5],
)


def _fits(weights: str, config: Config, target: Target) -> bool:
    m, n, k = (config[f"BLOCK_SIZE_{size}"] for size in "MNK")
    return packed.fits(FORMS[weights], m, n, k, config["num_stages"], target)


@cache
def _tallest(weights: str, target: Target) -> int:
    return max((config["BLOCK_SIZE_M"] for config in CONFIGS if _fits(weights, config, target)), default=0)


def _legal(problem: Problem, config: Config, target: Target) -> bool:
    m, n, k = (config[f"BLOCK_SIZE_{size}"] for size in "MNK")
    whole_steps = all(cdiv(problem[size], TILE_K) % (k // TILE_K) == 0 for size in "NK")
    indexable = problem["E"] * max(2 * problem["N"], problem["K"]) <= MAX_SIZE
    fits = _fits(problem["weights"], config, target)
    return whole_steps and indexable and fits and grouped.suits(problem, m, n, _tallest(problem["weights"], target))


SPLIT_CONFIGS = [c | {"SPLIT_K": shares} for c in CONFIGS if c["BLOCK_SIZE_M"] == 16 for shares in (2, 4, 8)]
TILING: dict[str, Any] = {"tiles": {"N": "BLOCK_SIZE_N"}, "steps": {"K": "BLOCK_SIZE_K"}}


def _splits_well(problem: Problem, config: Config, target: Target) -> bool:
    """For the few tokens whose first product has too few tiles to keep the memory busy."""
    tiles = grouped.row_tiles_for(problem, 16) * cdiv(2 * problem["N"], config["BLOCK_SIZE_N"])
    has_steps = problem["K"] >= 2 * config["SPLIT_K"] * config["BLOCK_SIZE_K"]
    return _legal(problem, config, target) and has_steps and tiles * config["SPLIT_K"] <= 8 * (target.sm_count or 128)


@op.backend("triton_split_k", **tuned_over(SPLIT_CONFIGS), constraint=_splits_well, splits={"K": "SPLIT_K"}, **TILING)
@op.backend("triton", **tuned_over(CONFIGS), constraint=_legal, default=True, **TILING)
def _ours(
    plan: Plan, config: Config, x: Tensor, w1: Tensor, scales1: Tensor, w2: Tensor, scales2: Tensor, *rest: Any
) -> Tensor:
    return grouped.build(plan, config, x, w1, w2, *rest, tma=False, scales=(scales1, scales2))


if _hopper := adapter.experimental(".hopper", __package__):
    op.backend("gluon", configs=_hopper.CONFIGS, constraint=_hopper.legal, heuristic=_hopper.picks, **TILING)(
        _hopper.build
    )


@op.backend("zeros", constraint=lambda problem, *_: not problem.work, default=True)
def _nothing_to_add(plan: Plan, config: Config, x: Tensor, *_: Any) -> Tensor:
    return plan.call(Tensor.new_zeros, x, x.shape)


@stock.backend(op, "torch")
def _in_a_loop(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(by_unpacking, *args)
