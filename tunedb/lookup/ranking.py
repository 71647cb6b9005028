"""From one problem's measurements to its winner and runners-up."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf, log
from statistics import median
from typing import Protocol, TypeVar

from ..core.records import Candidate, Measurement, Tuning

TIE = 1.01  # times closer than this ratio are equal, however steady the clock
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


@dataclass(frozen=True)
class Standings:
    """A tuning's correct candidates, best first, and those that failed.

    `times` puts all that were timed on the finalists' clock.
    """

    ranked: list[Measurement]
    times: dict[Candidate, float]
    failed: list[Measurement]

    @cached_property
    def rows(self) -> dict[Candidate, Measurement]:
        return {m.candidate: m for m in self.ranked + self.failed}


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
    return [
        finalist
        for finalist in finalists
        if eager_time(finalist) == time_of(finalist) or not any(_undercuts(other, finalist) for other in finalists)
    ]


def _undercuts(cheap: Timed, dear: Timed) -> bool:
    if cheap.launch_us is None:
        return False
    saved, lost = eager_time(dear) - eager_time(cheap), time_of(cheap) - time_of(dear)
    is_cheaper = eager_time(dear) > CHEAPER_LAUNCH * eager_time(cheap)
    return is_cheaper and time_of(cheap) <= MOST_GIVEN_UP * time_of(dear) and saved > EXCHANGE_RATE * lost


def rank_finalists(finalists: Iterable[Measurement], default: Candidate | None) -> list[Measurement]:
    """Those within noise of the fastest that is affordable, and then the rest by time.

    Among the former a cheaper launch leads, then the default. Noise excuses no candidate that is behind the default.
    """
    by_time = fastest_first(finalists)
    contenders = affordable(by_time)
    limit = TIE * next((time_of(m) for m in by_time if m.candidate == default), inf)
    tied = contenders[:1] + [m for m in contenders[1:] if within_noise(m, contenders[0]) and time_of(m) <= limit]
    eager = {m.candidate: eager_time(m) for m in tied}
    cheap = min(eager.values(), default=0) * CHEAPER_LAUNCH
    tied.sort(key=lambda m: (m.launch_us is not None and eager[m.candidate] > cheap, m.candidate != default))
    return tied + [m for m in by_time if m.candidate not in eager]


def standings(tuning: Tuning, *, finalists_only: bool = False) -> Standings:
    rows = tuning.origin.load(tuning.row, not finalists_only)
    uid = tuning.run.uid
    finals = [m for m in rows if m.stage == "final" and m.run.uid == uid]
    sources: Mapping[str, str] = {m.candidate.backend: m.source for m in finals}
    # Rows of another version of a back end's code say nothing about the one that was in these finals.
    rows = [m for m in rows if sources.get(m.candidate.backend, m.source) == m.source]
    failed = {c: m for c, m in latest(rows).items() if not passed(m)}
    screens = latest(m for m in rows if m.stage == "screen" and passed(m) and m.candidate not in failed)
    ranked = rank_finalists([m for m in finals if passed(m) and m.candidate not in failed], tuning.default)

    times = {m.candidate: m.time_us for m in ranked if m.time_us}
    drift = median([times[c] / time_of(screens[c]) for c in times if c in screens and screens[c].time_us] or [1.0])
    finalists = {m.candidate for m in ranked}
    rest = fastest_first(m for c, m in screens.items() if c not in finalists)
    # One short look cannot beat the finalists that it lost to.
    floor = min(times.values(), default=0.0)
    times |= {m.candidate: max(m.time_us * drift, floor) for m in rest if m.time_us}
    return Standings(ranked + rest, times, [failed[c] for c in sorted(failed)])


def slowdowns(table: Standings) -> dict[Candidate, float]:
    """The logarithm of each time over the best. Some imported files name a winner and give no time."""
    best = next((table.times[m.candidate] for m in table.ranked if m.time_us), 1.0)
    timed = {c: max(log(time / best), 1e-9) for c, time in table.times.items()}
    # The winner counts as fastest even where it only tied on time, so that a default keeps its place.
    return timed | {m.candidate: 0.0 for m in table.ranked[:1]}
