"""A trained model answers as it does in stock vLLM. It is downloaded from Hugging Face, once."""

import pytest
import real_vllm
import served
from served import COMPILED, ON, ON_GPU

pytestmark = [pytest.mark.vllm, pytest.mark.release]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, in a small village by the sea,",
    "1, 2, 3,",
]
BOUND = 0.15 if ON_GPU else 1e-3  # in bfloat16, whose logits near 20 are 0.125 apart; and in float32


def answers(folder, prompts, is_on):
    """For each step, the five likeliest tokens with their log-probabilities."""
    from vllm import SamplingParams

    if is_on:
        served.win_every_race()
    llm, _ = served.start(folder, **COMPILED, kv_cache_memory_bytes=2**26)
    sampling = SamplingParams(
        temperature=0, max_tokens=32 if ON_GPU else 3, ignore_eos=True, detokenize=False, logprobs=5
    )
    found = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    steps = [zip(answer.outputs[0].token_ids, answer.outputs[0].logprobs, strict=True) for answer in found]
    return [
        [(token, {t: each.logprob for t, each in best.items()}) for token, best in one] for one in steps
    ], served.calls()


def test_its_greedy_tokens_are_stocks_up_to_a_tie():
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = snapshot_download(MODEL, allow_patterns=["*.safetensors", "*.json"])
    prompts = AutoTokenizer.from_pretrained(folder)(TEXTS if ON_GPU else TEXTS[:1]).input_ids
    stock, unused = real_vllm.call(answers, folder, prompts, False)
    ours, calls = real_vllm.call(answers, folder, prompts, True, env=ON)
    assert not unused
    assert calls.keys() >= {"linear", "gated_linear", "add_rms_norm", "rotary_paged"}

    same, worst = 0, 0.0
    for their_steps, our_steps in zip(stock, ours, strict=True):
        for (theirs, their_best), (token, our_best) in zip(their_steps, our_steps, strict=True):
            worst = max(worst, abs(their_best[token] - our_best[token]))
            if token != theirs:
                assert their_best[theirs] - their_best[token] <= 2 * BOUND
                break
            same += 1
    print(f"{same} tokens are the same, and a log-probability differs by at most {worst:.4f}")
    assert same >= sum(map(len, stock)) / 2
    assert worst < BOUND
