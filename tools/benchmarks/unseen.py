"""Shapes that were never tuned: against stock PyTorch, and against tuning each of them."""

import warnings
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import tunedb
from tunedb.core.records import Candidate, to_text
from tunedb.lookup.catalog import Catalog
from tunedb.runtime.op import load

from . import attention, gemm_baselines
from .races import Shape, Ways, forced, race
from .results import print_table
from .timers import Operands, arguments, operands
from .unseen_shapes import DTYPES, GROUPS, draw, products

SEED = 12  # change it with the seeds, so that no shape had a part in making them
PRODUCTS, PRODUCTS_SEED = 100, 11
LOSS, MISS = 0.99, 1.1  # a speed over PyTorch's, and a regret, from which a shape is named


def unseen(folder: Path) -> None:
    """Every op, from the shipped databases alone, against the fastest way that PyTorch has."""
    groups = {(group, dtype): draw(group, dtype, SEED) for group in GROUPS for dtype in DTYPES}
    tunedb.configure(db=[])
    warnings.filterwarnings("ignore", module=attention.__name__)  # SDPA's reasons for refusing a call
    tunedb.warmup([{"op": op, "shape": shape} for cases in groups.values() for op, shape in cases])
    shipped = Catalog()
    for (group, dtype), cases in groups.items():
        gains, rows = [], []
        for op, shape in cases:
            sets = attention.full_caches(shape) if op == "decode_attention" else arguments(op, shape)
            ours, *theirs = race({"ours": (load(op), sets), **_stock_ways(op, shape, sets)}).values()
            gains.append(min(theirs) / ours)
            rows.append([group, dtype, to_text(shape), f"{ours:.1f}", f"{gains[-1]:.3f}x"])
            if gains[-1] < LOSS:
                choice = shipped.lookup(op, shape)
                print(f"{gains[-1]:.3f}x, {ours:.1f} µs: {op} {to_text(shape)} by {choice.backend}", flush=True)
        print_table(["op", "dtype", "shape", "µs", "against PyTorch"], rows, 2)
        print(f"{group} in {dtype}: geomean {geometric_mean(gains):.3f}x, worst {min(gains):.3f}x", flush=True)


def _stock_ways(op: str, shape: Shape, sets: Operands) -> Ways:
    if op in ("linear", "gated_linear"):
        return {name: (way, sets) for name, way in gemm_baselines.fused(op, shape).items()}
    if op == "quant_linear":
        return {"16 bits": (F.linear, operands(shape)), **gemm_baselines.quantised(shape, len(sets))}
    if op == "moe":  # `_grouped_mm` needs the host in float16, so it gets the same bits as bfloat16
        as_bfloat16 = [(*(t.view(torch.bfloat16) for t in args[:3]), *args[3:]) for args in sets]
        return {"grouped": (gemm_baselines.moe, as_bfloat16)}
    if op == "attention":
        return _sdpa_ways(sets)
    if op == "decode_attention":
        return _sdpa_ways([(q[:, :, None], k, v) for q, k, v, *_ in sets])
    return {"PyTorch": (gemm_baselines.ROWWISE.get(op, load(op).reference), sets)}


def _sdpa_ways(sets: Operands) -> Ways:
    """Each of its kernels that takes the call."""
    ways: Ways = {}
    for kernel in (*attention.KERNELS.values(), SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH):
        if kernel != SDPBackend.MATH or not ways:
            with suppress(RuntimeError):
                (way := attention.sdpa(kernel))(*sets[0])
                ways[kernel.name] = way, sets
    return ways


def regret(folder: Path) -> None:
    """`linear` on other models' sizes, and just inside the seed's buckets: against cuBLAS and exhaustive tuning."""
    shipped = Catalog()
    for group, shapes in products(PRODUCTS // 2, PRODUCTS_SEED).items():
        truth = Catalog(tunedb.tune("linear", shapes, db=folder / "truth.db").db)
        slowdowns, rows = [], []
        for shape in shapes:
            slowdown, gain = _afresh(shape, shipped, truth)
            slowdowns.append(slowdown)
            rows.append([group, to_text(shape), f"{slowdown:.3f}", f"{gain:.3f}x"])
        print_table(["shapes", "shape", "regret", "against cuBLAS"], rows, 1)
        print(f"{group}: regret {geometric_mean(slowdowns):.3f} (geomean), worst {max(slowdowns):.3f}", flush=True)


def _afresh(shape: Shape, shipped: Catalog, truth: Catalog) -> tuple[float, float]:
    """The shipped choice's time over the winner's, and its speed over cuBLAS's."""
    choices = shipped.lookup("linear", shape), truth.lookup("linear", shape)
    chosen, winner = (Candidate.of(choice.backend, choice.config) for choice in choices)
    sets = arguments("linear", shape)
    times = race({str(c): forced("linear", c, sets) for c in {chosen, winner, Candidate("cublas")}})
    slowdown, gain = max(1.0, times[str(chosen)] / times[str(winner)]), times["cublas"] / times[str(chosen)]
    if gain < LOSS or slowdown > MISS:
        print(f"{gain:.3f}x, regret {slowdown:.3f}: {to_text(shape)} by {chosen}", flush=True)
    return slowdown, gain
