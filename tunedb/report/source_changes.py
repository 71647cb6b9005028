"""The change to a Triton kernel's source that gives its author what tuning found, with no tunedb."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from json import dumps
from statistics import geometric_mean
from typing import Any

from ..core.kernel_names import LAUNCH_OPTIONS, plain_name
from ..core.records import Candidate, OpSpec
from .labels import labels_of
from .trials import Race

NEAR = 1.03  # one config for all problems is proposed if it is never slower than this over each one's winner
AS_GOOD = 1.01  # a config that changes fewer knobs is proposed if it is at most so much slower
PLACES_SHOWN = 3

_OF_A_CONFIG = "num_warps", "num_stages", "num_ctas", "maxnreg"  # the keywords of a `triton.Config`
_NO_KNOBS = "variant", "ir_override"  # what a row says of parts that it does not hold
_CHECKED = "They were checked only on these problems."


@dataclass(frozen=True)
class Change:
    advice: str
    code: list[str]


def of_a_widened_kernel(spec: OpSpec, races: Sequence[Race], unsafe: Collection[Candidate]) -> Change | None:
    """None if the program's own launch is the best. Source serves every size, so `unsafe` are proposed for none."""
    picks = [_plainest(race, unsafe) for race in races]
    if (common := _good_for_all(races, picks)) is not None:
        picks = [common] * len(races)
    groups: dict[Candidate, list[int]] = defaultdict(list)
    for place, (race, pick) in enumerate(zip(races, picks, strict=True)):
        if pick and race.default and pick != race.default.candidate:
            groups[pick].append(place)
    if not groups:
        return None

    has_list = any(name not in LAUNCH_OPTIONS for pick in groups for name in pick.config)
    labels, code = labels_of([race.shape for race in races]), []
    for pick, places in groups.items():
        gains = [_gain(races[place], pick) for place in places]
        where = "" if len(places) == len(races) else f" at {_listed([labels[place] for place in places])}"
        code.append(f"# {geometric_mean(gains):.2f}x{where}")
        code.append(f"{_as_config(pick.config)}," if has_list else _as_launch(spec, pick.config))
    if has_list:
        return Change(f"Add these configs to its list, with the list's pre_hook if it has one. {_CHECKED}", code)
    return Change(f"Launch it with these options, in place of any that it has. {_CHECKED}", code)


def of_a_listed_kernel(races: Sequence[Race], unsafe: Collection[Candidate]) -> Change | None:
    """None if every config wins somewhere, or if the rows do not hold all of a winner."""
    winners = [*dict.fromkeys(best for race in races for best in _finalists(race, unsafe)[:1])]
    listed = {trial.candidate for race in races for trial in race.configs}
    if not 0 < len(winners) < len(listed) or any(name in _NO_KNOBS for c in listed for name in c.config):
        return None
    advice = f"These problems need only {len(winners)} of its {len(listed)} configs, so Triton would tune it sooner."
    if harmful := listed.intersection(unsafe):
        advice += f" Of the others, {len(harmful)} failed a check, crashed or had a ban."
    code = ["configs = [", *(f"    {_as_config(winner.config)}," for winner in winners), "]"]
    return Change(f"{advice} Keep the list's pre_hook if it has one.", code)


def _finalists(race: Race, unsafe: Collection[Candidate]) -> list[Candidate]:
    return [t.candidate for t in race.configs if t.may_win and t.time_us and t.candidate not in unsafe]


def _plainest(race: Race, unsafe: Collection[Candidate]) -> Candidate | None:
    """Noise may let an option that changes nothing, such as a high `maxnreg`, into the winner."""
    finalists, times = _finalists(race, unsafe), race.times
    own = race.default.config if race.default else {}

    def changes(candidate: Candidate) -> tuple[int, int]:
        return _differences(candidate.config, own), _differences(candidate.config, finalists[0].config)

    return min((c for c in finalists if times[c] <= AS_GOOD * times[finalists[0]]), key=changes, default=None)


def _differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> int:
    return sum(a.get(name) != b.get(name) for name in {*a, *b})


def _good_for_all(races: Sequence[Race], picks: Sequence[Candidate | None]) -> Candidate | None:
    times = [race.times for race in races]
    for candidate in dict.fromkeys(filter(None, picks)):
        pairs = zip(times, picks, strict=True)
        if all(pick and candidate in found and found[candidate] <= NEAR * found[pick] for found, pick in pairs):
            return candidate
    return None


def _gain(race: Race, candidate: Candidate) -> float:
    time_us = race.times[candidate]
    return (race.default_us or time_us) / time_us


def _listed(labels: Sequence[str]) -> str:
    more = f"; and {len(labels) - PLACES_SHOWN} more" if len(labels) > PLACES_SHOWN else ""
    return "; ".join(labels[:PLACES_SHOWN]) + more


def _as_launch(spec: OpSpec, options: Mapping[str, Any]) -> str:
    name = plain_name(spec.name)
    keywords = [f"{option}={_literal(options[option])}" for option in LAUNCH_OPTIONS if option in options]
    return f"{name if name.isidentifier() else 'kernel'}[grid](..., {', '.join(keywords)})"


def _as_config(config: Mapping[str, Any]) -> str:
    knobs = [f"{_literal(name)}: {_literal(value)}" for name, value in config.items() if name not in _OF_A_CONFIG]
    options = {
        name: config[name] for name in _OF_A_CONFIG if name in config and (name, config[name]) != ("num_ctas", 1)
    }
    keywords = "".join(f", {name}={_literal(value)}" for name, value in options.items())
    return f"triton.Config({{{', '.join(knobs)}}}{keywords})"


def _literal(value: Any) -> str:
    return dumps(value) if isinstance(value, str) else repr(value)
