"""`moe`: the feed-forward layer of a mixture of experts, given each token's choice of them."""

from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import stock, tf32
from ..checking import random
from ..gemm import activations
from ..gemm.product import M_BUCKETS
from ..makers import tuned_over
from ..quant.weights import QuantizedWeight
from ..tensors import DTYPES, HALVES, in_rows
from . import grouped, quant_moe
from .experts import expert_by_expert, gate, require_routing, tolerance_of, uneven_routing


def _problem(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str) -> dict[str, Any]:
    if not x.ndim or w2.ndim != 3 or w1.shape != (len(w2), 2 * w2.shape[2], x.shape[-1]) or w2.shape[1] != x.shape[-1]:
        got = ", ".join(str([*tensor.shape]) for tensor in (x, w1, w2))
        raise UsageError(f"moe needs x of shape [..., K], w1 of shape [E, 2 N, K] and w2 of shape [E, K, N]; got {got}")
    if x.dtype not in DTYPES or not x.dtype == w1.dtype == w2.dtype:
        got = ", ".join(str(tensor.dtype) for tensor in (x, w1, w2))
        raise UsageError(f"moe needs x, w1 and w2 in one dtype, of bfloat16, float16 and float32; got {got}")
    require_routing(x, len(w1), weights, ids)
    return {
        "M": prod(x.shape[:-1]),
        "E": w2.shape[0],
        "N": w2.shape[2],
        "K": w2.shape[1],
        "top_k": ids.shape[-1],
        "dtype": DTYPES[x.dtype],
        "activation": activations.require("moe", activation, activations.GATES),
        "layout": "rows" if in_rows(x) and all(w.is_contiguous() and in_rows(w) for w in (w1, w2)) else "strided",
        "tf32": tf32.is_used_for(x.dtype),
    }


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    (m, e, n, k), dtype = (problem[size] for size in "MENK"), getattr(torch, problem["dtype"])

    def weights(rows: int, columns: int) -> Tensor:
        if problem["layout"] == "strided":
            return random((e, columns, rows), dtype, device, columns**-0.5).mT
        return random((e, rows, columns), dtype, device, columns**-0.5)

    routing = uneven_routing(m, e, problem["top_k"], device)
    return random((m, k), dtype, device), weights(2 * n, k), weights(k, n), *routing, problem["activation"]


def _expert_by_expert(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str, upcast: bool = False
) -> Tensor:
    return expert_by_expert(x, len(w1), w1.__getitem__, w2.__getitem__, weights, ids, activation, upcast)


@tunedb.op(
    "moe",
    sizes={"M": M_BUCKETS, "E": "exact", "N": "exact", "K": "exact", "top_k": "exact"},
    traits={
        "dtype": [*DTYPES.values()],
        "activation": activations.GATES,
        "layout": ["rows", "strided"],
        "tf32": [False, True],
    },
    trait_defaults={"activation": "silu", "layout": "rows", "tf32": False},
    alike={"dtype": HALVES, "activation": activations.GATES},
    problem=_problem,
    inputs=_inputs,
    # The stock sequence rounds gate, up, their product, each expert's result and its weight, before the sum.
    tolerance=lambda problem: tolerance_of(problem, 7),
    examples=["M=16,E=8,N=256,K=512,top_k=2,dtype=bfloat16"],
    any_layout=True,
    fake=lambda x, *_: x.new_empty(x.shape),
)
def op(x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, activation: str = "silu") -> Tensor:
    return _expert_by_expert(x, w1, w2, topk_weights, topk_ids, activation)


def moe(
    x: Tensor,
    w1: Tensor | QuantizedWeight,
    w2: Tensor | QuantizedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
) -> Tensor:
    """For each token, the sum over its chosen experts e of weight * w2[e] @ (activation(gate) * up).

    x is [..., K]. w1 is [E, 2 N, K]: its first N rows give `gate`, and the rest `up`. w2 is [E, K, N]. `topk_weights`
    and `topk_ids` are [..., top_k], as `torch.topk` gives them. An id outside 0 to E - 1 adds nothing.

    Both weights may be packed, as [E * 2 N, K] and [E * K, N].
    """
    if isinstance(w1, QuantizedWeight) or isinstance(w2, QuantizedWeight):
        if not (isinstance(w1, QuantizedWeight) and isinstance(w2, QuantizedWeight) and w1.order is w2.order is None):
            raise UsageError("moe needs both weights packed, or neither; and none with activation order")
        if x.shape[-1:] != w1.shape[1:] or w1.shape[0] * w1.shape[1] != 2 * w2.shape[0] * w2.shape[1]:
            got = f"{[*x.shape]}, {[*w1.shape]} and {[*w2.shape]}"
            raise UsageError(
                f"moe needs x of shape [..., K], and packed weights [E * 2 N, K] and [E * K, N]; got {got}"
            )
        packed = w1.data, w1.scales, w2.data, w2.scales
        return quant_moe.op(x, *packed, topk_weights, topk_ids, activation)  # type: ignore[no-any-return]
    return op(x, w1, w2, topk_weights, topk_ids, activation)  # type: ignore[no-any-return]


_TILING: dict[str, Any] = {"tiles": {"N": "BLOCK_SIZE_N"}, "steps": {"K": "BLOCK_SIZE_K"}}
_TILING |= tuned_over(grouped.CONFIGS)
op.backend("triton", constraint=grouped.legal, default=True, **_TILING)(partial(grouped.build, tma=False))
op.backend("triton_tma", constraint=grouped.legal_with_tma, **_TILING)(partial(grouped.build, tma=True))


def _has_grouped_mm(problem: Problem, config: Config, target: Target) -> bool:
    """Elsewhere it loops over the experts on the host."""
    aligned = problem["layout"] == "rows" and problem["N"] % 8 == problem["K"] % 8 == 0 and problem["E"] < 1024
    return bool(problem.work and aligned and problem["dtype"] == "bfloat16" and target.arch in ("sm_90", "sm_100"))


@op.backend("grouped_mm", constraint=_has_grouped_mm, vendor=True)
def _stock(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(_grouped, *args)


def _grouped(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str) -> Tensor:
    k, top_k, valid = x.shape[-1], ids.shape[-1], ids.clamp(0, len(w1) - 1)
    experts, order = valid.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    hidden = gate(F.grouped_mm(x.reshape(-1, k)[order // top_k], w1.mT, offs=ends), activation)
    results = F.grouped_mm(hidden, w2.mT, offs=ends)
    by_token = torch.empty_like(results).index_copy_(0, order, results).view(-1, top_k, k)
    # A padding token's input and weights may be NaN, which a product with zero would keep.
    by_token.masked_fill_((unnamed := valid != ids).reshape(-1, top_k, 1), 0)
    return torch.bmm(weights.masked_fill(unnamed, 0).to(x.dtype).reshape(-1, 1, top_k), by_token).view(x.shape)


@op.backend("zeros", constraint=lambda problem, *_: not problem.work, default=True)
def _nothing_to_add(plan: Plan, config: Config, x: Tensor, *_: Any) -> Tensor:
    return plan.call(Tensor.new_zeros, x, x.shape)


@stock.backend(op, "torch", configs=tunedb.space(upcast=[False, True]))
def _in_a_loop(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(_expert_by_expert, *args, config["upcast"])


def prior(problem: Problem) -> tuple[str, dict[str, int]]:
    """Config files imported from vLLM have knobs of the same names, so a search tries their winners first."""
    return "vllm_fused_moe", {size: problem[size] for size in "MEN"}
