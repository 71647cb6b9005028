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
_GEMMA = {"head_dim": 256, "vocab_size": 262144, "sliding_window": 512}
_TIED = {"tie_word_embeddings": True}
MODELS = {
    "Llama-3-8B": Model(_config(_8B), 15, 5),
    "Llama-3.2-1B": Model(_config(CONFIGS["Llama-3.2-1B"]), 2.5, 2),
    "Qwen3-1.7B": Model(_sized("qwen3", 2048, 6144, 28, 16, 8, head_dim=128, vocab_size=151936, **_TIED), 3.5, 4.5),
    "Llama-3-8B, int4": Model(_config(_8B, quantization_config=INT4), 5.5, 5, ({}, _MARLIN)),
    "Llama-3-8B, block fp8": Model(_config(_8B, quantization_config=BLOCK_FP8), 8.5, 5, (_DEEP_GEMM,)),
    "Qwen3-30B-A3B, 12 layers": Model(_config(CONFIGS["Qwen3-30B-A3B"], num_hidden_layers=12), 15.5, 1.5),
    # No seed was tuned on these two, and the plug-in was not built on them.
    "Qwen2.5-0.5B": Model(_sized("qwen2", 896, 4864, 24, 14, 2, vocab_size=151936, **_TIED), 1, 1),
    "Gemma-3-1B": Model(_sized("gemma3_text", 1152, 6912, 26, 4, 1, **_GEMMA), 2, 1.5),
}
