"""Which problems teach the most about a GPU. `tunedb tune --budget`, with nothing else named, tunes these."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from heapq import heapify, heappop, heappush, merge
from math import inf

import numpy as np

from ...core import registry, settings
from ...core.records import OpSpec, Problem, Target, Traits
from ...lookup.borrowing import trait_difference
from ...lookup.buckets import sizes_of
from ...lookup.catalog import Catalog
from ...lookup.staleness import same_gpu
from ...predict.neighbours import Axes
from ...workloads import workload as workloads

SEARCH_S, WORK_PER_S = 0.25, 1e12  # a short search of a small problem; and the work that adds a second to it
UNLIKE = 0.15  # what a unit of difference in the traits adds to a distance


def survey(target: Target, catalog: Catalog, seconds: float, can_run: Callable[[Problem], bool]) -> list[Problem]:
    """As many as there is time to search, from the workloads that packages ship. The catalog has what is known."""
    lines = [line for path in settings.shipped("workloads", "*.jsonl") for line in workloads.read(path)]
    by_op = defaultdict(list)
    for problem in workloads.to_tune(workloads.entry_of(line, registry.spec) for line in lines):
        by_op[problem.op].append(problem)
    orders = []
    for op, pool in by_op.items():
        tuned = [tuning.problem for tuning in catalog.tunings(op) if same_gpu(tuning.target, target)]
        orders.append(_most_telling(registry.spec(op), pool, tuned, can_run))
    chosen = []
    for _, problem in merge(*orders, key=lambda entry: -entry[0]):
        chosen.append(problem)
        if (seconds := seconds - _cost(problem)) <= 0:
            break
    return chosen


def _cost(problem: Problem) -> float:
    return SEARCH_S + problem.work / WORK_PER_S


def _distance(spec: OpSpec, theirs: Traits, ours: Traits) -> float:
    """Only a much richer lender is consulted. So of alike values, the earlier one is made rich, and lends."""
    lender, borrower = ({**spec.trait_defaults, **dict(traits)} for traits in (theirs, ours))
    if not (found := trait_difference(spec, theirs, ours)):
        return inf
    differing = (name for name in spec.alike if lender[name] != borrower[name])
    in_order = all(spec.alike[name].index(lender[name]) < spec.alike[name].index(borrower[name]) for name in differing)
    return UNLIKE * found.size if in_order else inf


def _most_telling(
    spec: OpSpec, pool: Sequence[Problem], tuned: Sequence[Problem], can_run: Callable[[Problem], bool]
) -> Iterator[tuple[float, Problem]]:
    """Each next problem is the one that brings the whole pool nearest to a tuned one, for its cost. With that worth."""
    everything = [*pool, *tuned]
    sizes = [*map(sizes_of, everything)]
    places = Axes.of(spec, sizes).places(sizes).T

    @cache
    def unlike(theirs: Traits) -> np.ndarray:
        distances = {ours: _distance(spec, theirs, ours) for ours in {problem.traits for problem in pool}}
        return np.array([distances[problem.traits] for problem in pool])

    def teaches(number: int) -> np.ndarray:
        distances = np.linalg.norm(places[: len(pool)] - places[number], axis=1)
        return np.asarray(np.exp(-distances - unlike(everything[number].traits)))

    known = np.zeros(len(pool))
    for number in range(len(pool), len(everything)):
        known = np.maximum(known, teaches(number))

    def worth(number: int) -> float:
        return float(np.maximum(teaches(number) - known, 0).sum()) / _cost(pool[number])

    # A problem's worth only falls as others are taken, so the leader alone needs a fresh look.
    heapify(heap := [(-worth(number), number) for number in range(len(pool))])
    while heap:
        last, number = heappop(heap)
        if (now := worth(number)) < -last:
            heappush(heap, (-now, number))
        elif now and can_run(pool[number]):
            known = np.maximum(known, teaches(number))
            yield now, pool[number]
