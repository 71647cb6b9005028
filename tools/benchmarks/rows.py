"""Device time of softmax and RMSNorm, against PyTorch, Liger and the memory's speed."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from tunedb.core import registry

from .attention import PEAK
from .races import Case, race, tune
from .results import print_table
from .timers import arguments

WIDTHS = [1024, 1501, 2048, 4096, 5120, 8192, 16384, 32768, 50257, 65536, 131072, 151936, 262144]
OTHERS = [(4096, 1024), (4096, 4096), (1024, 131072), (8, 131072)]
LIGER_NORM_LIMIT = 65536
# Each op's stock form, and how many tensors of the input's size it reads and writes.
STOCK: dict[str, tuple[Callable[..., object], int]] = {
    "softmax": (torch.softmax, 2),
    "softmax_backward": (lambda grad, y, dim: torch._softmax_backward_data(grad, y, dim, y.dtype), 3),
    "rms_norm": (lambda x, w, eps: F.rms_norm(x, w.shape, w, eps), 2),
    "add_rms_norm": (lambda x, r, w, eps: F.rms_norm(x + r, w.shape, w, eps), 4),
}


def cases() -> list[Case]:
    sizes = [(-(-(2**26) // n), n) for n in WIDTHS] + OTHERS
    found = [(op, {"M": m, "N": n, "dtype": "bfloat16"}) for op in STOCK for m, n in sizes]
    wide = [(2**25 // n, n) for n in (1024, 16384, 262144)]
    return found + [(op, {"M": m, "N": n, "dtype": "float32"}) for op in [*STOCK][:3] for m, n in wide]


def liger(op: str, columns: int) -> dict[str, Callable[..., Tensor]]:
    if not find_spec("liger_kernel"):
        return {}
    softmax, norm = (import_module(f"liger_kernel.ops.{name}") for name in ("softmax", "rms_norm"))
    if op == "softmax":
        return {"Liger": lambda x, dim: softmax.LigerSoftmaxFunction.apply(x)}
    return {"Liger": norm.LigerRMSNormFunction.apply} if op == "rms_norm" and columns <= LIGER_NORM_LIMIT else {}


def rows(folder: Path) -> None:
    """At least 256 MB moved for each width, and four other shapes. Liger is included if it is installed."""
    winner, table = tune(folder, cases()), []
    for op, shape in cases():
        sets, (stock, tensors) = arguments(op, shape), STOCK[op]
        ways = {"ours": registry.load(op), "PyTorch": stock, **liger(op, shape["N"])}
        ours, *theirs = race({name: (way, sets) for name, way in ways.items()}).values()
        share, ratios = f"{tensors * sets[0][0].nbytes / ours / PEAK:.1%}", [f"{time / ours:.2f}x" for time in theirs]
        described = [op, shape["dtype"], winner(op, shape), f"{shape['M']} x {shape['N']}"]
        table.append([*described, f"{ours:.1f}", share, *ratios, ""][:8])
    print_table(["op", "dtype", "winner", "shape", "µs", "of 3.0 TB/s", "against PyTorch", "Liger"], table, 3)
