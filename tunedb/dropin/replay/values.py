"""A kernel's arguments as JSON. A plain value stands for itself, and any other is an object with one key: its kind."""

from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from math import isfinite
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...core.files import write_whole
from ...runtime import triton_adapter
from ...workloads.replay_folder import DATA, data_name
from ..tensors import addresses_in, has_address, regions
from .addresses import NotReplayable, address_of, find
from .contents import saved_bytes

MAX_BYTES = 1 << 30  # of all the data in a folder
WHOLE_BYTES, SAMPLE_BYTES = 16 << 20, 1 << 20  # a larger storage than the first is stood for by so much of it, repeated
LAYOUT = ("shape", "strides", "block_shape", "padding")  # of a tensor descriptor


class Encoder:
    """For one call. Tensors are views of numbered storages, so that aliases stay aliases."""

    def __init__(self, folder: Path, casts_to_pointers: bool) -> None:
        self._folder, self._casts_to_pointers = folder, casts_to_pointers
        self._tensors: list[tuple[Tensor, list[Any]]] = []  # `save_storages` completes each one's entry

    def encode(self, value: Any) -> Any:
        if has_address(value, self._casts_to_pointers):
            raise NotReplayable("it is given an address as a number")
        if value is None or type(value) in (bool, int, str) or (type(value) is float and isfinite(value)):
            return value
        kind, content = self._tagged(value)
        return {kind: content}

    def _tagged(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, Tensor):
            self._tensors.append(
                (value, entry := [None, self.encode(value.dtype), [*value.shape], [*value.stride()], 0])
            )
            return "tensor", entry
        if isinstance(value, torch.dtype):
            return "dtype", str(value).removeprefix("torch.")
        if isinstance(value, float):
            return "float", str(float(value))
        if isinstance(value, Enum):
            return "enum", [address_of(type(value), type(value), self._folder), value.name]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "namedtuple", [address_of(type(value), type(value), self._folder), *map(self.encode, value)]
        if isinstance(value, tuple | list):
            return "list" if isinstance(value, list) else "tuple", [*map(self.encode, value)]
        if type(value) is dict:
            return "dict", [[*map(self.encode, item)] for item in value.items()]
        if type(value) is tl.dtype:
            return "tl.dtype", value.name
        if type(value) is tl.constexpr:
            return "constexpr", self.encode(value.value)
        if type(value) is TensorDescriptor:
            return "descriptor", [self.encode(getattr(value, name)) for name in ("base", *LAYOUT)]
        if type(value) is triton.TensorWrapper:
            return "reinterpret", [self.encode(value.base), self.encode(value.dtype)]
        if (function := triton_adapter.python_function(value)) is not value and hasattr(function, "__globals__"):
            return "function", address_of(value, function, self._folder)
        raise NotReplayable(f"it is given a {type(value).__name__}, which cannot be saved")

    def save_storages(self, read: Collection[object]) -> list[dict[str, Any]]:
        """`read` has the ids of the tensors that the kernel may read.

        Indices are saved whole, since a kernel may fault on any others. Past half the limit, others are sampled.
        """
        room, planned = MAX_BYTES - sum(file.stat().st_size for file in (self._folder / DATA).iterdir()), []
        places: dict[int, tuple[int, int]] = {}
        for number, region in enumerate(regions(tensor for tensor, _ in self._tensors)):
            for view in region.views:
                places[id(view)] = number, int(view.storage_offset()) - region.start // view.element_size()
            inputs, size = [view for view in region.views if id(view) in read], len(region.content)
            if any(addresses_in(view, self._casts_to_pointers) for view in inputs):
                raise NotReplayable("it is given a table of pointers")
            has_indices = any(view.dtype in (torch.int32, torch.int64) for view in inputs)
            is_whole = has_indices or (inputs and size <= WHOLE_BYTES and room > MAX_BYTES // 2)
            count = size if is_whole else min(size, SAMPLE_BYTES)
            room -= count
            if room < 0:
                raise NotReplayable(f"its arguments do not fit in the folder's {MAX_BYTES >> 20} MiB")
            planned.append((region, count))
        for tensor, entry in self._tensors:
            entry[0], entry[-1] = places[id(tensor)]
        return [
            {"bytes": len(region.content), "saved": count, "file": self._save(saved_bytes(region, read, count))}
            for region, count in planned
        ]

    def _save(self, data: bytes) -> str:
        if not (file := self._folder / DATA / data_name(data)).exists():
            write_whole(file, data, self._folder)
        return file.name


def decoder(folder: Path, storages: Sequence[Mapping[str, Any]], device: torch.device) -> Callable[[Any], Any]:
    """On the `meta` device the data is only checked."""
    blocks = [
        _load(folder / DATA / storage["file"], storage["saved"], storage["bytes"], device) for storage in storages
    ]

    def tensor(number: int, dtype: Any, shape: list[int], strides: list[int], offset: int) -> Tensor:
        block, dtype = blocks[number], decode(dtype)
        return block[: len(block) - len(block) % dtype.itemsize].view(dtype).as_strided(shape, strides, offset)

    kinds: dict[str, Callable[[Any], Any]] = {
        "tensor": lambda parts: tensor(*parts),
        "dtype": lambda name: getattr(torch, name),
        "float": float,
        "enum": lambda parts: find(parts[0], folder)[parts[1]],
        "namedtuple": lambda parts: find(parts[0], folder)(*map(decode, parts[1:])),
        "list": lambda items: [*map(decode, items)],
        "tuple": lambda items: tuple(map(decode, items)),
        "dict": lambda items: {decode(key): decode(value) for key, value in items},
        "tl.dtype": tl.dtype,
        "constexpr": lambda value: tl.constexpr(decode(value)),
        "descriptor": lambda parts: TensorDescriptor(*map(decode, parts)),
        "reinterpret": lambda parts: triton.reinterpret(*map(decode, parts)),
        "function": lambda address: find(address, folder),
    }

    def decode(value: Any) -> Any:
        return next(kinds[kind](content) for kind, content in value.items()) if isinstance(value, dict) else value

    return decode


def _load(file: Path, saved: int, size: int, device: torch.device) -> Tensor:
    if not file.is_file():
        raise NotReplayable(f"{file} is missing")
    if file.stat().st_size != saved or not _is_intact(file, file.stat().st_ctime_ns):
        raise NotReplayable(f"{file} is damaged")
    if not size or device.type == "meta":
        return torch.empty(size, dtype=torch.uint8, device=device)
    content = torch.from_file(str(file), shared=False, size=saved, dtype=torch.uint8).to(device)
    return content if saved == size else content.repeat(-(-size // saved))[:size]


@lru_cache(maxsize=4096)
def _is_intact(file: Path, changed_at: int) -> bool:
    return data_name(file.read_bytes()) == file.name
