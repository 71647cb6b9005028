"""Device time of the matrix products: each is tuned, and then timed afresh beside its baselines."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F

import tunedb
from tunedb.core import registry
from tunedb.lookup import overrides

from . import gemm_baselines as stock
from .races import DATABASE, Case, Shape, race, tune
from .results import print_table
from .timers import Replay, arguments, interleaved, operands

LARGEST = [(14336, 4096), (4096, 14336)]
LLAMA = [(4096, 4096), (6144, 4096), *LARGEST]
FUSIONS: dict[str, Case] = {
    "bias, ReLU": ("linear", {"bias": True, "activation": "relu"}),
    "bias, GELU": ("linear", {"bias": True, "activation": "gelu"}),
    "SiLU": ("linear", {"activation": "silu"}),
    "residual": ("linear", {"residual": True}),
    "bias, tanh GELU, residual": ("linear", {"bias": True, "activation": "gelu_tanh", "residual": True}),
    "SwiGLU": ("gated_linear", {"activation": "silu"}),
    "GeGLU": ("gated_linear", {"activation": "gelu_tanh"}),
}


def sized(m: int, n: int, k: int, **traits: Any) -> Shape:
    return {"M": m, "N": n, "K": k, "dtype": "bfloat16", **traits}


def title(shape: Mapping[str, Any]) -> str:
    return " x ".join(str(shape[size]) for size in "MNK")


def against(op: str, shape: Shape, baselines: stock.Ways) -> tuple[float, dict[str, float]]:
    """Our time, and each baseline's over ours, on the same arguments."""
    sets = arguments(op, shape)
    times = race({name: (way, sets) for name, way in {"tunedb": registry.load(op), **baselines}.items()})
    return (ours := times.pop("tunedb")), {name: time / ours for name, time in times.items()}


def dense(folder: Path) -> None:
    """Square products against cuBLAS: as tuned, and by the Hopper back end alone."""
    shapes = [sized(n, n, n) for n in (256, 1024, 4096, 8192, 16384)]
    winner, rows, db = tune(folder, [("linear", shape) for shape in shapes]), [], folder / DATABASE
    for shape in shapes:
        sets, name = operands(shape), winner("linear", shape)
        replays = {"cublas": Replay(F.linear, sets), "tuned": Replay(torch.ops.tunedb.linear, sets)}
        overrides.pin("linear", shape, "triton_tma", db=db)
        tunedb.configure(db=db)
        replays["triton"] = Replay(torch.ops.tunedb.linear, sets)
        overrides.lift("pin", "linear", shape, None, "", None, db)
        cublas, *ours = interleaved({name: replay.time_us for name, replay in replays.items()}, rounds=7).values()
        rows.append([title(shape), name, f"{cublas:.1f}", *(f"{cublas / time:.3f}x" for time in ours)])
    print_table(["M x N x K", "winner", "cuBLAS µs", "tuned", "Triton alone"], rows, 2)


def fused(folder: Path) -> None:
    """Each fusion against the eager sequence, and against the best that PyTorch has."""
    sizes = [*((m, n, k) for m in (1, 16, 256, 4096) for n, k in LLAMA), (256,) * 3, (1024,) * 3]
    pairs = [*product(FUSIONS, sizes), ("bias, GELU", (16384,) * 3), ("SwiGLU", (16384,) * 3)]
    cases = [(FUSIONS[name][0], sized(*size, **FUSIONS[name][1])) for name, size in pairs]
    winner, rows, groups = tune(folder, cases), [], defaultdict(list)
    for (name, _), (op, shape) in zip(pairs, cases, strict=True):
        time, gains = against(op, shape, stock.fused(op, shape))
        eager, best = gains["eager"], min(gains.values())
        rows.append([name, title(shape), winner(op, shape), f"{time:.1f}", f"{eager:.2f}x", f"{best:.2f}x"])
        for group in ("all", name, f"M = {shape['M']}"):
            groups[group].append((eager, best))
    print_table(["fusion", "M x N x K", "winner", "µs", "against eager", "against the best stock way"], rows, 3)
    summary = [
        [
            name,
            len(ratios),
            *(f"{take(column):.3f}x" for column in zip(*ratios, strict=True) for take in (geometric_mean, min)),
        ]
        for name, ratios in groups.items()
    ]
    print_table(["pairs", "count", "eager, geomean", "worst", "best stock way, geomean", "worst"], summary, 1)
