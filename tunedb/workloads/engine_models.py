"""What vLLM or SGLang asks of its MoE and block-fp8 kernels for a model, from its `config.json` alone."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ..core.errors import UsageError
from ..core.shapes import dtype_of, size_of
from .models import Serving
from .quantization import LayerScheme, Quantization

log = logging.getLogger("tunedb")

MAX_LAYERS = 10_000

# The families' names for one thing.
_EXPERTS = "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"
_TOP_K = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"
_WIDTH = "moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"
_STACKS = "model.layers", "model.language_model.layers", "language_model.model.layers"
_SHARED = "shared_experts", "shared_expert"
_ROLES = "gate_proj", "up_proj", "down_proj"
_NUMBERED = "mixtral", "phimoe", "minimax", "kimi_linear", "lfm2_moe"  # whose experts have w1, w3 and w2
_BLOCKS = {  # what some families call their `mlp`
    "block_sparse_moe": ("mixtral", "phimoe", "minimax", "kimi_linear", "granitemoe"),
    "feed_forward": ("llama4", "jamba", "lfm2_moe"),
}

Sizes = dict[str, Any]
# For each of the decoder's layers: the linear layers that an engine runs as one, each with all its possible names.
Layers = list[list[list[str]]]


class NoFiles(UsageError):
    """The model is sound, but there is no config file to make for it."""


class Loading(NamedTuple):
    """What decides an engine's choice of kernel, beside the shape. The defaults are for a shape with no model."""

    method: str | None = None  # the checkpoint's `quant_method`
    is_dynamic: bool = False  # whether the scale of fp8 activations is known to be found at each call
    ranks: int = 1


def loading_of(config: Mapping[str, Any], serving: Serving) -> Loading:
    ranks = serving.tensor_parallel or 1
    if not (quantization := Quantization.of(config)):
        return Loading(None, True, ranks)
    fields = _decoder(config).get("quantization_config") or {}
    return Loading(
        quantization.method, quantization.method == "fp8" and fields.get("activation_scheme") != "static", ranks
    )


def has_experts(config: Mapping[str, Any]) -> bool:
    return any(map(_decoder(config).get, _EXPERTS))


