"""A real vLLM with and without the plug-in, on random weights."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any

import torch

from . import vllm_engine
from .results import print_table
from .vllm_models import MODELS, Model

PRIVATE = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
ON = {"TUNEDB_VLLM": "1"}
SHARING = {"gpu_memory_utilization": 0.02, "compilation_config": {"cudagraph_capture_sizes": vllm_engine.GRAPHS}}
BESIDES_GB = 3.5  # of an engine: its activations, graphs and CUDA's own


class Engine:
    def __init__(self, process: Popen[str]) -> None:
        self._process = process

    def said(self) -> dict[str, float]:
        assert self._process.stdout
        lines = []
        for line in self._process.stdout:
            if line.startswith(vllm_engine.SAID):
                return json.loads(line.removeprefix(vllm_engine.SAID))  # type: ignore[no-any-return]
            if " took: " in line:
                print(line.partition("tunedb ")[2], end="")
            lines.append(line)
        raise RuntimeError(f"vLLM stopped:\n{''.join(lines[-40:])}")

    def figures(self) -> dict[str, float]:
        print(file=self._process.stdin, flush=True)
        return self.said()


@contextmanager
def _started(folder: Path, variables: Mapping[str, str], options: Mapping[str, Any]) -> Iterator[Engine]:
    command = [sys.executable, "-m", vllm_engine.__name__, str(folder), json.dumps(options)]
    environment = os.environ | variables | ONE_PROCESS | PRIVATE
    with Popen(command, env=environment, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True) as process:
        yield Engine(process)
        process.communicate()


def _saved(folder: Path, name: str, model: Model) -> Path:
    (folder := folder / name.replace(", ", "-").replace(" ", "-")).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config))
    return folder


def _waves(models: Mapping[str, Model]) -> list[dict[str, Model]]:
    """Those that fit in the GPU together start together."""
    waves: list[dict[str, Model]] = []
    room_gb = torch.cuda.get_device_properties(0).total_memory / 2**30 - 2

    def needed_gb(wave: Iterable[Model]) -> float:
        return sum((model.weights_gb + model.cache_gb + BESIDES_GB) * (1 + len(model.stocks)) for model in wave)

    for name, model in sorted(models.items(), key=lambda named: -needed_gb([named[1]])):
        wave = next((wave for wave in waves if needed_gb([*wave.values(), model]) <= room_gb), None)
        if wave is None:
            waves.append(wave := {})
        wave[name] = model
    return waves


def _race(folder: Path, models: Mapping[str, Model]) -> None:
    import_module("vllm")
    for wave in _waves(models):
        with ExitStack() as stack:
            engines = {}
            for name, model in wave.items():
                options = SHARING | {"kv_cache_memory_bytes": int(model.cache_gb * 2**30)}
                variants = [model.stocks[0] | ON, *model.stocks]
                saved = _saved(folder, name, model)
                engines[name] = [stack.enter_context(_started(saved, each, options)) for each in variants]
            for engine in (engine for group in engines.values() for engine in group):
                engine.said()
            for name, group in engines.items():
                _print(name, *(engine.figures() for engine in group))


def _print(name: str, ours: Mapping[str, float], *stocks: Mapping[str, float]) -> None:
    rows = []
    for case, ms in ours.items():
        theirs = [stock[case] for stock in stocks]
        rows.append([name, case, *(f"{each:.3f}" for each in (*theirs, ms)), f"{min(theirs) / ms:.2f}x"])
    columns = ["vLLM, ms", "with its other kernel, ms"][: len(stocks)]
    print_table(["model", "case", *columns, "with the plug-in, ms", "speed"], rows, 2)


def plugin(folder: Path) -> None:
    """Stock vLLM and the plug-in, each in one process, with greedy search. They are timed one at a time."""
    _race(folder, MODELS)


def start_up(folder: Path) -> None:
    """Llama-3.2-1B with vLLM's default graphs and share of the memory. The second start of each has warm caches."""
    import_module("vllm")
    saved, rows = _saved(folder, "Llama-3.2-1B", MODELS["Llama-3.2-1B"]), []
    for name, variables in (("vLLM", {}), ("with the plug-in", ON)):
        starts = []
        for _ in range(2):
            with _started(saved, variables, {}) as engine:
                starts.append(engine.said())
        rows.append([name, *(f"{start['seconds']:.1f}" for start in starts), starts[1]["pages"]])
    print_table(["engine", "first start, s", "second start, s", "pages of cache"], rows, 1)
