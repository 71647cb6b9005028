"""The loop of `generate()`, on a model's graphs for as long as one fits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import Request, emptied, refilled
from .graphs import Forward, Graphs
from .sampler import Sampler


class Decoder:
    """Gives the logits of one request's next tokens, in float32, in a tensor that is the caller's to change."""

    def __init__(self, model: Any, forward: Forward, graphs: Graphs, positions: Tensor, mask: Tensor | None) -> None:
        """`positions` are the prompt's. `mask` pads on the left, and is None if there is no padding."""
        self._model, self._forward, self._graphs = model, forward, graphs
        self._positions, self._mask = positions, mask
        length = positions.shape[1]
        padding = None if mask is None else (mask == 0).sum(1, keepdim=True)
        self._request = Request(length, positions[:, -1:] + (1 - length), padding)
        self._stock_cache: Any = None  # once the request has outgrown the graphs

    def start(self, ids: Tensor, cache: Any, prefill: Callable[[], Tensor]) -> Tensor:
        """`prefill` runs the prompt in the ordinary way, into `cache`."""
        logits = self._graphs.prompt(self._request, ids, self._positions)
        if logits is None:
            logits = prefill().to(torch.float32, copy=True)
            self._request.parked = emptied(cache, self._graphs.forms)
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        request = self._request
        if self._stock_cache is None:
            if (logits := self._graphs.step(request, tokens)) is not None:
                return logits
            assert request.parked is not None
            self._stock_cache = refilled(self._model.config, self._graphs.forms, request.parked, request.length)
            request.parked = None
        inputs = {"input_ids": tokens[:, None], "position_ids": request.ahead + request.length}
        request.length += 1
        if self._mask is not None:
            inputs["attention_mask"] = F.pad(self._mask, (0, request.length - self._mask.shape[1]), value=1)
        return self._forward(self._stock_cache, **inputs).to(torch.float32, copy=True)

    def end(self) -> None:
        self._graphs.leave(self._request)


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
    while True:
        if sampler:
            odds, tokens = sampler.draw(ids, logits)
            odds = odds.to("cpu", non_blocking=True)
        else:
            tokens = processors(ids, logits).argmax(-1)
        if pads:
            tokens = tokens.where(unfinished, config._pad_token_tensor)
        ids = torch.cat([ids, tokens[:, None]], 1)
        unfinished &= ~criteria(ids, None)
        goes_on = unfinished.to("cpu", non_blocking=True, copy=True)
        streamed = None if streamer is None else tokens.to("cpu", non_blocking=True, copy=True)
        arrival = torch.cuda.current_stream(ids.device).record_event() if ids.is_cuda else None
        is_ahead = ids.shape[1] < limit
        if is_ahead:
            logits = step(tokens)
        if arrival:
            arrival.synchronize()
        if sampler and odds.isnan().any():
            raise RuntimeError("a token cannot be drawn: its scores hold NaN or inf, or are all -inf")
        if streamer is not None:
            streamer.put(streamed)
        if not goes_on.any():
            break
        if not is_ahead:
            logits = step(tokens)
    if streamer is not None:
        streamer.end()
    return ids
