"""Sharing out the time until a deadline. What one problem leaves, or overdraws, falls to the others."""

import time
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ...core.records import Batch, Candidate, Problem, Target
from ...lookup.ranking import time_of
from ...predict.timings import Neighbour
from .priors import Priors
from .task import Task


class Share(NamedTuple):
    """One problem's part of a budget."""

    seconds: float  # the final included
    deadline: float  # the job's, by the wall clock: a search that has not begun by then never does
    neighbours: Sequence[Neighbour]
    is_first: bool  # unless it is its target's first, so that no budget is too short to tune anything


class Budget:
    def __init__(self, seconds: float, priors: Priors) -> None:
        self.seconds, self.deadline, self.priors = seconds, time.time() + seconds, priors
        self._times: dict[tuple[Problem, Target], dict[Candidate, float]] = {}
        self._begun: set[Target] = set()

    @property
    def left(self) -> float:
        return self.deadline - time.time()

    def is_spent(self, target: Target) -> bool:
        return target in self._begun and self.left <= 0

    def share(self, task: Task, target: Target, gpus: int, undone: int) -> Share:
        """`undone` counts the target's problems that are waiting or in hand, this one too."""
        self._times[task.case.problem, target] = {c: time_of(m) for c, m in task.screened.items()}
        neighbours, is_first = self.priors.neighbours(task.case.problem, target), target not in self._begun
        self._begun.add(target)
        return Share(self.left * min(1.0, gpus / undone), self.deadline, neighbours, is_first)

    def hear(self, problem: Problem, target: Target, batch: Batch | None, done: bool) -> None:
        if batch and not batch.is_bottom:
            self._times[problem, target] |= {
                m.candidate: time_of(m) for m in batch.rows if m.stage == "screen" or m.failure
            }
        if done and min((times := self._times.pop((problem, target))).values(), default=inf) < inf:
            self.priors.learn(problem, target, times)
