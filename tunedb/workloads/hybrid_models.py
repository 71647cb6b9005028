"""A small model that calls the same `@triton.autotune` kernels as a hybrid one, with the same keys.

Those are the kernels that read a prompt into a recurrent state: Mamba-2's and the gated delta rule's. Their keys
hold the count and the size of the heads on one GPU, and nothing of the rest of the model.
"""

from collections.abc import Mapping
from typing import Any

from ..core.errors import UsageError
from ..core.shapes import size_of

_PARTS = "text_config", "llm_config", "linear_attn_config"
# The families' names for the heads of such a layer. Pure Mamba-2 and Kimi's delta attention say `num_heads`.
_HEADS = "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads", "n_mamba_heads"
_WIDTHS = (
    *("hidden_size", "mamba_d_ssm", "attention_hidden_size"),
    *("num_attention_heads", "num_key_value_heads", "linear_num_key_heads"),
    *("n_groups", "mamba_n_groups", "mamba_ngroups"),
)
_KINDS = "layer_types", "layers_block_type", "hybrid_override_pattern", "mlp_layer_types"  # with one for each layer
_FEED_FORWARD = "intermediate_size", "moe_intermediate_size"
NARROW = 64


def is_hybrid(config: Mapping[str, Any]) -> bool:
    if config.get("model_type") == "mamba2" or any(map(config.get, (*_HEADS, "linear_attn_config"))):
        return True
    return any(map(is_hybrid, _parts(config).values()))


def delta_head_sizes(config: Mapping[str, Any]) -> tuple[Any, Any] | None:
    """Of the keys and the values, in a model with Qwen's gated delta rule."""
    if config.get("linear_num_value_heads"):
        return config.get("linear_key_head_dim"), config.get("linear_value_head_dim")
    return next(filter(None, map(delta_head_sizes, _parts(config).values())), None)


def small_config(config: Mapping[str, Any], ranks: int, context: int) -> dict[str, Any]:
    """One GPU's share of the first layers, up to one of each kind, with small 16-bit weights around them."""
    small = {name: value for name, value in config.items() if name not in ("quantization_config", "auto_map")}
    small |= {name: small_config(part, ranks, context) for name, part in _parts(config).items()}
    for name in filter(config.get, (*_HEADS, "num_heads")):
        if size_of(name, config[name]) % ranks:
            raise UsageError(f"the model's {name}, {config[name]}, cannot be divided among {ranks} GPUs")
    for name in filter(config.get, (*_HEADS, "num_heads", *_WIDTHS)):
        small[name] = max(1, size_of(name, config[name]) // ranks)  # fewer groups than GPUs are repeated
    for name in filter(config.get, _FEED_FORWARD):
        is_state = config.get("model_type") == "mamba2"
        small[name] = size_of(name, config[name]) // ranks if is_state else NARROW
    if "hidden_size" in config:
        small |= {"vocab_size": 1024, "max_position_embeddings": context} | _first_layers(config)
        small |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    return small


def _parts(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {name: config[name] for name in _PARTS if isinstance(config.get(name), Mapping)}


def _first_layers(config: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {name: config[name] for name in _KINDS if isinstance(config.get(name), list | str)}
    counts = [2, *(listed.index(kind) + 1 for listed in kinds.values() for kind in listed)]
    if config.get("full_attention_interval"):
        counts.append(size_of("full_attention_interval", config["full_attention_interval"]))
    attending = _parts(config).get("linear_attn_config", {}).get("full_attn_layers")  # counted from 1
    if attending and isinstance(attending, list):
        counts.append(size_of("full_attn_layers", attending[0]))
    count = min([max(counts), *map(len, kinds.values())])
    return {"num_hidden_layers": count} | {name: listed[:count] for name, listed in kinds.items()}
