"""Copies of a case's arguments. Candidates run on these, so the originals are never written."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...dropin.tensors import ALIGNMENT, map_tensors, regions, tensors_of

GUARD = 1 << 16  # bytes on each side of a tensor
POISON = 0xFF  # NaN in every floating-point type that has one
MAX_SETS, SETS_BYTES = 24, 256 << 20

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def differences(a: Tensor, b: Tensor) -> Tensor:
    """Bit for bit, so that NaN equals itself."""
    bits = BITS.get(a.element_size(), a.dtype)
    return a.view(bits) != b.view(bits)


class Arena:
    """The memory that they reach, side by side between guard bands, so views and aliases keep their meaning.

    One block keeps them as they came. Each row of another is a set to launch on, and one copy restores them all. With
    `many`, there are enough sets for each timed launch of a sample to have its own.
    """

    def __init__(self, arguments: Mapping[str, Any], device: torch.device, many: bool) -> None:
        self.device, tensors = device, tensors_of(arguments)
        copies, guards, names, end = [], [], [], 0
        self._origins: dict[int, int] = {}  # by a tensor's id: where in a block its storage would begin
        for region in regions(tensors.values()):
            start = _aligned(end + GUARD) + region.content.data_ptr() % ALIGNMENT
            self._origins |= dict.fromkeys(map(id, region.views), start - region.start)
            guards.append(slice(end, start))
            names.append([name for name, tensor in tensors.items() if any(tensor is view for view in region.views)])
            copies.append((slice(start, end := start + len(region.content)), region.content))
        size = _aligned(end + GUARD)
        self._pristine = torch.full((size,), POISON, dtype=torch.uint8, device=device)
        for place, content in copies:
            self._pristine[place].copy_(content)
        self._work = self._pristine.repeat(max(1, min(MAX_SETS, SETS_BYTES // size)) if many else 1, 1)
        self._guards = [self._work[0, guard] for guard in (*guards, slice(end, size))]
        # Of each storage: its tensors' names, its bytes as they came, and those in the first set.
        self.storages = [(n, self._pristine[at], self._work[0, at]) for n, (at, _) in zip(names, copies, strict=True)]
        self._allocations: list[Tensor] = []
        self.sets = [[map_tensors(*item, partial(self._view, row)) for item in arguments.items()] for row in self._work]
        # By name: each tensor as it came, and in the first set.
        self.before = {name: self._view(self._pristine, name, tensor) for name, tensor in tensors.items()}
        self.after = {name: self._view(self._work[0], name, tensor) for name, tensor in tensors.items()}

    def restore(self, sets: int = 1) -> None:
        self._work[:sets].copy_(self._pristine)

    def poison(self) -> None:
        """The first set, until the next `restore`."""
        self._work[0].fill_(POISON)

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The allocator for plans under test: poisoned, and between guard bands that are watched until `release`."""
        size = torch.Size(shape).numel() * dtype.itemsize + 2 * GUARD
        self._allocations.append(buffer := torch.full((size,), POISON, dtype=torch.uint8, device=self.device))
        return buffer[GUARD:-GUARD].view(dtype).view(shape)

    def release(self) -> None:
        self._allocations = []

    def is_intact(self) -> bool:
        """Comparing words is several times quicker than comparing bytes."""
        return torch.equal(self._work[0].view(torch.int64), self._pristine.view(torch.int64))

    def written(self) -> list[str]:
        """The tensors of the first set that have changed."""
        changed = [differences(self.after[name], before).any() for name, before in self.before.items()]
        return [name for name, yes in zip(self.before, changed and torch.stack(changed).tolist(), strict=True) if yes]

    def clear_guards(self) -> None:
        """Until the next `restore`."""
        for guard in self._guards:
            guard.zero_()

    def changed_guards(self) -> Tensor:
        """Which bytes of those around the arguments."""
        return torch.cat(self._guards) != POISON

    def overrun(self, arguments_too: bool = True) -> bool:
        guards = [guard for buffer in self._allocations for guard in (buffer[:GUARD], buffer[-GUARD:])]
        guards += self._guards if arguments_too else []
        return bool(guards) and torch.cat(guards).min().item() != POISON

    def _view(self, block: Tensor, name: str, tensor: Tensor) -> Tensor:
        start = int(block.storage_offset()) + self._origins[id(tensor)]
        offset = start // tensor.element_size() + tensor.storage_offset()
        view = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return view.set_(block.untyped_storage(), offset, tensor.shape, tensor.stride())


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
