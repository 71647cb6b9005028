"""Which value of each knob wins, and what the others cost."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from json import dumps, loads
from statistics import geometric_mean
from typing import Any

from ..core.records import Candidate
from .trials import Race

Knob = tuple[str, str]  # a back end, and a name in its configs


@dataclass(frozen=True)
class KnobValue:
    """`value` is None where a config leaves the knob unset.

    `slowdown` is the best time with this value over the best with any, as a geomean of the problems that timed it.
    """

    backend: str
    knob: str
    value: Any
    wins: int
    slowdown: float


def best_by_value(times: Mapping[Candidate, float]) -> dict[Knob, dict[str, float]]:
    """For each knob that had several values: each value, as JSON, and the best time with it."""
    names: dict[str, set[str]] = defaultdict(set)
    for candidate in times:
        names[candidate.backend].update(candidate.config)
    best: dict[Knob, dict[str, float]] = defaultdict(dict)
    for candidate in sorted(times, key=times.__getitem__):
        config = candidate.config
        for name in sorted(names[candidate.backend]):
            best[candidate.backend, name].setdefault(dumps(config.get(name)), times[candidate])
    return {knob: found for knob, found in best.items() if len(found) > 1}


def knob_values(races: Iterable[Race]) -> list[KnobValue]:
    """By knob, and then in the order of the values. A win is that of the back end's best config."""
    slowdowns: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    wins = Counter[tuple[str, str, str]]()
    for race in races:
        times = race.times
        leaders = {candidate.backend: candidate.config for candidate in reversed(times)}
        for (backend, name), best in best_by_value(times).items():
            wins[backend, name, dumps(leaders[backend].get(name))] += 1
            for value, time_us in best.items():
                slowdowns[backend, name, value].append(time_us / min(best.values()))
    found = [KnobValue(*key[:2], loads(key[2]), wins[key], geometric_mean(seen)) for key, seen in slowdowns.items()]
    return sorted(found, key=_place)


def _place(found: KnobValue) -> tuple[Any, ...]:
    number = found.value if isinstance(found.value, int | float) else 0
    return found.backend, found.knob, found.value is not None, number, str(found.value)
