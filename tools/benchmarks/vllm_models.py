"""The models that are served by vLLM in the benchmarks, as their `config.json`."""

from typing import Any, NamedTuple

from ..models import CONFIGS

_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "gemma3_text": "Gemma3"}


class Model(NamedTuple):
    """`stocks` has the variables of each stock engine; the fastest counts. The first is also under the plug-in."""

    config: dict[str, Any]
    weights_gb: float
    cache_gb: float
    stocks: tuple[dict[str, str], ...] = ({},)


def _config(base: dict[str, Any], **changes: Any) -> dict[str, Any]:
    named = {"architectures": [f"{_CLASSES[base['model_type']]}ForCausalLM"], "dtype": "bfloat16"}
    return base | named | {"max_position_embeddings": 32768} | changes


def _sized(family: str, hidden: int, inner: int, layers: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return _config(
        {"model_type": family, **sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads}, **more
    )


_8B = CONFIGS["Llama-3-8B"]
_MARLIN = {"VLLM_DISABLED_KERNELS": "MacheteLinearKernel"}
_DEEP_GEMM = {"VLLM_USE_DEEP_GEMM": "1", "VLLM_DEEP_GEMM_WARMUP": "skip"}
MODELS = {
    "Llama-3-8B": Model(_config(_8B), 16, 8),
    "Llama-3.2-1B": Model(_config(CONFIGS["Llama-3.2-1B"]), 3, 2),
    "Qwen3-1.7B": Model(
        _sized("qwen3", 2048, 6144, 28, 16, 8, head_dim=128, vocab_size=151936, tie_word_embeddings=True), 4, 7
    ),
    "Llama-3-8B, int4": Model(_config(_8B, quantization_config=INT4), 6, 8, ({}, _MARLIN)),
    "Llama-3-8B, block fp8": Model(
        _config(_8B, quantization_config=BLOCK_FP8), 9, 8, (_DEEP_GEMM, {"VLLM_USE_DEEP_GEMM": "0"})
    ),
    "Qwen3-30B-A3B, 12 layers": Model(_config(CONFIGS["Qwen3-30B-A3B"], num_hidden_layers=12), 16, 2),
}
# No seed was tuned on these, and the plug-in was not built on them.
UNSEEN = {
    "Qwen2.5-0.5B": Model(_sized("qwen2", 896, 4864, 24, 14, 2, vocab_size=151936, tie_word_embeddings=True), 1, 1),
    "Gemma-3-4B": Model(
        _sized("gemma3_text", 2560, 10240, 34, 8, 4, head_dim=256, vocab_size=262208, sliding_window=1024), 8, 8
    ),
}
