"""What quantised checkpoints call, against bfloat16 and against other libraries."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb_kernels.moe.experts import uneven_routing
from tunedb_kernels.quant.rounding import round_rows
from tunedb_kernels.targets import overlapped
from tunedb_kernels.tensors import cdiv

from .gemm import LARGEST, sized, title
from .races import Shape, Ways, race, tune
from .results import print_table
from .timers import Operands, arguments, operands

ROWS = 1, 24, 100, 300, 700, 4096
# Of Gemma-3-27B, Qwen3-14B, Qwen3-4B and Qwen3-1.7B.
UNSEEN = [(5376, 4096), (5120, 17408), (19456, 2560), (2048, 6144)]
TOKENS = 1, 16, 128, 4096
DEEPSEEK = [(7168, 16384)]  # its attention's output
EXPERTS = {
    "Qwen3-30B-A3B": {"E": 128, "N": 768, "K": 2048, "top_k": 8},
    "DeepSeek-V3 / 8": {"E": 256, "N": 256, "K": 7168, "top_k": 8},
}


def _against(
    winner: Callable[[str, Shape], str], shapes: list[Shape], peers: Mapping[str, Callable[[Shape, Operands], Ways]]
) -> None:
    """Each of the peers is a column, and gives its ways to compute a shape. The fastest of them counts."""
    rows = []
    gains: dict[tuple[str, str], list[float]] = defaultdict(list)
    for shape in shapes:
        sets = arguments("quant_linear", shape)
        ways: Ways = {"ours": (torch.ops.tunedb.quant_linear, [(*s[:3], None, *s[4:]) for s in sets])}
        theirs = {name: peer(shape, sets) for name, peer in peers.items()}
        times = race(ChainMap(ways, {"bf16": (F.linear, operands(shape))}, *theirs.values()))
        cells = [f"{times['ours']:.1f}", f"{times['bf16'] / times['ours']:.2f}x"]
        for name, named in theirs.items():
            if named:
                gain = min(times[way] for way in named) / times["ours"]
                gains[shape["weights"], name].append(gain)
                cells.append(f"{gain:.2f}x")
            else:
                cells.append("")
        rows.append([shape["weights"], title(shape), winner("quant_linear", shape), *cells])
    print_table(["weights", "M x N x K", "winner", "µs", *(f"against {name}" for name in ("bf16", *peers))], rows, 3)
    for (weights, name), found in gains.items():
        print(f"{weights} against {name}: geomean {geometric_mean(found):.3f}x, worst {min(found):.3f}x")


def humming(folder: Path) -> None:
    """int4 weights on layers that no seed holds, with no tuning, against cuBLAS on bfloat16 and against Humming.

    Humming runs the config that its own rules give for each size. Needs `pip install humming-kernels`.
    """
    kind, config_for = import_module("humming.layer").HummingLayer, import_module("humming.tune").get_heuristics_config

    def layer(n: int, k: int) -> Any:
        made = kind(
            shape_n=n, shape_k=k, weight_config={"dtype": "int4", "group_size": 128}, torch_dtype=torch.bfloat16
        ).cuda()
        made.load_from_unquantized(torch.randn(n, k, dtype=torch.bfloat16, device="cuda") / 64)
        made.transform()
        return made

    layers: dict[tuple[int, int], list[Any]] = defaultdict(list)

    def peer(shape: Shape, sets: Operands) -> Ways:
        copies = layers[shape["N"], shape["K"]]
        while len(copies) < len(sets):
            copies.append(layer(shape["N"], shape["K"]))
        config = config_for(copies[0].humming_config, shape["M"])
        pairs = [(made, x) for made, (x, *_) in zip(copies, sets, strict=False)]
        return {"Humming": (lambda made, x: made(x, tuning_config=config), pairs)}

    tunedb.configure(db=[])
    database = tunedb.Database()
    shapes = [sized(m, *size, weights="int4_g128") for size in UNSEEN for m in ROWS]
    _against(lambda op, shape: database.lookup(op, shape).backend, shapes, {"Humming": peer})


def _block_fp8_peers(rounds: bool, shape: Shape, sets: Operands) -> Ways:
    """With `rounds`, each first rounds x with our kernel. Without, it is handed a rounded x."""
    if shape["weights"] != "fp8_block":
        return {}
    deep_gemm, (m, n, k) = import_module("deep_gemm"), (shape[size] for size in "MNK")
    rows = cdiv(m, 4) * 4

    def round_into(codes: Tensor, scales: Tensor, x: Tensor) -> None:
        round_rows[rows, cdiv(k, 2048)](x, codes, scales, m, k, k, rows, 448.0, 16, 128, **overlapped(True))

    def run(product: Callable[..., object], x: Tensor, codes: Tensor, scales: Tensor, *weights: Tensor) -> None:
        if rounds:
            round_into(codes, scales, x)
        product((codes, scales), weights, x.new_empty(rows, n))

    def scaled_mm(x: Sequence[Tensor], w: Sequence[Tensor], y: Tensor) -> None:
        torch._scaled_mm(x[0], w[0].t(), x[1], w[1].t(), out_dtype=y.dtype, out=y)

    given = [(x, w.new_empty(rows, k), s.new_empty(k // 128, rows).t(), w, s) for x, w, s, *_ in sets]
    for x, codes, scales, *_ in given:
        round_into(codes, scales, x)
    products: dict[str, Any] = {"_scaled_mm": scaled_mm, "DeepGEMM": partial(deep_gemm.fp8_gemm_nt, compiled_dims="nk")}
    suffix = " after rounding" if rounds else ""
    return {name + suffix: (partial(run, product), given) for name, product in products.items()}


def eight_bit(folder: Path) -> None:
    """Block fp8 and int8, with the rounding of x in our time. Needs `pip install sgl-deep-gemm`.

    The peers are DeepGEMM and `torch._scaled_mm`.
    """
    peers = {"the best peer": partial(_block_fp8_peers, True), "its product alone": partial(_block_fp8_peers, False)}
    kinds = {"fp8_block": LARGEST + DEEPSEEK, "int8": LARGEST}
    shapes = [sized(m, *size, weights=w, round_x=True) for w in kinds for size in kinds[w] for m in (1, 16, 256, 4096)]
    _against(tune(folder, [("quant_linear", shape) for shape in shapes]), shapes, peers)


def experts(folder: Path) -> None:
    """Packed experts against our own in bfloat16, over eight routings that neither was tuned on."""
    forms = "fp8_block", "fp8", "int4_g128"
    plain = [(name, {"M": m, **sizes, "dtype": "bfloat16"}) for name, sizes in EXPERTS.items() for m in TOKENS]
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
