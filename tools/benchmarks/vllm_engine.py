"""One vLLM engine in a process of its own. It starts, says so, and then answers each line of its input with figures."""

import json
import random
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from statistics import geometric_mean
from typing import Any

SAID = "figures: "  # begins each of our lines among vLLM's
BATCHES = 1, 8, 32, 128, 256
GRAPHS = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512]  # few, so that it starts soon
FEW, MANY = 8, 72  # tokens of an answer
PROMPTS = 100, 700, 3000  # about so long, for the time to the first token

Answer = Callable[[Sequence[Sequence[int]], Sequence[int]], float]  # takes prompts and counts of tokens; gives ms


def answer_of(llm: Any) -> Answer:
    options = import_module("vllm").SamplingParams

    def answer(prompts: Sequence[Sequence[int]], counts: Sequence[int]) -> float:
        wanted = [options(max_tokens=count, temperature=0, ignore_eos=True, detokenize=False) for count in counts]
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], wanted, use_tqdm=False)
        return (time.perf_counter() - start) * 1e3

    return answer


def _prompt(rng: random.Random, length: int) -> list[int]:
    return rng.choices(range(1000, 100_000), k=length)


def token_ms(answer: Answer, batch: int) -> float:
    """Its prompts are in the cache, and what is left of reading them cancels."""
    rng = random.Random(batch)
    prompts = [_prompt(rng, 512 if batch <= 32 else 64) for _ in range(batch)]
    answer(prompts, [1] * batch)
    few, many = (min(answer(prompts, [count] * batch) for _ in range(3 if batch <= 32 else 2)) for count in (FEW, MANY))
    return (many - few) / (MANY - FEW)


def first_token_ms(answer: Answer, about: int) -> float:
    """No two prompts have one length, as in a real server."""
    rng = random.Random(about)
    lengths = rng.sample(range(about * 4 // 5, about * 6 // 5), 9)
    return geometric_mean(sorted(answer([_prompt(rng, n)], [1]) * about / n for n in lengths)[2:-2])


def mixed_ms(answer: Answer) -> float:
    """256 requests at once, with log-normal lengths."""
    rng = random.Random(0)
    prompts = [_prompt(rng, min(2000, 1 + int(rng.lognormvariate(4.6, 0.8)))) for _ in range(256)]
    return answer(prompts, [min(160, 1 + int(rng.lognormvariate(3.9, 0.7))) for _ in prompts])


def figures(answer: Answer) -> dict[str, float]:
    found = {f"a token, batch {batch}": token_ms(answer, batch) for batch in BATCHES}
    found |= {f"first token, {about} in": first_token_ms(answer, about) for about in PROMPTS}
    return found | {"256 mixed requests": mixed_ms(answer)}


def start(folder: str, options: dict[str, Any]) -> Any:
    named = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 16384, "max_num_seqs": 256}
    return import_module("vllm").LLM(folder, **named, **options)


def say(found: dict[str, Any]) -> None:
    print(f"\n{SAID}{json.dumps(found)}", flush=True)


def main() -> None:
    began = time.perf_counter()
    llm = start(sys.argv[1], json.loads(sys.argv[2]))
    say({"seconds": time.perf_counter() - began, "pages": llm.llm_engine.vllm_config.cache_config.num_gpu_blocks})
    for _ in sys.stdin:
        say(figures(answer_of(llm)))


if __name__ == "__main__":
    main()
