"""The bytes that a launch has to move: each element that it may read once, and each that it writes."""

import inspect
from collections.abc import Iterable, Mapping
from math import prod

from torch import Tensor

from ...core.records import Candidate
from ...dropin.call import KernelCall
from ...dropin.replay.reads import tensors_read
from ...dropin.tensors import tensors_of
from ...dropin.widening.problems import Launched
from .footprint import Footprint


def _view(tensor: Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride()


def distinct_bytes(tensors: Iterable[Tensor]) -> int:
    """A tensor that is passed twice counts once, and so does an expanded dimension."""
    views = {_view(tensor): tensor for tensor in tensors}
    return sum(
        tensor.element_size() * prod(size for size, stride in zip(shape, strides, strict=True) if stride)
        for (_, shape, strides), tensor in views.items()
    )


def moved_by_a_kernel(
    call: KernelCall, candidate: Candidate, footprint: Footprint, copies: Mapping[str, Tensor]
) -> int:
    """Its source says which tensors it reads, though not how much. `footprint` says what it wrote in `copies`."""
    keywords = {**call.keywords, **call.configs[candidate].all_kwargs()}
    function, grid = call.identity.function, call.grids[candidate]
    completed = call.launcher.completed(call.args, keywords, grid, False, None)
    read = tensors_read(function, Launched.of(inspect.signature(function), call.args, completed, grid).bound)
    inputs = [copies[name] for name, tensor in tensors_of(call.arguments).items() if id(tensor) in read]
    written = {_view(copies[name]): found for name, found in footprint.items()}.values()
    return distinct_bytes(inputs) + sum(int(w.extent.count_nonzero()) * w.content.element_size() for w in written)
