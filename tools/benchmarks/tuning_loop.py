"""What the loop from a recorded workload to pulled rows gains. Each server is a process with a model of its own."""

import gc
import random
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tunedb
from tunedb.lookup.offers import MISSES
from tunedb.runtime.op import load
from tunedb.workloads import workload
from tunedb_kernels import accelerate

from .attention import PEAK
from .monitoring import recording
from .results import print_table
from .timers import Replay, arguments, interleaved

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
BUDGET_S = 60
RECORDED, TIMED, ROUNDS = 48, 16, 2  # requests; and how often each server is given each timed one
MAX_BATCH, MAX_CONTEXT = 8, 2048
PROMPT, FEW, MANY = 512, 16, 144  # a token's time is the difference between so few and so many new ones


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


# These run in a server's process.


@cache
def _model() -> Any:
    transformers = import_module("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**QWEN3, max_position_embeddings=32768, eos_token_id=None)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _limit_ms() -> float:
    """The time in which the memory delivers a token's weights and cache."""
    config, keys = _model().config, PROMPT + (FEW + MANY) / 2
    weights = [*_model().model.layers.state_dict().values(), _model().lm_head.weight]
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * keys * 2
    return float((sum(tensor.nbytes for tensor in weights) + cached) / PEAK / 1e3)


def _start(db: Sequence[Path], calls: Path | None = None) -> None:
    tunedb.configure(db=db)
    if calls:
        tunedb.warmup(calls)  # on all cores, where the model would compile one by one
    report = accelerate(_model(), warmup=False, graphs=True, max_batch=MAX_BATCH, max_context=MAX_CONTEXT)
    assert report.graph_bytes, report


def _answer_ms(request: Request) -> float:
    ids = torch.randint(1000, (request.batch, request.length), generator=torch.Generator().manual_seed(0))
    ids, start = ids.to(_model().device), time.perf_counter()
    _model().generate(ids, max_new_tokens=request.new_tokens, do_sample=False, pad_token_id=-1).tolist()
    return (time.perf_counter() - start) * 1e3


def _record(requests: Sequence[Request], folder: Path) -> None:
    with recording(folder):
        for request in requests:
            _answer_ms(request)


def _settle(requests: Sequence[Request]) -> None:
    """Afterwards none of these prompts is new, and as in `timeit` no garbage is collected."""
    for request in requests:
        _answer_ms(request._replace(new_tokens=2))
    gc.disable()


def _token_ms() -> float:
    return (_answer_ms(Request(1, PROMPT, MANY)) - _answer_ms(Request(1, PROMPT, FEW))) / (MANY - FEW)


def _tuned_shares(calls: Path, pulled: Path) -> list[float]:
    """Of the device time of these calls, with each problem timed alone: without the pulled rows, and with them."""
    lines = workload.read(calls)
    times = [line.count * Replay(load(line.op), arguments(line.op, line.shape, most=8)).time_us() for line in lines]
    shares = []
    for db in ([], [pulled]):
        tunedb.configure(db=db)
        database = tunedb.Database()
        matches = [database.lookup(line.op, line.shape).match for line in lines]
        shares.append(sum(us for us, match in zip(times, matches, strict=True) if match not in MISSES) / sum(times))
    return shares


# These run in the benchmark's.


def _tunedb(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "tunedb", *map(str, words)], check=True)


def _print_speeds(servers: Mapping[str, Executor], requests: Sequence[Request]) -> None:
    times: dict[tuple[str, Request], list[float]] = {(name, request): [] for name in servers for request in requests}
    names = [*servers]
    for request in [*requests] * ROUNDS:
        for name in names:
            times[name, request].append(servers[name].submit(_answer_ms, request).result())
        names.append(names.pop(0))
    rows = []
    for batch in (*sorted({request.batch for request in requests}), None):
        chosen = [request for request in requests if batch in (None, request.batch)]
        ms = {name: sum(min(times[name, request]) for request in chosen) for name in servers}
        speeds = [f"{ms['before'] / ms[name]:.3f}x" for name in ("after", "twin")]
        label = f"batch {batch}" if batch else "all"
        rows.append([label, len(chosen), f"{ms['before']:.1f}", f"{ms['after']:.1f}", *speeds])
    print_table(["requests", "count", "before, ms", "after, ms", "speed", "the untuned twin's speed"], rows, 1)


def _print_tokens(servers: Mapping[str, Executor]) -> None:
    def token_ms(server: Executor) -> float:
        return server.submit(_token_ms).result()

    limit_ms = servers["before"].submit(_limit_ms).result()
    times = interleaved({name: partial(token_ms, servers[name]) for name in ("before", "after")}, rounds=3)
    rows = [[name, f"{ms:.3f}", f"{limit_ms / ms:.1%}"] for name, ms in times.items()]
    print_table(["a token at batch 1", "ms", "of 3.0 TB/s"], rows, 1)


def loop(folder: Path) -> None:
    """Qwen3-1.7B with random weights and graphs: record 48 requests, tune a minute, push, pull, and serve 16 others.

    Three servers take each of those in turn, twice, and the quicker time counts. One has the pulled rows. Two have only
    the shipped ones, so their ratio is the noise. A token's time is from `generate()`, after a prompt of 512.
    """
    calls, timed, store = (folder / f"loop-{name}" for name in ("calls", "timed", "store"))
    tuned, pulled = folder / "loop-tuned.db", folder / "loop-pulled.db"
    requests = _requests(1, TIMED)
    prompts = [*requests, Request(1, PROMPT, FEW)]
    import_module("transformers")
    with ExitStack() as stack:
        before, twin, after = (stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in range(3))
        steps: list[Future[Any]] = [after.submit(_limit_ms)]  # which builds its model
        steps += before.submit(_start, []), twin.submit(_start, [])
        steps += before.submit(_record, _requests(0, RECORDED), calls), twin.submit(_record, requests, timed)
        steps += before.submit(_settle, prompts), twin.submit(_settle, prompts)
        for step in steps:
            step.result()

        _tunedb("tune", "--workload", calls, "--budget", BUDGET_S, "--db", tuned)
        _tunedb("push", store, "--db", tuned)
        _tunedb("pull", store, "--db", pulled)
        after.submit(_start, [pulled], calls).result()
        after.submit(_settle, prompts).result()

        servers = {"before": before, "twin": twin, "after": after}
        _print_speeds(servers, requests)
        _print_tokens(servers)
        was, now = after.submit(_tuned_shares, timed, pulled).result()
    rows = [["before", f"{was:.1%}"], ["after", f"{now:.1%}"]]
    print_table(["when", "of the ops' device time on tuned rows"], rows, 1)
