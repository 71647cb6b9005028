"""Tuning one problem: a short look at every candidate, then a final between the best."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from statistics import median, quantiles

from ..lookup.ranking import fastest_first, time_of, within_noise
from ..records import Candidate, Measurement, Problem
from .bench import Attempts
from .compiler import Pending
from .handoff import Outcome
from .schedule import FINALISTS, Task
from .worker import Worker

CONTENDER = 1.25  # a short look is never so far off that a candidate slower than this could win
ROUNDS = 8
BRIEF_ROUNDS = 2
DOUBTFUL, REST = 1.02, 3  # see `_too_noisy`; and how many times its own length the GPU then rests after a sample


def screen(
    bench: Attempts, task: Task, compiling: Mapping[Candidate, list[Pending]]
) -> Iterator[tuple[Candidate, Outcome]]:
    """Check and time the missing candidates, each as soon as it is compiled."""
    waiting = list(task.missing)
    while waiting:
        ready = [c for c in waiting if all(job.done() for job in compiling[c])]
        if not ready:
            wait({job for c in waiting for job in compiling[c] if not job.done()}, 1, FIRST_COMPLETED)
        for candidate in ready:
            waiting.remove(candidate)
            yield candidate, screen_one(bench, task, candidate, compiling[candidate])


def screen_one(bench: Attempts, task: Task, candidate: Candidate, compiled: list[Pending]) -> Outcome:
    broken = next(filter(None, (job.result() for job in compiled)), None)
    return broken or bench.attempt(task.problem, Worker.screen, candidate)


def final(
    bench: Attempts, task: Task, screened: Mapping[Candidate, Measurement], brief: bool = False
) -> dict[Candidate, Outcome]:
    """Time the finalists afresh, since the least of many noisy looks flatters itself.

    One that fails gives its place to the next best. If it took the worker with it, the others start again. A `brief`
    final has only the leader, the stored winner and the default. The default, which would serve untuned anyway, is
    then checked just once.
    """
    rejected: dict[Candidate, Outcome] = {}
    admitted: dict[Candidate, Outcome] = {}
    while finalists := _finalists(task, {c: m for c, m in screened.items() if c not in rejected}, brief):
        restarts = bench.restarts
        if candidate := next((c for c in finalists if c not in admitted), None):
            stressed = not (brief and candidate == task.default)
            outcome = bench.attempt(task.problem, Worker.admit, candidate, time_of(screened[candidate]), stressed)
            (rejected if outcome.failure else admitted)[candidate] = outcome
        else:
            samples, failure = _rounds(bench, task.problem, finalists, BRIEF_ROUNDS if brief else ROUNDS, rest=0)
            if not failure and _too_noisy(task.default, {c: _summarised(admitted[c], samples[c]) for c in finalists}):
                samples, failure = _rounds(bench, task.problem, finalists, ROUNDS, rest=REST)
            if not failure:
                return rejected | {c: _summarised(admitted[c], samples[c]) for c in finalists}
            rejected |= failure
        if bench.restarts != restarts:
            admitted.clear()
    return rejected


def _finalists(task: Task, screened: Mapping[Candidate, Measurement], brief: bool) -> list[Candidate]:
    ranked = fastest_first(screened.values())
    leaders = [m.candidate for m in ranked[:FINALISTS] if time_of(m) <= CONTENDER * time_of(ranked[0])]
    best_of_backend = {m.candidate.backend: m.candidate for m in reversed(ranked)}
    entrants = [task.default, *task.finalists[:FINALISTS], *leaders, *best_of_backend.values()]
    if brief:
        entrants = [task.default, *task.finalists[:1], *leaders[:1]]
    return [c for c in dict.fromkeys(entrants) if c is not None and c in screened]


def _too_noisy(default: Candidate | None, outcomes: Mapping[Candidate, Outcome]) -> bool:
    """Whether noise alone keeps a default that is clearly behind. At its power cap a GPU's clock swings by a tenth."""
    if default is None or default not in outcomes:
        return False
    best, ours = min(outcomes.values(), key=time_of), outcomes[default]
    return time_of(ours) > DOUBTFUL * time_of(best) and within_noise(ours, best)


def _rounds(
    bench: Attempts, problem: Problem, finalists: list[Candidate], rounds: int, rest: float
) -> tuple[dict[Candidate, list[float]], dict[Candidate, Outcome]]:
    """Interleaved, and in alternating order, so that a drifting clock treats all alike."""
    samples: dict[Candidate, list[float]] = {candidate: [] for candidate in finalists}
    for turn in range(rounds):
        for candidate in reversed(finalists) if turn % 2 else finalists:
            started = time.monotonic()
            result = bench.attempt(problem, Worker.sample, candidate)
            if isinstance(result, Outcome):
                return samples, {candidate: result}
            samples[candidate] += result
            time.sleep(rest * (time.monotonic() - started))
    return samples, {}


def _summarised(outcome: Outcome, samples: list[float]) -> Outcome:
    low, _, high = quantiles(samples)
    return outcome._replace(time_us=median(samples), spread_us=high - low, samples=len(samples))
