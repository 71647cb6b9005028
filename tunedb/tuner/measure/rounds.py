"""The final: the best candidates of a case, timed afresh, since the least of many noisy looks flatters itself."""

import time
from collections.abc import Mapping, Sequence
from statistics import median, quantiles

from ...core.records import Candidate, Measurement
from ...lookup.ranking import fastest_first, time_of, within_noise
from .case import Consensus
from .outcome import Outcome
from .worker import Client, Worker

FINALISTS = 8  # besides the default, and the best of each back end
CONTENDER = 1.25  # a short look is never so far off that a candidate slower than this could win
ROUNDS = 8
BRIEF_ROUNDS = 2
LONG_ROUNDS = 3  # where each sample is itself the median of many, as a `do_bench`'s is
DOUBTFUL, REST = 1.02, 3  # see `_too_noisy`; and how many times its own length the GPU then rests after a sample


def final(
    client: Client,
    consensus: Consensus,
    screened: Mapping[Candidate, Measurement],
    default: Candidate | None,
    stored: Sequence[Candidate],
    brief: bool,
    rounds: int = ROUNDS,
) -> dict[Candidate, Outcome]:
    """`stored` are the finalists of the last tuning, fastest first.

    One that fails gives its place to the next best. If it took the worker with it, the others start again. A `brief`
    final has only the leader, the stored winner and the default. The default, which would serve untuned anyway, is
    then checked just once.
    """
    rejected: dict[Candidate, Outcome] = {}
    admitted: dict[Candidate, Outcome] = {}
    while finalists := _finalists({c: m for c, m in screened.items() if c not in rejected}, default, stored, brief):
        restarts = client.restarts
        if candidate := next((c for c in finalists if c not in admitted), None):
            stressed = not (brief and candidate == default)
            outcome = client.attempt(Worker.admit, candidate, consensus, time_of(screened[candidate]), stressed)
            (rejected if outcome.failure else admitted)[candidate] = outcome
        else:
            samples, failure = _rounds(client, finalists, BRIEF_ROUNDS if brief else rounds, rest=0)
            if not failure and _too_noisy(default, {c: _summarised(admitted[c], samples[c]) for c in finalists}):
                samples, failure = _rounds(client, finalists, rounds, rest=REST)
            if not failure:
                return rejected | {c: _summarised(admitted[c], samples[c]) for c in finalists}
            rejected |= failure
        if client.restarts != restarts:
            admitted.clear()
    return rejected


def _finalists(
    screened: Mapping[Candidate, Measurement], default: Candidate | None, stored: Sequence[Candidate], brief: bool
) -> list[Candidate]:
    ranked = fastest_first(screened.values())
    leaders = [m.candidate for m in ranked[:FINALISTS] if time_of(m) <= CONTENDER * time_of(ranked[0])]
    best_of_backend = {m.candidate.backend: m.candidate for m in reversed(ranked)}
    entrants = [*stored[:1], *leaders[:1]] if brief else [*stored[:FINALISTS], *leaders, *best_of_backend.values()]
    return [c for c in dict.fromkeys([default, *entrants]) if c is not None and c in screened]


def _too_noisy(default: Candidate | None, outcomes: Mapping[Candidate, Outcome]) -> bool:
    """Whether noise alone keeps a default that is clearly behind. At its power cap a GPU's clock swings by a tenth."""
    if default is None or default not in outcomes:
        return False
    best, ours = min(outcomes.values(), key=time_of), outcomes[default]
    return time_of(ours) > DOUBTFUL * time_of(best) and within_noise(ours, best)


def _rounds(
    client: Client, finalists: list[Candidate], rounds: int, rest: float
) -> tuple[dict[Candidate, list[float]], dict[Candidate, Outcome]]:
    """Interleaved, and in alternating order, so that a drifting clock treats all alike."""
    samples: dict[Candidate, list[float]] = {candidate: [] for candidate in finalists}
    for turn in range(rounds):
        for candidate in reversed(finalists) if turn % 2 else finalists:
            started = time.monotonic()
            result = client.attempt(Worker.sample, candidate)
            if isinstance(result, Outcome):
                return samples, {candidate: result}
            samples[candidate] += result
            time.sleep(rest * (time.monotonic() - started))
    return samples, {}


def _summarised(outcome: Outcome, samples: list[float]) -> Outcome:
    low, _, high = quantiles(samples)
    return outcome._replace(time_us=median(samples), spread_us=high - low, samples=len(samples))
