"""A model's decoding step, on tensors that stay where they are, so that a CUDA graph can replay it.

A graph serves one call of `generate()`. Capturing costs about as much as a token, and so no graph can outlive a change
to the model, or hold on to a cache.
"""

import logging
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from ..tensors import power_of_two

SPARE = 512  # tokens that a new cache has room for, at least

log, _local = logging.getLogger("tunedb"), threading.local()


class StepLayer(StaticLayer):  # type: ignore[misc]
    """All layers share one `cumulative_length`, which the step moves on when it ends."""

    keys: Tensor
    values: Tensor

    def __init__(self, earlier: Any, room: int, length: int, place: Tensor) -> None:
        super().__init__(room)
        self.lazy_initialization(earlier.keys, earlier.values)
        self.keys[:, :, :length], self.values[:, :, :length] = (
            earlier.keys[:, :, :length],
            earlier.values[:, :, :length],
        )
        self.cumulative_length = place

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        place = self.cumulative_length.view(1)
        return self.keys.index_copy_(2, place, keys), self.values.index_copy_(2, place, values)


class Stepper:
    """Call it with each sequence's last token, for the logits of the next. The next call overwrites those."""

    def __init__(self, model: Any, name: str, filled: Any, positions: Tensor, mask: Tensor | None, limit: int) -> None:
        """It empties the `filled` cache, which the model takes as `name`. `mask` pads only on the left."""
        self._model, self._name, self._limit, self._length = model, name, limit, filled.get_seq_length()
        self._tokens, self._positions, self._mask = torch.empty_like(positions), positions.clone(), mask
        self._place, self._room, self.is_capturable = positions.new_full((), self._length), 0, positions.is_cuda
        self._cache = Cache(layers=[*filled.layers])
        self._cache.tunedb_is_stepped = True
        self._replay: Callable[[], Tensor] | None = None
        filled.layers.clear()

    def __call__(self, tokens: Tensor) -> Tensor:
        self._tokens.copy_(tokens[:, None])
        if self._length >= self._room:
            self._grow()  # this step runs by itself, and so compiles and loads what the graph will need
        elif self._replay is None and self.is_capturable:
            self._replay = captured(self._step, tokens.device)
            self.is_capturable = self._replay is not None
        self._length += 1
        return (self._replay or self._step)()

    def _grow(self) -> None:
        self._room = min(power_of_two(self._length + SPARE), max(-(-self._limit // 64) * 64, self._length + 1))
        layers, self._replay = self._cache.layers, None
        for number in range(len(layers)):  # one by one, so that there are never two whole caches
            layers[number] = StepLayer(layers[number], self._room, self._length, self._place)
        if self._mask is not None:
            self._mask = torch.nn.functional.pad(self._mask.bool(), (0, self._room - self._mask.shape[1]), value=True)
            self._mask.tunedb_is_left_padded = True  # type: ignore[attr-defined]

    def _step(self) -> Tensor:
        named = {"attention_mask": self._mask, "position_ids": self._positions, self._name: self._cache}
        logits = self._model(input_ids=self._tokens, **named, use_cache=True, return_dict=True).logits
        self._place += 1
        self._positions += 1
        return logits  # type: ignore[no-any-return]


def captured(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor] | None:
    """A thread keeps its last graph, whose pool of memory the next one takes over."""
    stream, last = vars(_local).pop(f"{device}", None) or (torch.cuda.Stream(device), None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.stream(stream):
        try:
            graph.capture_begin(last and last.pool(), capture_error_mode="thread_local")
            try:
                logits = step()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            log.warning("the model's step cannot be captured, so it is decoded without a graph: %s", cause)
            _end_failed_capture()
            return None
    vars(_local)[f"{device}"] = stream, graph
    return lambda: graph.replay() or logits  # type: ignore[func-returns-value]


def _end_failed_capture() -> None:
    """The random generator believes itself in a capture until one has ended well."""
    with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
        (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
