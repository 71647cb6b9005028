"""From one problem's measurements to its winner and runners-up."""

from dataclasses import dataclass
from functools import cached_property
from math import log
from statistics import median

from ..core.records import Candidate, Measurement, Tuning
from ..core.winner import TIE, fastest_first, latest, passed, time_of, verdict, within_noise

__all__ = ["TIE", "Standings", "latest", "passed", "slowdowns", "standings", "time_of", "within_noise"]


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


def standings(tuning: Tuning, *, finalists_only: bool = False) -> Standings:
    measurements = tuning.origin.load(tuning.row, not finalists_only)
    ranked, failed, rows = verdict(measurements, tuning.run, tuning.default)
    screens = latest(m for m in rows if m.stage == "screen" and passed(m) and m.candidate not in failed)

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
