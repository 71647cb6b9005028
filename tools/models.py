"""The models that the seeds cover, as the fields of their `config.json` that decide what they call."""

from typing import Any

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _config(family: str, sizes: tuple[int, ...], vocabulary: int, **more: int) -> dict[str, Any]:
    return {"model_type": family, **dict(zip(_SIZES, sizes, strict=True)), "vocab_size": vocabulary, **more}


CONFIGS = {
    "Llama-3-8B": _config("llama", (4096, 14336, 32, 32, 8), 128256),
    "Llama-3-70B": _config("llama", (8192, 28672, 80, 64, 8), 128256),
    "Llama-3.2-3B": _config("llama", (3072, 8192, 28, 24, 8), 128256),
    "Llama-3.2-1B": _config("llama", (2048, 8192, 16, 32, 8), 128256, tie_word_embeddings=True),
    "Qwen2.5-1.5B": _config("qwen2", (1536, 8960, 28, 12, 2), 151936),
    "Qwen2.5-3B": _config("qwen2", (2048, 11008, 36, 16, 2), 151936),
    "Qwen2.5-7B": _config("qwen2", (3584, 18944, 28, 28, 4), 152064),
    "Mixtral-8x7B": _config("mixtral", (4096, 14336, 32, 32, 8), 32000, num_local_experts=8, num_experts_per_tok=2),
    "Qwen3-30B-A3B": _config(
        "qwen3_moe",
        (2048, 6144, 48, 32, 4),
        151936,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
}
SHARDED = {"Llama-3-8B": 4, "Llama-3-70B": 4}  # also at this tensor-parallel size
