"""The loop of `generate()`, on a model's graphs for as long as one fits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .sampler import Sampler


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
            tokens, spoilt = sampler(ids, logits)
            spoilt = spoilt.to("cpu", non_blocking=True)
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
        if sampler and spoilt.any():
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
