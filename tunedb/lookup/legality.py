"""A ladder's offers, less those that the op's own code refuses."""

from collections.abc import Iterator

from ..core import registry
from ..core.errors import UsageError
from ..core.records import Problem
from .ladder import Ladder
from .offers import Offer


def legal_offers(ladder: Ladder, problem: Problem, interpolate: bool) -> Iterator[Offer]:
    """An op that is not imported yet is imported only for an offer that no row speaks for."""
    op, target = registry.declared.get(problem.op), ladder.target
    among = op.every_candidate(target) if op else ()
    for offer in ladder.offers(problem, interpolate=interpolate, among=among, op=op):
        # A vendor library takes every problem. Which of its own kernels an op falls back on, only it can say.
        is_own_default = offer.match == "default" and not ladder.spec.is_vendor(offer.candidate)
        if op is None and (offer.needs_code or is_own_default) and problem.op in registry.announced():
            op = registry.load(problem.op)
        if op is None:
            if not offer.needs_code and (offer.match == "pinned" or offer.candidate.backend in ladder.spec.backends):
                yield offer
        elif offer.match != "default" and op.accepts(offer.candidate, problem, target):
            yield offer
    if op and (default := op.default(problem, target)):
        yield Offer(default, "default")
    hint = '. A back end is for GPUs only, unless it has devices=["cpu"]' if target.device == "cpu" else ""
    raise UsageError(f"{problem} has no tuned candidate and no default that can run on {target.gpu}{hint}")
