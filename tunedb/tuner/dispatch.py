"""Keeping every GPU supplied with problems, in order, and passing what comes back to the ledger."""

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import inf
from queue import Empty

from ..lookup.ranking import time_of
from ..records import Candidate, Problem, Run, Target
from .atlas import Atlas
from .crew import Crew, News
from .ledger import SAVE_EVERY_S, Ledger
from .schedule import Task, cost
from .search import Search
from .station import Order

LOOKAHEAD, GAINED = 8, 3  # problems compiled ahead of those being timed, at first; and how many more start after each


class Budget:
    """Shares out the time until a deadline. What one problem leaves, or overdraws, falls to the others."""

    def __init__(self, seconds: float, atlas: Atlas) -> None:
        self.seconds, self.deadline, self._atlas = seconds, time.time() + seconds, atlas
        self._times: dict[tuple[Problem, Target], dict[Candidate, float]] = {}
        self._begun: set[Target] = set()

    @property
    def left(self) -> float:
        return self.deadline - time.time()

    def is_spent(self, target: Target) -> bool:
        return target in self._begun and self.left <= 0

    def search(self, task: Task, target: Target, gpus: int, undone: int) -> Search:
        """`undone` counts the target's problems that are waiting or in hand, this one too."""
        self._times[task.problem, target] = {c: time_of(m) for c, m in task.screened.items()}
        neighbours, is_first = self._atlas.neighbours(task.problem, target), target not in self._begun
        self._begun.add(target)
        return Search(self.left * min(1.0, gpus / undone), self.deadline, neighbours, is_first)

    def hear(self, news: News) -> None:
        key = news.order.task.problem, news.order.target
        if news.batch:
            self._times[key] |= {m.candidate: time_of(m) for m in news.batch.rows if m.stage == "screen" or m.failure}
        if news.done and min((times := self._times.pop(key)).values(), default=inf) < inf:
            self._atlas.learn(*key, times)


class _Line:
    """One target's tasks."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.waiting, self.unexpected, self.out = deque(tasks), deque(tasks), 0


def dispatch(
    crew: Crew,
    todo: Mapping[Target, Sequence[Task]],
    run: Run,
    ledger: Ledger,
    budget: Budget | None,
    progress: Callable[[float, str], None],
) -> None:
    """Returns when all is done, or the budget is spent. A target whose GPUs are all gone is given up."""
    lines = {target: _Line(tasks) for target, tasks in todo.items()}
    spent, total = 0.0, sum(cost(t, target, len(t.missing), final=True) for target in todo for t in todo[target])

    def supply(target: Target, line: _Line, ahead: int) -> None:
        gpus = len(crew.machines[target])
        while line.waiting and line.out < gpus * crew.depth and not (budget and budget.is_spent(target)):
            task = line.waiting.popleft()
            line.out += 1
            if line.unexpected and line.unexpected[0] is task:
                line.unexpected.popleft()
            crew.start(
                Order(
                    task,
                    target,
                    run,
                    budget.search(task, target, gpus, len(line.waiting) + line.out) if budget else None,
                )
            )
        for _ in range(0 if budget else min(ahead, len(line.unexpected))):
            crew.expect(line.unexpected.popleft(), target)

    for target, line in lines.items():
        supply(target, line, LOOKAHEAD)
    while any(line.out and crew.machines[target] for target, line in lines.items()):
        with suppress(Empty):
            if isinstance(news := crew.news.get(timeout=SAVE_EVERY_S / 2), BaseException):
                raise news
            task, target = news.order.task, news.order.target
            if news.batch:
                ledger.add(news.batch)
            if budget:
                budget.hear(news)
            if news.done:
                lines[target].out -= 1
                supply(target, lines[target], GAINED)
            stages = Counter(m.stage for m in news.batch.rows) if news.batch else Counter()
            spent += cost(task, target, stages["screen"], final=news.done)
            progress(min(1.0, 1 - budget.left / budget.seconds if budget else spent / total), str(task.problem))
        ledger.save_if_due()
        crew.call_the_roll()
