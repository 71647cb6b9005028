"""Why a shape gets the candidate it gets."""

from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from typing import Any, get_args

from ..core.checks import Basis, Check
from ..core.errors import UsageError
from ..core.records import Candidate, Tuning
from ..core.shapes import Shape, problem_of
from ..lookup.catalog import Catalog
from ..lookup.offers import Offer
from ..lookup.ranking import standings
from .gains import Section, row_of
from .studies import Study, studies

RUNNERS_UP = 5


def explain(
    catalog: Catalog, op: str, shape: Shape, gpu: str | None, of_any_op: bool = False
) -> tuple[dict[str, Any], Study | None]:
    """For a Triton kernel, with a study of the nearest problem behind the choice."""
    problem, target = problem_of(catalog.spec(op), shape), catalog.target(gpu)
    offers = catalog.offers(problem, target)
    try:
        chosen = next(offers)
    except UsageError as error:
        models = ", ".join(sorted({tuning.target.gpu for tuning in catalog.tunings(op)})) or "none"
        raise UsageError(f"{error}. Its rows are for these GPUs, which --gpu can name: {models}") from None
    others = []
    with suppress(UsageError):  # an imported op has no default to end with
        for offer in islice(offers, 0 if chosen.match == "default" else RUNNERS_UP):
            others.append(_described(offer))
            if offer.match == "default":
                break
    check = _check(problem.op, chosen)
    origins = sorted({tuning.run.origin for tuning in chosen.basis if tuning.run.origin})
    nearest = [Section(t.origin.spec, t.target.gpu, [row_of(t)]) for t in chosen.basis[:1]]
    found = {
        "op": problem.op,
        "gpu": target.gpu,
        "shape": problem.shape,
        **_described(chosen),
        "origin": ", ".join(origins) or None,
        "checked": not origins,
        "check": check.basis,
        "doubts": check.doubts or None,
        "runners_up": others,
        "measured": [_evidence(tuning, chosen.candidate) for tuning in chosen.basis],
    }
    return found, next(iter(studies(catalog, nearest, of_any_op)), None)


def _check(op: str, chosen: Offer) -> Check:
    """The weakest of its checks on the problems behind the choice."""
    rows = [row for tuning in chosen.basis if (row := standings(tuning).rows.get(chosen.candidate))]
    checks = [Check.of(op, row) for row in rows]
    nothing = Check("unchecked", "no measurement is behind this choice")
    return max(checks, key=lambda check: (get_args(Basis).index(check.basis), check.doubts), default=nothing)


def _described(offer: Offer) -> dict[str, Any]:
    return asdict(offer.choice) | {"gain": offer.gain and offer.gain._asdict()}


def _evidence(tuning: Tuning, chosen: Candidate) -> dict[str, Any]:
    table = standings(tuning)
    return {
        "shape": tuning.problem.shape,
        "time_us": table.times.get(chosen),
        "best_us": min(table.times.values(), default=None),
        "default_us": table.times.get(tuning.default) if tuning.default else None,
        "passed": len(table.ranked),
        "failures": [
            {
                "backend": m.candidate.backend,
                "config": m.candidate.config,
                "failure": m.failure,
                "reason": m.reason,
                "time_us": m.time_us,
            }
            for m in table.failed
        ],
        "exhaustive": tuning.exhaustive,
        "db": str(tuning.origin.file),
        "target": asdict(tuning.target),
        "run": asdict(tuning.run),
    }
