"""How fast tuning is, against `triton.autotune` on the same list. Each side runs in a process of its own."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from .processes import json_from
from .results import print_table

WEIGHTS = [(4096, 4096), (6144, 4096), (14336, 4096), (4096, 14336), (1024, 1024)]
SHAPES: list[dict[str, Any]] = [{"M": m, "N": n, "K": k, "dtype": "bfloat16"} for m in (64, 16) for n, k in WEIGHTS]


def timed_process(module: str, cache: Path, *words: str) -> tuple[float, Any]:
    """The wall time of `python -m module`, and the JSON on its last line."""
    start = time.perf_counter()
    found = json_from([sys.executable, "-m", module, *words], TRITON_CACHE_DIR=str(cache))
    return time.perf_counter() - start, found


def tuning(folder: Path) -> None:
    """The tiled kernel's legal configs on 10 shapes."""
    cold_s, (timed, _) = timed_process(__name__, folder / "ours", "tunedb", str(folder / "cold.db"))
    warm_s, (_, job_s) = timed_process(__name__, folder / "ours", "tunedb", str(folder / "warm.db"))
    stock_s, per_shape = timed_process(__name__, folder / "theirs", "triton")
    assert timed == sum(configs for configs, _, _ in per_shape), "the two sides must time one list"
    # Its warm rate comes from the shapes for which it compiled and loaded nothing, so it has no start-up in it.
    warm = [(configs, seconds) for configs, seconds, compiles in per_shape if not compiles]
    stock_rate = sum(configs for configs, _ in warm) / sum(seconds for _, seconds in warm)
    rows = [
        ["cold cache, whole process, s", f"{stock_s:.1f}", f"{cold_s:.1f}", f"{stock_s / cold_s:.1f}x"],
        *(
            [f"warm cache, candidates/s, {span}", f"{stock_rate:.1f}", f"{rate:.0f}", f"{rate / stock_rate:.1f}x"]
            for span, rate in (("after imports", timed / job_s), ("tunedb's imports too", timed / warm_s))
        ),
    ]
    title = f"{timed} candidates on {len(os.sched_getaffinity(0))} cores"
    print_table([title, "triton.autotune", "tunedb", "ratio"], rows, 1)


def _with_tunedb(db: str) -> tuple[int, float]:
    import tunedb
    from tunedb.core import registry

    registry.announced()["tiled_only"] = "tools.benchmarks.tiled_only"  # as if it were installed, like `linear`
    report = tunedb.tune("tiled_only", SHAPES, db=db)
    return report.timed, report.seconds


def _with_triton() -> list[tuple[int, float, int]]:
    import torch
    from triton import knobs

    from . import stock

    compiles: list[object] = []
    knobs.compilation.listener = lambda **event: compiles.append(event["cache_hit"])
    per_shape = []
    for shape in SHAPES:
        configs = stock.legal_configs(shape)
        x, w = (torch.randn(shape[rows], shape["K"], dtype=torch.bfloat16, device="cuda") for rows in "MN")
        compiles.clear()
        start = time.perf_counter()
        stock.autotuned(configs)(x, w)
        per_shape.append((len(configs), time.perf_counter() - start, len(compiles)))
    return per_shape


if __name__ == "__main__":
    print(json.dumps(_with_tunedb(sys.argv[2]) if sys.argv[1] == "tunedb" else _with_triton()))
