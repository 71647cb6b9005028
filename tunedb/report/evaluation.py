"""Leave-one-out regret for each op and GPU in a database."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from ..database import Database
from ..lookup import regret
from ..lookup.ladder import Ladder
from ..records import Problem, Tuning
from .results import newest

WAYS = ("interpolated", "nearest_winner", "default")
SUGGESTIONS = 5
WORTH_TUNING = 1.02  # the regret from which a region is


def evaluate(
    database: Database, ops: Sequence[str] = (), gpu: str | None = None, truth: Database | None = None
) -> list[dict[str, Any]]:
    """Predict each problem of `truth`, by default the database itself, from the database's other problems."""
    truth = truth or database
    model = gpu and truth._target(gpu).gpu
    reports = []
    for op in ops or truth._op_names():
        by_gpu = defaultdict(list)
        for (name, _), tuning in newest(truth._tunings(op)).items():
            by_gpu[name].append(tuning)
        reports += [_evaluate(database, op, by_gpu[name]) for name in sorted(by_gpu) if model in (None, name)]
    return reports


def _evaluate(database: Database, op: str, truths: Sequence[Tuning]) -> dict[str, Any]:
    spec, target = database._spec(op), truths[0].target.model
    tunings = database._tunings(op)
    # Pins and bans are left out: they are not predictions.
    ladder = cache(lambda traits: Ladder(spec, target, [t for t in tunings if t.origin.traits == traits]))
    found = [row for truth in truths if (row := regret.regrets(ladder(truth.problem.traits), truth))]
    found.sort(key=lambda row: (-(row.interpolated or 0), str(row.problem)))

    gaps: list[Problem] = []
    for row in found:
        if len(gaps) < SUGGESTIONS and (row.interpolated or 0) >= WORTH_TUNING:
            gaps += filter(None, [regret.gap_beside(spec, ladder(row.problem.traits), row.problem, gaps)])
    summaries = {way: regret.summarise(getattr(row, way) for row in found) for way in WAYS}
    return {
        "op": spec.name,
        "gpu": target.gpu,
        "problems": len(found),
        **{way: summary and summary._asdict() for way, summary in summaries.items()},
        "worst": [{"shape": row.problem.shape, "regret": row.interpolated} for row in found[:SUGGESTIONS]],
        "tune_next": [problem.shape for problem in gaps],
    }
