"""Keeping every GPU supplied with tasks, in order, and passing what comes back to the write buffer."""

import signal
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from queue import Empty

from ...core.records import Run, Target
from ...core.signals import STOPS, handling
from ..search.budget import Budget
from ..search.order import opening
from ..search.task import Task
from .gpu_pool import GpuPool
from .gpu_runner import Assignment
from .write_buffer import SAVE_EVERY_S, WriteBuffer

LOOKAHEAD, GAINED = 8, 3  # problems compiled ahead of those being timed, at first; and how many more start after each


class _Queue:
    """One target's tasks."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.waiting, self.unexpected, self.out = deque(tasks), deque(tasks), 0


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the end of the block, unless it comes twice."""
    held: list[int] = []

    def hold(number: int, _: object) -> None:
        held.append(number)
        if held[1:]:
            raise KeyboardInterrupt

    interrupting = [number for number in STOPS if signal.getsignal(number) is signal.default_int_handler]
    try:
        with handling(interrupting, hold):
            yield
    finally:
        if held:
            raise KeyboardInterrupt


def _whole_cost(task: Task) -> float:
    return max(task.cost(len(task.missing), final=True), 1e-9)


def schedule(
    gpus: GpuPool,
    todo: Mapping[Target, Sequence[Task]],
    run: Run,
    buffer: WriteBuffer,
    budget: Budget | None,
    progress: Callable[[float, str], None],
) -> None:
    """Returns when all is done, or the budget is spent. A target whose GPUs are all gone is given up."""
    queues = {target: _Queue(tasks) for target, tasks in todo.items()}
    costs = [_whole_cost(task) for tasks in todo.values() for task in tasks]
    spent, total, finished = 0.0, sum(costs), 0.0
    opened: set[object] = set()

    def expect(task: Task, target: Target) -> None:
        problem = task.case.problem
        if not budget:
            gpus.expect(task.case, task.missing, target)
        # An op's problems with the same traits share binaries, and each learns from the one before.
        elif task.case.is_kernel or (problem.op, problem.traits, target) not in opened:
            opened.add((problem.op, problem.traits, target))
            gpus.expect(task.case, opening(task, budget.priors.neighbours(problem, target)), target)

    def supply(target: Target, queue: _Queue, ahead: int) -> None:
        count = len(gpus.machines[target])
        while queue.waiting and queue.out < count * gpus.depth and not (budget and budget.is_spent(target)):
            task, queue.out = queue.waiting.popleft(), queue.out + 1
            share = budget.share(task, target, count) if budget else None
            gpus.start(Assignment(task, target, run, share))
            if queue.unexpected and queue.unexpected[0] is task:  # while its worker makes the arguments
                expect(queue.unexpected.popleft(), target)
        for _ in range(min(ahead, len(queue.unexpected))):
            expect(queue.unexpected.popleft(), target)

    for target, queue in queues.items():
        supply(target, queue, LOOKAHEAD)
    while any(queue.out and gpus.machines[target] for target, queue in queues.items()):
        with suppress(Empty):
            with _uninterrupted():  # rows that have left the queue are nowhere else
                if isinstance(update := gpus.updates.get(timeout=SAVE_EVERY_S / 2), BaseException):
                    raise update
                (task, target, *_), batch, done = update
                if batch:
                    buffer.add(batch)
            if budget:
                budget.hear(task.case.problem, target, batch, done)
            if done:
                queues[target].out -= 1
                supply(target, queues[target], GAINED)
            cost = task.cost(sum(m.stage == "screen" for m in batch.rows) if batch else 0, final=done)
            spent += cost
            finished += cost / _whole_cost(task)
            # Costs leave out what any problem takes to set up, so the count of problems weighs as much as they do.
            share = 1 - budget.left / budget.seconds if budget else (spent / total + finished / len(costs)) / 2
            progress(min(1.0, share), str(task.case.problem))
        buffer.save_if_due()
        gpus.drop_lost_gpus()
