"""How a decoder of text is called for a token, alone or behind a vision tower, and which of those calls are known."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel

from ..layers import tuned_attention
from ..layers.fixed_cache import cache_name
from ..layers.overlays import stock_class
from ..layers.proof import Unproven, is_stock
from .cache import Form, forms_of

_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_PREPARE = "prepare_inputs_for_generation"
# These give an image's tokens positions in time, height and width. A token of text has the same on each axis.
_IN_THREE_AXES = {"qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v"}
_GRIDS = {"image_grid_thw", "video_grid_thw", "second_per_grid_ts", "mm_token_type_ids"}  # which only make positions
# These promise nothing of their `forward`, because of what it does to images. A step only embeds its token.
_PLAIN_WITHOUT_IMAGES = {"idefics3", "smolvlm", "aya_vision", "cohere2_vision"}
_PREPARE_THEIR_OWN = {"gemma3", "whisper"}  # to drop the prompt's token types; to count positions from the mask


class Start(NamedTuple):
    """What the steps of a request need to know of its prompt."""

    positions: Tensor
    mask: Tensor | None
    is_only_text: bool


class TextSteps:
    has_prompt_graphs = True

    def __init__(self, model: Any) -> None:
        self.model, self.cache_name = model, cache_name(stock_class(model))

    def longest(self) -> int | None:
        """The most tokens that it was trained for."""
        return getattr(self.model.config.get_text_config(decoder=True), "max_position_embeddings", None)

    def room(self, max_context: int) -> int:
        """The tokens of a sequence that the graphs' cache is made for."""
        return max_context

    def towers(self) -> list[nn.Module]:
        """The inner models that only a prompt runs, and so no graph depends on."""
        config = self.model.config.get_text_config(decoder=True)
        models = (module for module in self.model.modules() if isinstance(module, PreTrainedModel))
        return [model for model in models if not _has_config(model, config)]

    def require_known(self) -> None:
        model, config = self.model, self.model.config.get_text_config(decoder=True)
        if config._attn_implementation != tuned_attention.NAME:
            raise Unproven("its attention is not the tuned one")
        kinds = {*(getattr(config, "layer_types", None) or ())}
        is_chunked = getattr(config, "attention_chunk_size", None)
        if model.config.is_encoder_decoder or is_chunked or not kinds <= {"full_attention", "sliding_attention"}:
            raise Unproven("it has more state than a cache of keys and values")
        promiser = model.get_decoder() if model.config.model_type in _PLAIN_WITHOUT_IMAGES else model
        if not getattr(promiser, "_can_compile_fullgraph", False):
            raise Unproven("transformers does not promise that its step is the same for every token")
        for name in ("position_ids", "logits_to_keep"):
            if name not in inspect.signature(model.forward).parameters:
                raise Unproven(f"it takes no {name}")

    def unknown_method(self) -> str | None:
        """Of those that the stock loop calls, and ours does not."""
        for name in (_PREPARE, "_update_model_kwargs_for_generation", "_prefill", "_has_unfinished_sequences"):
            code = getattr(getattr(self.model, name), "__func__", None)
            is_known = name == _PREPARE and self.model.config.model_type in _PREPARE_THEIR_OWN and is_stock(code)
            if not is_known and code is not getattr(GenerationMixin, name):
                return name
        return None

    def forms(self) -> list[Form]:
        """Of the tensors that it caches, from a run on one token."""
        model = self.model
        cache, zeros = DynamicCache(config=model.config), torch.zeros((1, 1), dtype=torch.int64, device=model.device)
        hooks = [tower.register_forward_pre_hook(_refuse_tower) for tower in self.towers()]
        try:
            self.replayed(cache, input_ids=zeros, position_ids=zeros)
        finally:
            for hook in hooks:
                hook.remove()
        forms = forms_of(cache)
        if not forms or any(layer.keys.dtype != model.dtype for layer in cache.layers):
            raise Unproven("it has more state than a cache of keys and values")
        if len({form.window for form in forms} - {None}) > 1:
            raise Unproven("its layers have windows of several sizes")
        return forms

    def replayed(self, cache: Any, **inputs: Any) -> Tensor:
        """The last token's logits, as a graph computes them."""
        return self.ordinary({}, cache, **inputs)

    def ordinary(self, request: dict[str, Any], cache: Any, **inputs: Any) -> Tensor:
        """The same on a stock cache. `request` is what `generate()` has for the model."""
        outputs = self.model(**inputs, **{self.cache_name: cache}, use_cache=True, return_dict=True)
        return outputs.logits[:, -1]  # type: ignore[no-any-return]

    def start_of(self, ids: Tensor, request: dict[str, Any]) -> Start | None:
        """None if a step would get anything that the graphs do not."""
        if type(request.get(self.cache_name)) is not DynamicCache or type(request.get("logits_to_keep")) is not int:
            return None
        others, positions = self._others(request), request.get("position_ids")
        if positions is None or "inputs_embeds" in others:
            return None
        is_only_text = not others and positions.ndim == 2
        if others:
            others = self._others(self.model.prepare_inputs_for_generation(ids, next_sequence_length=1, **request))
        if self.model.config.model_type in _IN_THREE_AXES and positions.ndim == 3:
            if (positions[-3:, :, -1] != positions[-1, :, -1]).any():
                return None
            others, positions = others - _GRIDS, positions[-1]
        return None if others else Start(positions, request.get("attention_mask"), is_only_text)

    def _others(self, inputs: dict[str, Any]) -> set[str]:
        return given(inputs) - {*_INPUTS, "input_ids", self.cache_name}


def given(inputs: dict[str, Any]) -> set[str]:
    """The names of those that hold something."""
    return {name for name, value in inputs.items() if value is not None and (type(value) is not dict or value)}


def _has_config(model: nn.Module, config: Any) -> bool:
    """It, or a part of it."""
    return any(vars(module).get("config") is config for module in model.modules())


def _refuse_tower(tower: nn.Module, _: Any) -> None:
    raise Unproven(f"its step runs a {type(tower).__name__} beside its decoder")
