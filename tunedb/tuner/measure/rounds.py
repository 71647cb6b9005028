"""The final: the best candidates of a case, timed afresh, since the least of many noisy looks flatters itself."""

import time
from collections.abc import Mapping, Sequence
from math import inf
from statistics import quantiles
from typing import NamedTuple

from ...core.records import Candidate, Measurement
from ...lookup.ranking import CHEAPER_LAUNCH, affordable, fastest_first, time_of, within_noise
from .case import Consensus
from .outcome import Outcome
from .worker import Client, Worker

FINALISTS = 8  # besides the default, and the best of each back end
CONTENDER = 1.25  # a short look is never so far off that a candidate slower than this could win
ROUNDS = 8
BRIEF_ROUNDS = 2
LONG_ROUNDS = 3  # where each sample is itself the median of many, as a `do_bench`'s is
DOUBTFUL, REST = 1.02, 3  # see `_too_noisy`; and how many times its own length the GPU then rests after a sample
REMATCHES, BEHIND = 4, 1.04  # for a tie that is open; and how far behind one is in no tie, however noisy the clock

Samples = dict[Candidate, list[float]]


class Entry(NamedTuple):
    """Who may enter a final. `stored` are the finalists of the last tuning, fastest first.

    A tie goes to the earliest in `order`, if there is one. So every tuning of a kernel ends on the same config.
    """

    screened: Mapping[Candidate, Measurement]
    default: Candidate | None
    stored: Sequence[Candidate]
    order: Sequence[Candidate] = ()


def final(
    client: Client, consensus: Consensus, entry: Entry, brief: bool, rounds: int = ROUNDS
) -> tuple[dict[Candidate, Outcome], list[Candidate]]:
    """Also gives those that were faster only by chance than one before them in the order. They must not win.

    One that fails gives its place to the next best. If it took the worker with it, the others start again. A `brief`
    final has only the leader, the stored winner and the default. The default, which would serve untuned anyway, is
    then checked just once. It becomes a full one if an eager caller would be better off with the default.
    """
    screened, default, stored, order = entry
    rejected: dict[Candidate, Outcome] = {}
    admitted: dict[Candidate, Outcome] = {}
    while finalists := _finalists({c: m for c, m in screened.items() if c not in rejected}, default, stored, brief):
        restarts, preferred = client.restarts, [c for c in order if c in finalists]
        if candidate := next((c for c in finalists if c not in admitted), None):
            stressed = not (brief and candidate == default)
            outcome = client.attempt(Worker.admit, candidate, consensus, time_of(screened[candidate]), stressed)
            (rejected if outcome.failure else admitted)[candidate] = outcome
        elif brief and _is_dear_to_launch(admitted, screened, default):
            brief = False
        else:
            timed, failure = _race(client, {c: admitted[c] for c in finalists}, default, preferred, brief, rounds)
            if not failure:
                return rejected | timed, _lucky(preferred, timed, default)
            rejected |= failure
        if client.restarts != restarts:
            admitted.clear()
    return rejected, []


def _finalists(
    screened: Mapping[Candidate, Measurement], default: Candidate | None, stored: Sequence[Candidate], brief: bool
) -> list[Candidate]:
    ranked = fastest_first(screened.values())
    leaders = [m.candidate for m in ranked[:FINALISTS] if time_of(m) <= CONTENDER * time_of(ranked[0])]
    best_of_backend = {m.candidate.backend: m.candidate for m in reversed(ranked)}
    entrants = [*stored[:1], *leaders[:1]] if brief else [*stored[:FINALISTS], *leaders, *best_of_backend.values()]
    return [c for c in dict.fromkeys([default, *entrants]) if c is not None and c in screened]


def _is_dear_to_launch(
    admitted: Mapping[Candidate, Outcome], screened: Mapping[Candidate, Measurement], default: Candidate | None
) -> bool:
    """Whether one's launch takes longer than a whole call of the default."""
    if default is None or default not in admitted:
        return False
    whole_call = max(time_of(screened[default]), admitted[default].launch_us or 0)
    return any((outcome.launch_us or 0) > CHEAPER_LAUNCH * whole_call for outcome in admitted.values())


