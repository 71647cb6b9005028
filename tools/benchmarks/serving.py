"""Serving from the shipped database: shapes that it does not hold, and the first calls of a process."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch
from triton import knobs

import tunedb
from tunedb.lookup.catalog import Catalog
from tunedb.report.evaluation import evaluate
from tunedb.report.tables import print_evaluations
from tunedb_kernels import linear

from . import random_shapes, sample_ops, stock
from .results import print_table
from .timers import operands
from .tuning import timed_process

FIRST = {"M": 16, "N": 4096, "K": 4096, "dtype": "bfloat16"}


def other_op(folder: Path) -> None:
    """Leave-one-out regret on random shapes of a column sum."""
    report = tunedb.tune(sample_ops.column_sum.name, random_shapes.matrices(60, seed=4), db=folder / "other.db")
    print_evaluations(evaluate(Catalog(report.db)))


def lengths(folder: Path) -> None:
    """After `warmup`: random lengths on two tuned weights and one untuned, then weights that were never seen."""
    rng, weights = random.Random(0), [(4096, 4096), (1024, 1024), (5120, 3072)]
    lines = [{"op": "linear", "shape": {"M": "1..4096", "N": n, "K": k, "dtype": "bfloat16"}} for n, k in weights]
    unseen = [[shape[name] for name in "MNK"] for shape in random_shapes.linear(200, seed=3)]
    lines += [{"op": "linear", "shape": shape} for shape in random_shapes.linear(200, seed=3)]
    tunedb.configure(db=[])
    start = time.perf_counter()
    print("warmup:", tunedb.warmup(lines), f"in {time.perf_counter() - start:.1f} s")
    tunedb.configure()  # forget what warmup worked out, and keep only the binaries

    events: list[str] = []
    knobs.compilation.listener = lambda **_: events.append("compile")
    knobs.runtime.kernel_load_start_hook.add(lambda *_: events.append("load"))
    memory = torch.zeros(20000 * 15000, dtype=torch.bfloat16, device="cuda")

    def calls(sizes: Sequence[Sequence[int]]) -> list[str]:
        first, later = [], []
        for m, n, k in sizes:
            x, w, times = memory[: m * k].view(m, k), memory[: n * k].view(n, k), []
            torch.nn.functional.linear(x, w)  # the allocator and cuBLAS also have first-call costs, which are not ours
            for _ in range(3):
                torch.cuda.synchronize()
                start = time.perf_counter()
                linear(x, w)
                times.append((time.perf_counter() - start) * 1e6)
            first.append(times[0])
            later.append(times[2])
        extra = median(a - b for a, b in zip(first, later, strict=True))
        return [f"{median(first):.0f}", f"{median(later):.0f}", f"{extra:.0f}"]

    long = [(m, *rng.choice(weights)) for m in rng.sample(range(129, 4097), 1000)]
    short = [(m, *weight) for m in range(1, 129) for weight in weights]
    rows = [
        ["1,000 random lengths, 129 to 4096", *calls(long)],
        ["every length to 128", *calls(short)],
        ["200 new weight shapes", *calls(unseen)],
    ]
    print_table(["median host µs", "first call", "later call", "to resolve"], rows, 1)
    print(f"Triton's hooks saw {events.count('compile')} compiles and {events.count('load')} loads; {tunedb.stats()}")


def first_call(folder: Path) -> None:
    """The first call in a new process, after its imports and its CUDA context."""
    workload, cache = folder / "first.jsonl", folder / "prebuilt"
    workload.write_text(json.dumps({"op": "linear", "shape": FIRST}))
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", "tunedb", "compile", "--gpu", "H100"]
    subprocess.run([*command, "--workload", str(workload), "-o", str(cache)], check=True)
    stock_s = timed_process(__name__, folder / "empty", "triton")[1]
    times = {
        "triton.autotune, cold, 8 configs": stock_s,
        "tunedb, cache from `tunedb compile` alone": timed_process(__name__, cache, "tunedb")[1],
        "tunedb, cache with Triton's C launchers too": timed_process(__name__, cache, "tunedb")[1],
    }
    print_table(["first call", "s", "faster"], [[n, f"{t:.3f}", f"{stock_s / t:.1f}x"] for n, t in times.items()], 1)


def _first_call_s(side: str) -> float:
    x, w = operands(FIRST)[0]
    function: Any = linear if side == "tunedb" else stock.autotuned(stock.legal_configs(FIRST)[::12][:8])
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(x, w)
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_first_call_s(sys.argv[1]))
