"""`torch.compile(backend="tunedb")` against Inductor's two modes. Each figure is from a new process with empty caches.

Several processes compile at once. Whatever uses the GPU, Inductor's own benchmarks included, takes turns at a lock.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

import tunedb
from tunedb.core import settings
from tunedb.core.files import exclusively

from .compiled_models import MODELS
from .processes import json_from, kept
from .results import print_table
from .timers import Replay

SIDES: dict[str, dict[str, Any]] = {
    "default": {},
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},  # with coordinate descent
    "seeds": {"backend": "tunedb"},
    "tuned": {"backend": "tunedb"},
}
AT_ONCE = 8
Run = tuple[str, str, str]  # a model, a side, and `tuned` or `other` for the size


def chosen() -> list[str]:
    return os.environ.get("MODELS", ",".join(MODELS)).split(",")


def torch_compile(folder: Path) -> None:
    """Device time of a pass under a CUDA graph, and the time of the first call. `MODELS=BERT,ViT` narrows it."""
    if not (db := folder / "compiled.db").exists():
        report = tunedb.tune(command=[sys.executable, "-m", __name__, str(folder)], db=db)
        print(f"Tuned {report.problems} problems, with {report.timed} candidates, in {report.seconds:.0f} s")
    sizes = {side: ("tuned",) if side == "seeds" else ("tuned", "other") for side in SIDES}
    # Those whose first calls are compared run side by side.
    found = measure(folder, [(model, side, "tuned") for model in chosen() for side in ("default", "tuned")])
    found |= measure(folder, [(model, side, size) for side in SIDES for size in sizes[side] for model in chosen()])
    rows = []
    for model in chosen():
        us = {run[1:]: result["us"] for run, result in found.items() if run[0] == model}
        best = {size: min(us["default", size], us["max-autotune", size]) for size in ("tuned", "other")}
        default, searched, ours = (found[model, side, "tuned"] for side in ("default", "max-autotune", "tuned"))
        ratios = [
            us["default", "tuned"] / us["max-autotune", "tuned"],
            us["default", "tuned"] / us["seeds", "tuned"],
            *(best[size] / us["tuned", size] for size in best),
            *(side["first_s"] / default["first_s"] for side in (ours, searched)),
            ours["error"] / default["error"],
        ]
        rows.append([model, f"{default['us']:.0f}", ours["benchmarks"], *ratios])
    rows.append(["geomean", "", "", *map(geometric_mean, [*zip(*rows, strict=True)][3:])])
    columns = ["model", "default, µs", "our benchmarks", "max-autotune over default", "seeds over default"]
    columns += ["tuned over best", "another size", "first call: ours", "max-autotune's", "error over default's"]
    print_table(columns, [[*row[:3], *(f"{ratio:.3f}x" for ratio in row[3:])] for row in rows], 1)


def measure(folder: Path, runs: Iterable[Run]) -> dict[Run, dict[str, float]]:
    """What the folder holds already is not run again."""

    def result(run: Run) -> Any:
        return kept(folder / f"{'.'.join(run)}.json", lambda: _in_a_process(folder, run))

    with ThreadPoolExecutor(AT_ONCE) as threads:
        return dict(zip(listed := [*runs], threads.map(result, listed), strict=True))


def _in_a_process(folder: Path, run: Run) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        env = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
        env |= {"TUNEDB_DB": str(folder / "compiled.db")} if run[1] == "tuned" else {}
        return json_from([sys.executable, "-m", __name__, str(folder), *run], **env)


def _one(folder: Path, name: str, side: str, size: str) -> dict[str, float]:
    from torch._inductor.runtime.benchmarking import benchmarker

    def turn() -> Any:
        return exclusively(folder / "gpu")

    def counted(*args: Any, stock: Callable[..., Any] = benchmarker.benchmark_gpu, **keywords: Any) -> Any:
        benchmarks.append(None)
        with turn():
            return stock(*args, **keywords)

    benchmarker.benchmark_gpu, benchmarks, spec = counted, list[None](), MODELS[name]  # type: ignore[method-assign]
    torch.manual_seed(0)
    torch.set_grad_enabled(spec.trains)
    with turn(), torch.device("cuda"):
        model = spec.build().to(spec.dtype).train(spec.trains)
        inputs = [x.to(spec.dtype) if x.is_floating_point() else x for x in spec.inputs(*getattr(spec, size))]
        weights = [p for p in model.parameters() if p.ndim == 2][1:]

        def step(forward: Any) -> torch.Tensor:
            y = forward(*inputs)
            return torch.autograd.grad(y, weights, y.detach().sin())[0] if spec.trains else y

        eager = step(model).float()
        torch.cuda.synchronize()
    start, compiled = time.perf_counter(), torch.compile(model, **SIDES[side])
    error = ((step(compiled) - eager).norm() / eager.norm()).item()
    first_s = time.perf_counter() - start
    if settings.policy().job:  # other models are being timed
        return {}
    with turn():
        replay = Replay(step, [(compiled,)])
        us = median(replay.time_us() for _ in range(25))
    return {"us": us, "first_s": first_s, "benchmarks": len(benchmarks), "error": error}


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps(_one(Path(sys.argv[1]), *sys.argv[2:])))
    else:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            [*pool.map(lambda model: _in_a_process(Path(sys.argv[1]), (model, "seeds", "tuned")), chosen())]
