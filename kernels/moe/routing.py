"""Sorting a call's pairs of token and expert, and adding up each token's results. Nothing waits for the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Plan

from ..targets import is_sm90, overlapped
from ..tensors import cdiv, dense

FEW_PAIRS, MANY_PAIRS = 256, 4096  # read at once
COLUMNS = 1024


class Routes(NamedTuple):
    """A pair's number is its place in the flattened `topk_ids`."""

    order: Tensor  # the pairs, by expert
    bounds: Tensor  # expert e has order[bounds[e]:bounds[e + 1]]
    scales: Tensor  # each pair's weight in fp32, or 0 if it names no expert


@triton.jit
def _load_either(
    wide: tl.tensor, narrow: tl.tensor, places: tl.tensor, wides: tl.tensor, narrows: tl.tensor
) -> tl.tensor:
    """From whichever array is not empty. Choosing the dtype at run time lets one warm-up serve every caller."""
    return tl.load(wide + places, places < wides, 0) + tl.load(narrow + places, places < narrows, 0)


@triton.jit(do_not_specialize=["pairs", "id_count", "weight_count"], do_not_specialize_on_alignment=range(4))
def sort_pairs(
    ids_64: tl.tensor,
    ids_32: tl.tensor,
    weights_32: tl.tensor,
    weights_16: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    scales: tl.tensor,
    pairs: tl.tensor,
    id_count: tl.tensor,
    weight_count: tl.tensor,
    BLOCK: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A program for each expert, and a last one for the ids that name none. `*_count` is the wider array's length.

    Each reads all the ids twice, to count those before its own and then to place its own. So none needs an atomic, a
    zeroed buffer or another's result, and the order is always the same.
    """
    expert, experts = tl.program_id(0), tl.num_programs(0) - 1
    if SM90:
        gdc_launch_dependents()
        gdc_wait()
    before = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        places = start + tl.arange(0, BLOCK)
        ids = _load_either(ids_64, ids_32, places, id_count, pairs - id_count)
        before += ((places < pairs) & (ids >= 0) & (ids < expert)).to(tl.int32)
    taken = tl.sum(before)
    tl.store(bounds + expert, taken)
    for start in range(0, pairs, BLOCK):
        places = start + tl.arange(0, BLOCK)
        ids = _load_either(ids_64, ids_32, places, id_count, pairs - id_count)
        named = (ids >= 0) & (ids < experts)
        own = (places < pairs) & (tl.where(named, ids, experts) == expert)
        weights = _load_either(weights_32, weights_16, places, weight_count, pairs - weight_count)
        tl.store(order + taken + tl.cumsum(own.to(tl.int32)) - 1, places, own)
        tl.store(scales + places, tl.where(named, weights, 0.0), own)
        taken += tl.sum(own.to(tl.int32))


@triton.jit
def add_pairs(
    results: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    K: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """y[token] = the sum over its pairs of scales[pair] * results[pair]. A pair with no expert has no result."""
    blocks = tl.cdiv(K, BLOCK)
    token, columns = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    if SM90:
        gdc_launch_dependents()
        gdc_wait()
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        scale = tl.load(scales + pair)
        total += scale * tl.load(results + pair * K + columns, columns < tl.where(scale != 0, K, 0), 0.0).to(tl.float32)
    tl.store(y + token * K + columns, total.to(y.dtype.element_ty), columns < K)


def route(plan: Plan, x: Tensor, weights: Tensor, ids: Tensor) -> Routes:
    pairs, experts = ids.numel(), plan.problem["E"]
    routes = Routes(
        plan.empty([pairs], torch.int32), plan.empty([experts + 1], torch.int64), plan.empty([pairs], torch.float32)
    )
    ids, weights = dense(plan, ids), dense(plan, weights)
    wide_ids, wide_weights = ids.dtype == torch.int64, weights.dtype == torch.float32
    sources = [ids, routes.order] if wide_ids else [routes.bounds, ids]  # the other of each two is never read
    sources += [weights, x] if wide_weights else [routes.scales, weights]
    block, warps = (FEW_PAIRS, 4) if pairs <= 2 * FEW_PAIRS else (MANY_PAIRS, 16)
    counts, options = (pairs, pairs * wide_ids, pairs * wide_weights), overlapped(is_sm90(plan.target))
    plan.launch(sort_pairs, (experts + 1,), *sources, *routes, *counts, block, num_warps=warps, **options)
    return routes


def combine(plan: Plan, results: Tensor, routes: Routes, y: Tensor) -> None:
    m, k, top_k = (plan.problem[size] for size in ("M", "K", "top_k"))
    grid, options = (m * cdiv(k, COLUMNS),), overlapped(is_sm90(plan.target))
    plan.launch(add_pairs, grid, results, routes.scales, y, k, top_k, COLUMNS, **options)
