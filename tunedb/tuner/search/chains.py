"""Which chains a job ends with, and whose winners each of them may change."""

from collections.abc import Collection, Mapping, Sequence

from ...core.records import Batch, Candidate, Problem, Target
from ...core.winner import searches, standing, verdict
from ...lookup.catalog import Catalog
from ...runtime.op import load
from ...store.reader import History

SHARE, EACH_S = 0.1, 1.0  # of a budget, the most that is kept for chains; and what is kept for one

Calls = Sequence[Problem]


def kept_s(chains: Collection[Calls], budget_s: float) -> float:
    return min(SHARE * budget_s, EACH_S * len(chains))


def served_in(chains: Sequence[Calls], target: Target, catalog: Catalog) -> Mapping[Problem, Candidate]:
    problems = {problem for calls in chains for problem in calls}
    return {problem: next(catalog.offers(problem, target)).candidate for problem in problems}


def open_final(problem: Problem, target: Target, history: History, served: Candidate) -> Batch | None:
    """The final that stands, if its winner serves and all its finalists can run today. A chain's is as full as that."""
    final = standing(history.finals, lambda: history.rows)
    if final is None or final.is_bottom or final.run.origin:
        return None
    op, ranked = load(problem.op), verdict(history.rows, final.run, final.default).ranked
    if len(ranked) < 2 or ranked[0].candidate != served:
        return None
    if not all(row.time_us and op.is_current(row) and op.can_run(row.candidate, problem, target) for row in ranked):
        return None
    [search] = searches([final], history.rows)
    absent = search.met - {row.candidate for row in ranked}
    batch = Batch(problem, target, final.run, ranked, default=final.default, exhaustive=final.exhaustive)
    return batch._replace(tried=max(final.tried, search.fullness[1]), excused=tuple(sorted(absent)))
