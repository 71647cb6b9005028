"""An engine's product of fp8 activations with fp8 weights that have a scale for each block."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from ...formats.vllm import BATCHES, KNOBS
from . import scaling, shipped
from .excerpt import Excerpt
from .recording import Recording

# The engine's function of (x, w, x_scale, w_scale, block, dtype), which takes this config; or, given None, its own.
Launcher = Callable[[Recording, Target, Config | None], Callable[..., Tensor]]

CONFIGS = tunedb.space(
    lambda c: 4 <= c["BLOCK_SIZE_M"] * c["BLOCK_SIZE_N"] // (32 * c["num_warps"]) <= 128,
    BLOCK_SIZE_M=[16, 32, 64, 128],
    BLOCK_SIZE_N=[32, 64, 128, 256],
    BLOCK_SIZE_K=[32, 64, 128],
    GROUP_SIZE_M=[1, 16, 64],
    num_warps=[4, 8],
    num_stages=[2, 3, 4, 5, 6],
)


def declare(
    name: str,
    code: Excerpt,
    function: str,
    surroundings: Callable[[Target], dict[str, Any]],
    more: Sequence[Config] = (),
) -> Any:
    """`function` is the engine's launcher in `code`, which rows go stale with. Its folder of configs is beside that."""
    files = code.path.with_name("configs")

    def launcher(recording: Recording, target: Target, config: Config | None) -> Any:
        forced = {"get_w8a8_block_fp8_configs": lambda *_: {1: config}} if config else {}
        return code.bound(recording.wrap, **surroundings(target), **forced)[function]

    def heuristic(problem: Problem, target: Target) -> Iterator[Config]:
        with Recording() as recording:
            launcher(recording, target, None)(*_arguments(*_inputs(problem, torch.device("meta"))))
        knobs = {*KNOBS, "SWAP_AB", "num_warps", "num_stages"}
        yield shipped.plain({knob: value for knob, value in recording.launches[0].keywords.items() if knob in knobs})
        yield from (c for c in shipped.suggestions(files, problem, target) if _depth(problem) % c["BLOCK_SIZE_K"] == 0)

    op = tunedb.op(
        name,
        sizes={"M": BATCHES, "N": "exact", "K": "exact"},
        traits={"dtype": scaling.DTYPES, "scales": []},
        trait_defaults={"dtype": "bfloat16", "scales": "128x128"},
        problem=lambda x, w, *rest: {"M": len(x), "N": len(w), "K": w.shape[1], "scales": rest[2], "dtype": rest[3]},
        inputs=_inputs,
        tolerance=scaling.tolerance,
        examples=["M=16,N=4096,K=4096"],
        fake=lambda x, w, *rest: x.new_empty((len(x), len(w)), dtype=getattr(torch, rest[-1])),
    )(_reference)
    tiling: dict[str, Any] = {"tiles": {"M": "BLOCK_SIZE_M", "N": "BLOCK_SIZE_N"}, "steps": {"K": "BLOCK_SIZE_K"}}
    op.backend("triton", configs=[*CONFIGS, *more], constraint=_worth_trying, heuristic=heuristic, **tiling)(
        partial(_build, launcher, code.text)
    )
    return op


def _reference(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, scales: str, dtype: str) -> Tensor:
    return scaling.product(x, w, x_scale, w_scale, scales)


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    if not scaling.block_of(problem["scales"]):
        raise UsageError(f"{problem.op} takes a block's shape, such as scales=128x128, and not {problem['scales']}")
    x, x_scale = scaling.activations(problem, problem["M"], problem["K"], device)
    w, w_scale = scaling.weights(problem, (problem["N"], problem["K"]), device)
    return x, w, x_scale, w_scale, problem["scales"], problem["dtype"]


def _arguments(*args: Any) -> tuple[Any, ...]:
    *tensors, scales, dtype = args
    return *tensors, scaling.block_of(scales), getattr(torch, dtype)


def _build(launcher: Launcher, source: str, plan: Plan, config: Config, *args: Any) -> Tensor:
    with Recording(plan) as recording:
        y = launcher(recording, plan.target, config)(*_arguments(*args))
    recording.into_plan()
    return y


def _depth(problem: Problem) -> int:
    """A step of the loop reads one scale, so it must not cross a block."""
    return (scaling.block_of(problem["scales"]) or [0, 0])[1]


def _worth_trying(problem: Problem, config: Config, target: Target) -> bool:
    m, (rows, columns, depth) = problem["M"], (config[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
    programs, splits = -(-m // rows) * -(-problem["N"] // columns), config.get("SPLIT_K", 1)
    if splits > 1 or config.get("SWAP_AB"):
        few = programs * splits <= 4 * (target.sm_count or 0) and splits * depth <= problem["K"]
        if target.arch != "sm_90" or m > 256 or (splits > 1 and not few):
            return False
    return bool(
        min(64, _depth(problem)) <= depth <= _depth(problem)
        and min(64, m // 8) <= rows <= max(64, m)
        and (m > rows or config["GROUP_SIZE_M"] == 1)
        and (rows + columns) * depth * (config["num_stages"] - 1) <= (target.shared_memory or 1 << 30)
    )
