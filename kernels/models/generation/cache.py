"""A cache of keys and values at fixed addresses, as a graph needs it, and how a request moves in and out of one.

Tensors of one form are stacked, so that one copy moves them all. A windowed layer has room for its window and `SLACK`
tokens more. When that is full, the request moves out and in again, which keeps only the window. The layers that attend
to an encoder come after the others, and no step writes to them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from ..layers.fixed_cache import FixedCache, FixedLayer, Seen

SLACK = 64


class Form(NamedTuple):
    """Of one layer's keys, or of its values."""

    window: int | None
    heads: int
    size: int
    encoded: int = 0  # where it attends to an encoder: how many positions that has

    def room(self, tokens: int) -> int:
        if self.encoded:
            return self.encoded
        return tokens if self.window is None else min(tokens, self.window + SLACK)

    def kept(self, tokens: int) -> int:
        """How many of so many tokens the next one may see."""
        if self.encoded:
            return self.encoded
        return tokens if self.window is None else min(tokens, self.window - 1)


Stacks = dict[Form, Tensor]  # each is [tensors, batch, heads, tokens, size]


@dataclass(eq=False)
class Request:
    """The sequences of one call of `generate()`."""

    length: int  # the tokens of each that have been through the model, padding included
    ahead: Tensor  # [batch, 1]: the next token's position, less `length`
    padding: Tensor | None  # [batch, 1]: the tokens of padding on the left
    parked: Stacks | None = None  # its keys and values, while they are in no cache

    @property
    def rows(self) -> int:
        return rows_for(len(self.ahead), self.padding is not None)


def rows_for(batch: int, is_padded: bool) -> int:
    """A cache of one row has no mask, which saves its step some launches."""
    return max(batch, 2) if is_padded else batch


def forms_of(cache: Any) -> list[Form] | None:
    """Of a filled cache: each layer's keys, and then its values. None if it holds anything else."""
    forms = []
    for half, is_encoded in _halves(cache):
        for layer in half.layers:
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or not layer.is_initialized:
                return None
            window, encoded = getattr(layer, "sliding_window", None), layer.keys.shape[2] if is_encoded else 0
            forms += [Form(window, tensor.shape[1], tensor.shape[3], encoded) for tensor in (layer.keys, layer.values)]
    return forms


def _halves(cache: Any) -> list[tuple[DynamicCache, bool]]:
    """Each with whether it holds an encoder's keys."""
    if isinstance(cache, EncoderDecoderCache):
        return [(cache.self_attention_cache, False), (cache.cross_attention_cache, True)]
    return [(cache, False)]


def shapes_of(forms: Sequence[Form], batch: int, room: int) -> dict[Form, tuple[int, ...]]:
    return {form: (count, batch, form.heads, form.room(room), form.size) for form, count in Counter(forms).items()}


def size_of(forms: Sequence[Form], batch: int, room: int) -> int:
    """The values in such a cache."""
    return sum(map(prod, shapes_of(forms, batch, room).values()))


def emptied(cache: Any, forms: Sequence[Form]) -> Stacks:
    """Takes all that the next token may see out of the cache."""
    length, layers = cache.get_seq_length(), []
    for half, _ in _halves(cache):
        layers += [layer for layer in half.layers if layer.is_initialized]  # it may have as many as the encoder
        half.layers.clear()
    found: dict[Form, list[Tensor]] = {form: [] for form in forms}
    tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    for form, tensor in zip(forms, tensors, strict=True):
        found[form].append(tensor[:, :, tensor.shape[2] - form.kept(length) :])
    return {form: torch.stack(parts) for form, parts in found.items()}


def refilled(config: Any, forms: Sequence[Form], stacks: Stacks, length: int) -> Any:
    """The stock cache, as it would be after `length` tokens."""
    cache, encoded = DynamicCache(config=config), DynamicCache()
    for number, (keys, values, form) in enumerate(_by_layer(forms, stacks)):
        if form.encoded:
            encoded.update(keys, values, len(encoded))
        else:
            cache.update(keys, values, number)
        if form.window is not None:
            cache.layers[number].cumulative_length = length
    return EncoderDecoderCache(cache, encoded) if len(encoded) else cache


def _by_layer(forms: Sequence[Form], stacks: Mapping[Form, Tensor]) -> Iterator[tuple[Tensor, Tensor, Form]]:
    tensors = {form: iter(stack.unbind()) for form, stack in stacks.items()}
    for keys, values in zip(forms[::2], forms[1::2], strict=True):
        yield next(tensors[keys]), next(tensors[values]), keys


