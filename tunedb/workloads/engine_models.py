"""What vLLM or SGLang asks of its MoE and block-fp8 kernels for a model, from its `config.json` alone."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..core.errors import UsageError
from ..core.shapes import dtype_of, size_of
from .models import Serving

# The families' names for one thing.
_EXPERTS = "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"
_TOP_K = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"
_WIDTH = "moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"

Sizes = dict[str, Any]


def shapes_of(config: Mapping[str, Any], serving: Serving, engine: str) -> list[Sizes]:
    """Each lacks M. Those with E are for the MoE kernel."""
    if (serving.max_batch, serving.max_context) != (None, None):
        raise UsageError(
            "an engine's file covers every batch, so --max-batch and --max-context do not go with --engine"
        )
    text = config.get("text_config") or config.get("llm_config")
    model = _Model({**config, **text} if isinstance(text, Mapping) else config, serving.tensor_parallel)
    scales = _scales(config.get("quantization_config") or model.config.get("quantization_config"), serving.quantize)
    dtype = dtype_of(serving.dtype) if serving.dtype else dtype_of(model.first("dtype", "torch_dtype"))
    traits = {"scales": scales, "dtype": serving.dtype or (dtype if dtype == "float16" else "bfloat16")}
    sizes = [
        *model.mixtures(engine),
        *({"N": n, "K": k} for n, k in dict.fromkeys(model.dense() if "x" in (scales or "") else ())),
    ]
    if not sizes:
        raise UsageError(
            f"the model has neither experts nor block-fp8 weights, so {engine} reads no config file for it. "
            "There is nothing to tune"
        )
    return [shape | traits for shape in sizes]


def _scales(quantization: Any, asked: str | None) -> str | None:
    if not isinstance(quantization, Mapping):
        if asked not in (None, "fp8"):
            raise UsageError(f"with --engine, --quantize takes only fp8, and not {asked}")
        return "tensor" if asked else None
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
    if method == "compressed-tensors" and isinstance(groups := quantization.get("config_groups"), Mapping) and groups:
        match next(iter(groups.values())):
            case {"weights": {"type": "float", "num_bits": 8} as weights, "input_activations": {"num_bits": 8}}:
                method = "fbgemm_fp8" if weights.get("strategy") == "channel" else "fp8"
                block = weights.get("block_structure")
    if method == "fbgemm_fp8":
        return "channel"
    if method == "fp8" or (method == "modelopt" and quantization.get("quant_algo") == "FP8"):
        return "x".join(map(str, block)) if isinstance(block, list) else str(block or "tensor")
    raise UsageError(f"the model is quantised by {method!r}, and --engine tunes only 16-bit and fp8 (w8a8) kernels")


class _Model:
    """Sizes are those on one GPU of a tensor-parallel group."""

    def __init__(self, config: Mapping[str, Any], ranks: int | None) -> None:
        self.config, self._ranks = config, size_of("tensor_parallel", 1 if ranks is None else ranks)
        self._hidden = self._size("hidden_size")

    def first(self, *names: str) -> Any:
        return next(filter(None, map(self.config.get, names)), None)

    def mixtures(self, engine: str) -> Iterator[Sizes]:
        if not self.first(*_EXPERTS):
            return
        if self.first("mlp_hidden_act") == "relu2":
            raise UsageError("the model's experts have no gate, and --engine tunes only gated ones")
        shape = {"E": self._size(*_EXPERTS), "N": self._share(*_WIDTH), "K": self._hidden, "top_k": self._size(*_TOP_K)}
        yield shape
        if engine == "sglang" and self.first("n_shared_experts") == 1:  # which it may treat as one more expert
            yield shape | {"E": shape["E"] + 1, "top_k": shape["top_k"] + 1}

    def dense(self) -> Iterator[tuple[int, int]]:
        """N and K of the layers that the engines make, which join those that read one input."""
        yield from self._latent_attention() if self.first("kv_lora_rank") else self._attention()
        has_dense = "first_k_dense_replace", "mlp_only_layers"
        widths = [self._share("intermediate_size")] if self.first(*has_dense) or not self.first(*_EXPERTS) else []
        if self.first("shared_expert_intermediate_size"):
            widths.append(self._share("shared_expert_intermediate_size"))
        elif self.first("n_shared_experts"):
            widths.append(self._size("n_shared_experts") * self._share(*_WIDTH))
        for width in widths:
            yield from ((2 * width, self._hidden), (self._hidden, width))

    def _attention(self) -> Iterator[tuple[int, int]]:
        heads, kv_names = self._share("num_attention_heads"), ("num_key_value_heads", "num_attention_heads")
        size = self._size("head_dim") if self.first("head_dim") else self._hidden // (heads * self._ranks)
        kv_heads = 1 if self._ranks % self._size(*kv_names) == 0 else self._share(*kv_names)
        gated = self.config.get("attn_output_gate", self.first("model_type") == "qwen3_next")
        yield from ((((1 + bool(gated)) * heads + 2 * kv_heads) * size, self._hidden), (self._hidden, heads * size))

    def _latent_attention(self) -> Iterator[tuple[int, int]]:
        heads, names = (
            self._share("num_attention_heads"),
            ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
        )
        latent, plain, rotary, value = map(self._size, names)
        queries = self._size("q_lora_rank") if self.first("q_lora_rank") else 0
        yield queries + latent + rotary, self._hidden
        yield heads * (plain + rotary), queries or self._hidden
        yield heads * (plain + value), latent
        yield self._hidden, heads * value

    def _size(self, *names: str) -> int:
        if (name := next(filter(self.config.get, names), None)) is None:
            raise UsageError(f"the model's config has no {names[0]}. Give the sizes with --shape")
        return size_of(name, self.config[name])

    def _share(self, *names: str) -> int:
        if (size := self._size(*names)) % self._ranks:
            name = next(filter(self.config.get, names))
            raise UsageError(f"the model's {name}, {size}, cannot be divided among {self._ranks} GPUs")
        return size // self._ranks
