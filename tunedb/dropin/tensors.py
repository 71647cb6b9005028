"""The tensors among a kernel's arguments, and the memory that they reach."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..runtime import triton_adapter

ALIGNMENT = 512  # bytes; a copy is aligned as its original, up to this
POOL_BYTES, POOL_RATIO = 256 << 20, 8  # a pool is a storage over this size, and so many times larger than its views
ADDRESSES = range(1 << 44, 1 << 48)  # where GPUs and Linux map memory
# Some builds of Python, such as Debian's, have their heap among ordinary numbers. Only the interpreter reaches it.
INTERPRETED_ADDRESSES = range(1 << 24, ADDRESSES.stop)
PACKED_TABLE_BYTES = 1 << 20  # more bytes than this are data, in which a word may be an address by chance


def map_tensors(name: str, value: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    """An argument with each tensor changed, in tuples too, and under tensor descriptors and `triton.reinterpret`."""
    if isinstance(value, Tensor):
        return change(name, value)
    if isinstance(value, tuple):
        items = [map_tensors(f"{name}[{place}]", item, change) for place, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(getattr(value, "base", None), Tensor):
        value = copy.copy(value)
        value.base = change(name, value.base)
    return value


def raw_bytes(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def tensors_of(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, value in arguments.items():
        map_tensors(name, value, found.setdefault)
    return found


def as_words(tensor: Tensor) -> Tensor:
    """Its bytes as 64-bit integers."""
    return tensor.view(torch.int64) if tensor.element_size() == 8 else tensor.view(-1).view(torch.int64)


def _possible_addresses(casts_to_pointers: bool) -> range:
    return INTERPRETED_ADDRESSES if casts_to_pointers and triton_adapter.interpreting() else ADDRESSES


def has_address(value: Any, casts_to_pointers: bool) -> bool:
    """Whether it is a number that points into this process's memory, or a tuple or a constant that holds one."""
    if isinstance(value, tuple):
        return any(has_address(item, casts_to_pointers) for item in value)
    if type(value) is tl.constexpr:
        return has_address(value.value, casts_to_pointers)
    if type(value) is not int or value not in _possible_addresses(casts_to_pointers):
        return False
    return bool(_are_mapped(torch.tensor([value], device="cpu")))


def addresses_in(tensor: Tensor, casts_to_pointers: bool = False) -> dict[int, int]:
    """By their flat places among its words: the values that point into this process's memory, on any device.

    Sizes and strides may lie between them. If the kernel `casts_to_pointers`, a table may be of narrower integers.
    """
    if tensor.is_floating_point() or tensor.is_complex() or tensor.is_meta:
        return {}
    if tensor.element_size() < 8:
        is_whole = tensor.is_contiguous() and tensor.nbytes % 8 == tensor.data_ptr() % 8 == 0
        if not (casts_to_pointers and is_whole and 0 < tensor.nbytes <= PACKED_TABLE_BYTES):
            return {}
    words, possible = as_words(tensor).flatten(), _possible_addresses(casts_to_pointers)
    places = ((words >= possible.start) & (words < possible.stop)).nonzero().flatten()
    values = words[places].cpu()
    mapped = _are_mapped(values)
    return dict(zip(places.cpu()[mapped].tolist(), values[mapped].tolist(), strict=True))


def _are_mapped(values: Tensor) -> Tensor:
    """A GPU's memory has its place in the process's map too."""
    if not len(values):
        return values.bool()
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    edges = [min(int(edge, 16), ADDRESSES.stop) for line in lines for edge in line.split()[0].split(b"-")]
    return torch.searchsorted(torch.tensor(sorted(edges), device="cpu"), values, right=True) % 2 == 1


class Region(NamedTuple):
    """The bytes of a storage from `start`, and the tensors that lie in them."""

    content: Tensor
    start: int
    views: list[Tensor]


def regions(tensors: Iterable[Tensor]) -> Iterator[Region]:
    """Whole storages, since a kernel may step from a view to its neighbours. Of a pool, only what the views span."""
    by_storage = defaultdict(list)
    for tensor in tensors:
        by_storage[tensor.untyped_storage().data_ptr()].append(tensor)
    for views in by_storage.values():
        whole, parts = raw_bytes(views[0]), list[Region]()
        for view in sorted(views, key=_span):
            start, end = _span(view)
            if parts and start <= (reached := parts[-1].start + len(parts[-1].content)):
                _, start, others = parts.pop()
                parts.append(Region(whole[start : max(end, reached)], start, [*others, view]))
            else:
                parts.append(Region(whole[start:end], start, [view]))
        is_pool = len(whole) > max(POOL_BYTES, POOL_RATIO * sum(len(part.content) for part in parts))
        yield from parts if is_pool else [Region(whole, 0, views)]


def extent(view: Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    last = sum(max(length - 1, 0) * stride for length, stride in zip(view.shape, view.stride(), strict=True))
    return (last + 1) * view.element_size()


def _span(view: Tensor) -> tuple[int, int]:
    start = int(view.storage_offset()) * view.element_size()
    return start // ALIGNMENT * ALIGNMENT, start + extent(view)