def _decoder(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text = config.get("text_config") or config.get("llm_config")
    return {**config, **text} if isinstance(text, Mapping) else config


def shapes_of(config: Mapping[str, Any], serving: Serving, engine: str) -> list[Sizes]:
    """Each lacks M. Those with E are for the MoE kernel."""
    model = _Model(_decoder(config), serving.tensor_parallel)
    scales = _Scales(config, serving.quantize)
    dtype = dtype_of(serving.dtype) if serving.dtype else dtype_of(model.first("dtype", "torch_dtype"))
    dtype = serving.dtype or (dtype if dtype == "float16" else "bfloat16")
    found = [(shape, kind) for shape, layers in model.mixtures(engine) for kind in scales.of(layers)]
    if scales.has_blocks:
        dense = [({"N": n, "K": k}, kind) for n, k, layers in model.dense() for kind in scales.of(layers)]
        found += [(shape, kind) for shape, kind in dense if kind and "x" in kind]
    if not found:
        raise NoFiles(
            scales.left_out
            or f"the model has neither experts nor block-fp8 weights, so {engine} reads no config file for it"
        )
    if scales.left_out:
        log.warning("%s. Those layers are left out", scales.left_out)
    shapes = [shape | {"scales": kind, "dtype": dtype} for shape, kind in found]
    return [shape for place, shape in enumerate(shapes) if shape not in shapes[:place]]


class _Scales:
    """The ops' trait `scales`, for each layer by its own scheme. None stands for 16-bit weights."""

    def __init__(self, config: Mapping[str, Any], asked: str | None) -> None:
        self._quantization, self._asked, self.left_out = Quantization.of(config), asked, ""
        if not self._quantization and asked not in (None, "fp8"):
            raise NoFiles(f"config files are made only for --quantize fp8, and not {asked}")
        schemes = self._quantization.schemes if self._quantization else []
        self.has_blocks = any(scheme.strategy == "block" for scheme in schemes)
        if schemes and not any(map(_is_covered, schemes)):
            self._leave_out(schemes[0])

    def of(self, layers: Layers) -> list[str | None]:
        """Each value that one of them has."""
        if not (quantization := self._quantization):
            return ["tensor" if self._asked else None]
        found: list[str | None] = []
        for joined in layers:
            scheme, *others = {quantization.scheme_of(*names, classes=_classes(names[0])) for names in joined}
            if others:
                raise UsageError(
                    f"{joined[0][0]} and the layers beside it are quantised differently, and an engine runs them as one"
                )
            if scheme is None:
                found.append(None)
            elif not _is_covered(scheme):
                self._leave_out(scheme)
            elif scheme.strategy == "block":
                found.append(f"{scheme.block_rows}x{scheme.group_size}")
            else:
                found.append(scheme.strategy)
        return [*dict.fromkeys(found)]

    def _leave_out(self, scheme: LayerScheme) -> None:
        self.left_out = (
            f"the model has layers quantised by {scheme.method!r} to {scheme.codes} by {scheme.strategy}, with "
            f"{scheme.activations or '16-bit'} activations, and config files are made only for 16 bits and fp8 (w8a8)"
        )


def _is_covered(scheme: LayerScheme) -> bool:
    return scheme.codes == scheme.activations == "fp8" and scheme.strategy in ("tensor", "channel", "block")


def _classes(name: str) -> tuple[str, ...]:
    return ("Linear", "RoutedExperts", "FusedMoE") if ".experts." in name else ("Linear",)


class _Model:
    """Sizes are those on one GPU of a tensor-parallel group."""

    def __init__(self, config: Mapping[str, Any], ranks: int | None) -> None:
        self.config, self._ranks = config, size_of("tensor_parallel", 1 if ranks is None else ranks)
        self._hidden = self._size("hidden_size")

    def first(self, *names: str) -> Any:
        return next(filter(None, map(self.config.get, names)), None)

    def mixtures(self, engine: str) -> Iterator[tuple[Sizes, Layers]]:
        if not self.first(*_EXPERTS):
            return
        if self.first("mlp_hidden_act") == "relu2":
            raise NoFiles("the model's experts have no gate, and config files are made only for gated ones")
        shape = {"E": self._size(*_EXPERTS), "N": self._share(*_WIDTH), "K": self._hidden, "top_k": self._size(*_TOP_K)}
        roles = ("w1", "w3", "w2") if str(self.first("model_type")).startswith(_NUMBERED) else _ROLES
        layers = self._named(self._sparse(), ["experts.0"], roles)
        yield shape, layers
        if engine == "sglang" and self.first("n_shared_experts") == 1:  # which it may treat as one more expert
            yield shape | {"E": shape["E"] + 1, "top_k": shape["top_k"] + 1}, layers

    def dense(self) -> Iterator[tuple[int, int, Layers]]:
        """N and K of the layers that the engines make, which join those that read one input."""
        kinds = self._listed("layer_types")
        attending = [index for index in self._indices() if "linear_attention" not in kinds[index : index + 1]]
        for n, k, roles in self._latent_attention() if self.first("kv_lora_rank") else self._attention():
            yield n, k, self._named(attending, [""], roles, ["self_attn"])
        sparse = self._sparse()
        if plain := [index for index in self._indices() if index not in sparse]:
            yield from self._feed_forward(self._share("intermediate_size"), plain, [""])
        if self.first("shared_expert_intermediate_size"):
            yield from self._feed_forward(self._share("shared_expert_intermediate_size"), sparse, _SHARED)
        elif self.first("n_shared_experts"):
            yield from self._feed_forward(self._size("n_shared_experts") * self._share(*_WIDTH), sparse, _SHARED)

    def _feed_forward(self, width: int, indices: list[int], parts: Sequence[str]) -> Iterator[tuple[int, int, Layers]]:
        yield 2 * width, self._hidden, self._named(indices, parts, _ROLES[:2])
        yield self._hidden, width, self._named(indices, parts, _ROLES[2:])

    def _indices(self) -> range:
        """Of the decoder's layers. A config that does not count them has one of each kind."""
        count = self._size("num_hidden_layers") if self.first("num_hidden_layers") else 2 + self._leading_dense()
        if count > MAX_LAYERS:
            raise UsageError(f"the model's num_hidden_layers, {count}, is over {MAX_LAYERS}")
        return range(count)

    def _leading_dense(self) -> int:
        return self._size("first_k_dense_replace") if self.first("first_k_dense_replace") else 0

    def _sparse(self) -> list[int]:
        """The layers that have experts."""
        if not self.first(*_EXPERTS):
            return []
        step = self._size("decoder_sparse_step") if self.first("decoder_sparse_step") else 1
        kinds, dense = self._listed("mlp_layer_types"), self._listed("mlp_only_layers")
        return [
            index
            for index in self._indices()[self._leading_dense() :]
            if (index + 1) % step == 0 and index not in dense and "dense" not in kinds[index : index + 1]
        ]

    def _named(
        self, indices: list[int], parts: Sequence[str], roles: Sequence[str], blocks: Sequence[str] = ()
    ) -> Layers:
        """A config may call a layer as the checkpoint does, or as one version or another of `transformers` does."""
        family = str(self.first("model_type"))
        blocks = blocks or ["mlp", *(block for block, families in _BLOCKS.items() if family.startswith(families))]
        stacks = _STACKS if self.first("text_config", "llm_config") else _STACKS[:1]

        def names(index: int, role: str) -> list[str]:
            paths = product(stacks, [str(index)], blocks, parts, [role])
            return [".".join(filter(None, path)) for path in paths]

        return [[names(index, role) for role in roles] for index in indices]

    def _attention(self) -> Iterator[tuple[int, int, list[str]]]:
        heads, kv_names = self._share("num_attention_heads"), ("num_key_value_heads", "num_attention_heads")
        size = self._size("head_dim") if self.first("head_dim") else self._hidden // (heads * self._ranks)
        kv_heads = 1 if self._ranks % self._size(*kv_names) == 0 else self._share(*kv_names)
        is_gated = self.config.get("attn_output_gate", self.first("model_type") == "qwen3_next")
        queries = 2 * heads if is_gated else heads
        yield (queries + 2 * kv_heads) * size, self._hidden, ["q_proj", "k_proj", "v_proj"]
        yield self._hidden, heads * size, ["o_proj"]

    def _latent_attention(self) -> Iterator[tuple[int, int, list[str]]]:
        heads = self._share("num_attention_heads")
        names = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        latent, plain, rotary, value = map(self._size, names)
        queries = self._size("q_lora_rank") if self.first("q_lora_rank") else 0
        yield queries + latent + rotary, self._hidden, ["kv_a_proj_with_mqa"]
        yield heads * (plain + rotary), queries or self._hidden, ["q_b_proj" if queries else "q_proj"]
        yield heads * (plain + value), latent, ["kv_b_proj"]
        yield self._hidden, heads * value, ["o_proj"]

    def _listed(self, name: str) -> Sequence[Any]:
        if not isinstance(values := self.first(name) or [], list | tuple):
            raise UsageError(f"the model's {name}, {values!r:.80}, is not a list")
        return values

    def _size(self, *names: str) -> int:
        if (name := next(filter(self.config.get, names), None)) is None:
            raise UsageError(f"the model's config has no {names[0]}. Give the sizes with --shape")
        return size_of(name, self.config[name])

    def _share(self, *names: str) -> int:
        if (size := self._size(*names)) % self._ranks:
            name = next(filter(self.config.get, names))
            raise UsageError(f"the model's {name}, {size}, cannot be divided among {self._ranks} GPUs")
        return size // self._ranks
