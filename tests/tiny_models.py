"""Small models of each family that `accelerate` knows, with random weights."""

from contextlib import contextmanager

import pytest
import torch

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None}
EXTRAS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
}
OTHERS = {  # whose modules are recognised one by one
    "gemma3_text": {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "olmo2": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 6},
}
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def build(family, device="cpu", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | (EXTRAS | OTHERS)[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def prompts(device="cpu", side="left"):
    ids = torch.randint(1, 200, (3, 9), generator=torch.Generator().manual_seed(0))
    ids[1, :4], ids[2, :1] = 0, 0
    ids = ids if side == "left" else ids.flip(1)
    return [{"input_ids": x.to(device), "attention_mask": (x != 0).long().to(device)} for x in (ids[:1], ids)]


def generated(model, prompt, **options):
    options |= {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**prompt, **options).logits)


@contextmanager
def unfused(model):
    """A hook on each attention has its layer call its parts one by one."""
    hooks = [layer.self_attn.register_forward_hook(lambda *_: None) for layer in model.model.layers]
    yield
    for hook in hooks:
        hook.remove()
