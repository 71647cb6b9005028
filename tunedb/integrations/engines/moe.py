"""An engine's two products of a mixture of experts, which share one config.

Only they are timed. The steps between them do not depend on the config, so the second product has an input of its own.
The tokens come already sorted for every height of a tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from ...formats.vllm import BATCHES
from . import scaling, shipped
from .recording import Recording

HEIGHTS = (8, 16, 32, 64, 128, 256)
SHARED_BYTES = 128 << 20
CONFIGS = tunedb.space(
    lambda c: 4 <= c["BLOCK_SIZE_M"] * c["BLOCK_SIZE_N"] // (32 * c["num_warps"]) <= 128,
    BLOCK_SIZE_M=HEIGHTS[1:],
    BLOCK_SIZE_N=[32, 64, 128, 256],
    BLOCK_SIZE_K=[32, 64, 128, 256],
    GROUP_SIZE_M=[1, 16, 64],
    num_warps=[4, 8],
    num_stages=[2, 3, 4, 5],
)


class Routing(NamedTuple):
    """For one height of a tile. A pair is a token and one of its experts."""

    topk_weights: Tensor
    topk_ids: Tensor
    pairs: Tensor  # by expert, each expert's padded to whole tiles
    experts: Tensor  # of each tile
    length: Tensor  # of `pairs`, with the padding
    unsorted_length: Tensor  # where each pair has a tile to itself


class Engine(ABC):
    source: str  # its code, which rows go stale with
    files: Path  # its folder of configs

    @abstractmethod
    def own_config(self, problem: Problem, target: Target) -> Config:
        """What it would launch."""

    @abstractmethod
    def product(self, recording: Recording, plan: Plan, routing: Routing, arguments: dict[str, Any]) -> None:
        """Calls its launcher. Both engines' take these `arguments`."""


def declare(name: str, engine: Engine) -> Any:
    def heuristic(problem: Problem, target: Target) -> Iterator[Config]:
        with Recording():
            own = engine.own_config(problem, target)
        yield shipped.plain(own)
        yield from (c for c in shipped.suggestions(engine.files, problem, target) if _is_right(problem, c))

    op = tunedb.op(
        name,
        sizes={"M": BATCHES, "E": "exact", "N": "exact", "K": "exact", "top_k": "exact"},
        traits={"dtype": scaling.DTYPES, "scales": []},
        trait_defaults={"dtype": "bfloat16", "scales": None},
        problem=_problem,
        inputs=_inputs,
        tolerance=scaling.tolerance,
        examples=["M=16,E=8,N=1024,K=2048,top_k=2"],
        fake=lambda *args: _outputs(_problem(*args), args[0].new_empty),
    )(_reference)
    tiling: dict[str, Any] = {"tiles": {"N": "BLOCK_SIZE_N"}, "steps": {"K": "BLOCK_SIZE_K"}}
    op.backend("triton", configs=CONFIGS, constraint=_worth_trying, heuristic=heuristic, **tiling)(
        partial(_build, engine, engine.source)
    )
    return op


def _reference(
    x: Tensor,
    x_scale: Tensor | None,
    w1: Tensor,
    w1_scale: Tensor | None,
    hidden: Tensor,
    hidden_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    pairs: Tensor,
    experts: Tensor,
    lengths: Tensor,
    scales: str | None,
    dtype: str,
) -> tuple[Tensor, Tensor]:
    (m, top_k), ids = topk_ids.shape, topk_ids.flatten()
    outputs = []
    for a, a_scale, w, w_scale, reuse in ((x, x_scale, w1, w1_scale, top_k), (hidden, hidden_scale, w2, w2_scale, 1)):
        y = x.new_empty((len(ids), w.shape[1]), dtype=torch.float32)
        for expert in ids.unique().tolist():
            rows = (chosen := torch.where(ids == expert)[0]) // reuse
            row_scale = a_scale if a_scale is None or a_scale.ndim == 1 else a_scale[rows]
            y[chosen] = scaling.product(
                a[rows], w[expert], row_scale, w_scale if w_scale is None else w_scale[expert], scales
            )
        outputs.append(y.view(m, top_k, -1))
    return outputs[0], outputs[1] * topk_weights.float()[..., None]


def _problem(*args: Any) -> dict[str, Any]:
    (e, k, n), (m, top_k) = args[6].shape, args[9].shape
    return {"M": m, "E": e, "N": n, "K": k, "top_k": top_k, "scales": args[-2], "dtype": args[-1]}


