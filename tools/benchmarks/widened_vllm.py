"""A whole vLLM on its Triton attention at long context, after `tunedb tune --widen`, against the same unpatched."""

import json
import os
import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import tunedb

from . import vllm_engine
from .results import print_table
from .vllm_models import MODELS
from .widened_turns import SIDES, Side, alternate, wait_for_a_turn, warmed

MODEL, CONTEXT = "Llama-3.2-1B", 16_000
BATCHES = 1, 4
FEW, MANY = 8, 136  # tokens of an answer
TURNS = 3  # of each engine
CACHE_BYTES = 9 << 28  # a little more than the largest batch needs


def widened_vllm(folder: Path) -> None:
    """Milliseconds a token of Llama-3.2-1B, with dummy weights and 16,000 tokens of context, on Triton's attention.

    It is tuned with graphs off, and served with them. A served and an unpatched engine take three turns each. A token
    is the difference between the quickest answers of 136 and of 8 tokens. LLM_OPTIONS is JSON for `LLM`.
    """
    if not find_spec("vllm"):
        raise ModuleNotFoundError("vllm is not installed")
    if tunedb.tune(command=command(folder, "tuning"), widen=True, db=folder / "widened-vllm.db").status:
        raise SystemExit("vLLM failed while it was tuned")
    compare([warmed(command(folder, side)) for side in SIDES])


def command(folder: Path, side: str) -> list[str]:
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(MODELS[MODEL].config))
    return [sys.executable, "-m", "tools.benchmarks.widened_vllm", str(folder), side]


def compare(sides: Sequence[Side]) -> None:
    alternate(sides, TURNS)
    theirs, ours = (side.finish() for side in sides)
    rows = [[n, f"{ms:.3f}", f"{ours[n]:.3f}", f"{ms / ours[n]:.3f}x"] for n, ms in theirs.items()]
    print_table(["batch", "stock ms", "served ms", "gain"], rows, 1)


def main(folder: Path, side: str) -> dict[int, float]:
    """vLLM is imported first, as it is where a plug-in patches Triton."""
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(folder / f"cache-{side}")}
    __import__("vllm.v1.attention.backends.triton_attn")
    if side == "served":
        tunedb.configure(db=folder / "widened-vllm.db")
        tunedb.patch_triton()
    options: dict[str, Any] = {
        "attention_backend": "TRITON_ATTN",
        "kv_cache_memory_bytes": CACHE_BYTES,
        "gpu_memory_utilization": 0.02,
    }
    if side == "tuning":
        options["enforce_eager"] = True
    else:
        options["compilation_config"] = {"cudagraph_capture_sizes": [*BATCHES]}
        options |= json.loads(os.environ.get("LLM_OPTIONS", "{}"))
    answer, rng = vllm_engine.answer_of(vllm_engine.start(str(folder / "model"), options)), random.Random(0)
    prompts = [rng.choices(range(1000, 100_000), k=CONTEXT) for _ in range(max(BATCHES))]
    answer(prompts, [1] * len(prompts))  # from now on they are in the cache
    for batch in BATCHES:
        answer(prompts[:batch], [2 * FEW] * batch)
    if side == "tuning":
        return {}
    times = defaultdict(list)
    for _ in range(TURNS):
        wait_for_a_turn()
        for batch, count in product(BATCHES, (FEW, MANY)):
            times[batch, count].append(answer(prompts[:batch], [count] * batch))
    wait_for_a_turn()
    return {batch: (min(times[batch, MANY]) - min(times[batch, FEW])) / (MANY - FEW) for batch in BATCHES}


if __name__ == "__main__":
    print(f"\n{json.dumps(main(Path(sys.argv[1]), sys.argv[2]))}", flush=True)
    os._exit(0)  # before vLLM prints that it shuts down
