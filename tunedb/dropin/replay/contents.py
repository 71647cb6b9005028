"""The bytes that stand for a storage in a recording.

Only the elements of the views that the kernel may read are the program's. The rest may be other people's rows, or
whatever the allocator last held there, so it is made up.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor

from ..tensors import Region

NOISE_PERIOD = 65_521  # elements; a prime, so that no two rows of a matrix are alike
WIDEST = 16  # bytes of an element

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FLOATS_8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def saved_bytes(region: Region, read: Collection[object], count: int) -> bytes:
    """`count` bytes which, repeated, stand for the region. Fewer than all are taken from its first input on."""
    inputs, size = [view for view in region.views if id(view) in read], len(region.content)
    first = min(_first_byte(view) - region.start for view in inputs or region.views)
    start = 0 if count == size else first // WIDEST * WIDEST
    real = region.content[start : start + count].cpu().numpy()
    saved = _made_up(region.views, count, has_inputs=bool(inputs))
    for view in region.views:
        covered = _covered(view, _first_byte(view) - region.start - start, len(real))
        if id(view) in read or _is_one_value(real[covered], view.element_size()):
            np.copyto(saved[: len(real)], real, where=covered)
    return np.roll(saved, start).tobytes()


def _first_byte(view: Tensor) -> int:
    return int(view.storage_offset()) * view.element_size()


def _covered(view: Tensor, first: int, count: int) -> NDArray[np.bool_]:
    """Which of `count` bytes belong to the view, if it begins at `first` among them."""
    if not 0 <= first < count or not view.numel():
        return np.zeros(count, bool)
    shape, strides = [], []
    for length, stride in zip(view.shape, view.stride(), strict=True):
        if step := stride * view.element_size():
            shape.append(min(length, (count - first) // step + 1))
            strides.append(step)
    end = first + sum((length - 1) * step for length, step in zip(shape, strides, strict=True)) + view.element_size()
    covered = np.zeros(max(count, end), bool)
    as_strided(covered[first:], (*shape, view.element_size()), (*strides, 1))[...] = True
    return covered[:count]


def _is_one_value(content: NDArray[np.uint8], width: int) -> bool:
    """An output that was filled, with zeros say, stays so: a config may count on that and skip a part of it."""
    if len(content) <= width:
        return not content.any()
    return bool((content[width:] == content[:-width]).all())


def _made_up(views: Sequence[Tensor], count: int, has_inputs: bool) -> NDArray[np.uint8]:
    """Noise, on which a wrong config still shows. Beside integers that are read, zeros, which are safe as indices."""
    dtype = views[0].dtype
    noisy = (*_FLOATS, *_FLOATS_8) if has_inputs else (*_FLOATS, *_FLOATS_8, *_INTEGERS)
    if dtype not in noisy or any(view.dtype != dtype for view in views):
        return np.zeros(count, np.uint8)
    low, high = (1, 128) if dtype in _INTEGERS else (0.5, 1.5)
    noise = torch.from_numpy(np.random.default_rng(0).uniform(low, high, NOISE_PERIOD))
    return np.resize(noise.to(dtype).view(torch.uint8).numpy(), count)
