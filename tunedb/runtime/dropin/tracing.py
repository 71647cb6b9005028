"""A kernel's launch that `torch.compile` traces, directly or in a `triton_op`. The graph gets the database's choice."""

from collections.abc import Sequence
from typing import Any

from ...core import settings
from ...core.records import Candidate
from .. import devices, serving, triton_adapter
from .call import KernelCall


def narrowed(call: KernelCall, index: int, traced: Sequence[Any]) -> tuple[Sequence[int], bool]:
    """The places of those `traced` configs that the graph may have, and whether rows chose them.

    The tracer has pruned them, and has added what the heuristics give. With several left, Inductor benchmarks them.
    """
    target, knobs = devices.target_at(index), [config.all_kwargs() for config in traced]
    places: dict[Candidate, int] = {}
    for candidate, config in call.configs.items():
        own = config.all_kwargs()
        alike = (place for place, theirs in enumerate(knobs) if all(theirs.get(n) == v for n, v in own.items()))
        if (place := next(alike, None)) is not None:
            places[candidate] = place
    offers = [offer for offer in call.offers(target, serving.rows()) if offer.candidate in places]
    if not offers:
        return range(len(traced)), False

    def fit(candidate: Candidate) -> None:
        """Inductor would raise, where a launch falls to the next best."""
        if target.arch and next(offer for offer in offers if offer.candidate == candidate).match == "nearest":
            config = call.configs[candidate]
            for binary in call.launcher.binaries(target.arch, config, call.args, {**call.keywords}, None):
                binary.load(index)

    offer = serving.serve(call.problem, target, offers, fit, triton_adapter.UNFIT)[0]
    if (job := settings.policy().job) and (offer.match in serving.MISSES or offer.stale or job.since):
        job.traced.touch()
    if offer.match != "default":
        return [places[offer.candidate]], True
    ladder = call.ladders(target, serving.rows())[0][0]
    return [p for c, p in places.items() if not ladder.is_banned([c], call.problem)] or [*places.values()], False
