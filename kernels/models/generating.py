"""A model's own `generate()` on replayed steps, and its `generate_batch()` on `varlen_attention`."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from ..adapter import is_watched
from ..quant.weights import QuantizedWeight
from . import batching, calls, interface
from .modules import Overlay
from .proof import LIBRARIES
from .stepping import Stepper

DEVICES = ("cuda",)
_TRUSTED = {*LIBRARIES, "tunedb_kernels", "peft"}  # whose modules keep no state that a replay would miss
_INPUTS = {"attention_mask", "position_ids", "cache_position", "use_cache", "logits_to_keep"}
_OPTIONS = "return_dict_in_generate", "cache_implementation", "prefill_chunk_size", "is_assistant"


class TunedGeneration(Overlay):
    config: Any
    tunedb_graphs = False

    @classmethod
    def prove(cls, module: Any) -> None:
        """Each call is looked at by itself."""

    def init_continuous_batching(self, *args: Any, **named: Any) -> Any:
        start = self._stock.init_continuous_batching
        return batching.manager(self, start, *args, **named)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        rules = logits_processor, stopping_criteria, generation_config
        if self.tunedb_graphs and not synced_gpus and (name := _replayable(self, input_ids, generation_config, inputs)):
            return _decode(self, input_ids, *rules, streamer, name, inputs)
        return self._stock._sample(self, input_ids, *rules, synced_gpus, streamer, **inputs)


def obstacle(model: Any) -> str | None:
    """What keeps all of a model's steps from being replayed."""
    kinds = {*(getattr(model.config, "layer_types", None) or ())}
    if model.config.is_encoder_decoder or not kinds <= {"full_attention", "sliding_attention"}:
        return "it has more state than a cache of keys and values"
    if not getattr(model, "_can_compile_fullgraph", False):
        return "transformers does not promise that its step is the same for every token"
    for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample"):
        if getattr(model._stock, name, None) is not getattr(GenerationMixin, name, ...):
            return f"it has its own {name}"
    return None


def _replayable(model: Any, ids: Tensor, config: Any, inputs: dict[str, Any]) -> str | None:
    """The name of its cache among the inputs, if a graph can serve this call."""
    others = [name for name, value in inputs.items() if value is not None and name not in _INPUTS]
    if len(others) != 1 or type(cache := inputs[others[0]]) is not DynamicCache:
        return None
    is_ours = inputs.get("use_cache") and not (cache.get_seq_length() or getattr(cache, "_is_user_defined", False))
    is_plain = not any(getattr(config, name, None) for name in _OPTIONS) and not calls.autocast_dtype(ids)
    if not (
        is_ours and is_plain and ids.device.type in DEVICES and model.config._attn_implementation == interface.NAME
    ):
        return None
    for module in model.modules():
        is_training = module.training and not isinstance(module, QuantizedWeight)  # which is made later than its model
        if is_training or is_watched(module) or type(module).__module__.partition(".")[0] not in _TRUSTED:
            return None
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if positions is None or positions.ndim != 2 or model.device != ids.device:
        return None
    return others[0] if mask is None or (mask.shape == ids.shape and not (mask[:, :-1] > mask[:, 1:]).any()) else None


def _decode(
    model: Any, ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, name: str, inputs: Any
) -> Tensor:
    """As the stock loop, but each step starts before the host learns whether the one before it was the last."""
    inputs[name] = cache = DynamicCache()  # whose layers all keep every key
    first = model.prepare_inputs_for_generation(ids, is_first_iteration=True, **inputs)
    logits, mask = model(**first, return_dict=True).logits, inputs.get("attention_mask")
    positions, limit = (
        (inputs["position_ids"][:, -1:] + 1).expand(len(ids), 1).contiguous(),
        criteria.max_length or 2**30,
    )
    step = Stepper(model, name, cache, positions, None if mask is None or mask.all() else mask, limit)
    limit = min(limit, getattr(model.config, "max_position_embeddings", None) or limit)
    pads, unfinished = any(hasattr(each, "eos_token_id") for each in criteria), ids.new_ones(len(ids), dtype=torch.bool)
    while True:
        scores = processors(ids, logits[:, -1].to(torch.float32, copy=True))
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        tokens = tokens.where(unfinished, config._pad_token_tensor) if pads else tokens
        ids = torch.cat([ids, tokens[:, None]], 1)
        unfinished &= ~criteria(ids, None)
        news = [each.to("cpu", non_blocking=True, copy=True) for each in (unfinished, tokens)[: 1 + bool(streamer)]]
        arrival = torch.cuda.current_stream(ids.device).record_event() if ids.is_cuda else None
        logits = step(tokens) if ids.shape[1] < limit else None
        if arrival:
            arrival.synchronize()
        if streamer:
            streamer.put(news[1])
        if not news[0].any():
            break
        logits = step(tokens) if logits is None else logits
    if streamer:
        streamer.end()
    model.tunedb_graphs = step.is_capturable or not ids.is_cuda
    return ids
