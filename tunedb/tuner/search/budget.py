"""Sharing out the time until a deadline. What one problem leaves, or overdraws, falls to the others."""

import time
from collections.abc import Mapping, Sequence
from math import inf, sqrt
from typing import NamedTuple

from ...core.records import Batch, Candidate, Problem, Target
from ...lookup.ranking import time_of
from ...predict.timings import Neighbour
from .priors import Priors
from .task import Task

LEAST_S = 0.25  # the problems whose own share would be shorter are the tail
TAIL = 0.25  # its weight over that of the others. It gets the shortest search, as far as that lasts
LEFTOVER = 1e-6  # the weight of a problem with nothing to gain, where the heaviest has 1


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
        self._weights: dict[Target, dict[Problem, float]] = {}
        self._undone: dict[Target, float] = {}  # the weight of the problems that are waiting or in hand

    @property
    def left(self) -> float:
        return self.deadline - time.time()

    def is_spent(self, target: Target) -> bool:
        return target in self._begun and self.left <= 0

    def plan(self, tasks: Sequence[Task], target: Target, gpus: int, savings: Mapping[Problem, float]) -> None:
        """Before each round. With no `savings` the shares are equal; with them, the tasks come largest saving first."""
        problems = [task.case.problem for task in tasks]
        if any(map(savings.get, problems)):
            self._weights[target] = _weights(problems, savings, self.left * gpus)
        else:
            self._weights[target] = dict.fromkeys(problems, 1.0)
        self._undone[target] = sum(self._weights[target].values())

    def share(self, task: Task, target: Target, gpus: int) -> Share:
        self._times[task.case.problem, target] = {c: time_of(m) for c, m in task.screened.items()}
        neighbours, is_first = self.priors.neighbours(task.case.problem, target), target not in self._begun
        self._begun.add(target)
        part = self._weights[target][task.case.problem] / self._undone[target]
        return Share(self.left * min(1.0, gpus * part), self.deadline, neighbours, is_first)

    def hear(self, problem: Problem, target: Target, batch: Batch | None, done: bool) -> None:
        if batch and not batch.is_bottom:
            self._times[problem, target] |= {
                m.candidate: time_of(m) for m in batch.rows if m.stage == "screen" or m.failure
            }
        if done:
            self._undone[target] -= self._weights[target][problem]
        if done and min((times := self._times.pop((problem, target))).values(), default=inf) < inf:
            self.priors.learn(problem, target, times)


def _weights(problems: Sequence[Problem], savings: Mapping[Problem, float], seconds: float) -> dict[Problem, float]:
    """Each further second of a search finds less, so a share follows the square root of the saving."""
    head: dict[Problem, float] = {}
    total = 0.0
    for problem in problems:
        weight = sqrt(savings.get(problem, 0) / savings[problems[0]])
        if head and seconds * weight / (total + weight) < LEAST_S:
            break
        head[problem] = weight
        total += weight
    tail = [problem for problem in problems if problem not in head and savings.get(problem) != 0]
    return dict.fromkeys(problems, LEFTOVER) | {problem: TAIL * total / len(tail) for problem in tail} | head
