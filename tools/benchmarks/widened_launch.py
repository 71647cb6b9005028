"""The host time of a plain kernel's launch under `patch_triton`, against the same kernel with Triton unpatched."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import tunedb

from .dropin import doubling
from .results import print_table
from .timers import host_us, interleaved

WIDE = 1 << 14  # a block for which one warp is far too few


@triton.jit
def doubling_with_more(
    x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, y: tl.tensor, n: tl.tensor, scale: tl.tensor,
    s0: tl.tensor, s1: tl.tensor, s2: tl.tensor, s3: tl.tensor, s4: tl.tensor, s5: tl.tensor, s6: tl.tensor,
    s7: tl.tensor, s8: tl.tensor, s9: tl.tensor, s10: tl.tensor, s11: tl.tensor, F0: tl.constexpr, F1: tl.constexpr,
    F2: tl.constexpr, F3: tl.constexpr, F4: tl.constexpr, F5: tl.constexpr, F6: tl.constexpr, F7: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """As many parameters as an attention kernel has."""
    doubling(x, y, n, BLOCK)


def widened_launch(folder: Path) -> None:
    """Host time of a warm `kernel[grid](...)`: with a row, with rows only for other sizes, and with none."""
    x, y = (torch.randn(4 * WIDE, device="cuda") for _ in range(2))
    wide = {"BLOCK": WIDE, "num_warps": 1}
    strides = {f"s{place}": 16 * place for place in range(12)}
    flags = {f"F{place}": place % 2 == 0 for place in range(8)}
    kernels: dict[str, Any] = {
        "4 parameters": (doubling, (x, y, WIDE), wide),
        "28 parameters": (doubling_with_more, (x, x, x, x, y, WIDE, 0.5), strides | flags | wide),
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
