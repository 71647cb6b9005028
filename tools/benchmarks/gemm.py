"""Device time of the matrix products: each is tuned, and then timed afresh beside its baselines."""

from collections import defaultdict
from collections.abc import Mapping
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F

import tunedb
from tunedb.core import registry
from tunedb.lookup import overrides
from tunedb_kernels.moe.experts import uneven_routing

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
MODELS = {
    "Mixtral": {"E": 8, "N": 14336, "K": 4096, "top_k": 2},
    "Qwen3-30B-A3B": {"E": 128, "N": 768, "K": 2048, "top_k": 8},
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


def compiled(folder: Path) -> None:
    """A dozen fusions against `torch.compile` in max-autotune mode."""
    plan = {"bias, GELU": (14336, 4096), "residual": (4096, 4096), "SwiGLU": (14336, 4096)}
    pairs = [(name, (m, *weight)) for name, weight in plan.items() for m in (16, 256, 4096)]
    pairs += [(name, (1024,) * 3) for name in plan]
    cases = [(FUSIONS[name][0], sized(*size, **FUSIONS[name][1])) for name, size in pairs]
    winner, rows, gains = tune(folder, cases), [], []
    for (name, _), (op, shape) in zip(pairs, cases, strict=True):
        torch.compiler.reset()
        theirs = torch.compile(stock.fused(op, shape)["eager"], mode="max-autotune-no-cudagraphs", dynamic=False)
        time, gain = against(op, shape, {"compiled": theirs})
        gains.append(gain["compiled"])
        rows.append([name, title(shape), winner(op, shape), f"{time:.1f}", f"{gains[-1]:.3f}x"])
    print_table(["fusion", "M x N x K", "winner", "µs", "against max-autotune"], rows, 3)
    print(f"Geomean {geometric_mean(gains):.3f}x, worst {min(gains):.3f}x")


def mixed(folder: Path) -> None:
    """`matmul` with an 8-bit operand, against cuBLAS on bfloat16 in the same layout, and against casting first."""
    narrow = ["int8", "float8_e4m3fn", "float8_e5m2"]
    sides = [pair for dtype in narrow for pair in ((dtype, "bfloat16"), ("bfloat16", dtype))]
    calls = [((4096,) * 3, pair, layout) for pair in sides for layout in ("nn", "nt", "tn", "tt")]
    others = [(256,) * 3, (1024,) * 3, (16384,) * 3, *((m, n, k) for m in (16, 256) for n, k in LARGEST)]
    calls += [(size, ("bfloat16", "int8"), "nt") for size in others]
    shapes = [
        {"batch": 1, "M": m, "N": n, "K": k, "a": a, "b": b, "layout": order} for (m, n, k), (a, b), order in calls
    ]
    winner, rows = tune(folder, [("matmul", shape) for shape in shapes]), []
    for shape in shapes:
        sets, wide = arguments("matmul", shape), arguments("matmul", shape | {"a": "bfloat16", "b": "bfloat16"})
        ways = {
            "ours": (torch.ops.tunedb.matmul, sets),
            "bf16": (torch.mm, wide),
            "cast": (stock.cast_and_multiply, sets),
        }
        ours, *theirs = race(ways).values()
        described = [title(shape), shape["a"], shape["b"], shape["layout"], winner("matmul", shape)]
        rows.append([*described, f"{ours:.1f}", *(f"{time / ours:.2f}x" for time in theirs)])
    print_table(["M x N x K", "a", "b", "layout", "winner", "µs", "against bf16", "against casting"], rows, 5)


def quantised(folder: Path) -> None:
    """`quant_linear` against cuBLAS on bfloat16, and against the best that PyTorch has for such weights.

    The largest square is not tuned, but interpolated.
    """
    kinds: list[Shape] = [{"weights": weights} for weights in ("int8", "fp8", "int4_g128")]
    kinds.append({"weights": "fp8", "fp8_x": True})
    sizes = [(m, n, k) for n, k in LLAMA for m in (1, 16, 64, 256, 4096)] + [(n,) * 3 for n in (256, 1024, 16384)]
    shapes = [sized(*size, **kind) for kind in kinds for size in sizes]
    shapes += [sized(m, n, k, weights=f"int4_g{size}") for size in (64, 32) for n, k in LARGEST for m in (1, 16, 64)]
    winner, rows = tune(folder, [("quant_linear", shape) for shape in shapes if shape["M"] < 16384]), []
    for shape in shapes:
        sets = arguments("quant_linear", shape)
        ways = {"ours": (torch.ops.tunedb.quant_linear, sets), "bf16": (F.linear, operands(shape))}
        times = race(ways | stock.quantised(shape, len(sets)))
        ours, bf16 = times.pop("ours"), times.pop("bf16")
        best, name = min(times, key=times.__getitem__), shape["weights"] + ", fp8 x" * shape.get("fp8_x", False)
        numbers = [f"{ours:.1f}", f"{bf16 / ours:.2f}x", f"{times[best] / ours:.2f}x"]
        rows.append([name, title(shape), winner("quant_linear", shape), *numbers, best])
    print_table(["weights", "M x N x K", "winner", "µs", "against bf16", "best stock way", ""], rows, 3, tail=True)


def gemlite(folder: Path) -> None:
    """`quant_linear` against GemLite, with the configs that it ships. Needs `pip install gemlite`."""
    helper = import_module("gemlite.helper")

    def layer(shape: Shape) -> Any:
        n, k, dtype = shape["N"], shape["K"], torch.bfloat16
        if shape["weights"] == "int8":
            return helper.A16W8(dtype=dtype).from_weights(torch.randn(n, k, dtype=dtype, device="cuda"))
        nibbles, scales = (
            torch.randint(16, (n, k), dtype=torch.uint8, device="cuda"),
            torch.rand(n * k // 128, 1).to(dtype),
        )
        return helper.A16Wn(dtype=dtype).from_weights(nibbles, scales, torch.full_like(scales, 8), 4, 128)

    shapes = [sized(m, n, k, weights=weights) for weights in ("int4_g128", "int8") for n, k in LARGEST for m in (1, 16)]
    tune(folder, [("quant_linear", shape) for shape in shapes])
    rows = []
    for shape in shapes:
        sets = arguments("quant_linear", shape)
        theirs = (lambda layer, x: layer(x)), [(layer(shape), x) for x, *_ in sets]
        ways = {"bf16": (F.linear, operands(shape)), "ours": (torch.ops.tunedb.quant_linear, sets), "theirs": theirs}
        bf16, *times = race(ways).values()
        rows.append([shape["weights"], title(shape), *(f"{bf16 / time:.2f}x" for time in times)])
    print_table(["weights", "M x N x K", "tunedb against bf16", "GemLite against bf16"], rows, 2)


def moe(folder: Path) -> None:
    """`moe` against a pipeline around `torch._grouped_mm`, over eight routings that it was not tuned on."""
    pairs = list(product(MODELS, (1, 4, 16, 64, 256, 1024, 4096)))
    shapes = [{"M": m, **MODELS[model], "dtype": "bfloat16"} for model, m in pairs]
    winner, rows, gains = tune(folder, [("moe", shape) for shape in shapes]), [], []
    torch.manual_seed(1)
    for (model, m), shape in zip(pairs, shapes, strict=True):
        [(x, w1, w2, *_)] = arguments("moe", shape, most=1)
        sets = [(x.clone(), w1, w2, *uneven_routing(m, len(w1), shape["top_k"], x.device), "silu") for _ in range(8)]
        ours, theirs = race({"ours": (torch.ops.tunedb.moe, sets), "theirs": (stock.moe, sets)}).values()
        gains.append(theirs / ours)
        rows.append([model, winner("moe", shape), m, f"{ours:.0f}", f"{gains[-1]:.2f}x"])
    print_table(["model", "winner", "tokens", "µs", "against _grouped_mm"], rows, 2)
    print(f"Geomean {geometric_mean(gains):.3f}x, worst {min(gains):.3f}x")
