"""Copies of a call's arguments. Candidates run on these, so the program's own tensors are never written."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..check import GUARD, POISON, raw_bytes

ALIGNMENT = 512  # bytes; a copy is aligned as its original, up to this
MAX_SETS, SETS_BYTES = 24, 256 << 20  # each timed launch of a sample has a set of its own

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Arguments = tuple[Sequence[Any], dict[str, Any]]


def _mapped(name: str, value: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    """`value` with each tensor changed, in tuples too, and under tensor descriptors and `triton.reinterpret`."""
    if isinstance(value, Tensor):
        return change(name, value)
    if isinstance(value, tuple):
        items = [_mapped(f"{name}[{place}]", item, change) for place, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(getattr(value, "base", None), Tensor):
        value = copy.copy(value)
        value.base = change(name, value.base)
    return value


def differences(a: Tensor, b: Tensor) -> Tensor:
    """Bit for bit, so that NaN equals itself."""
    return a.view(_BITS[a.element_size()]) != b.view(_BITS[b.element_size()])


class Arena:
    """Whole storages, side by side between guard bands, so views and aliases keep their meaning.

    One block keeps them as they came. Each row of another is a set to launch on, and one copy restores them all.
    """

    def __init__(self, names: Sequence[str], args: Sequence[Any], keywords: Mapping[str, Any], gpu: int) -> None:
        self._names, self._args, self._keywords = names, args, keywords
        self._tensors: dict[str, Tensor] = {}
        self._arguments(self._tensors.setdefault)
        first = next((tensor.device for tensor in self._tensors.values()), torch.device("cpu"))
        self.device = torch.device("cuda", gpu) if gpu >= 0 else first
        storages = {tensor.untyped_storage().data_ptr(): raw_bytes(tensor) for tensor in self._tensors.values()}
        self._starts: dict[int, int] = {}
        self._guards, end = [], 0
        for address, content in storages.items():
            start = self._starts[address] = _aligned(end + GUARD) + address % ALIGNMENT
            self._guards.append(slice(end, start))
            end = start + len(content)
        size = _aligned(end + GUARD)
        self._guards.append(slice(end, size))
        self._pristine = torch.full((size,), POISON, dtype=torch.uint8, device=self.device)
        for address, content in storages.items():
            self._pristine.narrow(0, self._starts[address], len(content)).copy_(content)
        count = max(1, min(MAX_SETS, SETS_BYTES // size)) if gpu >= 0 else 1
        self._work = self._pristine.repeat(count, 1)
        self.sets = [self._arguments(lambda _, tensor, row=row: self._view(row, tensor)) for row in self._work]  # type: ignore[misc]
        # By name: each tensor as it came, and in the first set.
        self.before = {name: self._view(self._pristine, tensor) for name, tensor in self._tensors.items()}
        self.after = {name: self._view(self._work[0], tensor) for name, tensor in self._tensors.items()}

    def restore(self, sets: int = 1) -> None:
        self._work[:sets].copy_(self._pristine)

    def written(self) -> list[str]:
        """The tensors of the first set that have changed."""
        changed = [differences(self.after[name], before).any() for name, before in self.before.items()]
        return [name for name, yes in zip(self.before, changed and torch.stack(changed).tolist(), strict=True) if yes]

    def overrun(self) -> bool:
        return bool((torch.cat([self._work[0, guard] for guard in self._guards]) != POISON).any())

    def _arguments(self, change: Callable[[str, Tensor], Tensor]) -> Arguments:
        args = [_mapped(name, value, change) for name, value in zip(self._names, self._args, strict=False)]
        return args, {name: _mapped(name, value, change) for name, value in self._keywords.items()}

    def _view(self, block: Tensor, tensor: Tensor) -> Tensor:
        start = int(block.storage_offset()) + self._starts[tensor.untyped_storage().data_ptr()]
        offset = start // tensor.element_size() + tensor.storage_offset()
        view = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return view.set_(block.untyped_storage(), offset, tensor.shape, tensor.stride())


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
