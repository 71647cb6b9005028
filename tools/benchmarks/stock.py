"""The baseline: the tiled kernel of `linear` under `triton.autotune`, as it would be written without tunedb."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

from tunedb.core.shapes import problem_of
from tunedb.runtime import devices
from tunedb_kernels.gemm import tiles
from tunedb_kernels.gemm.linear import op
from tunedb_kernels.targets import is_sm90, overlapped

CONSTANTS = {"EVEN_K": True, "ALIGN": 1, "SWAP": False, "AHEAD": 0}


def arguments(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor) -> tuple[Any, ...]:
    """Of a plain product."""
    (m, k), n = x.shape, len(w)
    return x, w, None, y, None, None, None, y, 0, None, None, m, n, k, None, k, 1, None, k, 1, 8


def legal_configs(shape: Mapping[str, Any]) -> list[dict[str, Any]]:
    problem, target = problem_of(op.spec, shape), devices.target_of(devices.pick("cuda"))
    return [candidate.config for candidate in op.candidates(problem, target) if candidate.backend == "triton"]


def autotuned(configs: Sequence[Mapping[str, Any]]) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """For contiguous operands whose K is a multiple of every BLOCK_K."""
    listed = [
        triton.Config(
            {name: config[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K")},
            num_warps=config["num_warps"],
            num_stages=config["num_stages"],
        )
        for config in configs
    ]
    kernel = triton.autotune(listed, key=["M", "N", "K"])(tiles.multiply_tiles)
    options = overlapped(is_sm90(devices.target_of(devices.pick("cuda"))))

    def linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        m, n = len(x), len(w)
        y = torch.empty((m, n), dtype=x.dtype, device=x.device)

        def grid(meta: Mapping[str, int]) -> tuple[int]:
            return (-(-m // meta["BLOCK_M"]) * -(-n // meta["BLOCK_N"]),)

        kernel[grid](*arguments(x, w, y), **CONSTANTS, **options)
        return y

    return linear
