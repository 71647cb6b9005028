"""The one rule for a winner. Lookup applies it to what it reads, and the store to fill in the view `winners`.

It has two steps. `standing` says which of a problem's finals decides, and `verdict` who won that.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf
from typing import NamedTuple, Protocol, TypeVar

from .records import NARROWED, Candidate, Final, Measurement, Run

TIE = 1.01  # times closer than this ratio are equal, however steady the clock
BEHIND = 1.04  # an earlier position wins a tie from at most so far behind the fastest
CHEAPER_LAUNCH = 1.25  # launch costs closer than this ratio are equal
# A CUDA graph pays for no launch. So device time is given up for a cheaper launch only up to this ratio, and only
# where an eager caller saves so many times what a graph loses.
MOST_GIVEN_UP, EXCHANGE_RATE = 1.25, 40


class Timed(Protocol):
    @property
    def time_us(self) -> float | None: ...
    @property
    def spread_us(self) -> float | None: ...
    @property
    def samples(self) -> int | None: ...
    @property
    def launch_us(self) -> float | None: ...


T = TypeVar("T", bound=Timed)


def passed(measurement: Measurement) -> bool:
    time_us = measurement.time_us
    return measurement.failure is None and (measurement.samples == 0 if time_us is None else 0 < time_us < inf)


def time_of(measurement: Timed) -> float:
    return measurement.time_us or inf


def fastest_first(measurements: Iterable[Measurement]) -> list[Measurement]:
    return sorted(measurements, key=lambda m: (time_of(m), m.candidate))


def latest(measurements: Iterable[Measurement]) -> dict[Candidate, Measurement]:
    """Each candidate's last word: a later run outranks an earlier one, and a final outranks a screen."""
    return {m.candidate: m for m in sorted(measurements, key=lambda m: (m.run.age, m.stage == "final", m.source))}


def within_noise(other: Timed, best: Timed) -> bool:
    """Whether the gap between two medians is under 1%, or under about three standard errors."""
    gap, noise = time_of(other) - time_of(best), (other.spread_us or 0) + (best.spread_us or 0)
    return time_of(other) <= time_of(best) * TIE or gap * gap * (other.samples or 1) <= 4 * noise * noise


def eager_time(measurement: Timed) -> float:
    """What each call costs a caller outside a CUDA graph: a launch counts only where it outlasts the kernel."""
    return max(time_of(measurement), measurement.launch_us or 0)


def affordable(finalists: Collection[T]) -> list[T]:
    """These, less any whose launch costs far more than that of another which is nearly as fast."""
    cheap = CHEAPER_LAUNCH * min(map(eager_time, finalists), default=0)
    return [
        finalist
        for finalist in finalists
        if eager_time(finalist) <= max(time_of(finalist), cheap)
        or not any(_undercuts(other, finalist) for other in finalists)
    ]


def _undercuts(cheap: Timed, dear: Timed) -> bool:
    if cheap.launch_us is None:
        return False
    saved, lost = eager_time(dear) - eager_time(cheap), time_of(cheap) - time_of(dear)
    is_cheaper = eager_time(dear) > CHEAPER_LAUNCH * eager_time(cheap)
    return is_cheaper and time_of(cheap) <= MOST_GIVEN_UP * time_of(dear) and saved > EXCHANGE_RATE * lost


def within_noise_of_the_best(finalists: Collection[T]) -> list[T]:
    """The best is the fastest that is affordable. They keep their order."""
    contenders = affordable(finalists)
    if not contenders:
        return []
    best = min(contenders, key=time_of)
    return [finalist for finalist in contenders if finalist is best or within_noise(finalist, best)]


def rank_finalists(finalists: Iterable[Measurement], default: Candidate | None) -> list[Measurement]:
    """Those that tie with the best, and then the rest by time.

    Among the former a cheaper launch leads, then the default, then an earlier position. Noise excuses no candidate
    that is behind the default.
    """
    by_time = fastest_first(finalists)
    if not by_time:
        return []
    best, *close = within_noise_of_the_best(by_time)
    limit = TIE * next((time_of(m) for m in by_time if m.candidate == default), inf)
    tied = [best, *(m for m in close if time_of(m) <= limit)]
    cheap = CHEAPER_LAUNCH * min(map(eager_time, tied))

    def precedence(m: Measurement) -> tuple[bool, bool, float]:
        is_dear = m.launch_us is not None and eager_time(m) > cheap
        position = inf if m.position is None or time_of(m) > BEHIND * time_of(best) else m.position
        return is_dear, m.candidate != default, position

    leaders = {m.candidate for m in tied}
    return sorted(tied, key=precedence) + [m for m in by_time if m.candidate not in leaders]


class Verdict(NamedTuple):
    """What one final decided, less the candidates that have failed since."""

    ranked: list[Measurement]  # the finalists, the winner first
    failed: dict[Candidate, Measurement]
    rows: list[Measurement]  # all that are of the same code as the finalists


