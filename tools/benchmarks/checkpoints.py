"""What quantised checkpoints call, against bfloat16 and against other libraries; and loading one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F

import tunedb
from tunedb_kernels import accelerate, from_pretrained
from tunedb_kernels.moe.experts import uneven_routing
from tunedb_kernels.tensors import cdiv

from . import model
from .gemm import LARGEST, MODELS, sized, title
from .races import Shape, race, tune
from .results import print_table
from .timers import Operands, arguments, operands

ROWS = 1, 16, 64, 256, 512, 4096
DEEPSEEK = [(7168, 16384)]  # its attention's output
EXPERTS = {"Qwen3-30B-A3B": MODELS["Qwen3-30B-A3B"], "DeepSeek-V3 / 8": {"E": 256, "N": 256, "K": 7168, "top_k": 8}}


def _against(folder: Path, shapes: list[Shape], peer: Any, name: str) -> None:
    winner, rows = tune(folder, [("quant_linear", shape) for shape in shapes]), []
    gains: dict[str, list[float]] = defaultdict(list)
    for shape in shapes:
        sets = arguments("quant_linear", shape)
        ways = {"ours": (torch.ops.tunedb.quant_linear, [(*s[:3], None, *s[4:]) for s in sets])}
        times = race(ways | {"bf16": (F.linear, operands(shape))} | peer(shape, sets))
        ours, bf16 = times.pop("ours"), times.pop("bf16")
        gains[shape["weights"]] += (theirs := [min(times.values()) / ours] if times else [])
        numbers = [f"{ours:.1f}", f"{bf16 / ours:.2f}x", f"{theirs[0]:.2f}x" if theirs else ""]
        rows.append([shape["weights"], title(shape), winner("quant_linear", shape), *numbers])
    print_table(["weights", "M x N x K", "winner", "µs", "against bf16", f"against {name}"], rows, 3)
    for weights, found in gains.items():
        if found:
            print(f"{weights} against {name}: geomean {geometric_mean(found):.3f}x, worst {min(found):.3f}x")


def humming(folder: Path) -> None:
    """int4 and int8 weights against cuBLAS on bfloat16, and against Humming. Needs `pip install humming-kernels`."""
    kind = import_module("humming.layer").HummingLayer

    def layer(n: int, k: int) -> Any:
        made = kind(
            shape_n=n, shape_k=k, weight_config={"dtype": "int4", "group_size": 128}, torch_dtype=torch.bfloat16
        ).cuda()
        made.load_from_unquantized(torch.randn(n, k, dtype=torch.bfloat16, device="cuda") / 64)
        made.transform()
        return made

    layers = {size: [layer(*size) for _ in range(7)] for size in LARGEST}  # four times the L2

    def peer(shape: Shape, sets: Operands) -> dict[str, Any]:
        pairs = [(made, x) for made, (x, *_) in zip(layers[shape["N"], shape["K"]], sets, strict=False)]
        return {"Humming": (lambda made, x: made(x), pairs)} if shape["weights"] != "int8" else {}

    shapes = [sized(m, *size, weights="int4_g128") for size in LARGEST for m in ROWS]
    _against(
        folder, shapes + [sized(m, *size, weights="int8") for size in LARGEST for m in (512, 4096)], peer, "Humming"
    )


def eight_bit(folder: Path) -> None:
    """Block fp8 and int8 with 8-bit activations. Our time includes rounding x; that of `_scaled_mm` does not."""

    def peer(shape: Shape, sets: Operands) -> dict[str, Any]:
        rows, k = cdiv(shape["M"], 4) * 4, shape["K"]
        x_scales = torch.ones(k // 128, rows, device="cuda").t()
        rounded = [
            (x.new_empty(rows, k).normal_().to(w.dtype), w.t(), x_scales, s.t()) for x, w, s, *_ in sets if s.ndim == 2
        ]
        return {"_scaled_mm": (partial(torch._scaled_mm, out_dtype=torch.bfloat16), rounded)} if rounded else {}

    kinds = {"fp8_block": LARGEST + DEEPSEEK, "int8": LARGEST}
    shapes = [sized(m, *size, weights=w, round_x=True) for w in kinds for size in kinds[w] for m in (1, 16, 256, 4096)]
    _against(folder, shapes, peer, "_scaled_mm")


def experts(folder: Path) -> None:
    """Packed experts against our own in bfloat16, over eight routings that neither was tuned on."""
    forms = "fp8_block", "fp8", "int4_g128"
    plain = [
        (name, {"M": m, **sizes, "dtype": "bfloat16"}) for name, sizes in EXPERTS.items() for m in (1, 16, 128, 4096)
    ]
    cases = [("quant_moe", shape | {"weights": form}) for _, shape in plain for form in forms]
    tune(folder, [*cases, *(("moe", shape) for _, shape in plain)])

    def way(op: str, shape: Mapping[str, Any], routings: Iterable[Any]) -> tuple[Any, Operands]:
        [(x, *weights, _, _, activation)] = arguments(op, shape, most=1)
        return getattr(torch.ops.tunedb, op), [(x.clone(), *weights, *routing, activation) for routing in routings]

    rows = []
    for name, shape in plain:
        routings = [uneven_routing(shape["M"], shape["E"], shape["top_k"], torch.device("cuda")) for _ in range(8)]
        packed = {form: way("quant_moe", shape | {"weights": form}, routings) for form in forms}
        bf16, *times = race({"bf16": way("moe", shape, routings), **packed}).values()
        rows.append([name, shape["M"], f"{bf16:.0f}", *(f"{bf16 / time:.2f}x" for time in times)])
    print_table(["model", "tokens", "bf16, µs", *forms], rows, 1)


@torch.no_grad()
def loading(folder: Path) -> None:
    """Llama-3-8B in int4, saved as compressed-tensors: the memory that loading it takes, and eager `generate()`."""
    tunedb.configure(db=[])
    accelerate(plain := model.build("Llama-3-8B"), warmup=False)
    bf16_ms = model.generating_ms(plain)
    accelerate(plain, "int4", warmup=False)
    plain.save_pretrained(saved := folder / "int4")
    torch.cuda.reset_peak_memory_stats()
    held, loaded = torch.cuda.memory_allocated(), from_pretrained(saved, device_map="cuda", warmup=False)
    peak, size = torch.cuda.max_memory_allocated() - held, sum(file.stat().st_size for file in saved.iterdir())
    int4_ms = model.generating_ms(loaded)
    print(f"Peak memory while loading: {peak / size:.3f}x the checkpoint's {size / 1e9:.2f} GB")
    print(f"Eager generate: {int4_ms:.2f} ms a token, {bf16_ms / int4_ms:.2f}x our bfloat16")
