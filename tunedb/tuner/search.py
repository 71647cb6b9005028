"""Screening one problem against the clock: first what won elsewhere, then whatever looks most promising."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from itertools import chain
from typing import NamedTuple

from ..lookup.ranking import time_of
from ..records import Candidate
from .bench import Attempts
from .compiler import CompilePool, Pending
from .contest import screen_one
from .forecast import Forecast, Neighbour
from .handoff import Outcome
from .schedule import Task, closest

WINNERS = 2  # of the nearest neighbours, which are tried however short the time
LOOKS = 6  # a problem gets at least so many, even if a cheaper one then gets none


class Search(NamedTuple):
    seconds: float  # its fair share, the final included
    deadline: float  # the job's, by the wall clock: a search that has not begun by then never does
    neighbours: Sequence[Neighbour]
    is_first: bool  # unless it is its target's first, so that no budget is too short to tune anything


def first_tries(task: Task, neighbours: Sequence[Neighbour]) -> list[Candidate]:
    """A winner that is not in today's space is stood in for by the configs most like it."""
    legal = {*task.missing, *task.screened}
    winners = [min(times, key=times.__getitem__) for _, times in neighbours[:WINNERS] if times]
    alike = ([winner] if winner in legal else closest(task.missing, [winner.config]) for winner in winners)
    return [c for c in dict.fromkeys(chain([task.default], task.suggested, *alike)) if c in task.missing]


def screen(
    bench: Attempts, pool: CompilePool, task: Task, search: Search, final_s: float
) -> Iterator[tuple[Candidate, Outcome]]:
    """`final_s` is how long the final is likely to take."""
    end, waiting = time.monotonic() + search.seconds, set(task.missing)
    forecast = Forecast(sorted([*waiting, *task.screened]), search.neighbours)
    for candidate, measurement in task.screened.items():
        forecast.observe(candidate, time_of(measurement))
    first, compiling = first_tries(task, search.neighbours), dict[Candidate, list[Pending]]()
    any_passed = bool(task.screened)

    def most_promising_that_is_compiled(wanted: Iterator[Candidate]) -> Candidate | None:
        """Meanwhile every core compiles for those that promise more."""
        busy: set[Pending] = set()
        for candidate in wanted:
            if candidate not in compiling:
                compiling.update(pool.submit(task.problem, [candidate]))
            if not (unfinished := {job for job in compiling[candidate] if not job.done()}):
                return candidate
            if len(busy := busy | unfinished) >= pool.cores:
                break
        wait(busy, 1, FIRST_COMPLETED)
        return None

    while waiting:
        entitled = time.monotonic() + final_s < end or len(task.missing) - len(waiting) < LOOKS
        in_time = not any_passed or (entitled and time.time() + final_s < search.deadline)
        if not in_time and waiting.isdisjoint(first):
            return
        wanted = chain(first, forecast.ranked() if in_time else ())
        if ready := most_promising_that_is_compiled(c for c in wanted if c in waiting):
            waiting.remove(candidate := ready)
            outcome = screen_one(bench, task, candidate, compiling[candidate])
            forecast.observe(candidate, time_of(outcome))
            any_passed |= not outcome.failure
            yield candidate, outcome
