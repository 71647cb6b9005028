"""Inductor's work in the database's words, and which of its rows may serve."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from math import log

import torch

from ...core import settings
from ...core.kernel_names import op_name
from ...core.records import BackendSpec, Buckets, Candidate, Measurement, OpSpec, Problem, Target, Value
from ...lookup.buckets import separation, sizes_of
from ...lookup.catalog import Catalog
from ...lookup.offers import Offer
from ...lookup.rejections import Viewpoint
from ...runtime import devices, serving, triton_adapter, vetting
from ...store.connection import LOCK_WAIT_S

STOCK = "inductor"  # the back end of whatever the default mode may do
DEFAULT = Candidate(STOCK)
REACH = log(3)  # a config is baked in, so it may not come from sizes that are further off than this factor

HALF_OCTAVES = [1, *(size for power in range(1, 26) for size in (1 << power, 3 << power - 1))]


@dataclass(frozen=True, eq=False)
class InductorOp:
    """Its code is Inductor's, so its rows go stale with torch's version."""

    spec: OpSpec

    def source(self, backend: str) -> str:
        return STOCK

    def is_current(self, row: Measurement) -> bool:
        return True


_ops: dict[str, InductorOp] = {}


def problem_of(
    name: str,
    sizes: Mapping[str, tuple[int, Buckets]],
    traits: Mapping[str, Value],
    backends: Mapping[str, BackendSpec],
    body: str = "",
) -> tuple[InductorOp, Problem]:
    """Traits that are false or empty are left out of the problem."""
    if (full := op_name(f"inductor_{name}", sizes, body)) not in _ops:
        _ops[full] = InductorOp(
            OpSpec(
                full,
                {size: buckets for size, (_, buckets) in sizes.items()},
                {trait: [] for trait in traits},
                {trait: type(value)() for trait, value in traits.items() if trait != "dtype"},
                {STOCK: BackendSpec(vendor=True), **backends},
                dict.fromkeys(("cuda", "cpu"), DEFAULT),
            )
        )
    return _ops[full], _ops[full].spec.problem({size: value for size, (value, _) in sizes.items()} | {**traits})


@cache
def target_of(device: torch.device) -> Target:
    return devices.INTERPRETER if device.type == "cpu" and triton_adapter.interpreting() else devices.target_of(device)


def offers(op: InductorOp, problem: Problem, target: Target, catalog: Catalog | None = None) -> Iterator[Offer]:
    """What was measured for its bucket; or else what is surely ahead of the default mode. Last, that mode."""
    ladder = (catalog or serving.databases()).ladder(problem, target, op)
    for offer in takewhile(_is_known, ladder.offers(problem, interpolate=settings.policy().interpolates)):
        if offer.match != "nearest" or separation(offer.basis[0].sizes, sizes_of(problem)) <= REACH:
            yield offer
    yield Offer(DEFAULT, "default")


def _is_known(offer: Offer) -> bool:
    return is_tuned(offer) or is_sure(offer)


def choose(op: InductorOp, problem: Problem, target: Target, is_legal: Callable[[Candidate], bool]) -> Offer:
    """The choice is counted and logged, and a miss may raise."""
    evidence = evidence_of(op, problem, target)
    sound = (offer for offer in offers(op, problem, target) if _is_sound(offer, evidence))
    legal = (offer for offer in sound if offer.candidate == DEFAULT or is_legal(offer.candidate))
    with serving.lock:
        return serving.serve(problem, target, legal, lambda candidate: None)[0]


def may_guess(op: InductorOp, problem: Problem, target: Target, candidate: Candidate) -> bool:
    """Whether it may serve with no row of this op that speaks for it."""
    is_sound = _is_sound(Offer(candidate, "nearest"), evidence_of(op, problem, target))
    return is_sound and not serving.databases().ladder(problem, target, op).is_banned([candidate], problem)


def evidence_of(op: InductorOp, problem: Problem, target: Target) -> vetting.Evidence:
    """What was seen to be wrong. A choice lasts as long as its graph, so a locked database is waited for."""

    def read() -> vetting.Evidence:
        return vetting.evidence_of(problem, Viewpoint(target), serving.stored(), lambda own: own, op.spec.backends)

    with serving.lock:
        serving.catch_up()
        if read().is_locked:
            serving.catch_up(LOCK_WAIT_S)
        return read()


def _is_sound(offer: Offer, evidence: vetting.Evidence) -> bool:
    """A compile has no data to check a candidate on. So a back end that was ever wrong serves only where it passed."""
    candidate = offer.candidate
    if candidate == DEFAULT:
        return True
    if candidate in evidence.refused or evidence.is_blind:
        return False
    if offer.match == "exact" and "gpu" not in offer.stale:
        return True
    if candidate in evidence.suspects or candidate in evidence.avoided:
        return False
    return offer.match == "pinned" or candidate.backend == STOCK or candidate.backend not in evidence.doubted


def is_tuned(offer: Offer) -> bool:
    return offer.match not in serving.MISSES


def is_sure(offer: Offer) -> bool:
    """Whether it is predicted to beat the vendor even on a bad day."""
    return bool(offer.gain and offer.gain.low > 1)
