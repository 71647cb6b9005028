"""One call of a kernel, with all that it takes to choose its config, to launch it again, and to check it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import takewhile
from math import inf
from typing import Any, NamedTuple

from torch import Tensor

from ..core import settings
from ..core.checks import Overrule, overrule_for
from ..core.errors import UsageError
from ..core.kernel_names import ABSENT, BACKEND
from ..core.records import Candidate, Problem, Target
from ..lookup.catalog import Catalog
from ..lookup.ladder import Ladder
from ..lookup.offers import Offer
from ..lookup.rejections import Viewpoint
from ..runtime import serving
from ..runtime.vetting import Evidence, Question, Verdict, Vetting, evidence_of
from .identity import Identity, KernelOp, argument_names, finder
from .launcher import Launcher
from .tensors import addresses_in, has_address, tensors_of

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
    overrule: Overrule | None = None

    @property
    def by_agreement(self) -> bool:
        """Whether the configs are compared with each other, for want of a reference."""
        return not (self.reference or (self.overrule and self.overrule.off))


def overrule_of(op: str, overrules: Mapping[str, Overrule]) -> Overrule | None:
    """The command line's outranks the program's."""
    job = settings.policy().job
    return overrule_for(
        op, {**overrules, **{n: Overrule(*given) for n, given in (job.overrules if job else {}).items()}}
    )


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

    def candidates(self, target: Target) -> list[Candidate]:
        """Those that a search begins with, the default first."""
        return [*self.configs]

    def neighbours(self, candidate: Candidate, target: Target) -> list[Candidate]:
        return []

    def reachable(self, target: Target) -> list[Candidate]:
        """All that a search may come to."""
        return [*self.configs]

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Values in the order of `arguments`, as positional arguments and keywords. Any after them are left out."""
        return values[: len(self.args)], dict(zip(self.keywords, values[len(self.args) :], strict=False))

    @property
    def casts_to_pointers(self) -> bool:
        return any(map(self.identity.code.mentions, ("pointer_type", "pi32_t")))

    def bare_addresses(self) -> list[str]:
        """The arguments that are addresses, given as numbers."""
        casts_to_pointers = self.casts_to_pointers
        return [name for name, value in self.arguments.items() if has_address(value, casts_to_pointers)]

    def reaches_other_memory(self) -> bool:
        tensors = tensors_of(self.arguments).values()
        return bool(self.bare_addresses()) or any(addresses_in(tensor, self.casts_to_pointers) for tensor in tensors)

    def vetting(self, target: Target, listed: Iterable[Any], check: Callable[[Question], Verdict]) -> Vetting:
        """`listed` are all of the kernel's configs: one that is pruned here may have been wrong elsewhere."""

        def evidence(catalog: Catalog) -> Evidence:
            configs = [*listed, *self.configs.values()]
            viewpoint = Viewpoint(target, self.op.is_current, self.checking.overrule)
            imported = [p for p in self.identity.as_imported(self.args, self.keywords) if p.op in catalog.op_names()]
            ops = self.identity.own_ops(catalog)
            return evidence_of(self.problem, viewpoint, catalog, finder(configs), [BACKEND], ops, imported)

        def defaults() -> list[Candidate]:
            ladder = serving.databases().ladder(self.problem, target, self.op)
            return sorted(self.configs, key=lambda candidate: ladder.is_banned([candidate], self.problem))

        return serving.vetting_of(self.problem, evidence, defaults, check)

    def ladders(self, target: Target, catalog: Catalog) -> list[tuple[Ladder, Problem]]:
        """The kernel's own, and those of what was imported for it. Version 0.1 did not tell absent arguments apart."""
        others = [(catalog.imported_ladder(p, target), p) for p in self.identity.as_imported(self.args, self.keywords)]
        if self.problem[ABSENT]:
            blind = self.op.spec.problem(self.problem.shape | {ABSENT: ""})
            others.insert(0, (catalog.earliest_ladder(blind, target, self.op), blind))
        return [(catalog.ladder(self.problem, target, self.op), self.problem), *((a, p) for a, p in others if a)]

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

    def timings(self, offer: Offer, target: Target, catalog: Catalog) -> dict[Any, list[float]]:
        """As Triton keeps them: three quantiles in milliseconds. Only the offer's own problem or bucket has any."""
        if offer.match not in ("exact", "bucket"):
            return {}
        times = catalog.ladder(self.problem, target, self.op).standings(offer.basis[0]).times
        return {config: [times.get(candidate, inf) / 1e3] * 3 for candidate, config in self.configs.items()}
