"""`torch.compile(backend="tunedb")` against Inductor's two modes. Each figure is from a new process.

Several processes compile at once. Whatever times the GPU, Inductor's own benchmarks included, takes turns at a lock.
The wait for that lock is taken off each first call. Building a model and its first passes take no turn.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest import mock

import torch
import triton

import tunedb
from tunedb.core import settings

from .compiled_models import MODELS
from .processes import json_from, kept
from .results import print_table
from .timers import Replay
from .turns import Turns

SIDES: dict[str, dict[str, Any]] = {
    "default": {},
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},  # with coordinate descent
    "seeds": {"backend": "tunedb"},
    "tuned": {"backend": "tunedb"},
    "no-pass": {"backend": "tunedb"},  # tuned, but the graph stays Inductor's: no op of ours, and every mask
}
Run = tuple[str, str]  # a side, and `tuned` or `other` for the size
BESIDE_TUNING = [("max-autotune", "tuned"), ("max-autotune", "other"), ("seeds", "tuned"), ("default", "other")]
AFTER_TUNING = [("tuned", "other"), ("no-pass", "tuned")]
FIRST_CALLS = [("default", "tuned"), ("tuned", "tuned")]  # side by side, once no search keeps the cores busy
MODELS_AT_ONCE = 5


def torch_compile(folder: Path) -> None:
    """Device time of a pass under a CUDA graph, and the time of the first call. `MODELS=BERT,ViT` narrows it."""
    models = os.environ.get("MODELS", ",".join(MODELS)).split(",")
    with ThreadPoolExecutor(MODELS_AT_ONCE) as threads:
        [*threads.map(partial(_search, folder), models)]
        rows = [*threads.map(partial(_row, folder), models)]
    rows.append(["geomean", "", "", *map(geometric_mean, [*zip(*rows, strict=True)][3:])])
    columns = ["model", "default, µs", "our benchmarks", "max-autotune over default", "seeds over default"]
    columns += ["over best: without the graph pass", "with it", "another size"]
    columns += ["over default's: first call", "error"]
    print_table(columns, [[*row[:3], *(f"{ratio:.3f}x" for ratio in row[3:])] for row in rows], 1)


def _search(folder: Path, model: str) -> None:
    with ThreadPoolExecutor(1) as beside:
        stock = beside.submit(_measure, folder, model, BESIDE_TUNING)
        print(kept(folder / f"{model}.json", partial(_in_a_process, folder, model)))
        _measure(folder, model, AFTER_TUNING)
        stock.result()


def _row(folder: Path, model: str) -> list[Any]:
    found = _measure(folder, model, [*BESIDE_TUNING, *AFTER_TUNING, *FIRST_CALLS])
    us = {run: result["us"] for run, result in found.items()}
    best = {size: min(us["default", size], us["max-autotune", size]) for size in ("tuned", "other")}
    default, ours = (found[run] for run in FIRST_CALLS)
    ratios = [
        *(us["default", "tuned"] / us[side, "tuned"] for side in ("max-autotune", "seeds")),
        *(best["tuned"] / us[side, "tuned"] for side in ("no-pass", "tuned")),
        best["other"] / us["tuned", "other"],
        *(ours[figure] / default[figure] for figure in ("first_s", "error")),
    ]
    return [model, f"{default['us']:.0f}", ours["benchmarks"], *ratios]


def _measure(folder: Path, model: str, runs: Iterable[Run]) -> dict[Run, dict[str, float]]:
    """What the folder holds already is not run again."""

    def result(run: Run) -> Any:
        return kept(folder / f"{model}.{'.'.join(run)}.json", partial(_in_a_process, folder, model, *run))

    with ThreadPoolExecutor(2) as threads:
        return dict(zip(listed := [*runs], threads.map(result, listed), strict=True))


def _in_a_process(folder: Path, model: str, *run: str) -> Any:
    """With no run, it is tuned. A search keeps to one core, and may use the binaries in Triton's cache."""
    with tempfile.TemporaryDirectory() as cache:
        env = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
        if not run or run[0] == "max-autotune":
            env |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TRITON_CACHE_DIR": triton.knobs.cache.dir}
        env |= {"TUNEDB_DB": str(folder / f"{model}.db")} if run and run[0] in ("tuned", "no-pass") else {}
        return json_from([sys.executable, "-m", __name__, str(folder), model, *run], **env)


def _tune(folder: Path, model: str) -> str:
    Turns(folder / "gpu", tunes=True)
    command = [sys.executable, "-m", __spec__.name, str(folder), model, "no-pass", "tuned"]
    if (report := tunedb.tune(command=command, db=folder / f"{model}.db")).status or report.interrupted:
        raise SystemExit(f"the tuning of {model} did not end")
    return f"{model}: tuned {report.problems} problems, with {report.timed} candidates, in {report.seconds:.0f} s"


def _one(folder: Path, name: str, side: str, size: str) -> dict[str, float]:
    spec, turns = MODELS[name], Turns(folder / "gpu", tunes=bool(settings.policy().job))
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
    start, compiled = time.perf_counter() - turns.waited_s, torch.compile(model, **SIDES[side])
    error = ((step(compiled) - eager).norm() / eager.norm()).item()
    first_s = time.perf_counter() - turns.waited_s - start
    if settings.policy().job:
        return {}
    with turns.holding():
        replay = Replay(step, [(compiled,)])
        us = median(replay.time_us() for _ in range(25))
    return {"us": us, "first_s": first_s, "benchmarks": turns.benchmarks, "error": error}


if __name__ == "__main__":
    print(json.dumps((_one if sys.argv[3:] else _tune)(Path(sys.argv[1]), *sys.argv[2:])))
