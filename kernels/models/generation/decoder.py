"""One request's way through a model: on its graphs for as long as one fits, and then on the stock cache."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import Request, emptied, refilled
from .graphs import Forward, Graphs
from .text_steps import Start


class Decoder:
    """Gives the logits of one request's next tokens, in float32, in a tensor that is the caller's to change."""

    def __init__(self, model: Any, forward: Forward, graphs: Graphs, start: Start) -> None:
        """The mask of `start` pads on the left, and is None if there is no padding."""
        positions, mask, self._is_only_text = start
        self._model, self._forward, self._graphs = model, forward, graphs
        self._positions, self._mask = positions, mask
        length = positions.shape[1]
        padding = None if mask is None else (mask == 0).sum(1, keepdim=True)
        self._request = Request(length, positions[:, -1:] + (1 - length), padding)
        self._stock_cache: Any = None  # once the request has outgrown the graphs

    def start(self, ids: Tensor, cache: Any, prefill: Callable[[], Tensor]) -> Tensor:
        """`prefill` runs the prompt in the ordinary way, into `cache`."""
        logits = self._graphs.prompt(self._request, ids, self._positions) if self._is_only_text else None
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
