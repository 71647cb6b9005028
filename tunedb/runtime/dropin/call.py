"""The first call of a kernel with some key: which configs it may use, and in what order to try them."""

from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch

from ... import settings
from ...database import Database
from ...errors import UsageError
from ...lookup.ladder import Offer
from ...records import Candidate, OpSpec, Problem, Target
from .. import devices, serving
from .identity import argument_names, candidates_of

if TYPE_CHECKING:
    from .kernel import Kernel

_RUNGS = {"pinned": 0, "exact": 1, "bucket": 1, "nearest": 2, "default": 3}  # on each, the kernel's own rows come first


class Call:
    """To the tuner this is an op, whose legal candidates are those that the kernel's pruning left."""

    def __init__(self, kernel: "Kernel", key: Sequence[Any], args: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.kernel, self.args, self.keywords, self.index = kernel, args, keywords, key[0]
        self.configs = candidates_of(kernel._pruned(args, keywords))
        for config in self.configs.values():
            if both := keywords.keys() & config.all_kwargs().keys():
                raise UsageError(f"Conflicting meta-parameters: {', '.join(sorted(both))} is set by the configs too")
        self._defaults = sorted(self.configs, key=lambda candidate: not kernel._is_default(self.configs[candidate]))
        self._op, self.problem = kernel._identity.problem(key, self._defaults[0])
        self.target = devices.INTERPRETER if self.index < 0 else devices.target_of(torch.device("cuda", self.index))

    @property
    def names(self) -> list[str]:
        return argument_names(self.kernel.base_fn, len(self.args))

    @property
    def spec(self) -> OpSpec:
        return self._op.spec

    def source(self, backend: str) -> str | None:
        return self._op.source(backend)

    def candidates(self, problem: Problem, target: Target) -> list[Candidate]:
        return self._defaults

    def default(self, problem: Problem, target: Target) -> Candidate:
        return self._defaults[0]

    def offers(self) -> Iterator[Offer]:
        """The ladder, and then every config as a default, since any one may not fit this GPU."""
        policy = settings.policy()
        if policy.batch_invariant:
            raise UsageError(
                f"{self.problem.op} cannot promise batch-invariant results: its config follows its key. "
                "Give it a single config, or turn the mode off"
            )
        database = Database([]) if policy.disabled else serving.database()
        own = database._ladder(self.problem, self.target, self._op)
        ladders = [(own, self.problem)]
        for problem in self.kernel._identity.as_imported(self.args, self.keywords):
            if ladder := database._imported_ladder(problem, self.target):
                ladders.append((ladder, problem))
        self.has_rows = any(ladder.points for ladder, _ in ladders)
        interpolate = policy.on_miss in ("nearest", "tune")
        each = (ladder.offers(problem, interpolate=interpolate, among=self.configs) for ladder, problem in ladders)
        offers = merge(*each, key=lambda offer: _RUNGS[offer.match])
        for offer in takewhile(lambda offer: offer.match != "default", offers):
            if offer.candidate in self.configs and not own.is_banned([offer.candidate], self.problem):
                yield offer
        yield from (Offer(candidate, "default") for candidate in own.least_suspect(self._defaults, self.problem))
