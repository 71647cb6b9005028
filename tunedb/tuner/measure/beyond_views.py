"""Writes that leave a view and stay inside its storage, where no guard band lies."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.records import Candidate
from .arena import BITS, Arena


class Reach(NamedTuple):
    """The arguments that a config writes, and for each storage the first and last place that it writes outside them."""

    written: frozenset[str]
    beyond: frozenset[tuple[str, int, int]]


class BeyondViews:
    """A kernel may step from a view to its neighbours on purpose, but then its configs do so alike."""

    def __init__(
        self,
        arena: Arena,
        launched: Callable[..., AbstractContextManager[object]],
        configs: Collection[Candidate],
        ignored: Collection[str],
    ) -> None:
        self._arena, self._launched, self._configs = arena, launched, configs
        self._reaches: dict[Candidate, Reach] = {}
        self._storages = [
            (names, before, after)
            for names, before, after in arena.storages
            if not any(name in ignored or _fills(arena.after[name], after) for name in names)
        ]

    def overrun(self, candidate: Candidate) -> str | None:
        """The view that it writes outside of, if another config stays inside, or if most do not write just there."""
        if not self._storages or not (ours := self._reach(candidate)).beyond:
            return None
        name, alike = min(ours.beyond)[0], []
        for theirs in self._all_reaches():
            if not theirs.beyond and theirs.written and theirs.written >= ours.written:
                return name
            alike.append(theirs.beyond == ours.beyond)
        return None if 2 * sum(alike) > len(alike) else name

    def leaves_its_views(self, config: Candidate) -> bool:
        return bool(self._storages and self._reach(config).beyond)

    def _all_reaches(self) -> Iterator[Reach]:
        for config in self._configs:
            with suppress(Exception):  # its own check will meet the same error
                yield self._reach(config)

    def _reach(self, config: Candidate) -> Reach:
        """A second launch, with the last bits of floats flipped there, shows a write of what the place held already."""
        if config in self._reaches:
            return self._reaches[config]
        margins = [self._margin(*storage) for storage in self._storages]

        def flip() -> None:
            for margin in margins:
                margin.after.bitwise_xor_(margin.flips)

        with self._launched(config):
            written = frozenset(self._arena.written())
            changes = [margin.after != margin.before for margin in margins]
        beyond = set()
        with self._launched(config, flip):
            for margin, changed in zip(margins, changes, strict=True):
                changed |= margin.after != margin.before ^ margin.flips
                if len(places := (changed & margin.outside).nonzero()):
                    beyond.add((margin.name, int(places[0]), int(places[-1])))
        self._reaches[config] = Reach(written, frozenset(beyond))
        return self._reaches[config]

    def _margin(self, names: list[str], before: Tensor, after: Tensor) -> "_Margin":
        views = [self._arena.after[name] for name in names]
        size = min(8, *(view.element_size() for view in views))
        before, after = (block[: len(block) // size * size].view(BITS[size]) for block in (before, after))
        outside = torch.ones_like(after, dtype=torch.bool)
        for view in (view for view in views if view.numel()):
            words, start = view.element_size() // size, (view.data_ptr() - after.data_ptr()) // size
            strides = [stride * words for stride in view.stride()]
            outside.as_strided((*view.shape, words), (*strides, 1), start).fill_(False)
        may_flip = all(view.is_floating_point() and view.element_size() == size for view in views)
        return _Margin(" or ".join(names), before, after, outside, outside & may_flip)


class _Margin(NamedTuple):
    """A storage as words. Integers are never flipped, since they may be locks or indices."""

    name: str
    before: Tensor
    after: Tensor
    outside: Tensor
    flips: Tensor


def _fills(view: Tensor, storage: Tensor) -> bool:
    by_stride = sorted(range(view.dim()), key=view.stride, reverse=True)
    return view.nbytes == len(storage) and view.permute(by_stride).is_contiguous()
