"""The host time of a plain kernel's launch under `patch_triton`, against the same kernel with Triton unpatched."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

import tunedb
from tunedb_kernels.gemm.tiles import multiply_tiles

from . import stock
from .dropin import doubling
from .results import print_table
from .timers import host_us, interleaved

WIDE = 1 << 14  # a block for which one warp is far too few


def widened_launch(folder: Path) -> None:
    """Host time of a warm `kernel[grid](...)`: with a row, with rows only for other sizes, and with none."""
    x, w, y = (torch.randn(rows, 256, dtype=torch.bfloat16, device="cuda") for rows in (4096, 256, 4096))
    tiles = stock.CONSTANTS | {"SM90": False, "BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64, "num_warps": 1}
    kernels: dict[str, Any] = {
        "4 parameters": (doubling, (x, y, WIDE), {"BLOCK": WIDE, "num_warps": 1}),
        "29 parameters": (multiply_tiles, stock.arguments(x, w, y), tiles),
    }
    rows = []
    for name, (kernel, args, keywords) in kernels.items():

        def call(launched: Any, programs: int, args: Any = args, keywords: Any = keywords) -> Any:
            return launched[(programs,)](*args, **keywords)

        tunedb.configure(db=folder / "widened-launch.db", on_miss="tune")
        call(tunedb.autotune(widen=True)(triton.jit(kernel.fn)), 1)
        tunedb.configure(on_miss=None)
        plain = triton.jit(kernel.fn)
        with tunedb.patch_triton():
            served, rowless = triton.jit(kernel.fn), triton.jit(_renamed(kernel.fn))
            warps = call(served, 1).metadata.num_warps
            call(rowless, 1)
        routes = [(plain, 1), (served, 1), (served, 4), (rowless, 1)]
        jit, *ours = interleaved({str(n): partial(host_us, call, *r) for n, r in enumerate(routes)}, rounds=30).values()
        rows.append([name, warps, f"{jit:.1f}", *(f"{us / jit:.2f}x" for us in ours)])
    print_table(["kernel", "warps served", "triton.jit µs", "with a row", "rows at other sizes", "no row"], rows, 1)
    tunedb.configure(db=None)


def _renamed(function: Any) -> Any:
    copy = type(function)(function.__code__, function.__globals__, "rowless", function.__defaults__)
    copy.__annotations__ = function.__annotations__
    return copy