def verdict(measurements: Sequence[Measurement], run: Run, default: Candidate | None) -> Verdict:
    """Of the final in this run, given the problem's measurements on its target in all runs."""
    finals = [m for m in measurements if m.stage == "final" and m.run.uid == run.uid]
    sources = {m.candidate.backend: m.source for m in finals}
    rows = [m for m in measurements if sources.get(m.candidate.backend, m.source) == m.source]
    failed = {c: m for c, m in latest(rows).items() if not passed(m)}
    ranked = rank_finalists([m for m in finals if passed(m) and m.candidate not in failed], default)
    return Verdict(ranked, failed, rows)


IsGone = Callable[[Measurement], bool]  # whether a winner is stale or illegal, where the op's code is at hand

_IMPORT, _SELECTION, _PARTIAL, _EXHAUSTIVE = range(4)


def fullness(final: Final) -> tuple[int, int]:
    """How much a search saw. An exhaustive one saw all that there was, however few that may be today."""
    if final.run.origin:
        return _IMPORT, 0
    if final.is_bottom or final.run.uid.startswith(NARROWED):
        return _SELECTION, 0
    return (_EXHAUSTIVE, 0) if final.exhaustive else (_PARTIAL, final.tried)


class Search(NamedTuple):
    """A final as evidence. It depends on its own run's rows alone, so no merge changes it."""

    final: Final
    fullness: tuple[int, int]
    winner: Measurement | None
    met: frozenset[Candidate]  # those that were in the final, that failed, or that were excused
    sources: frozenset[tuple[str, str]]  # the back ends in the final, each with its fingerprint

    def answers(self, winner: Measurement) -> bool:
        """Whether it timed this earlier winner too, or ran other code than that did."""
        is_edited = any(name == winner.candidate.backend and source != winner.source for name, source in self.sources)
        return is_edited or winner.candidate in self.met

    def replaces(self, earlier: "Search") -> bool:
        """Whether it outranks the earlier one, whichever others are merged with them."""
        if self.fullness[0] == _EXHAUSTIVE or earlier.fullness[0] == _IMPORT:
            return True
        return self.fullness >= earlier.fullness and self.met >= earlier.met and self.sources >= earlier.sources


def searches(finals: Iterable[Final], measurements: Iterable[Measurement]) -> list[Search]:
    """Of one problem on one target, oldest first."""
    by_run = defaultdict(list)
    for m in measurements:
        by_run[m.run.uid].append(m)
    return [_search(final, by_run[final.run.uid]) for final in sorted(finals, key=lambda final: final.run.age)]


def _search(final: Final, rows: Sequence[Measurement]) -> Search:
    finalists = [m for m in rows if m.stage == "final"]
    ranked = rank_finalists(filter(passed, finalists), final.default)
    met = frozenset([*final.excused, *(m.candidate for m in rows if m.stage == "final" or not passed(m))])
    tried = max(final.tried, len({(m.candidate, m.source) for m in rows}))
    sources = frozenset((m.candidate.backend, m.source) for m in finalists)
    return Search(final, fullness(final._replace(tried=tried)), ranked[0] if ranked else None, met, sources)


def succession(by_age: Sequence[Search], is_gone: IsGone | None = None) -> list[Search]:
    """The fullest search; then the fullest of the later ones that timed its winner too; and so on. The last stands.

    Of equally full ones, the latest counts. A winner that is gone need not be timed.
    """
    line = []
    while by_age:
        place = max(range(len(by_age)), key=lambda place: (by_age[place].fullness, place))
        line.append(by_age[place])
        winner, by_age = by_age[place].winner, by_age[place + 1 :]
        if winner and by_age and not (is_gone and is_gone(winner)):
            by_age = [search for search in by_age if search.answers(winner)]
    return line


def standing(
    finals: Collection[Final], load: Callable[[], Iterable[Measurement]], is_gone: IsGone | None = None
) -> Final | None:
    """The final that decides one problem on one target. `load` gives their rows, which are seldom needed."""
    if not finals:
        return None
    last = max(finals, key=lambda final: final.run.age)
    is_counted = all(final.tried or fullness(final)[0] != _PARTIAL for final in finals)
    if len(finals) == 1 or (is_counted and fullness(last) == max(map(fullness, finals))):
        return last
    return succession(searches(finals, load()), is_gone)[-1].final


def rivals(by_age: Sequence[Search], is_gone: IsGone) -> list[Candidate]:
    """The winners that a new search must time if it is to stand, both with the op's code at hand and without."""
    line = [*succession(by_age), *succession(by_age, is_gone)]
    winners = [search.winner for search in line if search.fullness[0] >= _PARTIAL]
    return [*dict.fromkeys(winner.candidate for winner in winners if winner)]


def unreplaced(by_age: Sequence[Search]) -> list[Search]:
    """Those that have a say, or may have one after a merge. Without the others, every merge ends the same."""
    kept: list[Search] = []
    for search in reversed(by_age):
        if not any(later.replaces(search) for later in kept):
            kept.append(search)
    return kept
