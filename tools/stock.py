"""The baseline: the tiled kernel of `linear` under `triton.autotune`, as it would be written without tunedb."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

from tunedb.runtime import devices
from tunedb.shapes import problem_of
from tunedb_kernels.gemm import tiled, tiles
from tunedb_kernels.gemm.linear import op


def legal_configs(shape: Mapping[str, Any]) -> list[dict[str, Any]]:
    problem, target = problem_of(op.spec, shape), devices.target_of(devices.pick("cuda"))
    return [config for config in tiled.CONFIGS if tiled.legal(problem, config, target)]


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
    kernel = triton.autotune(listed, key=["M", "N", "K"])(tiled.linear_tiled)
    pdl = tiles.overlaps_launches(devices.target_of(devices.pick("cuda")))

    def linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        (m, k), n = x.shape, len(w)
        y = torch.empty((m, n), dtype=x.dtype, device=x.device)

        def grid(meta: Mapping[str, int]) -> tuple[int]:
            return (-(-m // meta["BLOCK_M"]) * -(-n // meta["BLOCK_N"]),)

        kernel[grid](x, w, w, y, 0, m, n, k, k, 1, k, 1, 8, EVEN_K=True, ALIGN=1, PDL=pdl, launch_pdl=pdl)
        return y

    return linear
