"""A model's own `generate()` on graphs: which models can have them, and which calls they serve."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from tunedb import TunedbError

from ...adapter import is_watched
from ...quant.weights import QuantizedWeight
from ..layers import calls
from ..layers.proof import LIBRARIES, Unproven
from ..layers.recognition import is_whisper
from . import continuous_batching, loop
from .cache import rows_for
from .capture import Uncapturable
from .decoder import Decoder
from .graphs import Graphs
from .text_steps import Start, TextSteps
from .whisper_steps import WhisperSteps

log = logging.getLogger("tunedb")

DEVICES = ("cuda",)
_TRUSTED = {*LIBRARIES, "tunedb_kernels", "peft"}  # whose modules keep no state that a replay would miss
_OPTIONS = "return_dict_in_generate", "cache_implementation", "prefill_chunk_size", "is_assistant"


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
        steps = _steps_of(self)
        decoder = None if synced_gpus or not graphs else _decoder(steps, graphs, input_ids, generation_config, inputs)
        if decoder is None:
            return self._stock._sample(self, input_ids, *rules, synced_gpus, streamer, **inputs)

        def prefill() -> Tensor:
            prepared = self.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **inputs)  # type: ignore[operator]
            return self(**prepared, return_dict=True).logits[:, -1]  # type: ignore[no-any-return]

        limits = stopping_criteria.max_length, steps.longest()
        try:
            logits = decoder.start(input_ids, inputs[steps.cache_name], prefill)
            return loop.generate(
                decoder.step, input_ids, logits, *rules, streamer, min(filter(None, limits), default=0)
            )
        finally:
            decoder.end()


def capture(model: Any, max_batch: int, max_context: int) -> int:
    """Give the model its graphs, or raise `Unproven`. Gives the bytes that they hold."""
    if not isinstance(model, TunedGeneration):
        raise Unproven("its attention is not the tuned one")
    steps = _steps_of(model)
    _require_replayable(model, steps)
    gc.collect()  # graphs that were freed during a capture would spoil it
    try:
        with _as_in_generate(model):
            graphs = model.tunedb_captured = Graphs(steps, max_batch, steps.room(max_context))
    except Uncapturable as cause:
        raise Unproven(f"its step cannot be captured: {cause}") from None
    except torch.OutOfMemoryError:
        raise Unproven("the GPU has too little free memory") from None
    except (Unproven, TunedbError):
        raise
    except Exception as error:
        raise Unproven(f"it does not run on a cache of fixed size ({type(error).__name__}: {error})") from error
    return graphs.nbytes


def _steps_of(model: Any) -> TextSteps:
    return WhisperSteps(model) if is_whisper(model) else TextSteps(model)


def _require_replayable(model: Any, steps: TextSteps) -> None:
    steps.require_known()
    if model._stock._sample is not GenerationMixin._sample:
        raise Unproven("it has its own _sample")
    if method := steps.unknown_method():
        raise Unproven(f"it has its own {method}")
    in_towers = {module for tower in steps.towers() for module in tower.modules()}
    for name, module in model.named_modules():
        if module in in_towers:
            continue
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


def _decoder(steps: TextSteps, graphs: Graphs, ids: Tensor, config: Any, inputs: dict[str, Any]) -> Decoder | None:
    """None if no graph can serve this call."""
    model = steps.model
    if getattr(inputs.get(steps.cache_name), "_is_user_defined", False) or not inputs.get("use_cache"):
        return None
    if any(getattr(config, option, None) for option in _OPTIONS) or calls.autocast_dtype(ids):
        return None
    # A snapshot does not see a method that is new on the model itself.
    if not ids.numel() or ids.device != model.device or steps.unknown_method():
        return None
    if (start := steps.start_of(ids, inputs)) is None:
        return None
    positions, mask, is_only_text = start
    if positions.shape not in (ids.shape, (1, ids.shape[1])) or positions.dtype != torch.int64:
        return None
    if mask is not None:
        is_token = mask.bool().cpu()
        if mask.shape != ids.shape or (is_token[:, :-1] > is_token[:, 1:]).any():
            return None
        mask = None if is_token.all() else mask
    if not graphs.fits(rows_for(len(ids), mask is not None), ids.shape[1]):
        return None
    if is_watched(model) or not graphs.snapshot.is_of(model):
        if not graphs.was_missed:
            log.warning(
                "the model is in training mode, or has changed since `accelerate`, so it decodes without graphs"
            )
        graphs.was_missed = True
        return None
    return Decoder(model, partial(steps.ordinary, inputs), graphs, Start(positions.expand_as(ids), mask, is_only_text))
