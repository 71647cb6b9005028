"""What a plain model of a known family calls after `accelerate`, from its `config.json` alone."""

from collections.abc import Iterator, Mapping
from typing import Any

from tunedb import UsageError

from ..attention.attention import op as attention
from ..quant.packing import BLOCK

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
# What `transformers` takes for a size that a config omits, where that does not follow from the others.
_DEFAULTS = {
    "mistral": {"num_key_value_heads": 8},
    "mixtral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4},
}
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
MAX_BATCH, MAX_CONTEXT = 8, 4096  # by default
STEPS = 256  # of decoding for each prompt, which is how their counts are weighed
RECORD = "Run `tunedb record -o FILE -- COMMAND`, and tune with --workload FILE"

Line = dict[str, Any]


def workload_of(config: Mapping[str, Any], **serving: Any) -> Iterator[Line]:
    """`serving` has `tensor_parallel`, `quantize`, `dtype`, `max_batch` and `max_context`; None is the default."""
    return _Model(config, serving).lines()


def _whole(name: str, value: Any) -> int:
    if not (text := str(value).strip().removesuffix(".0")).isdecimal() or not 1 <= int(text[:30]) <= 2**62:
        raise UsageError(f"{name}={value} is not a size: give a whole number from 1 to 2^62")
    return int(text)


def _prompt_lengths(longest: int) -> list[int]:
    """One for each bucket of `attention`. Past its last edge they end at powers of two."""
    edges = [*attention.sizes["L"]]
    edges += [1 << power for power in range(edges[-1].bit_length(), 63)]
    return [length for length in (*(edge for edge in edges if edge < longest), longest) if length > 1]


class Served:
    """Sizes are those on one GPU of a tensor-parallel group."""

    def __init__(self, config: Mapping[str, Any], serving: Mapping[str, Any]) -> None:
        def option(name: str, default: int) -> int:
            return _whole(name, default if (value := serving[name]) is None else value)

        self._config, self._family, self.ranks = config, config["model_type"], option("tensor_parallel", 1)
        self.batch = option("max_batch", MAX_BATCH)
        self._context = option("max_context", min(MAX_CONTEXT, self._size("max_position_embeddings", MAX_CONTEXT)))
        self.dtype = serving["dtype"] or config.get("dtype") or config.get("torch_dtype") or "bfloat16"
        self.weights = "int4_g128" if serving["quantize"] == "int4" else serving["quantize"]

    def per_token(self, op: str, calls: int, rows: int = 1, /, **shape: Any) -> Iterator[Line]:
        """Decoding, and then prompts. A token makes so many `rows`."""
        decoded, most = self.batch * rows, self.batch * self._context * rows
        yield self.line(op, STEPS * calls, M=f"{rows}..{decoded}", **shape)
        if most > decoded:
            yield self.line(op, calls, M=f"{decoded + 1}..{most}", **shape)

    def attention(self, layers: int, heads: int, kv_heads: int, size: int) -> Iterator[Line]:
        shape = {"B": f"1..{self.batch}", "Hq": heads, "Hkv": kv_heads, "D": size}
        yield self.line("decode_attention", STEPS * layers, **shape, S=f"1..{self._context}")
        for length in _prompt_lengths(self._context):
            for mask in ("causal", "boolean"):  # a padded batch has a mask tensor
                yield self.line("attention", layers, **shape, L=length, S=length, mask=mask)

    def line(self, op: str, count: int, /, **shape: Any) -> Line:
        return {"op": op, "shape": {**shape, "dtype": shape.get("dtype", self.dtype)}, "count": count}

    def _size(self, name: str, default: int | None = None) -> int:
        if (value := self._config.get(name)) is None and (value := default) is None:
            raise UsageError(f"the model's config has no {name}")
        return _whole(name, value)


