"""The final: the best candidates of a case, timed afresh, since the least of many noisy looks flatters itself."""

import time
from collections.abc import Collection, Mapping, Sequence
from math import inf
from statistics import quantiles
from typing import NamedTuple

from ...core.records import Candidate, Measurement
from ...core.winner import CHEAPER_LAUNCH, fastest_first, time_of, within_noise, within_noise_of_the_best
from .case import Consensus
from .outcome import Outcome
from .worker import Client, Worker

FINALISTS = 8  # besides the default, and the best of each back end
CONTENDER = 1.25  # a short look is never so far off that a candidate slower than this could win
ROUNDS = 8
BRIEF_ROUNDS = 2
LONG_ROUNDS = 3  # where each sample is itself the median of many, as a `do_bench`'s is
BOTTOM_ROUNDS = 3
BEATEN = 1.05  # a finalist is, if its best sample is this much slower than the leader's worst
DOUBTFUL, REST = 1.02, 3  # see `_too_noisy`; and how many times its own length the GPU then rests after a sample
REMATCHES = 4  # for a tie that is open

Samples = dict[Candidate, list[float]]


class Entry(NamedTuple):
    """Who may enter a final. `stored` are the finalists of the last tuning, the winner first.

    If a tie is to go to the earliest in an `order`, the final lasts until noise cannot change which that is.
    At the bottom of a bucket all enter, and those that are `proven` by the final of a larger size are checked once.
    """

    screened: Mapping[Candidate, Measurement]
    default: Candidate | None
    stored: Sequence[Candidate]
    order: Sequence[Candidate] = ()
    proven: Collection[Candidate] = ()
    rivals: Sequence[Candidate] = ()  # the winners of earlier searches, which enter however slow their screens were


def final(
    client: Client, consensus: Consensus, entry: Entry, brief: bool, rounds: int = ROUNDS
) -> dict[Candidate, Outcome]:
    """One that fails gives its place to the next best. If it took the worker with it, the others start again.

    A `brief` final has only the leader, the earlier winners and the default. The default, which would serve untuned
    anyway, is then checked just once. It becomes a full one if an eager caller would be better off with the default.
    """
    screened, default, _, order, proven, _ = entry
    rejected: dict[Candidate, Outcome] = {}
    admitted: dict[Candidate, Outcome] = {}
    while finalists := _finalists(entry, rejected, brief):
        restarts, preferred = client.restarts, [c for c in order if c in finalists]
        if candidate := next((c for c in finalists if c not in admitted), None):
            stressed = candidate not in proven and not (brief and candidate == default)
            outcome = client.attempt(Worker.admit, candidate, consensus, time_of(screened[candidate]), stressed)
            (rejected if outcome.failure else admitted)[candidate] = outcome
        elif brief and _is_dear_to_launch(admitted, screened, default):
            brief = False
        else:
            timed, failure = _race(client, {c: admitted[c] for c in finalists}, default, preferred, brief, rounds)
            if not failure:
                return rejected | timed
            rejected |= failure
        if client.restarts != restarts:
            admitted.clear()
    return rejected


def _finalists(entry: Entry, rejected: Collection[Candidate], brief: bool) -> list[Candidate]:
    screened = {c: m for c, m in entry.screened.items() if c not in rejected}
    if entry.proven:
        return [*screened]
    default, stored = entry.default, entry.stored
    ranked = fastest_first(screened.values())
    leaders = [m.candidate for m in ranked[:FINALISTS] if time_of(m) <= CONTENDER * time_of(ranked[0])]
    best_of_backend = {m.candidate.backend: m.candidate for m in reversed(ranked)}
    entrants = [*stored[:1], *leaders[:1]] if brief else [*stored[:FINALISTS], *leaders, *best_of_backend.values()]
    return [c for c in dict.fromkeys([default, *entrants, *entry.rivals]) if c is not None and c in screened]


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
    samples: Samples = {c: [] for c in finalists}
    timed, failure = _rounds(client, finalists, default, samples, BRIEF_ROUNDS if brief else rounds)
    if not failure and _too_noisy(default, timed):
        samples = {c: [] for c in finalists}
        timed, failure = _rounds(client, finalists, default, samples, rounds, REST)
    if not failure:
        timed, failure = _with_launches_timed_again(client, timed)
    for _ in range(REMATCHES):
        if failure or not _is_open(order, timed):
            break
        timed, failure = _rounds(client, timed, default, samples, rounds)
    return timed, failure