class StepCache(FixedCache):
    """Views of the start of `memory`, which all of a model's caches share. The forms have at most one window."""

    def __init__(self, forms: Sequence[Form], memory: Tensor, batch: int, room: int) -> None:
        shapes = shapes_of(forms, batch, room)
        sizes = [prod(shape) for shape in shapes.values()]
        self._memory = memory[: sum(sizes)]
        parts = zip(shapes.items(), self._memory.split(sizes), strict=True)
        self._stacks = {form: part.view(shape) for (form, shape), part in parts}
        self._rooms = {form.window: form.room(room) for form in forms if not form.encoded}
        self._slots = torch.arange(room, device=memory.device)
        self._is_token = {window: memory.new_ones((batch, n), dtype=torch.bool) for window, n in self._rooms.items()}
        self.seen = Seen(self._slots, *(memory.new_zeros(batch, dtype=torch.int32) for _ in range(2)))
        self._dropped = dict.fromkeys(self._rooms, 0)  # the first tokens, which a windowed layer no longer holds
        # One launch moves all the counts on. Each starts at a multiple of 16 bytes.
        self._counts = memory.new_zeros(4 + batch, dtype=torch.int64)
        self._length, self.positions = self._counts[0], self._counts[4:, None]
        self._places = {window: self._length if window is None else self._counts[2] for window in self._rooms}
        layers = [
            FixedLayer(keys, values, form.window is not None, self._places[form.window], self._length)
            for keys, values, form in _by_layer(forms, self._stacks)
        ]
        super().__init__(layers=layers)

    def get_query_offset(self, layer_idx: int = 0) -> Tensor:
        return self.layers[layer_idx].place  # type: ignore[no-any-return]

    def for_a_prompt(self, length: int) -> FixedCache:
        """Its first so many tokens, as an empty cache."""
        start = self._counts.new_zeros(())
        layers = [
            FixedLayer(layer.keys[:, :, :length], layer.values[:, :, :length], layer.is_sliding, start, 0)
            for layer in self.layers
        ]
        return FixedCache(layers=layers)

    def mask_of_a_step(self) -> Tensor | None:
        """The model's `attention_mask`. Windowed layers count from a later token, so their place carries their own."""
        for window, is_token in self._is_token.items():
            if window is not None:
                is_near = self._slots[: self._rooms[window]] > self._places[window] - window
                self._places[window].tunedb_padding = _as_left_padded(is_token & is_near)  # type: ignore[attr-defined]
        if None not in self._is_token:
            return None
        torch.add(self._length.expand(len(self.positions)), 1, out=self.seen.ends)
        self._length.tunedb_seen = self.seen  # type: ignore[attr-defined]
        return None if len(self.positions) == 1 else _as_left_padded(self._is_token[None])

    def advance(self) -> None:
        self._counts += 1

    def has_room(self, length: int) -> bool:
        """For one more token of the request that is in it."""
        return all(length - self._dropped[window] < room for window, room in self._rooms.items())

    def clear(self) -> None:
        """Attention weighs what it may not see by zero, which would not hide another request's NaN."""
        self._memory.zero_()

    def admit(self, request: Request) -> None:
        """Take in what is parked. With nothing parked, the request's whole prompt is here already."""
        batch = len(request.ahead)
        self._dropped = dict.fromkeys(self._rooms, 0)
        for form, parked in (request.parked or {}).items():
            self._stacks[form][:, :batch, :, : parked.shape[3]] = parked
            if not form.encoded:
                self._dropped[form.window] = request.length - parked.shape[3]
        self._counts.zero_()
        self._length.fill_(request.length)
        self.seen.starts.zero_()
        if request.padding is not None:
            self.seen.starts[:batch] = request.padding[:, 0]
        torch.add(request.ahead, request.length, out=self.positions[:batch])
        for window, dropped in self._dropped.items():
            if window is not None:
                self._places[window].fill_(request.length - dropped)
            self._is_token[window].fill_(True)
            if request.padding is not None:
                self._is_token[window][:batch] = self._slots[: self._rooms[window]] >= request.padding - dropped
        request.parked = None

    def park(self, request: Request) -> None:
        """Copy out all that the request's next token may see."""
        parked = {}
        for form, stack in self._stacks.items():
            end = form.encoded or request.length - self._dropped[form.window]
            parked[form] = stack[:, : len(request.ahead), :, end - form.kept(request.length) : end].clone()
        request.parked = parked


def _as_left_padded(mask: Tensor) -> Tensor:
    mask.tunedb_is_left_padded = True  # type: ignore[attr-defined]
    return mask
