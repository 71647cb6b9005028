"""Whole `transformers` models with random weights, before and after `accelerate`, from the shipped databases."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import tunedb
from tunedb_kernels import accelerate

from ..models import CONFIGS
from .attention import PEAK
from .results import print_table
from .timers import interleaved

MODELS = ("Llama-3-8B", "Qwen2.5-1.5B")
REPLAYS = 4
Timer = Callable[[], float]


def build(name: str) -> Any:
    transformers = import_module("transformers")
    # Given a mask, `transformers` copies the cache for each query head. Without one it is as fast as PyTorch can be,
    # and right only for a cache that is full.
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**CONFIGS[name], max_position_embeddings=32768, eos_token_id=None)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@contextmanager
def on_defaults() -> Iterator[None]:
    with patch.dict(os.environ, TUNEDB_DISABLE="1"):
        tunedb.configure()
        yield
    tunedb.configure()


def graphed(step: Callable[[], object], reset: Callable[[], object]) -> Timer:
    reset()
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return timer(graph.replay, reset)


def timer(replay: Callable[[], object], reset: Callable[[], object] = int) -> Timer:
    def milliseconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        reset()
        replay()
        start.record()
        for _ in range(REPLAYS):
            replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) / REPLAYS)

    return milliseconds


def decoding(model: Any, batch: int, context: int) -> Callable[..., Timer]:
    """Gives a function that captures a step of the model as it then is. All share one cache, which is nearly full."""
    cache = import_module("transformers").StaticCache(model.config, max_cache_len=context)
    ids = torch.ones((batch, 1), dtype=torch.int64, device="cuda")
    named = {"input_ids": ids, "position_ids": ids * (context - 1), "past_key_values": cache}
    model(**named)
    for layer in cache.layers:
        layer.keys.normal_()
        layer.values.normal_()

    def reset() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(context - 2 * REPLAYS)

    return lambda forward=model: graphed(partial(forward, **named), reset)


def stepping(model: Any, context: int) -> Timer:
    """The step that `generate()` replays, at batch 1, after `graphs=True`. It has room to be timed ten times."""
    caches, graphs = import_module("tunedb_kernels.models.generation.cache"), model.tunedb_captured
    ids = torch.randint(1000, (1, context - 64), device="cuda")
    request = caches.Request(ids.shape[1], ids.new_zeros((1, 1)), None)
    cache = import_module("transformers").DynamicCache(config=model.config)
    model(ids, past_key_values=cache, logits_to_keep=1)
    request.parked = caches.emptied(cache, graphs.forms)
    step = partial(graphs.step, request, ids[:, 0])
    step()
    return timer(step)


def prefilling(model: Any, tokens: int) -> Callable[[], Timer]:
    step = partial(model, torch.randint(1000, (1, tokens), device="cuda"), logits_to_keep=1)
    return partial(graphed, step, partial(time.sleep, 0.2))  # a rest, to stay under the power cap


def generating_ms(model: Any) -> float:
    """For each token, at best, of 32 after a prompt of 128."""

    def once() -> float:
        start = time.perf_counter()
        model.generate(torch.ones((1, 128), dtype=torch.int64, device="cuda"), max_new_tokens=32, do_sample=False).cpu()
        return (time.perf_counter() - start) * 1e3 / 32

    return min(once() for _ in range(3))


@torch.no_grad()
def _rows(name: str) -> list[list[str]]:
    model = build(name)
    cases = {"decode, batch 1, 16k": decoding(model, 1, 16384), "prefill of 4096": prefilling(model, 4096)}
    narrow = {f"int4 decode, batch {batch}, 1k": decoding(model, batch, 1024) for batch in (1, 16)}
    timers: dict[str, dict[str, Timer]] = {case: {} for case in cases | narrow}

    def capture(way: str, which: dict[str, Callable[[], Timer]]) -> None:
        for case, make in which.items():
            timers[case][way] = make()

    def capture_ours(which: dict[str, Callable[[], Timer]]) -> None:
        with on_defaults():
            capture("defaults", which)
        capture("tuned", which)

    stock_ms = generating_ms(model)
    capture("stock", cases | narrow)
    model.config._attn_implementation = "unmasked"
    capture("unmasked", cases | narrow)
    model.set_attn_implementation("sdpa")
    weights = [weight.data for weight in model.parameters()]  # the graphs still read them
    accelerate(model, warmup=False)
    capture_ours(cases)
    with on_defaults():
        defaults_ms = generating_ms(model)
    tuned_ms = generating_ms(model)
    weights += [weight.data for weight in model.parameters()]
    accelerate(model, "int4", warmup=False)
    capture_ours(narrow)
    rows = []
    for case, ways in timers.items():
        *others, tuned = interleaved(ways, rounds=3).values()
        rows.append([name, case, f"{tuned:.2f}", *(f"{other / tuned:.2f}x" for other in others)])
    del weights
    eager = [f"{tuned_ms:.2f}", f"{stock_ms / tuned_ms:.2f}x", "", f"{defaults_ms / tuned_ms:.2f}x"]
    return [*rows, [name, "eager generate, a token", *eager]]


def model(folder: Path) -> None:
    """Under CUDA graphs, against the stock model, the same with unmasked attention, and our ops on their defaults."""
    tunedb.configure(db=[])
    rows = [row for name in MODELS for row in _rows(name)]
    print_table(["model", "case", "ms", "against stock", "unmasked", "our defaults"], rows, 2)
    print("Signatures that were interpolated:", sum(counts["nearest"] for counts in tunedb.stats().values()))


def _token_ms(model: Any, tokens: int = 256) -> float:
    """All that the further tokens add to a call."""

    def once(count: int) -> float:
        start = time.perf_counter()
        model.generate(torch.ones((1, 900), dtype=torch.int64, device="cuda"), max_new_tokens=count).cpu()
        return (time.perf_counter() - start) * 1e3

    whole, first = (min(once(count) for _ in range(3)) for count in (1 + tokens, 1))
    return (whole - first) / tokens


@torch.no_grad()
def _step_row(model: Any, quantize: str | None) -> list[str]:
    accelerate(model, quantize, warmup=False, graphs=True)
    config, weights = model.config, [*model.model.layers.state_dict().values(), model.lm_head.weight]
    cache = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 1000 * 2
    limit = (sum(tensor.nbytes for tensor in weights) + cache) / PEAK / 1e3
    ms, token = interleaved({"": stepping(model, 1024)}, rounds=9)[""], _token_ms(model)
    return [quantize or "bf16", f"{ms:.3f}", f"{limit / ms:.1%}", f"{token:.3f}", f"{token / ms:.3f}"]


def step(folder: Path) -> None:
    """A step at batch 1 and 1k keys against the memory's speed, and a token of `generate()` with `graphs=True`."""
    tunedb.configure(db=[])
    rows = []
    for name, schemes in (("Llama-3.2-1B", [None]), ("Llama-3-8B", [None, "int4"])):
        model = build(name)
        rows += [[name, *_step_row(model, quantize)] for quantize in schemes]
    print_table(["model", "weights", "step, ms", "of 3.0 TB/s", "token, ms", "over the step"], rows, 2)


