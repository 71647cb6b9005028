"""Drawing a request's next tokens: those that the stock loop draws from the same seed, with no sort."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import tunedb

from ...rows import draw, top_k_top_p
from ...tensors import MAX_SIZE
from ..layers.proof import is_stock


class Sampler:
    def __init__(self, processors: Any, logits: Tensor) -> None:
        """`logits` are the first token's."""
        self._form = _form(logits)
        self._is_tuned = not tunedb.is_batch_invariant()
        self._processors = _fused(processors, logits) if self._is_tuned else processors

    def __call__(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, and which rows' scores have no softmax. The noise is what `torch.multinomial` would make."""
        scores = self._processors(ids, logits)
        way = draw.op if self._is_tuned and _form(scores) == self._form else draw.by_softmax
        return way(scores, torch.empty_like(scores, memory_format=torch.contiguous_format).exponential_())


class _Cut:
    """Stands for a top-k warper, a top-p warper, or the one and then the other."""

    def __init__(self, warpers: list[Any], logits: Tensor, may_overwrite: bool) -> None:
        self._stock, self._form, self._may_overwrite = LogitsProcessorList(warpers), _form(logits), may_overwrite
        self._k = self._p = None
        for warper in warpers:
            if type(warper) is TopKLogitsWarper:
                self._k = logits.new_full((len(logits),), min(warper.top_k, MAX_SIZE), dtype=torch.int32)
            else:
                self._p = logits.new_full((len(logits),), warper.top_p, dtype=torch.float32)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if _form(scores) != self._form:  # an earlier processor has changed it
            return self._stock(ids, scores)  # type: ignore[no-any-return]
        scores = scores if self._may_overwrite else scores.clone()
        top_k_top_p.op(scores, self._k, self._p)
        return scores


def _fused(processors: Any, logits: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Scores are overwritten only if they are the loop's own or the temperature's. Another processor may keep its."""
    fused, rest = LogitsProcessorList(), [*processors]
    while rest:
        warpers = []
        if _is_top_k(rest[0]):
            warpers.append(rest.pop(0))
        if rest and _is_top_p(rest[0]):
            warpers.append(rest.pop(0))
        if warpers:
            fused.append(_Cut(warpers, logits, not fused or _is(fused[-1], TemperatureLogitsWarper)))
        else:
            fused.append(rest.pop(0))
    return fused  # type: ignore[no-any-return]


def _is_top_k(processor: Any) -> bool:
    """Its `top_k` allows for `min_tokens_to_keep` already."""
    return _is(processor, TopKLogitsWarper) and processor.filter_value == -torch.inf


def _is_top_p(processor: Any) -> bool:
    if not _is(processor, TopPLogitsWarper):
        return False
    return bool(processor.filter_value == -torch.inf and processor.min_tokens_to_keep == 1)


def _is(processor: Any, kind: type) -> bool:
    return type(processor) is kind and is_stock(kind.__call__)


def _form(scores: Tensor) -> tuple[object, ...]:
    return scores.shape, scores.stride(), scores.dtype, scores.device
