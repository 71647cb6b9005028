"""`torch.compile(backend="tunedb")` against Inductor's two modes. Each figure is from a new process with empty caches.

Several processes compile at once. Whatever uses the GPU, Inductor's own benchmarks included, takes turns at a lock.
The wait for that lock is taken off each first call.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest import mock

import torch
import triton

import tunedb
from tunedb.core import callbacks, settings
from tunedb.core.files import exclusively
from tunedb.tuner import start, supervisor

from .compiled_models import MODELS
from .processes import json_from, kept
from .results import print_table
from .timers import Replay

SIDES: dict[str, dict[str, Any]] = {
    "default": {},
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},  # with coordinate descent
    "seeds": {"backend": "tunedb"},
    "tuned": {"backend": "tunedb"},
    "no-ops": {"backend": "tunedb"},  # tuned, but with none of our ops put in
}
SIZES = {side: ("tuned",) if side in ("seeds", "no-ops") else ("tuned", "other") for side in SIDES}
AT_ONCE = 8
Run = tuple[str, str, str]  # a model, a side, and `tuned` or `other` for the size


def chosen() -> list[str]:
    return os.environ.get("MODELS", ",".join(MODELS)).split(",")


def torch_compile(folder: Path) -> None:
    """Device time of a pass under a CUDA graph, and the time of the first call. `MODELS=BERT,ViT` narrows it."""
    with ThreadPoolExecutor(1) as beside:
        stock = beside.submit(measure, folder, _runs("max-autotune", "default", "seeds", but="default"))
        print(kept(folder / "tuning.json", lambda: _tune(folder)))
    # Those whose first calls are compared run side by side.
    found = measure(folder, [(model, side, "tuned") for model in chosen() for side in ("default", "tuned")])
    found |= stock.result() | measure(folder, _runs("tuned", "no-ops"))
    rows = []
    for model in chosen():
        us = {run[1:]: result["us"] for run, result in found.items() if run[0] == model}
        best = {size: min(us["default", size], us["max-autotune", size]) for size in ("tuned", "other")}
        default, searched, ours = (found[model, side, "tuned"] for side in ("default", "max-autotune", "tuned"))
        ratios = [
            *(us["default", "tuned"] / us[side, "tuned"] for side in ("max-autotune", "seeds")),
            *(best["tuned"] / us[side, "tuned"] for side in ("no-ops", "tuned")),
            best["other"] / us["tuned", "other"],
            *(side["first_s"] / default["first_s"] for side in (ours, searched)),
            ours["error"] / default["error"],
        ]
        rows.append([model, f"{default['us']:.0f}", ours["benchmarks"], *ratios])
    rows.append(["geomean", "", "", *map(geometric_mean, [*zip(*rows, strict=True)][3:])])
    columns = ["model", "default, µs", "our benchmarks", "max-autotune over default", "seeds over default"]
    columns += ["over best: without our ops", "with them", "another size"]
    columns += ["first call: ours", "max-autotune's", "error over default's"]
    print_table(columns, [[*row[:3], *(f"{ratio:.3f}x" for ratio in row[3:])] for row in rows], 1)


def _runs(*sides: str, but: str = "") -> list[Run]:
    runs = [(model, side, size) for side in sides for size in SIZES[side] for model in chosen()]
    return [run for run in runs if run[1:] != (but, "tuned")]


def _tune(folder: Path) -> str:
    with mock.patch.object(supervisor, "tune_selection", Turns(folder).take()(start.tune_selection)):
        report = tunedb.tune(command=[sys.executable, "-m", __name__, str(folder)], db=folder / "compiled.db")
    if report.status or report.interrupted:
        raise SystemExit("the tuning did not end")
    return f"Tuned {report.problems} problems, with {report.timed} candidates, in {report.seconds:.0f} s"


def measure(folder: Path, runs: Iterable[Run]) -> dict[Run, dict[str, float]]:
    """What the folder holds already is not run again."""

    def result(run: Run) -> Any:
        return kept(folder / f"{'.'.join(run)}.json", lambda: _in_a_process(folder, run))

    with ThreadPoolExecutor(AT_ONCE) as threads:
        return dict(zip(listed := [*runs], threads.map(result, listed), strict=True))


def _in_a_process(folder: Path, run: Run) -> Any:
    """Tuning may use what Triton's cache holds."""
    with tempfile.TemporaryDirectory() as cache:
        shared = triton.knobs.cache.dir if settings.policy().job else f"{cache}/triton"
        env = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": shared}
        env |= {"TUNEDB_DB": str(folder / "compiled.db")} if run[1] in ("tuned", "no-ops") else {}
        return json_from([sys.executable, "-m", __spec__.name, str(folder), *run], **env)


class Turns:
    def __init__(self, folder: Path) -> None:
        self._path, self._is_held, self.taken, self.waited_s = folder / "gpu", False, 0, 0.0

    @contextmanager
    def take(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._is_held:
                began = time.perf_counter()
                stack.enter_context(exclusively(self._path))
                stack.enter_context(mock.patch.object(self, "_is_held", True))
                self.taken, self.waited_s = self.taken + 1, self.waited_s + time.perf_counter() - began
            yield


def _one(folder: Path, name: str, side: str, size: str) -> dict[str, float]:
    from torch._inductor.runtime.benchmarking import benchmarker

    spec, ours, benchmarks = MODELS[name], Turns(folder), Turns(folder)
    benchmarker.benchmark_gpu = benchmarks.take()(benchmarker.benchmark_gpu)  # type: ignore[method-assign]
    callbacks.tune_now = benchmarks.take()(callbacks.tune_now)
    torch.manual_seed(0)
    torch.set_grad_enabled(spec.trains)
    with torch.device("meta"):
        spec.build()  # its imports need no turn
    with ours.take(), torch.device("cuda"):
        model = spec.build().to(spec.dtype).train(spec.trains)
        inputs = [x.to(spec.dtype) if x.is_floating_point() else x for x in spec.inputs(*getattr(spec, size))]
        weights = [p for p in model.parameters() if p.ndim == 2][1:]

        def step(forward: Any) -> torch.Tensor:
            y = forward(*inputs)
            return torch.autograd.grad(y, weights, y.detach().sin())[0] if spec.trains else y

        eager = step(model).float()
        torch.cuda.synchronize()
    if settings.policy().job:
        step(torch.compile(model, backend="tunedb"))
        torch.compiler.reset()
    if side == "no-ops":
        mock.patch("tunedb.integrations.inductor.graph_pass._our_problem", return_value=None).start()
    began, compiled = time.perf_counter(), torch.compile(model, **SIDES[side])
    error = ((step(compiled) - eager).norm() / eager.norm()).item()
    first_s = time.perf_counter() - began - benchmarks.waited_s
    if settings.policy().job:
        return {}
    with ours.take():
        replay = Replay(step, [(compiled,)])
        us = median(replay.time_us() for _ in range(25))
    return {"us": us, "first_s": first_s, "benchmarks": benchmarks.taken, "error": error}


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps(_one(Path(sys.argv[1]), *sys.argv[2:])))
    else:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            [*pool.map(lambda model: _in_a_process(Path(sys.argv[1]), (model, "no-ops", "tuned")), chosen())]
