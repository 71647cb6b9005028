"""`generate()` with `graphs=True` as a small service uses it: short requests, and many threads."""

import json
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen
from typing import Any

import torch

import tunedb
from tunedb_kernels import accelerate

from .model import build
from .results import print_table

MODEL = "Llama-3.2-1B"
READY = "ready"
BATCHES = 1, 8, 32
THREADS, REQUESTS, DISTINCT = 48, 1000, 100
VLLM = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}

Answer = Callable[[list[list[int]], int], object]  # takes prompts, and a count of new tokens


def latencies(answer: Answer) -> dict[str, float]:
    """In ms. No two prompts are alike, so that no cache of prefixes helps."""
    rng = random.Random(0)

    def ms(batch: int, length: int, tokens: int, rounds: int) -> float:
        times = []
        for _ in range(1 + rounds):
            prompts = [rng.choices(range(1000, 100_000), k=length) for _ in range(batch)]
            start = time.perf_counter()
            answer(prompts, tokens)
            times.append((time.perf_counter() - start) * 1e3)
        return median(times[1:])

    found = {f"{length} tokens in, 8 out": ms(1, length, 8, 15) for length in (128, 37, 1500)}
    found["4 prompts of 128, 8 out"] = ms(4, 128, 8, 15)
    for batch in BATCHES:
        found[f"a token, batch {batch}"] = (ms(batch, 512, 144, 5) - ms(batch, 512, 16, 5)) / 128
    return found


def answer_of(model: Any) -> Answer:
    def answer(prompts: list[list[int]], tokens: int) -> object:
        return model.generate(torch.tensor(prompts, device="cuda"), max_new_tokens=tokens, do_sample=False).tolist()

    return answer


def _vllm(folder: str) -> Answer:
    vllm = import_module("vllm")
    engine = vllm.LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        max_model_len=2048,
        kv_cache_memory_bytes=2 << 30,
        gpu_memory_utilization=0.2,
        compilation_config={"cudagraph_capture_sizes": [1, 4, 8, 32, 64, 128, 512]},
    )

    def answer(prompts: list[list[int]], tokens: int) -> object:
        options = vllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
        return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], options, use_tqdm=False)

    return answer


def short_request(folder: Path) -> None:
    """Llama-3.2-1B with random weights and greedy search, in turn with stock vLLM in a process of its own."""
    import_module("vllm")
    tunedb.configure(db=[])
    model = build(MODEL)
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(folder / MODEL)
    command = [sys.executable, "-m", __name__, str(folder / MODEL)]
    with Popen(command, env=os.environ | VLLM, stdin=PIPE, stdout=PIPE, text=True) as engine:
        print(f"The graphs hold {accelerate(model, graphs=True).graph_bytes >> 20} MiB")
        assert engine.stdout and READY in map(str.strip, engine.stdout), "vLLM did not start"
        ours = latencies(answer_of(model))
        theirs = json.loads(next(line for line in engine.communicate("go\n")[0].splitlines() if line.startswith("{")))
    rows = [[case, f"{ms:.3f}", f"{theirs[case]:.3f}", f"{theirs[case] / ms:.2f}x"] for case, ms in ours.items()]
    print_table(["case", "ours, ms", "vLLM, ms", "speed"], rows, 1)


def _mixed_request(rng: random.Random) -> dict[str, Any]:
    """A tenth ask for their scores, and so take the ordinary path. A quarter sample."""
    batch, length = rng.choice([1, 1, 1, 2, 3, 8]), rng.choice([1, 20, 130, 505, 700])
    ids = torch.tensor([rng.choices(range(1, 100_000), k=length) for _ in range(batch)], device="cuda")
    for row in ids[1:]:
        row[: rng.randrange(length)] = 0
    options = {"do_sample": rng.random() < 0.25, "return_dict_in_generate": rng.random() < 0.1, "pad_token_id": 0}
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "max_new_tokens": rng.randint(1, 16), **options}


def _tokens(model: Any, request: dict[str, Any]) -> Any:
    result = model.generate(**request)
    return getattr(result, "sequences", result).tolist()


def _disturb(done: threading.Event) -> None:
    while not done.wait(0.002):
        torch.randn(8, device="cuda").softmax(0).multinomial(1)
        torch.cuda.synchronize()


def _under_threads(model: Any, requests: list[dict[str, Any]], wanted: list[Any]) -> list[list[object]]:
    done, start = threading.Event(), time.perf_counter()
    with ThreadPoolExecutor(1 + THREADS) as pool:
        bystander = pool.submit(_disturb, done)
        futures = [pool.submit(_tokens, model, requests[n % DISTINCT]) for n in range(REQUESTS)]
        errors = sum(future.exception() is not None for future in futures)
        done.set()
    greedy = [n for n in range(REQUESTS) if not requests[n % DISTINCT]["do_sample"] and not futures[n].exception()]
    return [
        [f"errors in {REQUESTS} requests from {THREADS} threads", errors],
        ["errors in the thread beside them", int(bystander.exception() is not None)],
        [
            f"of {len(greedy)} greedy ones, unlike stock",
            sum(futures[n].result() != wanted[n % DISTINCT] for n in greedy),
        ],
        ["seconds for them all", f"{time.perf_counter() - start:.1f}"],
    ]


def _memory(model: Any, requests: list[dict[str, Any]]) -> list[list[object]]:
    rows: list[list[object]] = []
    for number in range(1, REQUESTS + 1):
        thread = threading.Thread(target=partial(_tokens, model, requests[number % 25]))
        thread.start()
        thread.join()
        if number in (50, REQUESTS):
            rows.append([f"MiB in use after {number} new threads", f"{torch.cuda.memory_allocated() / 2**20:.1f}"])
            rows.append([f"MiB reserved after {number} new threads", f"{torch.cuda.memory_reserved() / 2**20:.1f}"])
    return rows


def threads(folder: Path) -> None:
    """Llama-3.2-1B with random weights: mixed requests from many threads in float32, and memory in bfloat16."""
    tunedb.configure(db=[])
    rng = random.Random(0)
    requests = [_mixed_request(rng) for _ in range(DISTINCT)]
    model = build(MODEL)
    accelerate(model, graphs=True)
    memory = _memory(model, requests)
    model = build(MODEL).float()
    wanted = [_tokens(model, request) for request in requests]
    accelerate(model, graphs=True)
    print_table(["what", "figure"], [*_under_threads(model, requests, wanted), *memory], 1)


if __name__ == "__main__":
    started = _vllm(sys.argv[1])
    print(READY, flush=True)
    input()
    print(json.dumps(latencies(started)), flush=True)