class _Model(Served):
    def __init__(self, config: Mapping[str, Any], serving: Mapping[str, Any]) -> None:
        super().__init__({**_DEFAULTS.get(config["model_type"], {}), **config}, serving)
        self._hidden, self._layers = self._size("hidden_size"), self._size("num_hidden_layers")
        if (activation := ACTIVATIONS.get(str(name := config.get("hidden_act", "silu")))) is None:
            raise UsageError(f"the model's hidden_act is {name!r}, and not one of {', '.join(ACTIVATIONS)}. {RECORD}")
        self._activation = activation

    def lines(self) -> Iterator[Line]:
        yield from self._attention()
        yield from self._feed_forward()
        yield from self.per_token("rms_norm", 2 * self._layers + 1, N=self._hidden)
        vocabulary = -(-self._size("vocab_size") // self.ranks)
        yield self.line("linear", STEPS, M=f"1..{self.batch}", N=vocabulary, K=self._hidden)

    def _attention(self) -> Iterator[Line]:
        qwen3, all_heads = self._family.startswith("qwen3"), self._size("num_attention_heads")
        size = self._size("head_dim", self._hidden // all_heads)
        heads, kv_heads = self._share("num_attention_heads"), self._size("num_key_value_heads", all_heads)
        kv_heads = 1 if self.ranks % kv_heads == 0 else self._share("num_key_value_heads", all_heads)
        bias = bool(self._config.get("attention_bias")) and (qwen3 or self._family == "llama")
        for count, calls in ((heads, 1), (kv_heads, 2)):
            yield from self._projection(
                calls * self._layers, count * size, self._hidden, bias or self._family == "qwen2"
            )
            if qwen3:
                yield from self.per_token("rms_norm", self._layers, count, N=size)
        if not self.weights or (heads * size % BLOCK, kv_heads * size % BLOCK) == (0, 0):
            merged = (heads + 2 * kv_heads) * size
            yield from self._projection(self._layers, merged, self._hidden, bias or self._family == "qwen2")
        yield from self._last(self._layers, heads * size, bias)
        if self.weights:
            yield from self.per_token("add_rms_norm", self._layers, N=self._hidden)
        yield from self.per_token("rotary", self._layers, Hq=heads, Hkv=kv_heads, D=size)
        yield from self.per_token("rotary_append", self._layers, Hq=heads, Hkv=kv_heads, D=size, norm=qwen3)
        yield from self.attention(self._layers, heads, kv_heads, size)

    def _feed_forward(self) -> Iterator[Line]:
        sparse = self._layers if self._family == "mixtral" else 0
        if self._family == "qwen3_moe":
            step, dense = self._size("decoder_sparse_step", 1), self._config.get("mlp_only_layers")
            sparse = self._layers // step - sum(type(n) is int and (n + 1) % step == 0 for n in dense or ())
        if sparse:
            experts = self._size("num_experts" if self._config.get("num_experts") else "num_local_experts")
            width = self._share("intermediate_size" if self._family == "mixtral" else "moe_intermediate_size")
            shape = {"E": experts, "N": width, "K": self._hidden, "top_k": self._size("num_experts_per_tok")}
            yield from self.per_token("moe", sparse, **shape, activation=self._activation)
        if (layers := self._layers - sparse) > 0:
            width, bias = (
                self._share("intermediate_size"),
                self._family == "llama" and bool(self._config.get("mlp_bias")),
            )
            if self.weights or bias:
                yield from self._projection(2 * layers, width, self._hidden, bias)
            if not bias:
                op, form = ("quant_gated_linear", {"weights": self.weights}) if self.weights else ("gated_linear", {})
                yield from self.per_token(op, layers, N=width, K=self._hidden, activation=self._activation, **form)
            yield from self._last(layers, width, bias, adds=not bias)

    def _last(self, calls: int, k: int, bias: bool, adds: bool = True) -> Iterator[Line]:
        """A product that ends half a layer. A lean layer has it add the residual; a compiled or hooked one does not."""
        yield from self._projection(calls, self._hidden, k, bias)
        if adds and not self.weights:
            yield from self.per_token("linear", calls, N=self._hidden, K=k, bias=bias, residual=True)

    def _projection(self, calls: int, n: int, k: int, bias: bool) -> Iterator[Line]:
        if self.weights:
            return self.per_token("quant_linear", calls, N=n, K=k, weights=self.weights)
        return self.per_token("linear", calls, N=n, K=k, bias=bias)

    def _share(self, name: str, default: int | None = None) -> int:
        if (size := self._size(name, default)) % self.ranks:
            raise UsageError(f"the model's {name}, {size}, cannot be divided among {self.ranks} GPUs")
        return size // self.ranks
