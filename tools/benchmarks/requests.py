"""Whether a request ever waits for the compiler. Each side runs in a process of its own, with an empty cache."""

import json
import random
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import torch

import tunedb
from tunedb_kernels import accelerate

from .results import print_table
from .tuning import timed_process

QWEN3 = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
REQUESTS, LONGEST, NEW_TOKENS = 40, 2000, 4


def requests(folder: Path) -> None:
    """Qwen3-0.6B with random weights answers 40 prompts of random lengths, with 4 tokens each."""
    rows = []
    for side in ("stock", "accelerated"):
        ready_s, times, compiles = timed_process(__name__, folder / f"cache-{side}", side)[1]
        first, *later = (1e3 * seconds for seconds in times)
        rows.append([side, f"{ready_s:.1f}", *(f"{ms:.0f}" for ms in (first, max(later), median(later))), compiles])
    print_table(["model", "warm-up, s", "first request, ms", "slowest other", "median", "compiles"], rows, 1)


def _serve(side: str) -> tuple[float, list[float], int]:
    transformers, rng = import_module("transformers"), random.Random(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model("qwen3", **QWEN3, eos_token_id=None)
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    start, times = time.perf_counter(), []
    if side == "accelerated":
        accelerate(model)
    ready_s = time.perf_counter() - start
    for _ in range(REQUESTS):
        prompt = torch.randint(config.vocab_size, (1, rng.randint(2, LONGEST)), device="cuda")
        start = time.perf_counter()
        model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False).cpu()
        times.append(time.perf_counter() - start)
    return ready_s, times, sum(counts["compiles"] for counts in tunedb.stats().values())


if __name__ == "__main__":
    print(json.dumps(_serve(sys.argv[1])))
