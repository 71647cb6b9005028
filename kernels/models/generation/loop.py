"""The loop of `generate()`, on a model's graphs for as long as one fits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from math import gcd
from typing import Any

import torch
from torch import Tensor

from .sampler import Sampler

PART = 256


def generate(
    step: Callable[[Tensor], Tensor],
    ids: Tensor,
    logits: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    limit: int,
) -> Tensor:
    """As the stock loop. Up to `limit` tokens, a step starts before the host learns whether it is needed."""
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    unfinished = ids.new_ones(len(ids), dtype=torch.bool)
    sampler = Sampler(processors, logits) if config.do_sample else None
    aside = _Aside(ids.device)
    while True:
        tokens, spoilt = sampler(ids, logits) if sampler else (_argmax(processors(ids, logits)), None)
        if pads:
            tokens = tokens.where(unfinished, config._pad_token_tensor)
        aside.follow()
        is_ahead = ids.shape[1] + 1 < limit
        if is_ahead:
            logits = step(tokens)
        with aside.running():
            ids = torch.cat([ids, tokens[:, None]], 1)
            if spoilt is not None and spoilt.any():
                raise RuntimeError("a token cannot be drawn: its scores hold NaN or inf, or are all -inf")
            unfinished = unfinished & ~criteria(ids, None)
            streamed = None if streamer is None else tokens.to("cpu", copy=True)
            goes_on = unfinished.to("cpu").any()
        if streamer is not None:
            streamer.put(streamed)
        if not goes_on:
            break
        if not is_ahead:
            logits = step(tokens)
    if streamer is not None:
        streamer.end()
    return aside.handed_over(ids)


def _argmax(scores: Tensor) -> Tensor:
    """PyTorch gives a whole row to one block of threads, so a vocabulary takes a third of the time in parts."""
    width = gcd(scores.shape[1], PART)
    peaks, places = scores.unflatten(1, (-1, width)).max(2)
    part = peaks.argmax(1, keepdim=True)
    return torch.add(places.gather(1, part), part, alpha=width)[:, 0]


class _Aside:
    """A second stream, for the dozen small launches of a token that the next step need not wait for."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def follow(self) -> None:
        """Its next work waits for all that the current stream has been given so far."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    @contextmanager
    def running(self) -> Iterator[None]:
        """What is launched inside has ended afterwards."""
        try:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                yield
        finally:
            if self._stream:
                self._stream.synchronize()

    def handed_over(self, tensor: Tensor) -> Tensor:
        """A copy in the current stream's memory, which the caller may then use and free as any other."""
        if self._stream:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor.clone()
