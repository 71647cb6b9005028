"""`quant_gated_linear`: `gated_linear` for two packed weights."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import adapter, tf32
from ..checking import random, tolerance
from ..gemm import activations
from ..gemm.family import FP8_SUMS, TILING
from ..gemm.product import M_BUCKETS, Operands, Product
from ..makers import tuned_over
from ..tensors import DTYPES, HALVES
from . import packed, packing, quant_linear, rounding
from .packing import FORMS


def _problem(
    x: Tensor, gate: Tensor, gate_scales: Tensor, up: Tensor, up_scales: Tensor, activation: str, round_x: bool
) -> dict[str, Any]:
    form = quant_linear.require_form("gated_linear", x, gate, gate_scales)
    if x.dtype not in DTYPES or (up.shape, up.dtype, up_scales.shape) != (gate.shape, gate.dtype, gate_scales.shape):
        raise UsageError("gated_linear needs x in bfloat16, float16 or float32, and two weights that are packed alike")
    return {
        "M": prod(x.shape[:-1]),
        "N": packing.rows_of(gate, gate_scales),
        "K": x.shape[-1],
        "dtype": DTYPES[x.dtype],
        "weights": form.name,
        "activation": activations.require("gated_linear", activation, activations.GATES),
        "round_x": round_x and form.takes_8_bit_x and x.element_size() == 2,
        "tf32": tf32.is_used_for(x.dtype),
    }


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    (m, n, k), form = (problem[size] for size in "MNK"), packed.form_of(problem)
    x = random((m, k), getattr(torch, problem["dtype"]), device)
    if problem["round_x"]:
        rounding.make_exact(x, form)
    gate, up = (quant_linear.random_weights(form, n, k, device) for _ in range(2))
    return x, *gate, *up, problem["activation"], problem["round_x"]


def _tolerance(problem: Problem) -> float:
    """As for `gated_linear`, each factor's error is multiplied by the other."""
    short_sums = FP8_SUMS if problem["round_x"] else 0
    return 3 * (tolerance(getattr(torch, problem["dtype"]), 2, problem["K"]) + short_sums + tf32.error(problem))


@tunedb.op(
    "quant_gated_linear",
    sizes={"M": M_BUCKETS, "N": "exact", "K": "exact"},
    traits={
        "dtype": [*DTYPES.values()],
        "weights": [*FORMS],
        "activation": activations.GATES,
        "round_x": [False, True],
        "tf32": [False, True],
    },
    trait_defaults={"activation": "silu", "round_x": False, "tf32": False},
    alike={"dtype": HALVES, "weights": quant_linear.INT4, "activation": activations.GATES},
    problem=_problem,
    inputs=_inputs,
    tolerance=_tolerance,
    examples=["M=16,N=1536,K=768,dtype=bfloat16,weights=int4_g128"],
    any_layout=True,
    fake=lambda x, gate, scales, *_: x.new_empty((*x.shape[:-1], packing.rows_of(gate, scales))),
)
def op(
    x: Tensor,
    gate: Tensor,
    gate_scales: Tensor,
    up: Tensor,
    up_scales: Tensor,
    activation: str = "silu",
    round_x: bool = False,
) -> Tensor:
    w_gate, w_up = (packing.unpack(*w, x.shape[-1], x.dtype) for w in ((gate, gate_scales), (up, up_scales)))
    return activations.apply(F.linear(x, w_gate), activation) * F.linear(x, w_up)


@op.backend("separate", devices=["cuda", "cpu"], default=True, vendor=True)
def _separate(plan: Plan, config: Config, x: Tensor, *args: Any) -> Tensor:
    """Two calls of `quant_linear`, each as it is tuned."""
    *weights, activation, round_x = args
    gate, up = (plan.call(quant_linear.op, x, *w, None, None, None, round_x) for w in (weights[:2], weights[2:]))
    return plan.call(Tensor.mul_, plan.call(activations.apply, gate, activation), up)


def _operands(problem: Problem) -> Operands:
    return Operands(4 if problem["dtype"] == "float32" else 2, 1, weights=2)


def _legal(problem: Problem, config: Config, target: Target) -> bool:
    fits = config["BLOCK_M"] * config["BLOCK_N"] <= 64 * 32 * config["num_warps"]  # two sums, in registers
    return bool(fits and packed.legal(_operands(problem), problem, config, target))


@op.backend("triton", **tuned_over(packed.CONFIGS), constraint=_legal, splits={"K": "SPLIT_K"}, **TILING)
def _fused(
    plan: Plan,
    config: Config,
    x: Tensor,
    gate: Tensor,
    scales: Tensor,
    up: Tensor,
    up_scales: Tensor,
    name: str,
    _: bool,
) -> Tensor:
    shape = (*x.shape[:-1], plan.problem["N"])
    return packed.build(plan, config, Product(shape, x.dtype, x, gate, None, name, up=up, w_scale=scales), up_scales)


_few_rows: Any = adapter.experimental(".few_rows", __package__)
if _few_rows:

    def _has_few_rows(problem: Problem, config: Config, target: Target) -> bool:
        return bool(_few_rows.legal(_operands(problem), problem, config, target))

    @op.backend("gluon_few_rows", configs=_few_rows.CONFIGS, constraint=_has_few_rows, **TILING)
    def _in_one_launch(plan: Plan, config: Config, x: Tensor, *args: Any) -> Tensor:
        gate, scales, up, up_scales, name, _ = args
        product = Product((*x.shape[:-1], plan.problem["N"]), x.dtype, x, gate, None, name, up=up, w_scale=scales)
        return _few_rows.build(plan, config, product, up_scales)  # type: ignore[no-any-return]


_stream_k: Any = adapter.experimental(".stream_k", __package__)
if _stream_k:

    def _can_stream(problem: Problem, config: Config, target: Target) -> bool:
        return bool(_stream_k.legal(_operands(problem), problem, config, target))

    @op.backend("gluon_stream_k", constraint=_can_stream)
    def _streamed(plan: Plan, config: Config, x: Tensor, *args: Any) -> Tensor:
        gate, scales, up, up_scales, activation, _ = args
        shape = (*x.shape[:-1], plan.problem["N"])
        product = Product(shape, x.dtype, x, gate, None, activation, up=up, w_scale=scales)
        return _stream_k.build(plan, config, product, up_scales)  # type: ignore[no-any-return]
