"""Whole `transformers` models with random weights, before and after `accelerate`, from the shipped databases."""

import os
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import tunedb
from tunedb_kernels import accelerate

from .models import CONFIGS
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


def graphed(step: Callable[[], object], reset: Callable[[], object]) -> Timer:
    reset()
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def milliseconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        reset()
        graph.replay()
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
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
        with patch.dict(os.environ, TUNEDB_DISABLE="1"):
            tunedb.configure()
            capture("defaults", which)
        tunedb.configure()
        capture("tuned", which)

    stock_ms = generating_ms(model)
    capture("stock", cases | narrow)
    model.config._attn_implementation = "unmasked"
    capture("unmasked", cases | narrow)
    accelerate(model)
    capture_ours(cases)
    tuned_ms, weights = generating_ms(model), [*model.parameters()]  # the graphs still read them
    accelerate(model, "int4")
    capture_ours(narrow)
    rows = []
    for case, ways in timers.items():
        *others, tuned = interleaved(ways, rounds=3).values()
        rows.append([name, case, f"{tuned:.2f}", *(f"{other / tuned:.2f}x" for other in others)])
    del weights
    return [*rows, [name, "eager generate, a token", f"{tuned_ms:.2f}", f"{stock_ms / tuned_ms:.2f}x", "", ""]]


def model(folder: Path) -> None:
    """Under CUDA graphs, against the stock model, the same with unmasked attention, and our ops on their defaults."""
    tunedb.configure(db=[])
    rows = [row for name in MODELS for row in _rows(name)]
    print_table(["model", "case", "ms", "against stock", "unmasked", "our defaults"], rows, 2)


@torch.no_grad()
def _compiled_row(name: str) -> list[str]:
    model = build(name)
    capture, compiled_model = decoding(model, 1, 16384), torch.compile(model.forward, fullgraph=True, dynamic=False)
    model.config._attn_implementation = "unmasked"
    timers = {"theirs": capture(compiled_model)}
    accelerate(model)
    timers |= {"ours": capture(), "both": capture(compiled_model)}
    theirs, *ours = interleaved(timers, rounds=5).values()
    return [name, f"{theirs:.2f}", *(f"{theirs / time:.2f}x" for time in ours)]


def compiled(folder: Path) -> None:
    """Decoding at batch 1 and 16k, against the whole unmasked model under `torch.compile`; all in CUDA graphs."""
    tunedb.configure(db=[])
    rows = [*map(_compiled_row, MODELS)]
    print_table(["model", "torch.compile, ms", "accelerate", "accelerate and torch.compile"], rows, 1)