def _race(
    client: Client,
    finalists: Mapping[Candidate, Outcome],
    default: Candidate | None,
    order: Sequence[Candidate],
    brief: bool,
    rounds: int,
) -> tuple[dict[Candidate, Outcome], dict[Candidate, Outcome]]:
    """Their times, or one's failure. Where noise would decide, they are timed afresh with rests, or further."""
    finalists, failure = _with_launches_timed_again(client, finalists)
    if failure:
        return {}, failure
    samples: Samples = {c: [] for c in finalists}
    timed, failure = _rounds(client, finalists, samples, BRIEF_ROUNDS if brief else rounds)
    if not failure and _too_noisy(default, timed):
        samples = {c: [] for c in finalists}
        timed, failure = _rounds(client, finalists, samples, rounds, REST)
    for _ in range(REMATCHES):
        if failure or not _is_open(order, timed):
            break
        timed, failure = _rounds(client, finalists, samples, rounds)
    return timed, failure


def _with_launches_timed_again(
    client: Client, finalists: Mapping[Candidate, Outcome]
) -> tuple[dict[Candidate, Outcome], dict[Candidate, Outcome]]:
    """Or one's failure. The host's speed drifts between admissions, and a slow moment must not decide the final."""
    timed = dict(finalists)
    for candidate, outcome in finalists.items():
        if outcome.launch_us is None:
            continue
        again = client.attempt(Worker.launch_us, candidate)
        if isinstance(again, Outcome):
            return {}, {candidate: again}
        timed[candidate] = outcome._replace(launch_us=min(outcome.launch_us, again or inf))
    return timed, {}


def _first_tied(
    order: Sequence[Candidate], outcomes: Mapping[Candidate, Outcome], behind: float = BEHIND
) -> Candidate | None:
    contenders = affordable(outcomes.values())
    best = min(contenders, key=time_of)
    close = (c for c in order if outcomes[c] in contenders and time_of(outcomes[c]) <= behind * time_of(best))
    return next((candidate for candidate in close if within_noise(outcomes[candidate], best)), None)


def _lucky(
    order: Sequence[Candidate], outcomes: Mapping[Candidate, Outcome], default: Candidate | None
) -> list[Candidate]:
    """None, if the default ties with the first that ties: without them it would win, and may be twice as far behind."""
    if not (winner := _first_tied(order, outcomes)) or (
        default and default in outcomes and within_noise(outcomes[default], outcomes[winner])
    ):
        return []
    return [c for c, outcome in outcomes.items() if c != winner and time_of(outcome) <= time_of(outcomes[winner])]


def _is_open(order: Sequence[Candidate], outcomes: Mapping[Candidate, Outcome]) -> bool:
    """Whether another would win with twice the noise, or if noise excused little. One bad sample can do either."""
    noisier = {c: outcome._replace(spread_us=2 * (outcome.spread_us or 0)) for c, outcome in outcomes.items()}
    return _first_tied(order, noisier, inf) != _first_tied(order, outcomes, DOUBTFUL)


def _too_noisy(default: Candidate | None, outcomes: Mapping[Candidate, Outcome]) -> bool:
    """Whether noise alone keeps a default that is clearly behind. At its power cap a GPU's clock swings by a tenth."""
    if default is None or default not in outcomes:
        return False
    best, ours = min(outcomes.values(), key=time_of), outcomes[default]
    return time_of(ours) > DOUBTFUL * time_of(best) and within_noise(ours, best)


def _rounds(
    client: Client, finalists: Mapping[Candidate, Outcome], samples: Samples, rounds: int, rest: float = 0
) -> tuple[dict[Candidate, Outcome], dict[Candidate, Outcome]]:
    """Adds to the samples, and gives the times or one's failure. The order alternates, as the clock may drift."""
    for turn in range(rounds):
        for candidate in reversed(samples) if turn % 2 else samples:
            started = time.monotonic()
            result = client.attempt(Worker.sample, candidate)
            if isinstance(result, Outcome):
                return {}, {candidate: result}
            samples[candidate] += result
            time.sleep(rest * (time.monotonic() - started))
    return {c: _summarised(finalists[c], samples[c]) for c in finalists}, {}


def _summarised(outcome: Outcome, samples: list[float]) -> Outcome:
    low, middle, high = quantiles(samples)
    return outcome._replace(time_us=middle, spread_us=high - low, samples=len(samples))
