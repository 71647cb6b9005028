"""The vLLM that the other tests rely on gives right answers here."""

import pytest
import real_vllm
import torch

PROMPT = [1, 5, 7, 9]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
COMPILED = {"enforce_eager": False, "compilation_config": {"backend": "eager"}}


def generate(folder, options):
    return real_vllm.greedy(real_vllm.engine(folder, dtype="float32", **options), [PROMPT])[0]


@pytest.mark.release
@pytest.mark.parametrize(
    ("family", "sizes", "options"), [("Llama", {}, {}), ("Qwen3", {}, COMPILED), ("Qwen3Moe", EXPERTS, {})]
)
def test_an_engine_generates_what_transformers_does(tmp_path, family, sizes, options):
    model = real_vllm.save_model(tmp_path, family, **sizes)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=4, do_sample=False)[0, len(PROMPT) :]
    assert real_vllm.call(generate, tmp_path, options) == expected.tolist()
