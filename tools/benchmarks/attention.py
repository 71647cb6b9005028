"""Device time of the attention ops, and what tuning their grid order and their split count buys."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tunedb.core.records import Candidate

from .races import Shape, forced, race, ranking, tune
from .results import print_table
from .timers import arguments

PEAK = 3.0e6  # bytes a microsecond
KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def prefill(batch: int, heads: int, length: int, size: int, causal: bool, kv_heads: int | None = None) -> Shape:
    sizes = {"B": batch, "Hq": heads, "Hkv": kv_heads or heads, "L": length, "S": length, "D": size}
    return sizes | {"dtype": "bfloat16", "mask": "causal" if causal else None}


def cache(batch: int, heads: int, kv_heads: int, keys: int, page: int = 0) -> Shape:
    return {"B": batch, "Hq": heads, "Hkv": kv_heads, "S": keys, "D": 128, "dtype": "bfloat16", "page": page}


PREFILLS = [
    prefill(32, 32, 512, 64, False),
    prefill(4, 32, 4096, 64, False),
    prefill(2, 32, 8192, 64, False),
    prefill(32, 16, 512, 128, False),
    prefill(32, 16, 512, 128, True),
    prefill(32, 32, 512, 64, True),
    prefill(2, 16, 8192, 128, True),
]
LLAMA = [prefill(1, 32, length, 128, True, 8) for length in (512, 1024, 2048, 4096)]
SINGLE = [cache(1, *heads, keys) for heads in ((32, 8), (16, 2), (28, 4)) for keys in (1024, 4096, 16384)]
LARGE = [
    cache(b, 32, 8, keys, page) for page in (0, 16) for b, keys in ((1, 131072), (32, 4096), (16, 4096), (64, 1024))
]


def sdpa(kernel: SDPBackend) -> Callable[..., Tensor]:
    def call(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, is_causal: bool = False, *_: object) -> Tensor:
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, enable_gqa=q.shape[1] != k.shape[1])

    return call


def print_fixed_choices(what: str, slowdowns: Mapping[str, list[float]]) -> None:
    ranked = sorted(slowdowns.items(), key=lambda item: geometric_mean(item[1]))
    rows = [[name, f"{geometric_mean(ratios):.3f}", f"{max(ratios):.2f}"] for name, ratios in ranked]
    print_table([f"one {what} for all", "time over the tuned one's, geomean", "worst"], rows, 1)


def attention(folder: Path) -> None:
    """Against SDPA's kernels: as tuned, and by our own kernels alone."""
    shapes = PREFILLS + LLAMA
    winner, rows, gains, orders = tune(folder, [("attention", shape) for shape in shapes]), [], [], defaultdict(list)
    for shape in shapes:
        sets, ours = arguments("attention", shape), [c for c in ranking(folder, "attention", shape) if c.config]
        ways = {name: (sdpa(kernel), sets) for name, kernel in KERNELS.items()}
        ways |= {"tuned": (torch.ops.tunedb.attention, sets), "own": forced("attention", ours[0], sets)}
        by_order = {f"band {c.config['BAND']}{', paired' * c.config.get('PAIRED', False)}": c for c in reversed(ours)}
        fixed = {name: forced("attention", c, sets) for name, c in by_order.items()} if shape["mask"] else {}
        times = race(ways | fixed)
        for name in fixed:
            orders[name].append(times[name] / times["own"])
        flops = 4 * shape["B"] * shape["Hq"] * shape["L"] ** 2 * shape["D"] / (2 if shape["mask"] else 1)
        gains.append(times["cuDNN"] / times["own"])
        described = [
            ",".join(str(shape[name]) for name in ("B", "Hq", "Hkv", "S", "D", "mask")),
            winner("attention", shape),
        ]
        speeds = [f"{flops / times[name] / 1e6:.0f}" for name in ways]
        rows.append(
            [*described, *speeds, f"{min(map(times.__getitem__, KERNELS)) / times['tuned']:.3f}x", f"{gains[-1]:.3f}x"]
        )
    print_table(
        ["B,Hq,Hkv,S,D,mask", "winner", "TFLOP/s: flash", "cuDNN", "tuned", "own", "tuned/stock", "own/cuDNN"], rows, 2
    )
    print(f"Our kernels against cuDNN, without Llama's shapes: {geometric_mean(gains[: len(PREFILLS)]):.3f}x")
    print_fixed_choices("grid order, on the causal shapes,", orders)


def full_caches(shape: Shape) -> list[tuple[Any, ...]]:
    return [
        (q, k, v, lengths.fill_(shape["S"]), table, None, None)
        for q, k, v, lengths, table, *_ in arguments("decode_attention", shape)
    ]


def decode(folder: Path) -> None:
    """Against SDPA's kernels on a contiguous cache, which take no lengths, and against the memory's speed."""
    op, shapes = "decode_attention", SINGLE + LARGE
    tune(folder, [(op, shape) for shape in shapes])
    rows, gains, counts = [], defaultdict(list), defaultdict(list)
    for shape in shapes:
        sets = full_caches(shape)
        best = next(candidate for candidate in ranking(folder, op, shape) if "SPLITS" in candidate.config)
        plain = [(q[:, :, None], k, v) for q, k, v, *_ in (full_caches(shape | {"page": 0}) if shape["page"] else sets)]
        ways = {name: (sdpa(kernel), plain) for name, kernel in KERNELS.items()}
        fixed = {
            str(splits or "the rule"): forced(op, Candidate.of(best.backend, best.config | {"SPLITS": splits}), sets)
            for splits in (0, 1, 4, 8, 16, 32)
        }
        times = race(ways | fixed | {"ours": (torch.ops.tunedb.decode_attention, sets)})
        for name in fixed:
            counts[name].append(times[name] / times["ours"])
        if shape in SINGLE:
            for name in KERNELS:
                gains[name].append(times[name] / times["ours"])
        described = ",".join(str(shape[name]) for name in ("B", "Hq", "Hkv", "S", "page"))
        ratios = [f"{times[name] / times['ours']:.2f}x" for name in KERNELS]
        rows.append([described, f"{times['ours']:.1f}", *ratios, f"{2 * sets[0][1].nbytes / times['ours'] / PEAK:.1%}"])
    print_table(["B,Hq,Hkv,S,page", "µs", "against flash", "cuDNN", "of 3.0 TB/s"], rows, 1)
    print("At batch 1, geomean:", ", ".join(f"{geometric_mean(v):.3f}x of {name}" for name, v in gains.items()))
    print_fixed_choices("split count", counts)

    _with_room_to_grow()


def _with_room_to_grow() -> None:
    """Each call reads a stretch of its own, so the L2 is as cold as for a cache that just fits."""
    [(q, k, v, lengths, *_)], op, rows = full_caches(LARGE[0]), torch.ops.tunedb.decode_attention, []
    for shape in SINGLE[:3]:
        starts = range(0, k.shape[2], shape["S"])
        sets = [(q, k, v, lengths.new_full((1,), at + shape["S"]), None, lengths.new_full((1,), at)) for at in starts]
        times = race({"fits": (op, full_caches(shape)), "grows": (op, sets)})
        rows.append([shape["S"], *(f"{time:.1f}" for time in times.values())])
    print_table(["keys", "µs in a cache that just fits", "in one of 131,072"], rows, 0)
