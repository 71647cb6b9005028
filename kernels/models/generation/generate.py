"""A model's own `generate()` on graphs: which models can have them, and which calls they serve."""

import gc
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from tunedb import TunedbError

from ...adapter import is_watched
from ...quant.weights import QuantizedWeight
from ..layers import calls, tuned_attention
from ..layers.fixed_cache import cache_name
from ..layers.proof import LIBRARIES, Unproven
from . import continuous_batching, loop
from .cache import Form, forms_of, rows_for
from .capture import Uncapturable
from .graphs import Graphs

log = logging.getLogger("tunedb")

DEVICES = ("cuda",)
_TRUSTED = {*LIBRARIES, "tunedb_kernels", "peft"}  # whose modules keep no state that a replay would miss
_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_OPTIONS = "return_dict_in_generate", "cache_implementation", "prefill_chunk_size", "is_assistant"
_REPLACED_STEPS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"  # which a replay never calls


class TunedGeneration(continuous_batching.TunedBatching):
    config: Any
    tunedb_captured: Graphs | None = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A model that leaves its GPU, or its dtype, takes its graphs' memory with it."""
        before = self.device, self.dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if (self.device, self.dtype) != before:
            vars(self).pop("tunedb_captured", None)
        return self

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
        rules, graphs = (logits_processor, stopping_criteria, generation_config), self.tunedb_captured
        decoder = None if synced_gpus or not graphs else _decoder(self, graphs, input_ids, generation_config, inputs)
        if decoder is None:
            return self._stock._sample(self, input_ids, *rules, synced_gpus, streamer, **inputs)

        def prefill() -> Tensor:
            prepared = self.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **inputs)  # type: ignore[operator]
            return self(**prepared, return_dict=True).logits[:, -1]  # type: ignore[no-any-return]

        limits = stopping_criteria.max_length, getattr(self.config, "max_position_embeddings", None)
        try:
            logits = decoder.start(input_ids, inputs[cache_name(self._stock)], prefill)
            return loop.generate(
                decoder.step, input_ids, logits, *rules, streamer, min(filter(None, limits), default=0)
            )
        finally:
            decoder.end()


def capture(model: Any, max_batch: int, max_context: int) -> int:
    """Give the model its graphs, or raise `Unproven`. Gives the bytes that they hold."""
    if not isinstance(model, TunedGeneration) or model.config._attn_implementation != tuned_attention.NAME:
        raise Unproven("its attention is not the tuned one")
    _require_replayable(model)
    forward = partial(_logits, model, cache_name(model._stock))
    gc.collect()  # graphs that were freed during a capture would spoil it
    try:
        with _as_in_generate(model):
            graphs = model.tunedb_captured = Graphs(model, forward, _forms(model, forward), max_batch, max_context)
    except Uncapturable as cause:
        raise Unproven(f"its step cannot be captured: {cause}") from None
    except torch.OutOfMemoryError:
        raise Unproven("the GPU has too little free memory") from None
    except (Unproven, TunedbError):
        raise
    except Exception as error:
        raise Unproven(f"it does not run on a cache of fixed size ({type(error).__name__}: {error})") from error
    return graphs.nbytes


def _require_replayable(model: Any) -> None:
    kinds = {*(getattr(model.config, "layer_types", None) or ())}
    is_chunked = getattr(model.config, "attention_chunk_size", None)
    if model.config.is_encoder_decoder or is_chunked or not kinds <= {"full_attention", "sliding_attention"}:
        raise Unproven("it has more state than a cache of keys and values")
    if not getattr(model, "_can_compile_fullgraph", False):
        raise Unproven("transformers does not promise that its step is the same for every token")
    for name in (*_REPLACED_STEPS, "_sample"):
        if getattr(model._stock, name, None) is not getattr(GenerationMixin, name, ...):
            raise Unproven(f"it has its own {name}")
    for name in ("position_ids", "logits_to_keep"):
        if name not in inspect.signature(model.forward).parameters:
            raise Unproven(f"it takes no {name}")
    for name, module in model.named_modules():
        if is_watched(module):
            raise Unproven(f"{name or 'it'} has a hook")
        if type(module).__module__.partition(".")[0] not in _TRUSTED:
            raise Unproven(f"{name} is a {type(module).__name__}, which may keep state that a replay would miss")
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    if len(devices) > 1 or model.device.type not in DEVICES:
        raise Unproven("it is not on one GPU. Move it there first")


@contextmanager
def _as_in_generate(model: Any) -> Iterator[None]:
    """A model may well be put into evaluation mode only after `accelerate`."""
    training = [module for module in model.modules() if module.training and type(module) is not QuantizedWeight]
    model.eval()
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


def _forms(model: Any, forward: Callable[..., Tensor]) -> list[Form]:
    """Of the tensors that it caches for a token."""
    cache, zeros = DynamicCache(config=model.config), torch.zeros((1, 1), dtype=torch.int64, device=model.device)
    forward(cache, input_ids=zeros, position_ids=zeros)
    forms = forms_of(cache)
    if not forms or any(layer.keys.dtype != model.dtype for layer in cache.layers):
        raise Unproven("it has more state than a cache of keys and values")
    if len({form.window for form in forms} - {None}) > 1:
        raise Unproven("its layers have windows of several sizes")
    return forms


def _logits(model: Any, name: str, cache: Any, **inputs: Any) -> Tensor:
    return model(**inputs, **{name: cache}, use_cache=True, return_dict=True).logits[:, -1]  # type: ignore[no-any-return]


def _decoder(model: Any, graphs: Graphs, ids: Tensor, config: Any, inputs: dict[str, Any]) -> loop.Decoder | None:
    """None if no graph can serve this call."""
    name = cache_name(model._stock)
    cache, mask, positions = (inputs.get(each) for each in (name, "attention_mask", "position_ids"))
    if {key for key, value in inputs.items() if value is not None} - _INPUTS != {name}:
        return None
    if type(cache) is not DynamicCache or getattr(cache, "_is_user_defined", False) or not inputs.get("use_cache"):
        return None
    if any(getattr(config, option, None) for option in _OPTIONS) or calls.autocast_dtype(ids):
        return None
    if not ids.numel() or ids.device != model.device or type(inputs.get("logits_to_keep")) is not int:
        return None
    if positions is None or positions.shape not in (ids.shape, (1, ids.shape[1])) or positions.dtype != torch.int64:
        return None
    if mask is not None:
        is_token = mask.bool().cpu()
        if mask.shape != ids.shape or (is_token[:, :-1] > is_token[:, 1:]).any():
            return None
        mask = None if is_token.all() else mask
    for step in _REPLACED_STEPS:  # a snapshot does not see a name that is new on the model itself
        if getattr(getattr(model, step), "__func__", None) is not getattr(GenerationMixin, step):
            return None
    if not graphs.fits(rows_for(len(ids), mask is not None), ids.shape[1]):
        return None
    if is_watched(model) or not graphs.snapshot.is_of(model):
        if not graphs.was_missed:
            log.warning(
                "the model is in training mode, or has changed since `accelerate`, so it decodes without graphs"
            )
        graphs.was_missed = True
        return None
    return loop.Decoder(model, partial(_logits, model, name), graphs, positions.expand_as(ids), mask)
