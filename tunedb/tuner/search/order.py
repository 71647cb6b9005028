"""The order in which one task's candidates are screened."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from math import inf

from ...core.records import Candidate
from ...lookup.ranking import time_of
from ...predict.timings import Neighbour
from .budget import Share
from .surrogate import Surrogate
from .task import Task, closest

WINNERS = 2  # of the nearest neighbours, which are tried however short the time
LOOKS = 6  # a problem gets at least so many, even if a cheaper one then gets none
VOTERS = 6  # that a search calls on, beyond those that it has screened


class Exhaustive:
    def __init__(self, task: Task) -> None:
        self._task, self.waiting = task, dict.fromkeys(task.missing)

    def wanted(self) -> Iterator[Candidate]:
        """Those still to be tried, the most wanted first."""
        return iter(self.waiting)

    def observe(self, candidate: Candidate, time_us: float) -> None:
        del self.waiting[candidate]

    def again(self, candidates: Iterable[Candidate]) -> None:
        self.waiting |= dict.fromkeys(candidates)

    def voters(self, tried: Iterable[Candidate]) -> set[Candidate]:
        return {*tried, *self.waiting, *self._task.voters}

    def is_cut_short(self) -> bool:
        return False


class Descent(Exhaustive):
    """Then the leader's neighbours, until it has none left to try, or until a `deadline` by the wall clock."""

    def __init__(self, task: Task, deadline: float | None = None) -> None:
        super().__init__(task)
        self._deadline, self._leader = deadline or inf, task.default
        self._times = dict.fromkeys({*task.legal} - {*task.missing}, inf)
        self._times |= {candidate: time_of(m) for candidate, m in task.screened.items()}
        self._step()

    def wanted(self) -> Iterator[Candidate]:
        is_late = time.time() > self._deadline and self._task.default in self._times
        return iter(() if is_late else self.waiting)

    def observe(self, candidate: Candidate, time_us: float) -> None:
        super().observe(candidate, time_us)
        self._times[candidate] = time_us
        self._step()

    def is_cut_short(self) -> bool:
        return bool(self.waiting)

    def _step(self) -> None:
        if self.waiting or self._times[fastest := min(self._times, key=self._times.__getitem__)] == inf:
            return
        case, target = self._task.case, self._task.target
        if case.is_gain(self._times[fastest], self._times[self._leader]):
            self._leader = fastest
        self.again(c for c in case.neighbours(self._leader, target) if c not in self._times)
        case.specialise(target, [*self.waiting])


class Search(Exhaustive):
    """Against the clock: first what won elsewhere, then whatever looks most promising.

    `final_s` is how long the final is likely to take.
    """

    def __init__(self, task: Task, share: Share, final_s: float) -> None:
        super().__init__(task)
        self._end, self._deadline = time.monotonic() + share.seconds - final_s, share.deadline - final_s
        self._surrogate, self._first = _surrogate(task, share.neighbours), first_tries(task, share.neighbours)
        self._any_passed, self._looks = bool(task.screened), 0

    def wanted(self) -> Iterator[Candidate]:
        entitled = time.monotonic() < self._end or self._looks < LOOKS
        in_time = not self._any_passed or (entitled and time.time() < self._deadline)
        return (c for c in chain(self._first, self._surrogate.ranked() if in_time else ()) if c in self.waiting)

    def observe(self, candidate: Candidate, time_us: float) -> None:
        super().observe(candidate, time_us)
        self._surrogate.observe(candidate, time_us)
        self._any_passed, self._looks = self._any_passed or time_us < inf, self._looks + 1

    def again(self, candidates: Iterable[Candidate]) -> None:
        self._first += (listed := [*candidates])
        self._any_passed = False
        super().again(listed)

    def voters(self, tried: Iterable[Candidate]) -> set[Candidate]:
        return {*tried, *islice((c for c in self._surrogate.ranked() if c in self.waiting), VOTERS)}

    def is_cut_short(self) -> bool:
        return bool(self.waiting) or time.monotonic() > self._end


def order_for(task: Task, share: Share | None, final_s: float) -> Exhaustive:
    """A widened call has a few steps to take, and is worth more with all of them. So the costliest go first."""
    if task.case.is_widened:
        return Descent(task, share and share.deadline - final_s)
    return Search(task, share, final_s) if share else Exhaustive(task)


def first_tries(task: Task, neighbours: Sequence[Neighbour]) -> list[Candidate]:
    """Every vendor is among them. A winner that is not in today's space is stood in for by the configs most like it."""
    legal = {*task.missing, *task.screened}
    winners = [neighbour.timings.winner for neighbour in neighbours[:WINNERS]]
    alike = ([winner] if winner in legal else closest(task.missing, [winner.config]) for winner in winners)
    vendors = filter(task.case.op.spec.is_vendor, task.missing)
    return [c for c in dict.fromkeys(chain([task.default], vendors, task.suggested, *alike)) if c in task.missing]


def opening(task: Task, neighbours: Sequence[Neighbour]) -> list[Candidate]:
    """A search's first looks, as far as they can be told before any is timed: promising, and unlike each other."""
    if task.case.is_widened:
        return task.missing
    surrogate, chosen = _surrogate(task, neighbours), dict.fromkeys(first_tries(task, neighbours))
    for candidate in chosen:
        surrogate.assume(candidate)
    while len(chosen) < min(LOOKS, len(task.missing)):
        chosen[candidate := next(c for c in surrogate.ranked() if c not in chosen and c in task.missing)] = None
        surrogate.assume(candidate)
    return [*chosen]


def _surrogate(task: Task, neighbours: Sequence[Neighbour]) -> Surrogate:
    candidates = sorted({task.default, *task.missing, *task.screened})
    surrogate = Surrogate(task.case.op.spec, task.case.problem, task.target, candidates, neighbours)
    for candidate, measurement in task.screened.items():
        surrogate.observe(candidate, time_of(measurement))
    return surrogate
