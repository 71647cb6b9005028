"""What sampling adds to a token of `generate()`, and `top_k_top_p` alone against a sort and against vLLM."""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tunedb
from tunedb_kernels import accelerate
from tunedb_kernels.rows.top_k_top_p import mask_by_sorting, op

from .model import build
from .results import print_table
from .timers import Replay, interleaved

MODEL, VOCABULARY, BATCH, PROMPT, TOKENS = "Llama-3.2-1B", 128256, 32, 512, 64
SEARCHES: dict[str, dict[str, Any]] = {
    "top-p 0.9": {"top_k": 0, "top_p": 0.9},
    "temperature 0.7, top-k 50, top-p 0.9": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
}
FILTERS = {"top-p 0.9": (None, 0.9), "top-k 50": (50, None), "both": (50, 0.9)}


class _Clock(list[float]):
    """A streamer that notes when each token arrives."""

    def put(self, tokens: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def token_ms(model: Any, ids: Tensor, **options: Any) -> float:
    clock = _Clock()
    model.generate(ids, max_new_tokens=TOKENS + 4, streamer=clock, **options)
    return (clock[-1] - clock[-1 - TOKENS]) * 1e3 / TOKENS


def print_added(model: Any) -> None:
    token = partial(token_ms, model, torch.randint(1000, 100_000, (BATCH, PROMPT), device="cuda"))
    timers = {name: partial(token, do_sample=True, **options) for name, options in SEARCHES.items()}
    ms = interleaved({"greedy": partial(token, do_sample=False), **timers}, rounds=5)
    greedy = ms.pop("greedy")
    rows = [[name, f"{greedy:.3f}", f"{each:.3f}", f"{each - greedy:.3f}"] for name, each in ms.items()]
    print_table(["sampling", "greedy, ms", "sampled, ms", "added, ms"], rows, 1)


def added(folder: Path) -> None:
    """A token of Llama-3.2-1B with `graphs=True`, at batch 32 after prompts of 512, with sampling and with greedy
    search in turn. It is the time between 64 tokens as a streamer gets them. The weights are random, so top-p keeps
    most of the vocabulary, and takes longer than on a trained model.
    """
    tunedb.configure(db=[])
    model = build(MODEL)
    accelerate(model, graphs=True, max_batch=BATCH, max_context=2 * PROMPT)
    print_added(model)


def logits_of(kind: str, batch: int) -> Tensor:
    """Rounded to bfloat16, as an LM head's are, so that many tie."""
    if kind == "equal":
        return torch.zeros(batch, VOCABULARY, device="cuda")
    noise = torch.randn(batch, VOCABULARY, device="cuda")
    if kind == "peaked":
        noise = 0.3 * noise - 1.5 * (1 + torch.randperm(VOCABULARY, device="cuda")).log()
    return noise.bfloat16().float()


def masking_us(
    ways: dict[str, Callable[..., object]], logits: Tensor, k: int | None, p: float | None
) -> dict[str, float]:
    """Each way masks a fresh copy, and the copy's time is taken off."""
    copy = torch.empty_like(logits)
    ks = None if k is None else torch.full((len(logits),), k, dtype=torch.int32, device="cuda")
    ps = None if p is None else torch.full((len(logits),), p, device="cuda")

    def on_a_copy(way: Callable[..., object]) -> None:
        way(copy.copy_(logits), ks, ps)

    replays = {name: Replay(on_a_copy, [(way,)]) for name, way in {"copy": lambda *_: None, **ways}.items()}
    us = interleaved({name: replay.time_us for name, replay in replays.items()}, rounds=3)
    return {name: us[name] - us["copy"] for name in ways}


def masking(folder: Path) -> None:
    """`top_k_top_p` on 128,256 logits a row in float32, replayed from CUDA graphs, against PyTorch's sort and vLLM's
    `apply_top_k_top_p`. Flat rows are normal, and peaked ones follow Zipf's law. In equal ones every token ties,
    which is our worst case.
    """
    tunedb.configure(db=[])
    vllm = import_module("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p
    ways = {"ours": op, "sort": mask_by_sorting, "vLLM": vllm}
    for batch in (32, 1, 256):
        rows = []
        for kind in ("flat", "peaked", "equal"):
            logits = logits_of(kind, batch)
            for name, (k, p) in FILTERS.items():
                us = masking_us(ways, logits, k, p)
                speeds = (f"{us[way] / us['ours']:.2f}x" for way in ("sort", "vLLM"))
                rows.append([kind, name, str(batch), f"{us['ours']:.1f}", *speeds])
        print_table(["rows", "filters", "batch", "ours, µs", "over a sort", "over vLLM"], rows, 3)
