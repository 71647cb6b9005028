"""Public libraries' kernels under `patch_triton`, against the same under `triton.autotune`.

Each side is a process. Several import their libraries at once, and they take turns at the GPU.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
import triton
from torch.profiler import ProfilerActivity, profile

import tunedb
from tunedb.core.locks import exclusively
from tunedb.lookup.catalog import Catalog
from tunedb.report.results import listing

from . import library_passes
from .library_checks import Audit
from .processes import json_from, kept
from .results import print_table

REPEATS = 11
LIBRARIES = {  # a module to import, and the passes
    "fla": ("fla.ops", ["delta_rule", "convolution", "gated_norm"]),
    "liger_kernel": ("liger_kernel.ops", ["dyt", "mlp"]),
    "mamba_ssm": ("mamba_ssm", ["state_space"]),
    "gemlite": ("gemlite", ["int4_decoding", "int4_batch"]),
    "cut_cross_entropy": ("cut_cross_entropy", ["cross_entropy"]),
    "torchao": ("torchao.prototype.quantized_training", ["int8"]),
    "tutorials": ("triton", ["matmul", "attention", "groups"]),
}
SIDES = "stock", "empty", "tuned"  # the second leaves the database for the third


def libraries(folder: Path) -> None:
    """Device time in each installed library's Triton kernels. LIBRARIES=fla,gemlite chooses among them."""
    installed = [*filter(find_spec, LIBRARIES)]
    if "TRITON_TUTORIALS" in os.environ:
        installed.append("tutorials")
    chosen = os.environ["LIBRARIES"].split(",") if "LIBRARIES" in os.environ else installed
    if not chosen:
        raise ModuleNotFoundError(f"none of {', '.join(LIBRARIES)} is installed")
    with ThreadPoolExecutor(len(chosen)) as threads:
        speeds, checks = zip(*threads.map(partial(_rows, folder), chosen), strict=True)
    print_table(["library", "tuned", "worst", "empty database", "worst", "in float16", "worst"], [*speeds], 1)
    columns = ["calls", "unchecked", "configs rejected", "right ones", "faults seeded", "crowned", "in silence"]
    print_table(["library", *columns, "the passes moved by"], [*checks], 1)


def _rows(folder: Path, library: str) -> tuple[list[Any], list[Any]]:
    stock, empty, tuned = (_side(folder, library, side) for side in SIDES)
    races = [(stock[dtype], ours[dtype]) for ours, dtype in ((tuned, "bf16"), (empty, "bf16"), (tuned, "fp16"))]
    gains = [[theirs[name] / ours[name] for name in ours] for theirs, ours in races]
    results, (rejected, (seeded, won, error)) = listing(Catalog(folder / f"{library}.db")), tuned["audit"]
    print(library, "in µs:", races, *(line for line, _ in (*rejected, *won)), sep="\n", flush=True)
    counts = [len(results), sum(result.check == "unchecked" for result in results)]
    counts += [len(rejected), sum(not wrong for _, wrong in rejected)]
    counts += [seeded, len(won), sum(not warned for _, warned in won)]
    speeds = [f"{figure(gain):.3f}x" for gain in gains for figure in (geometric_mean, min)]
    return [library, *speeds], [library, *counts, f"{error:.1%}"]


def _side(folder: Path, library: str, side: str) -> Any:
    words = [sys.executable, "-m", __name__, str(folder), library, side]
    return kept(folder / f"{library}.{side}.json", partial(json_from, words))


def _measure(folder: Path, library: str, side: str) -> dict[str, Any]:
    (module, passes), db, kernels = LIBRARIES[library], folder / f"{library}.db", set[str]()
    if side != "stock":
        tunedb.configure(db=db)
        tunedb.patch_triton()
    import_module(module)
    triton.knobs.runtime.kernel_load_start_hook.add(lambda module, function, name, *_: kernels.add(name))

    def once(name: str) -> float:
        with profile(activities=[ProfilerActivity.CUDA]) as profiled:
            library_passes.run(name)
            torch.cuda.synchronize()
        return float(sum(event.device_time_total for event in profiled.key_averages() if event.key in kernels))

    def times(dtype: torch.dtype) -> dict[str, float]:
        library_passes.DTYPE = dtype
        for name in passes:
            library_passes.run(name)
        return {name: round(median(once(name) for _ in range(REPEATS)), 2) for name in passes}

    torch.zeros(8, 8, device=library_passes.DEVICE).mm(torch.zeros(8, 8, device=library_passes.DEVICE))
    with exclusively(folder / "gpu"):
        if side == "empty":
            return {"bf16": times(torch.bfloat16)}
        if side == "stock":
            return {"bf16": times(torch.bfloat16), "fp16": times(torch.float16)}
        audit, found = Audit(passes), dict[str, Any]()
        found["fp16"], found["bf16"] = times(torch.float16), times(torch.bfloat16)
        return found | {"audit": [audit.rejected(db), audit.seeded(folder / f"{library}-seeded.db")]}


if __name__ == "__main__":
    print(json.dumps(_measure(Path(sys.argv[1]), *sys.argv[2:])))
