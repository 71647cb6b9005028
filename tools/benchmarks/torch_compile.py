"""`torch.compile(backend="tunedb")` against Inductor's two modes. Each figure is from a new process, run alone."""

import json
import os
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest import mock

import torch
import triton
from torch._inductor.runtime.benchmarking import benchmarker

import tunedb
from tunedb.core import settings

from .compiled_models import MODELS
from .processes import json_from, kept
from .results import print_table
from .timers import Replay

SIDES: dict[str, dict[str, Any]] = {
    "default": {},
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},  # with coordinate descent
    "seeds": {"backend": "tunedb"},
    "tuned": {"backend": "tunedb"},
    "no-pass": {"backend": "tunedb"},  # tuned, but the graph stays Inductor's: no op of ours, and every mask
}
RUNS = [  # a side, and `tuned` or `other` for the size
    *product(("default", "max-autotune", "tuned"), ("tuned", "other")),
    ("seeds", "tuned"),
    ("no-pass", "tuned"),
]


def torch_compile(folder: Path) -> None:
    """Device time of a pass under a CUDA graph, and the time of the first call. `MODELS=BERT,ViT` narrows it."""
    models = os.environ.get("MODELS", ",".join(MODELS)).split(",")
    rows = [_row(folder, model) for model in models]
    rows.append(["geomean", "", "", *map(geometric_mean, [*zip(*rows, strict=True)][3:])])
    columns = ["model", "default, µs", "our benchmarks", "max-autotune over default", "seeds over default"]
    columns += ["over best: without the graph pass", "with it", "another size"]
    columns += ["over default's: first call", "error"]
    print_table(columns, [[*row[:3], *(f"{ratio:.3f}x" for ratio in row[3:])] for row in rows], 1)


def _row(folder: Path, model: str) -> list[Any]:
    """What the folder holds already is not run again."""

    def measured(*run: str) -> Any:
        file = folder / ".".join([model, *run, "json"])
        return kept(file, partial(_in_a_process, folder, model, *run))

    print(measured())
    found = {run: measured(*run) for run in RUNS}
    us = {run: result["us"] for run, result in found.items()}
    best = {size: min(us["default", size], us["max-autotune", size]) for size in ("tuned", "other")}
    default, ours = found["default", "tuned"], found["tuned", "tuned"]
    ratios = [
        *(us["default", "tuned"] / us[side, "tuned"] for side in ("max-autotune", "seeds")),
        *(best["tuned"] / us[side, "tuned"] for side in ("no-pass", "tuned")),
        best["other"] / us["tuned", "other"],
        *(ours[figure] / default[figure] for figure in ("first_s", "error")),
    ]
    return [model, f"{default['us']:.0f}", ours["benchmarks"], *ratios]


def _in_a_process(folder: Path, model: str, *run: str) -> Any:
    """With no run, it is tuned. A search may use the binaries in Triton's cache."""
    with tempfile.TemporaryDirectory() as cache:
        env = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
        if not run or run[0] == "max-autotune":
            env["TRITON_CACHE_DIR"] = triton.knobs.cache.dir
        if run and run[0] in ("tuned", "no-pass"):
            env["TUNEDB_DB"] = str(folder / f"{model}.db")
        return json_from([sys.executable, "-m", __name__, str(folder), model, *run], **env)


def _tune(folder: Path, model: str) -> str:
    command = [sys.executable, "-m", __spec__.name, str(folder), model, "no-pass", "tuned"]
    report = tunedb.tune(command=command, db=folder / f"{model}.db")
    if report.status or report.interrupted:
        raise SystemExit(f"the tuning of {model} did not end")
    return f"{model}: tuned {report.problems} problems, with {report.timed} candidates, in {report.seconds:.0f} s"


def _one(name: str, side: str, size: str) -> dict[str, float]:
    spec = MODELS[name]
    torch.manual_seed(0)
    torch.set_grad_enabled(spec.trains)
    with torch.device("cuda"):
        model = spec.build().to(spec.dtype).train(spec.trains)
        inputs = [x.to(spec.dtype) if x.is_floating_point() else x for x in spec.inputs(*getattr(spec, size))]
    weights = [p for p in model.parameters() if p.ndim == 2][1:]

    def step(forward: Any) -> torch.Tensor:
        y = forward(*inputs)
        return torch.autograd.grad(y, weights, y.detach().sin())[0] if spec.trains else y

    eager = step(model).float()
    if settings.policy().job:
        step(torch.compile(model, backend="tunedb"))
        torch.compiler.reset()
    if side == "no-pass":
        for part in ("graph_pass._our_problem", "row_masks.rewrite"):
            mock.patch(f"tunedb.integrations.inductor.{part}", return_value=None).start()
    benchmarks = mock.patch.object(benchmarker, "benchmark_gpu", wraps=benchmarker.benchmark_gpu).start()
    start = time.perf_counter()
    compiled = torch.compile(model, **SIDES[side])
    error = ((step(compiled) - eager).norm() / eager.norm()).item()
    first_s = time.perf_counter() - start
    if settings.policy().job:
        return {}
    replay = Replay(step, [(compiled,)])
    us = median(replay.time_us() for _ in range(25))
    return {"us": us, "first_s": first_s, "benchmarks": benchmarks.call_count, "error": error}


if __name__ == "__main__":
    folder, model, *run = sys.argv[1:]
    print(json.dumps(_one(model, *run) if run else _tune(Path(folder), model)))
