"""The bytes that a launch has to move: each element that it may read once, and each that it writes."""

import inspect
from collections.abc import Iterable
from math import prod

from torch import Tensor

from ...core.records import Candidate
from ...dropin.call import KernelCall
from ...dropin.replay.reads import tensors_read
from ...dropin.tensors import tensors_of
from ...dropin.widening.problems import Launched
from .footprint import Footprint


def distinct_bytes(tensors: Iterable[Tensor]) -> int:
    """A tensor that is passed twice counts once, and so does an expanded dimension."""
    views = {(tensor.data_ptr(), tensor.shape, tensor.stride()): tensor for tensor in tensors}
    return sum(
        tensor.element_size() * prod(size for size, stride in zip(shape, strides, strict=True) if stride)
        for (_, shape, strides), tensor in views.items()
    )


def moved_by_a_kernel(call: KernelCall, candidate: Candidate, footprint: Footprint) -> int:
    """Its source says which tensors it reads, though not how much of each. `footprint` says what it wrote."""
    keywords = {**call.keywords, **call.configs[candidate].all_kwargs()}
    function, grid = call.identity.function, call.grids[candidate]
    completed = call.launcher.completed(call.args, keywords, grid, False, None)
    read = tensors_read(function, Launched.of(inspect.signature(function), call.args, completed, grid).bound)
    inputs = [tensor for tensor in tensors_of(call.arguments).values() if id(tensor) in read]
    written = (int(found.extent.count_nonzero()) * found.content.element_size() for found in footprint.values())
    return distinct_bytes(inputs) + sum(written)
