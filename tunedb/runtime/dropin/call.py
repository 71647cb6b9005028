"""One call of a kernel, with all that it takes to choose its config, to launch it again, and to check it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import settings
from ...core.errors import UsageError
from ...core.records import Candidate, Problem, Target
from ...lookup.catalog import Catalog
from ...lookup.ladder import Ladder, Offer
from .identity import Identity, KernelOp, argument_names
from .launcher import Launcher

Reference = Callable[[dict[str, Any]], Mapping[str, Tensor]]

_RUNGS = {"pinned": 0, "exact": 1, "bucket": 1, "nearest": 2, "default": 3}  # on each, the kernel's own rows come first


class Checking(NamedTuple):
    """What only tuning needs. The hooks are the autotuner's, where they have work that restoring does not do."""

    reference: Reference | None = None
    tolerance: float | None = None
    zeroed: Sequence[str] = ()
    pre_hook: Callable[..., Any] | None = None
    post_hook: Callable[..., Any] | None = None
    do_bench: Callable[..., Any] | None = None


@dataclass(frozen=True, eq=False)
class KernelCall:
    identity: Identity
    op: KernelOp
    problem: Problem
    launcher: Launcher
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    configs: Mapping[Candidate, Any]  # those that pruning left, the default first
    grids: Mapping[Candidate, Any]
    checking: Checking

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, the positional ones first."""
        return dict(
            zip(argument_names(self.identity.function, len(self.args)), self.args, strict=True), **self.keywords
        )

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Values in the order of `arguments`, as positional arguments and keywords."""
        return values[: len(self.args)], dict(zip(self.keywords, values[len(self.args) :], strict=True))

    def ladders(self, target: Target, catalog: Catalog) -> list[tuple[Ladder, Problem]]:
        """The kernel's own, and those of what was imported for it."""
        imported = [
            (catalog.imported_ladder(p, target), p) for p in self.identity.as_imported(self.args, self.keywords)
        ]
        return [(catalog.ladder(self.problem, target, self.op), self.problem), *((a, p) for a, p in imported if a)]

    def offers(self, target: Target, catalog: Catalog) -> Iterator[Offer]:
        """The ladder, and then every config as a default, since any one may not fit this GPU."""
        policy = settings.policy()
        if policy.batch_invariant:
            raise UsageError(
                f"{self.problem.op} cannot promise batch-invariant results: its config follows its key. "
                "Give it a single config, or turn the mode off"
            )
        ladders = self.ladders(target, catalog)
        each = (
            ladder.offers(problem, interpolate=policy.interpolates, among=self.configs) for ladder, problem in ladders
        )
        own, offers = ladders[0][0], merge(*each, key=lambda offer: _RUNGS[offer.match])
        for offer in takewhile(lambda offer: offer.match != "default", offers):
            if offer.candidate in self.configs and not own.is_banned([offer.candidate], self.problem):
                yield offer
        yield from (Offer(candidate, "default") for candidate in own.least_suspect(self.configs, self.problem))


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
