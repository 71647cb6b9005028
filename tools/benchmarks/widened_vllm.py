"""A whole vLLM on its Triton attention at long context, after `tunedb tune --widen`, against the same unpatched."""

import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tunedb
from tunedb.core.locks import exclusively

from . import vllm_engine
from .processes import json_from
from .results import print_table
from .vllm_models import MODELS

MODEL, CONTEXT = "Llama-3.2-1B", 16_000
BATCHES = 1, 4
FEW, MANY = 8, 136  # tokens of an answer
CACHE_BYTES = 9 << 28  # a little more than the largest batch needs


def widened_vllm(folder: Path) -> None:
    """Milliseconds a token. It is tuned with graphs off, and served with them. LLM_OPTIONS is JSON for `LLM`."""
    if not find_spec("vllm"):
        raise ModuleNotFoundError("vllm is not installed")
    if tunedb.tune(command=command(folder, "tuning"), widen=True, db=folder / "widened-vllm.db").status:
        raise SystemExit("vLLM failed while it was tuned")
    compare(folder)


def command(folder: Path, side: str) -> list[str]:
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(MODELS[MODEL].config))
    return [sys.executable, "-m", "tools.benchmarks.widened_vllm", str(folder), side]


def compare(folder: Path) -> None:
    with ThreadPoolExecutor() as threads:
        theirs, ours = threads.map(json_from, [command(folder, side) for side in ("stock", "served")])
    rows = [[n, f"{ms:.3f}", f"{ours['ms'][n]:.3f}", f"{ms / ours['ms'][n]:.3f}x"] for n, ms in theirs["ms"].items()]
    print_table(["batch", "stock ms", "served ms", "gain"], rows, 1)
    print("Signatures served:", ours["stats"])


def main(folder: Path, side: str) -> dict[str, Any]:
    """vLLM is imported first, as it is where a plug-in patches Triton."""
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(folder / f"cache-{side}")}
    __import__("vllm.v1.attention.backends.triton_attn")
    if side == "served":
        tunedb.configure(db=folder / "widened-vllm.db")
        tunedb.patch_triton()
    options = {"attention_backend": "TRITON_ATTN", "kv_cache_memory_bytes": CACHE_BYTES, "gpu_memory_utilization": 0.02}
    if side == "tuning":
        options["enforce_eager"] = True
    else:
        options["compilation_config"] = {"cudagraph_capture_sizes": [*BATCHES]}
        options |= json.loads(os.environ.get("LLM_OPTIONS", "{}"))
    answer, rng = vllm_engine.answer_of(vllm_engine.start(str(folder / "model"), options)), random.Random(0)
    prompts, times = [rng.choices(range(1000, 100_000), k=CONTEXT) for _ in range(max(BATCHES))], {}
    with exclusively(folder / "gpu"):
        answer(prompts, [1] * len(prompts))  # from now on they are in the cache
        for batch in BATCHES:
            if side == "tuning":
                answer(prompts[:batch], [2 * FEW] * batch)
                continue
            few, many = (min(answer(prompts[:batch], [count] * batch) for _ in range(3)) for count in (FEW, MANY))
            times[batch] = (many - few) / (MANY - FEW)
    stats = {op: {match: count for match, count in counts.items() if count} for op, counts in tunedb.stats().items()}
    return {"ms": times, "stats": stats}


if __name__ == "__main__":
    print(f"\n{json.dumps(main(Path(sys.argv[1]), sys.argv[2]))}", flush=True)
    os._exit(0)  # before vLLM prints that it shuts down
