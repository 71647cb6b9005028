"""The kind of cache that a lean layer may write into, and the argument by which a layer gets its cache."""

import inspect
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

CACHE_NAMES = "past_key_values", "cache"  # what `transformers` calls the argument, by version


@lru_cache
def cache_name(kind: Any) -> str:
    """As the `forward` of this class takes it."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"


class Seen(NamedTuple):
    """For a step of the layers that have no window: where the keys that each sequence sees begin and end."""

    slots: Tensor  # 0, 1, 2 and so on, for each token that the cache has room for
    starts: Tensor
    ends: Tensor


class FixedLayer(StaticLayer):  # type: ignore[misc]
    """It writes at `place`, which layers share and the step moves on when it ends."""

    def __init__(self, keys: Tensor, values: Tensor, is_sliding: bool, place: Tensor, length: Tensor | int) -> None:
        super().__init__(keys.shape[2])
        self.keys, self.values, self.dtype, self.device = keys, values, keys.dtype, keys.device
        self.is_sliding, self.is_initialized = is_sliding, True
        self.place, self.cumulative_length = place, length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if keys.shape[2] > 1:  # a prompt, which fills it
            return self.keys.copy_(keys), self.values.copy_(values)
        place = self.place.view(1)
        return self.keys.index_copy_(2, place, keys), self.values.index_copy_(2, place, values)


class FixedCache(Cache):  # type: ignore[misc]
    """Each of its layers is a `FixedLayer`, into which a kernel may write directly."""
