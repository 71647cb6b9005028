"""What counting costs a warm call, and what the loop from a recorded workload to tuned rows gains."""

import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from prometheus_client import generate_latest

import tunedb
import tunedb_kernels
from tunedb.lookup.offers import MISSES
from tunedb.runtime import serving
from tunedb.runtime.codegen import Code
from tunedb.runtime.op import load
from tunedb.workloads import record_folder, workload

from .calls import TINY
from .dropin import doubling
from .results import print_table
from .timers import Replay, arguments, host_us, operands

WINDOW_S, WINDOWS = 1.1, 4  # each is longer than the time between two saves

QWEN3 = {  # 1.7B
    "model_type": "qwen3",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
BUDGET_S, RECORDED, TIMED = 60, 48, 16  # the last two in requests
MAX_BATCH, MAX_CONTEXT = 8, 2048


@contextmanager
def _recording(folder: Path, db: Sequence[Path] = ()) -> Iterator[None]:
    with patch.dict(os.environ, TUNEDB_RECORD=str(folder)):
        tunedb.configure(db=db)
        yield
        _save(folder)
    tunedb.configure()


def _save(folder: Path) -> None:
    """Now, as at exit."""
    record_folder.keepers[folder].close()
    del record_folder.keepers[folder]


class _NoCounter:
    def __call__(self) -> None:
        pass

    def __bool__(self) -> bool:
        return False


@contextmanager
def _uncounted() -> Iterator[None]:
    """Calls as they would be if nothing counted them."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(Code, "counted", lambda code, tally: code))
        stack.enter_context(patch.object(serving, "counter", lambda *_: _NoCounter()))
        stack.enter_context(patch.object(torch.cuda.CUDAGraph, "replay", torch.cuda.CUDAGraph.replay.__wrapped__))  # type: ignore[attr-defined]
        tunedb.configure(db=[])
        yield


@contextmanager
def _monitored(folder: Path) -> Iterator[None]:
    scrape = threading.Timer(WINDOW_S / 2, generate_latest, [tunedb.metrics()])
    with _recording(folder):
        scrape.start()
        yield
        scrape.join()


def counting(folder: Path) -> None:
    """Host time of a warm call with TUNEDB_RECORD set and a scrape every second, against one that is not counted."""
    generate_latest(tunedb.metrics())
    x, w = operands(TINY)[0]
    kernel, y = tunedb.autotune(tunedb.space(BLOCK=[256, 512]), ["n"])(doubling), torch.empty_like(x)
    tunedb_kernels.linear(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tunedb_kernels.linear(x, w)
    routes: dict[str, tuple[Any, ...]] = {
        "tunedb_kernels.linear": (tunedb_kernels.linear, x, w),
        "torch.ops.tunedb.linear": (torch.ops.tunedb.linear, x, w),
        "tunedb_kernels.rms_norm": (tunedb_kernels.rms_norm, x, w[0], 1e-6),
        "a kernel under tunedb.autotune": (lambda: kernel[(1,)](x, y, 256),),
        "a graph's replay": (lambda: graph.replay(),),
    }
    bursts: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for is_on in [False, True, True, False] * (WINDOWS // 2):
        with _monitored(folder / "counting") if is_on else _uncounted():
            for route in routes.values():
                host_us(*route)
            end = time.monotonic() + WINDOW_S
            while time.monotonic() < end:
                for name, route in routes.items():
                    bursts[name, is_on].append(host_us(*route))
    rows = []
    for name in routes:
        off, on = bursts[name, False], bursts[name, True]
        ratios = median(on) / median(off), fmean(on) / fmean(off)
        rows.append([name, f"{median(off):.2f}", f"{median(on):.2f}", *(f"{ratio:.3f}x" for ratio in ratios)])
    print_table(["call", "uncounted µs", "monitored µs", "median", "mean, with saves and scrapes"], rows, 1)


class Request(NamedTuple):
    batch: int
    length: int
    new_tokens: int


def _requests(seed: int, count: int) -> list[Request]:
    """Most are single. A prompt's length is log-uniform, from 32 tokens to 1,800, or to 512 in a batch."""
    rng, requests = random.Random(seed), []
    for _ in range(count):
        batch = rng.choice([1, 1, 1, 4, 8])
        longest = 1800 if batch == 1 else 512
        requests.append(Request(batch, round(32 * (longest / 32) ** rng.random()), rng.randint(32, 128)))
    return requests


def _model(db: Sequence[Path]) -> Any:
    transformers = import_module("transformers")
    tunedb.configure(db=db)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**QWEN3, max_position_embeddings=32768, eos_token_id=None)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    report = tunedb_kernels.accelerate(model, warmup=False, graphs=True, max_batch=MAX_BATCH, max_context=MAX_CONTEXT)
    assert report.graph_bytes, report
    return model


