"""What tuning each problem of a workload is expected to save, over what serves it now.

That is its calls, times the time of one, times the share of that time which the model expects a search to take off.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import exp
from statistics import geometric_mean
from typing import NamedTuple

from ...core.records import Problem, Target, Tuning
from ...lookup.catalog import Catalog
from ...lookup.offers import MISSES, Offer
from ...lookup.ranking import standings, time_of
from ...report.results import Saving
from ..measure.op_case import OpCase, tensors
from .priors import Priors
from .surrogate import Surrogate
from .task import Task

MODELLED = 200  # the problems that take the most time. The model's answer for each costs some milliseconds
YARDSTICKS = 3  # the nearest tuned problems, whose times correct an estimate
MISS_WORTH = 0.01  # tuning a miss is worth at least this share of its time, since it is then a miss no more
CHAIN_GAIN = 0.02  # the least that is expected of a problem in a chain, since even its tuned winner may lose there


class Speeds(NamedTuple):
    """Round figures. Only the ratios of two problems' times depend on them."""

    launch_us: float
    bytes_per_us: float
    work_per_us: float


SPEEDS = {"cuda": Speeds(2.0, 2e6, 2e8), "cpu": Speeds(5.0, 1e4, 2e4)}


class Prospect(NamedTuple):
    calls: float
    served: Offer
    time_us: float  # of one call now: measured, or estimated from the problems nearby
    improvement: float  # the share of that which is expected to go

    @property
    def saving_s(self) -> float:
        return self.calls * self.time_us * self.improvement / 1e6

    @property
    def worth_s(self) -> float:
        """What a budget is shared out by."""
        least = MISS_WORTH if self.served.match in MISSES else 0
        return self.calls * self.time_us * max(self.improvement, least) / 1e6

    def reported(self, problem: Problem, target: Target, tuning: Tuning | None) -> Saving:
        """If the job's `tuning` timed the candidate which served, both gains are shares of that time."""
        served, time_us, found_s = self.served.candidate, self.time_us, None
        if tuning and served in (table := standings(tuning)).times:
            time_us = table.times[served]
            winner_us = table.times.get(table.ranked[0].candidate, time_us)
            found_s = self.calls * (time_us - winner_us) / 1e6
        what = problem.op, target.gpu, problem.shape, self.calls, self.served.match, served.backend, served.config
        return Saving(*what, time_us, self._replace(time_us=time_us).saving_s, found_s)


def prospects_of(
    tasks: Sequence[Task],
    calls: Mapping[Problem, float],
    chained: Collection[Problem],
    catalog: Catalog,
    priors: Priors,
) -> dict[Problem, Prospect]:
    """The largest saving first. Each task is on one target, and `catalog` is what serves there."""

    def rough_total(task: Task) -> float:
        return calls.get(task.case.problem, 0) * _rough_us(task.case.problem, task.target.device)

    found = {}
    for task in sorted(tasks, key=rough_total, reverse=True)[:MODELLED]:
        problem = task.case.problem
        offers = catalog.offers(problem, task.target)
        served = next((offer for offer in offers if offer.candidate in task.legal), Offer(task.default, "default"))
        time_us = served.time_us or _estimated_us(problem, task.target, served, catalog)
        improvement = _improvement(task, served, priors)
        if problem in chained and not task.done and served.match != "pinned":
            improvement = max(improvement, CHAIN_GAIN)
        found[problem] = Prospect(calls.get(problem, 0), served, time_us, improvement)
    return dict(sorted(found.items(), key=lambda item: -item[1].saving_s))


def in_order(tasks: Sequence[Task], prospects: Mapping[Problem, Prospect]) -> list[Task]:
    """By worth, then those of which nothing is known, then those with nothing to gain.

    What serves now enters each one's final, so that even the shortest search ends on nothing slower.
    """

    def place(task: Task) -> tuple[bool, float]:
        prospect = prospects.get(task.case.problem)
        return (not prospect.worth_s, -prospect.worth_s) if prospect else (False, 0)

    def with_served(task: Task) -> Task:
        if task.case.problem not in prospects:
            return task
        served = prospects[task.case.problem].served.candidate
        return replace(task, suggested=[served, *task.suggested], rivals=[*dict.fromkeys([*task.rivals, served])])

    return [*map(with_served, sorted(tasks, key=place))]


def _improvement(task: Task, served: Offer, priors: Priors) -> float:
    own = served.basis[0] if served.match == "exact" and served.time_us else None
    if task.done or served.match == "pinned" or (own and own.exhaustive and not served.stale):
        return 0.0
    problem, candidates = task.case.problem, sorted({served.candidate, *task.missing, *task.screened})
    surrogate = Surrogate(task.case.op.spec, problem, task.target, candidates, priors.neighbours(problem, task.target))
    times = {candidate: time_of(row) for candidate, row in task.screened.items()}
    if own:
        times = standings(own).times | times
    for candidate in filter(times.__contains__, candidates):
        surrogate.observe(candidate, times[candidate])
    return 1 - exp(-surrogate.improvement_over(served.candidate))


def _estimated_us(problem: Problem, target: Target, served: Offer, catalog: Catalog) -> float:
    """The rough time, times how far that is off on the nearest tuned problems."""

    def error(tuning: Tuning) -> float | None:
        times = standings(tuning).times
        measured_us = times.get(served.candidate) or min(times.values(), default=None)
        return measured_us and measured_us / _rough_us(tuning.problem, target.device)

    nearby = served.basis or catalog.ladder(problem, target).next_door(problem)
    errors = [*filter(None, map(error, nearby[:YARDSTICKS]))]
    return _rough_us(problem, target.device) * geometric_mean(errors or [1])


@lru_cache(maxsize=4096)
def _rough_us(problem: Problem, device: str) -> float:
    """A launch, and then reading its arguments or doing its arithmetic, whichever takes longer."""
    try:
        size = sum(tensor.nbytes for tensor in tensors(OpCase(problem).stand_ins))
    except Exception:  # today's op may refuse a stored problem in any way
        size = 0
    speeds = SPEEDS[device]
    return speeds.launch_us + max(size / speeds.bytes_per_us, problem.work / speeds.work_per_us)
