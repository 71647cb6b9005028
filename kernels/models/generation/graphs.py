"""A model's graphs: a decoding step for each batch size and length that fits their memory, and short prompts.

They all work in one cache, which holds one request at a time. A request that finds another there parks that one's keys
and values in memory of their own. So threads take turns token by token, and none waits while another's streamer or
logits processor runs.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tunedb import MissError

from ...tensors import power_of_two
from . import MOST_BATCH
from .cache import Request, StepCache, size_of
from .capture import Pool
from .snapshot import Snapshot
from .text_steps import TextSteps

LEAST_ROOM = 512  # in tokens. Each next size has twice as much
PROMPTS = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512)  # a longer one keeps the GPU busy without a graph
SHARE_OF_FREE_MEMORY = 0.25

Forward = Callable[..., Tensor]  # takes a cache, and the model's inputs by name; gives the last token's logits


class Step(NamedTuple):
    cache: StepCache
    tokens: Tensor
    run: Callable[[], Tensor]


class Prompt(NamedTuple):
    cache: Any
    inputs: Tensor  # [2, 1, length]: the tokens and their positions, padded on the right
    last: Tensor  # the place of the last real token
    run: Callable[[], Tensor]


class Graphs:
    """It does not refer to the model, so that both are freed as soon as the program drops that."""

    def __init__(self, steps: TextSteps, max_batch: int, max_context: int) -> None:
        model, forward, forms = steps.model, steps.replayed, steps.forms()
        self.forms, self._device = forms, model.device
        self._windows = [*{form.window: form for form in forms if not form.encoded}.values()]
        self._least_room = min(LEAST_ROOM, power_of_two(max_context))
        self._pool = Pool(self._device) if self._device.type == "cuda" else None
        self._lock = threading.Lock()
        self._stream = torch.cuda.current_stream(self._device) if self._pool else None
        self._tenant: tuple[Request, Step] | None = None
        self._steps: dict[tuple[int, ...], Step] = {}
        self._prompts: dict[int, Prompt] = {}
        self.was_missed = False  # by a request that found the model changed

        sizes = self._sizes(model.dtype, steps.longest() or max_context, max_batch, max_context)
        memory = torch.zeros(max(sizes.values()), dtype=model.dtype, device=self._device)
        for batch, room in sorted(sizes, reverse=True):  # the largest first, so that the others fit in its pool
            try:
                self._add_step(forward, StepCache(forms, memory, batch, room), self._key(batch, room))
            except MissError:  # a strict database need only cover the limits
                if batch <= max_batch and room <= power_of_two(max_context):
                    raise
        if steps.has_prompt_graphs:
            self._add_prompts(forward, max_context)
        self.nbytes = memory.nbytes + (self._pool.nbytes() if self._pool else 0)
        self.snapshot = Snapshot(model, steps.towers())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model has no graphs: these read the original's weights."""
        return type(None), ()

    def fits(self, rows: int, length: int) -> bool:
        """Whether a graph can decode the token that follows so many."""
        return self._key(rows, length + 1) in self._steps

    def prompt(self, request: Request, ids: Tensor, positions: Tensor) -> Tensor | None:
        """The logits of the first new token, or None if no graph takes this prompt."""
        length = min((n for n in self._prompts if n >= request.length), default=None)
        if length is None or request.rows > 1:
            return None
        prompt, step = self._prompts[length], self._steps[self._key(1, 1)]
        inputs = F.pad(torch.stack([ids, positions]), (0, length - request.length))
        with self._turn():
            self._evict()
            step.cache.clear()
            prompt.inputs.copy_(inputs)
            prompt.last.fill_(request.length - 1)
            logits = prompt.run().to(torch.float32, copy=True)
            step.cache.admit(request)
            self._tenant = request, step
        return logits

    def step(self, request: Request, tokens: Tensor) -> Tensor | None:
        """The logits of the token after these. None if no graph fits, and then the request is parked."""
        with self._turn():
            step = self._place(request)
            if step is None:
                return None
            step.tokens[: len(tokens), 0] = tokens
            logits = step.run()[: len(tokens)].to(torch.float32, copy=True)
            request.length += 1
        return logits

    def leave(self, request: Request) -> None:
        with self._lock:
            if self._tenant and self._tenant[0] is request:
                self._tenant = None

    def _place(self, request: Request) -> Step | None:
        if self._tenant and self._tenant[0] is request:
            if self._tenant[1].cache.has_room(request.length):
                return self._tenant[1]
            self._evict()
        if self._stream:
            for stack in (request.parked or {}).values():  # which another thread may have made on its own stream
                stack.record_stream(self._stream)
        step = self._steps.get(self._key(request.rows, request.length + 1))
        if step:
            self._evict()
            step.cache.clear()
            step.cache.admit(request)
            self._tenant = request, step
        return step

    def _evict(self) -> None:
        if self._tenant:
            request, step = self._tenant
            step.cache.park(request)
            self._tenant = None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._stream and (stream := torch.cuda.current_stream(self._device)) != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
            yield

    def _key(self, rows: int, tokens: int) -> tuple[int, ...]:
        """Where every layer has a window, all lengths beyond it share a graph."""
        room = max(power_of_two(tokens), self._least_room)
        return power_of_two(rows), *(form.room(room) for form in self._windows)

    def _sizes(self, dtype: torch.dtype, longest: int, max_batch: int, max_context: int) -> dict[tuple[int, int], int]:
        """The values in the cache of each batch size and room that is to have a graph."""
        values = partial(size_of, self.forms)
        max_batch, max_context = power_of_two(max_batch), power_of_two(max_context)
        most = values(max_batch, max_context)
        if self._pool:
            idle = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            free = torch.cuda.mem_get_info(self._device)[0] + idle
            most = min(most, int(free * SHARE_OF_FREE_MEMORY) // dtype.itemsize)
        found: dict[tuple[int, ...], tuple[int, int]] = {}
        for batch in _doubling(1, max(MOST_BATCH, max_batch)):
            for room in _doubling(self._least_room, max(power_of_two(longest), max_context)):
                if values(batch, room) <= most:
                    found.setdefault(self._key(batch, room), (batch, room))
        if not found:
            raise torch.OutOfMemoryError(f"the GPU has no room for a cache of {self._least_room} tokens")
        return {size: values(*size) for size in found.values()}

    def _add_step(self, forward: Forward, cache: StepCache, key: tuple[int, ...]) -> None:
        tokens = torch.zeros_like(cache.positions)

        def step() -> Tensor:
            mask = cache.mask_of_a_step()
            logits = forward(cache, input_ids=tokens, position_ids=cache.positions, attention_mask=mask)
            cache.advance()
            return logits

        self._steps[key] = Step(cache, tokens, self._captured(step))

    def _add_prompts(self, forward: Forward, max_context: int) -> None:
        cache = self._steps[self._key(1, 1)].cache
        room = min(max_context, *(form.room(self._least_room) for form in self._windows))
        for length in reversed([length for length in PROMPTS if length <= room]):
            inputs = torch.zeros((2, 1, length), dtype=torch.int64, device=self._device)
            last, empty = inputs.new_zeros(1), cache.for_a_prompt(length)
            run = partial(forward, empty, input_ids=inputs[0], position_ids=inputs[1], logits_to_keep=last)
            if not self._prompts and not _ignores_later_tokens(run, inputs[0]):
                return
            self._prompts[length] = Prompt(empty, inputs, last, self._captured(run))

    def _captured(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        function()  # which compiles and loads what the graph will launch
        return self._pool.capture(function) if self._pool else function


def _doubling(first: int, last: int) -> list[int]:
    return [first << power for power in range((last // first).bit_length())]


def _ignores_later_tokens(first_logits: Callable[[], Tensor], ids: Tensor) -> bool:
    """Only then can a prompt be padded on the right."""
    ids[:, 1:] = 1
    before = first_logits().float()
    ids[:, 1:] = 2
    return bool((first_logits() - before).abs().max() <= 0.01 * before.abs().max())
