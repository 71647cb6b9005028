"""How good interpolation is. Regret is the chosen candidate's time over the best one's."""

from collections.abc import Iterable, Sequence
from math import ceil, gcd, sqrt
from statistics import geometric_mean
from typing import NamedTuple

from ..core.records import Candidate, OpSpec, Problem, Tuning
from ..lookup.buckets import bucket_of, separation, sizes_of, top
from ..lookup.ladder import Ladder


class Regrets(NamedTuple):
    """One problem's regret under four ways to choose. None where a way chose nothing that was measured."""

    problem: Problem
    interpolated: float | None
    nearest_winner: float | None
    default: float | None
    vendor: float | None  # its best back end


class Summary(NamedTuple):
    geomean: float
    p95: float
    worst: float


def regrets(ladder: Ladder, truth: Tuning) -> Regrets | None:
    """Choose for `truth`'s problem without it. A candidate that it lacks was illegal, and is passed over."""
    problem, times = truth.problem, ladder.standings(truth).times
    others = [point for point in ladder.consulted.closest if point.sizes != truth.sizes]
    if not others or not times:
        return None

    def regret(choices: Iterable[Candidate | None]) -> float | None:
        return next((times[c] / min(times.values()) for c in choices if c in times), None)

    nearest = min(others, key=lambda point: (separation(point.sizes, truth.sizes), point.sizes))
    return Regrets(
        problem,
        regret(offer.candidate for offer in ladder.offers(problem, hold_out=True)),
        regret([*(m.candidate for m in ladder.standings(nearest).ranked), truth.default]),
        regret([truth.default]),
        regret(c for c in sorted(times, key=times.__getitem__) if truth.origin.spec.is_vendor(c)),
    )


def summarise(values: Iterable[float | None]) -> Summary | None:
    ordered = sorted(filter(None, values))
    return Summary(geometric_mean(ordered), ordered[ceil(0.95 * len(ordered)) - 1], ordered[-1]) if ordered else None


def gap_beside(spec: OpSpec, ladder: Ladder, problem: Problem, taken: Sequence[Problem]) -> Problem | None:
    """An untuned problem halfway between this one and a neighbour. Where a point was hard to predict, so is that."""
    tuned = {bucket_of(spec, other) for other in (*taken, *(point.problem for point in ladder.points))}
    for neighbour in ladder.next_door(problem, without=sizes_of(problem)):
        sizes = {}
        for (name, ours), theirs in zip(problem.sizes, neighbour.sizes, strict=True):
            step = gcd(ours, theirs, 64)
            sizes[name] = top(spec.sizes[name], round(sqrt(ours * theirs) / step) * step)
        if tuple(sizes.values()) not in tuned:
            return spec.problem(problem.shape | sizes)
    return None
