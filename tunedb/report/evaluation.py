"""Leave-one-out regret for each op and GPU in a database."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from random import Random
from statistics import geometric_mean
from typing import Any

from ..core.records import Problem, Traits, Tuning
from ..lookup.catalog import Catalog
from ..lookup.ladder import Ladder
from . import regret
from .results import newest

WAYS = ("interpolated", "nearest_winner", "default")
SUGGESTIONS = 5
FEWEST = 30  # problems in the sample of one op on one GPU
WORTH_TUNING = 1.02  # the regret from which a region is


def evaluate(
    catalog: Catalog,
    ops: Sequence[str] = (),
    gpu: str | None = None,
    truth: Catalog | None = None,
    sample: int | None = None,
) -> list[dict[str, Any]]:
    """Predict each problem of `truth`, by default the database itself, from the database's other problems.

    With `sample`, about so many problems are predicted in all. The ops and GPUs share that number equally.
    """
    truth = truth or catalog
    model = gpu and truth.target(gpu).gpu
    groups = []
    for op in ops or truth.op_names():
        by_gpu = defaultdict(list)
        for (name, _), tuning in newest(truth.tunings(op)).items():
            by_gpu[name].append(tuning)
        groups += [(op, by_gpu[name]) for name in sorted(by_gpu) if model in (None, name)]
    most = None if sample is None else _share(sample, [len(truths) for _, truths in groups])
    return [_evaluate(catalog, op, truths, most) for op, truths in groups]


def _share(sample: int, counts: Sequence[int]) -> int | None:
    """The most problems of any one group, or None if all fit. What small groups leave goes to the others."""
    for place, count in enumerate(sorted(counts)):
        if count > (share := sample // (len(counts) - place)):
            return max(share, FEWEST)
        sample -= count
    return None


def _evaluate(catalog: Catalog, op: str, truths: Sequence[Tuning], most: int | None) -> dict[str, Any]:
    spec, target, count = catalog.spec(op), truths[0].target.model, len(truths)
    if most and count > most:
        truths = Random(0).sample(sorted(truths, key=lambda truth: str(truth.problem)), most)
    # A bucket's bottom holds the finalists of the very problem that is to be predicted.
    tunings = [tuning for tuning in catalog.tunings(op) if not tuning.is_bottom]

    @cache
    def judge(traits: Traits) -> regret.Judge:
        """Pins and bans are left out: they are not predictions."""
        own = [tuning for tuning in tunings if tuning.origin.traits == traits]
        return regret.Judge(Ladder(spec, target, traits, own, borrowable=partial(catalog.borrowable, spec, traits)))

    found = [row for truth in truths if (row := judge(truth.problem.traits).regrets(truth))]
    found.sort(key=lambda row: (-(row.interpolated or 0), str(row.problem)))

    gaps: list[Problem] = []
    for row in found:
        if len(gaps) < SUGGESTIONS and (row.interpolated or 0) >= WORTH_TUNING:
            gaps += filter(None, [judge(row.problem.traits).gap_beside(row.problem, gaps)])
    summaries = {way: regret.summarise(getattr(row, way) for row in found) for way in WAYS}
    gains = [row.vendor / row.interpolated for row in found if row.vendor and row.interpolated]
    return {
        "op": spec.name,
        "gpu": target.gpu,
        "problems": len(found),
        "sampled_from": count if len(truths) < count else None,
        **{way: summary and summary._asdict() for way, summary in summaries.items()},
        "gain": {"geomean": geometric_mean(gains), "worst": min(gains)} if gains else None,
        "worst": [{"shape": row.problem.shape, "regret": row.interpolated} for row in found[:SUGGESTIONS]],
        "tune_next": [problem.shape for problem in gaps],
    }
