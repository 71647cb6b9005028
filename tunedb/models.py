"""A model's workload, from its `config.json` alone: what it calls after `tunedb_kernels.accelerate`."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import settings
from .errors import TunedbError, UsageError
from .lookup.buckets import cover
from .records import OpSpec
from .shapes import size_of
from .workload import MAX_PROBLEMS

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
MAX_BYTES = 1 << 20
MAX_BATCH, MAX_CONTEXT = 8, 4096  # by default
STEPS = 256  # of decoding for each prompt, which is how their counts are weighed
_RECORD = "For any other, run `tunedb record -o FILE -- COMMAND`, and tune with --workload FILE"

Line = dict[str, Any]


@dataclass(frozen=True)
class Serving:
    """How the model will be run. None stands for the default."""

    tensor_parallel: int | None = None
    quantize: str | None = None
    dtype: str | None = None
    max_batch: int | None = None
    max_context: int | None = None


def read_config(model: settings.PathLike) -> dict[str, Any]:
    """`model` is a file, a folder that holds `config.json`, or a Hugging Face id."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and path.suffix != ".json" and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(model)):
        path = _download(str(model))
    try:
        with path.open("rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError("it is over 1 MiB")
        if not isinstance(config := json.loads(data), dict):
            raise ValueError("it is not a JSON object")
    except OSError as error:
        raise UsageError(f"cannot read the model's config {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a model's config.json: {error}") from error
    return config


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ModuleNotFoundError as error:
        raise UsageError(
            f'{name} is no file here. To look for it on Hugging Face: pip install "tunedb[models]"'
        ) from error
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # its errors have no common class
        reason = str(error).strip().partition("\n")[0]
        raise TunedbError(f"{name} is no file here, and Hugging Face did not give its config.json: {reason}") from error


def workload_of(config: Mapping[str, Any], serving: Serving, spec_of: Callable[[str], OpSpec]) -> list[Line]:
    if (family := config.get("model_type")) not in FAMILIES:
        raise UsageError(
            f"the model's type is {family!r}, and only these can be derived: {', '.join(FAMILIES)}. {_RECORD}"
        )
    return [*_Model(config, serving).lines(spec_of("attention"))]


class _Model:
    """Sizes are those on one GPU of a tensor-parallel group."""

    def __init__(self, config: Mapping[str, Any], serving: Serving) -> None:
        def option(name: str, default: int) -> int:
            return size_of(name, default if (value := getattr(serving, name)) is None else value)

        self._config, self._family, self._ranks = config, config["model_type"], option("tensor_parallel", 1)
        self._batch = option("max_batch", MAX_BATCH)
        self._context = option("max_context", min(MAX_CONTEXT, self._size("max_position_embeddings", MAX_CONTEXT)))
        self._dtype = serving.dtype or config.get("dtype") or config.get("torch_dtype") or "bfloat16"
        self._weights = "int4_g128" if serving.quantize == "int4" else serving.quantize
        self._hidden, self._layers = self._size("hidden_size"), self._size("num_hidden_layers")
        if (activation := ACTIVATIONS.get(str(name := config.get("hidden_act", "silu")))) is None:
            raise UsageError(f"the model's hidden_act is {name!r}, and not one of {', '.join(ACTIVATIONS)}. {_RECORD}")
        self._activation = activation

    def lines(self, attention: OpSpec) -> Iterator[Line]:
        yield from self._attention(attention)
        yield from self._feed_forward()
        yield from self._per_token("rms_norm", 2 * self._layers + 1, N=self._hidden)
        vocabulary = -(-self._size("vocab_size") // self._ranks)
        yield self._line("linear", STEPS, M=f"1..{self._batch}", N=vocabulary, K=self._hidden)

    def _attention(self, spec: OpSpec) -> Iterator[Line]:
        qwen3, all_heads = self._family.startswith("qwen3"), self._size("num_attention_heads")
        size = self._size("head_dim", 128 if self._family == "qwen3" else self._hidden // all_heads)
        heads, kv_heads = self._share("num_attention_heads"), self._size("num_key_value_heads", all_heads)
        kv_heads = 1 if self._ranks % kv_heads == 0 else self._share("num_key_value_heads", all_heads)
        bias = bool(self._config.get("attention_bias")) and (qwen3 or self._family == "llama")
        for count, calls in ((heads, 1), (kv_heads, 2)):
            yield from self._projection(
                calls * self._layers, count * size, self._hidden, bias or self._family == "qwen2"
            )
            if qwen3:
                yield from self._per_token("rms_norm", self._layers, count, N=size)
        yield from self._projection(self._layers, self._hidden, heads * size, bias)
        yield from self._per_token("rotary", self._layers, Hq=heads, Hkv=kv_heads, D=size)

        shape = {"B": f"1..{self._batch}", "Hq": heads, "Hkv": kv_heads, "D": size}
        yield self._line("decode_attention", STEPS * self._layers, **shape, S=f"1..{self._context}")
        for length in cover(spec.sizes["L"], 2, self._context, MAX_PROBLEMS):  # a padded batch has a mask tensor
            yield self._line("attention", self._layers, **shape, L=length, S=length, mask=["causal", "boolean"])

    def _feed_forward(self) -> Iterator[Line]:
        sparse = self._layers if self._family == "mixtral" else 0
        if self._family == "qwen3_moe":
            step, dense = self._size("decoder_sparse_step", 1), self._config.get("mlp_only_layers")
            sparse = self._layers // step - sum(type(n) is int and (n + 1) % step == 0 for n in dense or ())
        if sparse:
            experts = self._size("num_experts" if self._config.get("num_experts") else "num_local_experts")
            width = self._share("intermediate_size" if self._family == "mixtral" else "moe_intermediate_size")
            shape = {"E": experts, "N": width, "K": self._hidden, "top_k": self._size("num_experts_per_tok")}
            yield from self._per_token("moe", sparse, **shape, activation=self._activation)
        if (layers := self._layers - sparse) > 0:
            width, bias = (
                self._share("intermediate_size"),
                self._family == "llama" and bool(self._config.get("mlp_bias")),
            )
            if self._weights or bias:
                yield from self._projection(2 * layers, width, self._hidden, bias)
            else:
                yield from self._per_token("gated_linear", layers, N=width, K=self._hidden, activation=self._activation)
            yield from self._projection(layers, self._hidden, width, bias)

    def _projection(self, calls: int, n: int, k: int, bias: bool) -> Iterator[Line]:
        if self._weights:
            return self._per_token("quant_linear", calls, N=n, K=k, weights=self._weights)
        return self._per_token("linear", calls, N=n, K=k, bias=bias)

    def _per_token(self, op: str, calls: int, rows: int = 1, /, **shape: Any) -> Iterator[Line]:
        """Decoding, and then prompts. A token makes so many `rows`."""
        decoded, most = self._batch * rows, self._batch * self._context * rows
        yield self._line(op, STEPS * calls, M=f"{rows}..{decoded}", **shape)
        if most > decoded:
            yield self._line(op, calls, M=f"{decoded + 1}..{most}", **shape)

    def _line(self, op: str, count: int, /, **shape: Any) -> Line:
        return {"op": op, "shape": shape | {"dtype": self._dtype}, "count": count}

    def _size(self, name: str, default: int | None = None) -> int:
        if (value := self._config.get(name)) is None and (value := default) is None:
            raise UsageError(f"the model's config has no {name}")
        return size_of(name, value)

    def _share(self, name: str, default: int | None = None) -> int:
        if (size := self._size(name, default)) % self._ranks:
            raise UsageError(f"the model's {name}, {size}, cannot be divided among {self._ranks} GPUs")
        return size // self._ranks