def _answer_ms(model: Any, request: Request) -> float:
    ids = torch.randint(1000, (request.batch, request.length), generator=torch.Generator().manual_seed(0))
    ids, start = ids.to(model.device), time.perf_counter()
    model.generate(ids, max_new_tokens=request.new_tokens, do_sample=False, pad_token_id=-1).tolist()
    return (time.perf_counter() - start) * 1e3


def _serve_ms(model: Any, db: Sequence[Path], requests: Sequence[Request], folder: Path) -> list[float]:
    """After each prompt has been seen once. The folder is left with the timed calls alone."""
    with _recording(folder, db):
        for request in requests:
            _answer_ms(model, request._replace(new_tokens=2))
        _save(folder)
        shutil.rmtree(folder)
        return [_answer_ms(model, request) for request in requests]


def _device_us(op: str, shape: Mapping[str, Any]) -> float:
    return Replay(load(op), arguments(op, shape, most=8)).time_us()


def _device_ms(folder: Path, db: Sequence[Path]) -> tuple[float, float, float]:
    """Of the recorded calls, with each problem timed alone: on tuned rows without `db`, with it, and in all."""
    tunedb.configure(db=[])
    shipped = tunedb.Database()
    tunedb.configure(db=db)
    pulled, totals, missed = tunedb.Database(), [0.0, 0.0, 0.0], Counter[str]()
    for line in workload.read(folder):
        ms = line.count * _device_us(line.op, line.shape) / 1e3
        totals[2] += ms
        if shipped.lookup(line.op, line.shape).match not in MISSES:
            totals[0] += ms
        if pulled.lookup(line.op, line.shape).match not in MISSES:
            totals[1] += ms
        else:
            missed[line.op] += round(ms * 1e3)
    print(f"Still missed, in µs: {dict(missed.most_common())}")
    return totals[0], totals[1], totals[2]


def _print_speeds(requests: Sequence[Request], before: Sequence[float], after: Sequence[float]) -> None:
    rows = []
    for batch in (*sorted({request.batch for request in requests}), None):
        places = [place for place, request in enumerate(requests) if batch in (None, request.batch)]
        was, now = (sum(times[place] for place in places) for times in (before, after))
        name = f"batch {batch}" if batch else "all"
        rows.append([name, len(places), f"{was:.1f}", f"{now:.1f}", f"{was / now:.3f}x"])
    print_table(["requests", "count", "before, ms", "after, ms", "speed"], rows, 1)


def record(folder: Path) -> None:
    """The first step of `loop`, which a kept folder spares it."""
    model = _model([])
    with _recording(folder / "loop-calls"):
        for request in _requests(0, RECORDED):
            _answer_ms(model, request)


def loop(folder: Path) -> None:
    """Qwen3-1.7B with random weights and graphs: record 48 requests, tune a minute, push, pull, and serve 16 others."""
    calls, tuned, store, pulled = (folder / f"loop-{name}" for name in ("calls", "tuned.db", "store", "pulled.db"))
    if not calls.exists():
        record(folder)
    command = [sys.executable, "-m", "tunedb"]
    with subprocess.Popen([*command, "tune", "--workload", calls, "--budget", str(BUDGET_S), "--db", tuned]) as tuning:
        import_module("transformers.models.qwen3.modeling_qwen3")  # meanwhile
    assert tuning.returncode == 0
    subprocess.run([*command, "push", store, "--db", tuned], check=True)
    subprocess.run([*command, "pull", store, "--db", pulled], check=True)

    requests, dbs = _requests(1, TIMED), {"before": [], "after": [pulled]}
    tunedb.configure(db=pulled)
    tunedb.warmup(calls)  # on all cores, where the model would compile one by one
    models = {name: _model(db) for name, db in dbs.items()}
    rounds = defaultdict(list)
    for name in ("before", "after", "after", "before"):
        rounds[name].append(_serve_ms(models[name], dbs[name], requests, folder / f"loop-{name}"))
        print(f"{name}: {sum(rounds[name][-1]):.1f} ms", flush=True)
    before, after = ([*map(min, *rounds[name])] for name in dbs)
    _print_speeds(requests, before, after)
    was, now, total = _device_ms(folder / "loop-after", [pulled])
    print(f"Of the ops' {total:,.0f} ms on the GPU, on tuned rows: {was / total:.1%} before, {now / total:.1%} after")
