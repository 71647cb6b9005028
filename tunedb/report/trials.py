"""How each config fared on one problem, and how near the winner came to the memory's speed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..core.hardware import MEMORY_GB_PER_S
from ..core.records import Candidate, Measurement, Tuning
from ..lookup.ranking import passed, standings


@dataclass(frozen=True)
class Trial:
    """One that is no finalist had one short look, whose time is put on the finalists' clock."""

    backend: str
    config: dict[str, Any]
    time_us: float | None
    registers: int | None
    spills: int | None
    shared_bytes: int | None
    is_finalist: bool
    is_default: bool
    is_banned: bool
    failure: str | None
    reason: str | None

    @property
    def candidate(self) -> Candidate:
        return Candidate.of(self.backend, self.config)

    @property
    def may_win(self) -> bool:
        return self.is_finalist and not (self.failure or self.is_banned)


@dataclass(frozen=True)
class Memory:
    """The speeds are upper bounds, since every input counts whole. They are None where that is plainly too much."""

    moved_bytes: int
    gb_per_s: float | None
    peak_gb_per_s: float | None
    share: float | None


@dataclass(frozen=True)
class Race:
    """One problem's trials: the finalists by rank, the others by time, and then the failures."""

    shape: dict[str, Any]
    launches: float | None
    default_us: float | None
    time_us: float | None
    memory: Memory | None
    configs: list[Trial]

    @property
    def winner(self) -> Trial | None:
        return next((trial for trial in self.configs if trial.may_win), None)

    @property
    def default(self) -> Trial | None:
        return next((trial for trial in self.configs if trial.is_default), None)

    @property
    def gain(self) -> float | None:
        return self.default_us / self.time_us if self.default_us and self.time_us else None

    @property
    def times(self) -> dict[Candidate, float]:
        """Of those that passed, and are not banned."""
        return {t.candidate: t.time_us for t in self.configs if t.time_us and not (t.failure or t.is_banned)}


def race_of(tuning: Tuning, launches: float | None, is_banned: Callable[[Candidate], bool]) -> Race:
    table = standings(tuning)

    def trial(row: Measurement) -> Trial:
        failure = None if passed(row) else row.failure or "error"
        return Trial(
            row.candidate.backend,
            row.candidate.config,
            table.times.get(row.candidate, row.time_us),
            row.registers,
            row.spills,
            row.shared_bytes,
            is_finalist=row.stage == "final",
            is_default=row.candidate == tuning.default,
            is_banned=is_banned(row.candidate),
            failure=failure,
            reason=row.reason if failure else None,
        )

    trials = [*map(trial, table.ranked + table.failed)]
    time_us = next((trial.time_us for trial in trials if trial.may_win), None)
    default_us = table.times.get(tuning.default) if tuning.default else None
    moved_bytes = next((row.moved_bytes for row in table.ranked if row.moved_bytes), None)
    memory = _memory(moved_bytes, time_us, tuning.target.gpu) if moved_bytes and time_us else None
    return Race(tuning.problem.shape, launches, default_us, time_us, memory, trials)


def _memory(moved_bytes: int, time_us: float, gpu: str) -> Memory:
    speed, peak = moved_bytes / time_us / 1e3, MEMORY_GB_PER_S.get(gpu)
    if speed > (peak or max(MEMORY_GB_PER_S.values())):
        return Memory(moved_bytes, None, peak, None)
    return Memory(moved_bytes, speed, peak, speed / peak if peak else None)
