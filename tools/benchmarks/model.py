"""A decoding step of a whole `transformers` model with random weights, served from the shipped databases."""

import time
from collections.abc import Callable
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import torch

import tunedb
from tunedb_kernels import accelerate

from ..models import CONFIGS
from .attention import PEAK
from .results import print_table

REPLAYS = 4
BATCHES, PROMPT = (1, 8, 32), 512
FEW, MANY = 16, 144  # new tokens
Timer = Callable[[], float]


def build(name: str) -> Any:
    transformers = import_module("transformers")
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**CONFIGS[name], max_position_embeddings=32768, eos_token_id=None)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def timer(replay: Callable[[], object]) -> Timer:
    def milliseconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()
        start.record()
        for _ in range(REPLAYS):
            replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) / REPLAYS)

    return milliseconds


def token_ms(model: Any, batch: int) -> float:
    """By the wall clock. The prompt's time cancels."""
    ids = torch.randint(1000, (batch, PROMPT), device="cuda")

    def seconds(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False).cpu()
        return time.perf_counter() - start

    few, many = (min(seconds(count) for _ in range(3)) for count in (FEW, MANY))
    return (many - few) / (MANY - FEW) * 1e3


def limit_ms(model: Any, batch: int) -> float:
    config, weights = model.config, [*model.model.layers.state_dict().values(), model.lm_head.weight]
    keys = batch * (PROMPT + (FEW + MANY) // 2)
    cache = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * keys * 2
    return float((sum(tensor.nbytes for tensor in weights) + cache) / PEAK / 1e3)


def prepared(name: str, quantize: str | None) -> Any:
    model = build(name)
    accelerate(model, quantize, warmup=False, graphs=True, max_batch=max(BATCHES), max_context=1024)
    return model


def print_steps(name: str, quantize: str | None, model: Any) -> None:
    rows = []
    for batch in BATCHES:
        ms = token_ms(model, batch)
        rows.append([name, quantize or "bf16", batch, f"{ms:.3f}", f"{limit_ms(model, batch) / ms:.1%}"])
    print_table(["model", "weights", "batch", "a token, ms", "share of the limit"], rows, 3)


def step(folder: Path) -> None:
    """A token of `generate()` with `graphs=True` and greedy search: 144 tokens' time less 16 tokens', after 512.

    The limit is the time that the memory takes for the weights and the cache, at 3.0 TB/s.
    """
    tunedb.configure(db=[])
    for name, quantize in product(("Llama-3.2-1B", "Llama-3-8B"), (None, "int4")):
        print_steps(name, quantize, prepared(name, quantize))