def _with_launches_timed_again(
    client: Client, finalists: Mapping[Candidate, Outcome]
) -> tuple[dict[Candidate, Outcome], dict[Candidate, Outcome]]:
    """Or one's failure. The host's speed drifts, and a slow moment must not make a launch outlast its kernel."""
    timed = dict(finalists)
    for candidate, outcome in finalists.items():
        if outcome.launch_us is None or outcome.launch_us <= time_of(outcome):
            continue
        again = client.attempt(Worker.launch_us, candidate)
        if isinstance(again, Outcome):
            return {}, {candidate: again}
        timed[candidate] = outcome._replace(launch_us=min(outcome.launch_us, again or inf))
    return timed, {}


def _is_open(order: Sequence[Candidate], outcomes: Mapping[Candidate, Outcome]) -> bool:
    """Whether another would win with twice the noise, or if noise excused little. One bad sample can do either."""
    noisier = {c: outcome._replace(spread_us=2 * (outcome.spread_us or 0)) for c, outcome in outcomes.items()}
    return _first_tied(order, noisier, inf) != _first_tied(order, outcomes, DOUBTFUL)


def _first_tied(order: Sequence[Candidate], outcomes: Mapping[Candidate, Outcome], behind: float) -> Candidate | None:
    tied = within_noise_of_the_best(outcomes.values())
    limit = behind * min(map(time_of, tied))
    return next((c for c in order if outcomes[c] in tied and time_of(outcomes[c]) <= limit), None)


def _too_noisy(default: Candidate | None, outcomes: Mapping[Candidate, Outcome]) -> bool:
    """Whether noise alone keeps a default that is clearly behind. At its power cap a GPU's clock swings by a tenth."""
    if default is None or default not in outcomes:
        return False
    best, ours = min(outcomes.values(), key=time_of), outcomes[default]
    return time_of(ours) > DOUBTFUL * time_of(best) and within_noise(ours, best)


def _rounds(
    client: Client,
    finalists: Mapping[Candidate, Outcome],
    default: Candidate | None,
    samples: Samples,
    rounds: int,
    rest: float = 0,
) -> tuple[dict[Candidate, Outcome], dict[Candidate, Outcome]]:
    """Adds to the samples, and gives the times or one's failure. The order alternates, as the clock may drift."""
    for turn in range(rounds):
        running = [*samples] if turn < BRIEF_ROUNDS else _still_running(samples, default)
        for candidate in reversed(running) if turn % 2 else running:
            started = time.monotonic()
            result = client.attempt(Worker.sample, candidate)
            if isinstance(result, Outcome):
                return {}, {candidate: result}
            samples[candidate] += result
            time.sleep(rest * (time.monotonic() - started))
    return {c: summarised(finalists[c], samples[c]) for c in finalists}, {}


def _still_running(samples: Samples, default: Candidate | None) -> list[Candidate]:
    """Those that are not plainly beaten, and the default, which the gain is measured against.

    If the clock slows down, so does the leader's worst sample, and the others come back.
    """
    so_far = {candidate: summarised(Outcome(), times) for candidate, times in samples.items()}
    leader = min(samples, key=lambda candidate: time_of(so_far[candidate]))
    limit = BEATEN * max(samples[leader])
    return [c for c in samples if c == default or min(samples[c]) <= limit or within_noise(so_far[c], so_far[leader])]


def summarised(outcome: Outcome, samples: list[float]) -> Outcome:
    low, middle, high = quantiles(samples)
    return outcome._replace(time_us=middle, spread_us=high - low, samples=len(samples))
