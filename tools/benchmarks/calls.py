"""What a tuned call costs the host."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import tunedb
import tunedb_kernels
from tunedb.lookup import overrides
from tunedb.lookup.catalog import Catalog

from . import stock
from .gemm import title
from .results import print_table
from .timers import arguments, host_us, interleaved, operands

TINY = {"M": 16, "N": 256, "K": 256, "dtype": "bfloat16"}


def host(folder: Path) -> None:
    """Host time of a 16 x 256 x 256 product and of a small softmax, by each route; then of each kind of plan."""
    db = folder / "host.db"
    cublas_shape = TINY | {"M": 15}  # one problem cannot have two pins
    tunedb.tune("linear", [TINY], db=db)
    overrides.pin("linear", TINY, "triton", db=db)
    overrides.pin("linear", cublas_shape, "cublas", db=db)
    softmaxes = _softmax_routes(db)
    tunedb.configure(db=db)
    tiny, other = operands(TINY)[0], operands(cublas_shape)[0]
    op = torch.ops.tunedb.linear
    routes = {
        "F.linear": (F.linear, *tiny),
        "triton.autotune, warm": (stock.autotuned(stock.legal_configs(TINY)[:2]), *tiny),
        "torch.ops, Triton plan": (op, *tiny),
        "tunedb_kernels.linear, Triton plan": (tunedb_kernels.linear, *tiny),
        "F.linear, M=15": (F.linear, *other),
        "torch.ops, cuBLAS plan, M=15": (op, *other),
        "tunedb_kernels.linear, cuBLAS plan, M=15": (tunedb_kernels.linear, *other),
    }
    times = interleaved({name: partial(host_us, *route) for name, route in routes.items()}, rounds=60)
    eager, autotune, *_ = times.values()
    rows = [[name, f"{t:.1f}", f"{t / eager:.2f}x", f"{t / autotune:.2f}x"] for name, t in times.items()]
    print_table(["host time of one call", "µs", "of F.linear", "of triton.autotune"], rows, 1)
    print(f"Overhead when cuBLAS wins: {times['torch.ops, cuBLAS plan, M=15'] - times['F.linear, M=15']:.2f} µs")
    times = interleaved({name: partial(host_us, *route) for name, route in softmaxes.items()}, rounds=60)
    rows = [[name, f"{t:.1f}", f"{t / times['torch.softmax']:.2f}x"] for name, t in times.items()]
    print_table(["a 16 x 1024 softmax", "µs", "of torch.softmax"], rows, 1)
    _by_plan()


def _by_plan() -> None:
    """Each kind of plan, on the smallest plain product that the shipped database serves with it."""
    tunedb.configure(db=[])
    shipped, rows = Catalog(), {}
    plain = {tuning.problem for tuning in shipped.tunings("linear") if tuning.origin.traits == (("dtype", "bfloat16"),)}
    for shape in (problem.shape for problem in sorted(plain, key=lambda problem: (problem.work, problem.sizes))):
        choice = shipped.lookup("linear", shape)
        is_split = choice.config.get("SPLIT_K", 1) > 1
        kind = f"{choice.backend}, two launches" if is_split else choice.backend
        if kind not in rows:
            [(x, w, *_)] = arguments("linear", shape, most=1)
            with torch.device("cuda"):
                with_default = _against_stock(x, w)
            with_gradient = _against_stock(x, torch.nn.Parameter(w))
            rows[kind] = [kind, title(shape), *_against_stock(x, w), *with_gradient, *with_default]
    columns = [name for mode in ("plain", "with a gradient", "with a default device") for name in ("F.linear µs", mode)]
    print_table(["plan", "M x N x K", *columns], [*rows.values()], 2)


def _against_stock(x: torch.Tensor, w: torch.Tensor) -> list[str]:
    ways = {"stock": F.linear, "ours": tunedb_kernels.linear}
    stock_us, ours = interleaved({name: partial(host_us, way, x, w) for name, way in ways.items()}, rounds=15).values()
    return [f"{stock_us:.1f}", f"{ours / stock_us:.2f}x"]


def _softmax_routes(db: Path) -> dict[str, tuple[Any, ...]]:
    shape = {"M": 16, "N": 1024, "dtype": "bfloat16"}
    tunedb.tune("softmax", [shape], db=db)
    [args] = arguments("softmax", shape, most=1)
    return {
        "torch.softmax": (torch.softmax, *args),
        "tunedb_kernels.softmax": (tunedb_kernels.softmax, *args),
        "torch.ops.tunedb.softmax": (torch.ops.tunedb.softmax, *args),
    }
