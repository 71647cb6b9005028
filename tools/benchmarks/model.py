"""A decoding step of a whole `transformers` model with random weights, served from the shipped databases."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import tunedb
from tunedb_kernels import accelerate

from ..models import CONFIGS
from .attention import PEAK
from .results import print_table
from .timers import interleaved

REPLAYS = 4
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


@torch.no_grad()
def _step_row(model: Any, quantize: str | None) -> list[str]:
    accelerate(model, quantize, warmup=False, graphs=True)
    config, weights = model.config, [*model.model.layers.state_dict().values(), model.lm_head.weight]
    cache = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 1000 * 2
    limit = (sum(tensor.nbytes for tensor in weights) + cache) / PEAK / 1e3
    ms = interleaved({"": stepping(model, 1024)}, rounds=9)[""]
    return [quantize or "bf16", f"{ms:.3f}", f"{limit / ms:.1%}"]


def step(folder: Path) -> None:
    """A step at batch 1 and 1k keys against the memory's speed, with `graphs=True`."""
    tunedb.configure(db=[])
    rows = []
    for name, schemes in (("Llama-3.2-1B", [None]), ("Llama-3-8B", [None, "int4"])):
        model = build(name)
        rows += [[name, *_step_row(model, quantize)] for quantize in schemes]
    print_table(["model", "weights", "step, ms", "of 3.0 TB/s"], rows, 2)