def compiled_forward(model: Any) -> Any:
    """With coordinate descent, Inductor tunes its own kernels, and writes the products of one row itself."""
    return torch.compile(model.forward, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})


@torch.no_grad()
def _compiled_rows(name: str) -> list[list[str]]:
    torch.compiler.reset()
    model = build(name)
    capture = decoding(model, 1, 16384)
    model.config._attn_implementation = "unmasked"
    timers = {"descent": capture(compiled_forward(model))}
    model.set_attn_implementation("sdpa")
    weights = [weight.data for weight in model.parameters()]  # the graph still reads them
    accelerate(model, warmup=False, graphs=True)
    timers |= {"accelerate, on a static cache": capture(), "the step of graphs=True": stepping(model, 16384)}
    times = interleaved(timers, rounds=5)
    theirs = times.pop("descent")
    del weights
    return [[name, way, f"{ms:.2f}", f"{theirs / ms:.3f}x"] for way, ms in times.items()]


def compiled(folder: Path) -> None:
    """Decoding at batch 1 and 16k, against the whole unmasked model under `torch.compile`; all in CUDA graphs."""
    tunedb.configure(db=[])
    columns = ["model", "way", "ms", "against torch.compile with coordinate descent"]
    print_table(columns, _compiled_rows(MODELS[0]), 2)
