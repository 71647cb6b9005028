"""`tunedb.autotune` against `triton.autotune`: a warm launch, and the first result of two public libraries."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import tunedb
from tunedb.report.tables import print_job
from tunedb_kernels.gemm.tiles import multiply_tiles

from . import stock
from .processes import json_from
from .results import print_table
from .timers import host_us, interleaved


@triton.jit
def doubling(x: tl.tensor, y: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, 2 * tl.load(x + places, places < n), places < n)


def launch(folder: Path) -> None:
    """Host time of a warm `kernel[grid](...)`, with a callable grid."""
    tunedb.configure(db=folder / "launch.db", on_miss="tune")
    x, w, y = (torch.randn(rows, 256, dtype=torch.bfloat16, device="cuda") for rows in (16, 256, 16))
    tiles = [{"BLOCK_M": 16, "BLOCK_N": n, "BLOCK_K": 64} for n in (32, 64)]
    product = stock.arguments(x, w, y), stock.CONSTANTS | {"SM90": False}
    kernels: dict[str, Any] = {
        "4 parameters": (doubling, [{"BLOCK": 256}, {"BLOCK": 512}], ["n"], "BLOCK", (x, y, 256), {}),
        "29 parameters": (multiply_tiles, tiles, ["M", "N", "K"], "BLOCK_N", *product),
    }
    rows = []
    for name, (kernel, knobs, key, block, args, keywords) in kernels.items():
        configs = [triton.Config(config) for config in knobs]

        def call(launched: Any, keywords: dict[str, Any], block: str = block, args: Any = args) -> None:
            launched[lambda meta: (-(-256 // meta[block]),)](*args, **keywords)

        routes = {
            "jit": (kernel, keywords | knobs[0]),
            "triton": (triton.autotune(configs, key)(kernel), keywords),
            "tunedb": (tunedb.autotune(configs, key)(kernel), keywords),
        }
        jit, theirs, ours = interleaved({n: partial(host_us, call, *r) for n, r in routes.items()}, rounds=60).values()
        rows.append([name, *(f"{us:.1f}" for us in (jit, theirs, ours)), f"{ours / jit:.2f}x", f"{ours / theirs:.2f}x"])
    print_table(["kernel", "triton.jit µs", "triton.autotune µs", "tunedb µs", "of jit", "of autotune"], rows, 1)
    tunedb.configure(db=None, on_miss=None)


def fla(folder: Path) -> None:
    """Time to the first result of flash-linear-attention. Needs `pip install fla-core`."""
    _library("fla", folder)


def liger(folder: Path) -> None:
    """Time to the first result of Liger Kernel. Needs `pip install liger-kernel`."""
    _library("liger", folder)


def _library(name: str, folder: Path) -> None:
    def command(keys: str, side: str) -> list[str]:
        return [sys.executable, "-m", "tools.benchmarks.library_calls", name, keys, str(folder / f"{side}.pt")]

    def first_result(words: list[str], **variables: str) -> Any:
        found = json_from(words, FLA_CACHE_RESULTS="0", **variables)
        # A library may pass one kernel's winner to a plain kernel, which then compiles. A rerun finds that warm.
        again = found["compiles"] and "TRITON_CACHE_AUTOTUNING" not in variables
        return first_result(words, **variables) if again else found

    # Tuning the unseen keys too, into a file that nobody reads, leaves every config compiled for every side.
    for keys in ("seen", "unseen"):
        db = folder / f"{name}-{keys}.db"
        print_job(report := tunedb.tune(command=command(keys, "tuning"), patch_triton=True, db=db))
        if report.status:
            raise SystemExit(f"{name} failed while it was tuned")
    patched = "import sys, tunedb; tunedb.patch_triton(); "
    patched += "from tools.benchmarks.library_calls import main; main(*sys.argv[1:])"
    first_result(command("seen", "cached"), TRITON_CACHE_AUTOTUNING="1")
    rows = []
    for keys in ("seen", "unseen"):
        python, _, _, *words = command(keys, "ours")
        sides = [
            first_result(command(keys, "stock")),
            first_result(command(keys, "cached"), TRITON_CACHE_AUTOTUNING="1"),
            first_result([python, "-c", patched, *words], TUNEDB_DB=str(folder / f"{name}-seen.db")),
        ]
        stock, cached, ours = (side["seconds"] for side in sides)
        served = sum(map(Counter, sides[-1]["stats"].values()), Counter[str]())
        print(f"{keys}: served {dict(served)}; compiles by side: {[side['compiles'] for side in sides]}")
        times = [f"{stock:.2f}", f"{cached:.2f}", f"{ours:.2f}", f"{stock / ours:.1f}x", f"{cached / ours:.1f}x"]
        rows.append([keys, *times, *(f"{_distance(folder, side):.1e}" for side in ("ours", "cached"))])
    columns = ["keys", "stock s", "cache_results s", "tunedb s", "against stock", "against cache_results"]
    print_table([*columns, "our results from stock's", "two stock runs apart"], rows, 1)


def _distance(folder: Path, side: str) -> float:
    """The largest relative difference, in norm, of the output or any gradient."""
    pairs = zip(torch.load(folder / "stock.pt"), torch.load(folder / f"{side}.pt"), strict=True)
    gaps = [(a.detach().float() - b.detach().float()).norm() / a.detach().float().norm() for a, b in pairs]
    return float(torch.stack(gaps).max())  # Python's own `max` would drop a NaN