def _outputs(shape: Any, empty: Any) -> tuple[Tensor, ...]:
    dtype = getattr(torch, shape["dtype"])
    return tuple(empty((shape["M"], shape["top_k"], width), dtype=dtype) for width in (2 * shape["N"], shape["K"]))


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    m, e, n, k, top_k = (problem[size] for size in (*"MENK", "top_k"))
    if top_k > e:
        raise UsageError(f"top_k={top_k} is more than the {e} experts")
    # A small batch reads few experts. Many sets of inputs share them, and their routings keep the cache cold.
    shared = device.type != "meta" and 3 * e * n * k * _width(problem) > SHARED_BYTES
    first = *scaling.activations(problem, m, k, device), *scaling.weights(problem, (e, 2 * n, k), device, shared)
    second = *scaling.activations(problem, m * top_k, n, device), *scaling.weights(problem, (e, k, n), device, shared)
    return *first, *second, *_routing(m, e, top_k, device), problem["scales"], problem["dtype"]


def _routing(m: int, e: int, top_k: int, device: torch.device) -> tuple[Tensor, ...]:
    """An expert's popularity falls with the root of its rank. The last three tensors have a row for each height."""
    count, most = m * top_k, HEIGHTS[-1]
    room = (count // most + e + 2) * most
    shapes = (m, top_k), (len(HEIGHTS), room), (len(HEIGHTS), room // HEIGHTS[0]), (len(HEIGHTS), 2, 4)
    ids, pairs, experts, lengths = (torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes)
    weights = torch.empty((m, top_k), dtype=torch.float32, device=device)
    if device.type == "meta":
        return weights, ids, pairs, experts, lengths
    waits = torch.empty((m, e), device=device).exponential_() * (1 + torch.randperm(e, device=device)).sqrt()
    chosen, order = ids.copy_(waits.topk(top_k, largest=False).indices).flatten().long().sort(stable=True)
    height = HEIGHTS[0] << torch.arange(len(HEIGHTS), device=device)[:, None]
    tokens = chosen.new_zeros(e).index_add_(0, chosen, torch.ones_like(chosen))
    padding = -tokens % height
    ends = (tokens + padding).cumsum(1)
    places = torch.arange(count, device=device) + (padding.cumsum(1) - padding)[:, chosen]
    pairs.fill_(count).scatter_(1, places, order.int().expand_as(places))
    starts = torch.arange(experts.shape[1], device=device) * height
    experts.copy_(torch.searchsorted(ends, starts, right=True).clamp_(max=e - 1))
    lengths.copy_(torch.stack([ends[:, -1:], count * height], 1))  # four of each, so that all are aligned
    return weights.uniform_(0.5, 1.5).div_(top_k), ids, pairs, experts, lengths


def _build(engine: Engine, source: str, plan: Plan, config: Config, *args: Any) -> tuple[Tensor, ...]:
    problem, (weights, ids, pairs, experts, lengths, scales, dtype) = plan.problem, args[8:]
    row, outputs = HEIGHTS.index(config["BLOCK_SIZE_M"]), _outputs(problem, plan.empty)
    routing = Routing(weights, ids, pairs[row], experts[row], lengths[row, 0, :1], lengths[row, 1, :1])
    alike = {
        "topk_weights": weights,
        "config": dict(config),
        "compute_type": getattr(tl, dtype),
        "use_fp8_w8a8": scales is not None,
        "per_channel_quant": scales == "channel",
        "block_shape": scaling.block_of(scales),
    } | dict.fromkeys(["use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"], False)
    with Recording(plan) as recording:
        for second, y in enumerate(outputs):
            operands = dict(zip(("A", "A_scale", "B", "B_scale"), args[4 * second :], strict=False))
            which = {"C": y, "mul_routed_weight": bool(second), "top_k": 1 if second else problem["top_k"]}
            engine.product(recording, plan, routing, alike | operands | which)
    recording.into_plan()
    return outputs


def _width(problem: Problem) -> int:
    """Of an operand, in bytes."""
    return 2 if problem["scales"] is None else 1


def _is_right(problem: Problem, config: Config) -> bool:
    """A step of the loop reads one scale, so it must not cross a block."""
    block = scaling.block_of(problem["scales"])
    return config["BLOCK_SIZE_M"] in HEIGHTS and (not block or config["BLOCK_SIZE_K"] <= min(block))


def _worth_trying(problem: Problem, config: Config, target: Target) -> bool:
    (rows, columns, depth), width = (config[f"BLOCK_SIZE_{axis}"] for axis in "MNK"), _width(problem)
    tokens = problem["M"] * problem["top_k"] / problem["E"]  # of an average expert
    return bool(
        _is_right(problem, config)
        and depth >= min(64, *(scaling.block_of(problem["scales"]) or [64]))
        and min(64, tokens / 4) <= rows <= max(16 if width == 2 else 64, 8 * tokens)
        and (rows + columns) * depth * width * (config["num_stages"] - (rows < 64)) <= (target.shared_memory or 1 << 30)
    )
