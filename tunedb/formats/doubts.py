"""Columns that were taken for knobs, but whose cells look like results, notes or row numbers.

Such a column makes each repeat of a config a config of its own. Then no median is taken, and the luckiest repeat wins.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import islice
from math import inf
from statistics import median
from typing import Any

from ..core.records import Candidate
from ..core.shapes import dtype_of

Rows = Sequence[Any]  # a problem's candidates and their times, in turn

_COUNTER = re.compile(
    r"(run|rep|repeat|repetition|trial|iter|iteration|sample|seed|id|idx|index|row|no|#)(_?(id|no|#))?"
)
_STATISTIC = re.compile(r"(.*[\W_])?(time|latency|[nmuμ]s|min|mean|median|avg|p\d\d|error|err|status|power)(\W.*)?")
_SAMPLED = 32  # problems in which a column is compared with the time


def doubts(unsure: Iterable[str], problems: Collection[Rows]) -> dict[str, str]:
    """Each doubtful one, with what it looks like."""
    unsure = [*unsure]
    configs = [(c.backend, c.config) for c in {c for rows in problems for c in rows[::2]}] if unsure else []
    return {name: reason for name in unsure if (reason := _doubt(name, configs, problems))}


def _doubt(name: str, configs: Sequence[tuple[str, Mapping[str, Any]]], problems: Collection[Rows]) -> str | None:
    values = {config[name] for _, config in configs if name in config}
    numbers, words = ([v for v in values if type(v) in kinds] for kinds in ((int, float), (str,)))
    count = sum(len(rows) // 2 for rows in problems)
    if _COUNTER.fullmatch(name.casefold()) or 2 < count == len(numbers) == max(numbers) - min(numbers) + 1:
        return "a row's or a repeat's number"
    if _STATISTIC.fullmatch(name.casefold()) or float in map(type, numbers):
        return "a result"
    if not words and any(_follows_the_time(name, rows) for rows in islice(problems, _SAMPLED)):
        return "a result"
    if len(words) > 1 and all(map(dtype_of, words)):
        return "a dtype"
    users = {backend for backend, config in configs if name in config}
    has_gaps = any(backend in users and name not in config for backend, config in configs)
    return "a note" if words and (has_gaps or any(re.search(r"\w \w|\d[-:/,]\d", word) for word in words)) else None


def _follows_the_time(name: str, rows: Rows) -> bool:
    """Whether it is the time in other units, or a rate, which may be rounded."""
    pairs = [
        (value, time)
        for c, time in zip(rows[::2], rows[1::2], strict=True)
        if (value := c.config.get(name)) and 0 < time < inf
    ]
    if len({value for value, _ in pairs}) < 3 or all(value & (value - 1) == 0 for value, _ in pairs):
        return False
    factors = [value * time for value, time in pairs], [value / time for value, time in pairs]
    slack = 1.01 + 1 / min(abs(value) for value, _ in pairs)
    return any(0 < max(row) <= min(row) * min(slack, 1.1) for row in factors)


def without(names: Collection[str], problems: Iterable[Rows]) -> Iterable[list[Any]]:
    @cache
    def reduced(candidate: Candidate) -> Candidate:
        return Candidate.of(candidate.backend, {k: v for k, v in candidate.config.items() if k not in names})

    return ([item if place % 2 else reduced(item) for place, item in enumerate(rows)] for rows in problems)


def changes_a_winner(full: Rows, reduced: Rows) -> bool:
    """Whether the winner, read either way, is a config whose rows those columns tell apart."""
    merged = dict(zip(full[::2], reduced[::2], strict=True))
    winners = {merged.get(_winner(full)), _winner(reduced)}
    return sum(candidate in winners for candidate in merged.values()) > 1


def _winner(rows: Rows) -> Candidate:
    repeats: dict[Candidate, list[float]] = defaultdict(list)
    for candidate, time in zip(rows[::2], rows[1::2], strict=True):
        repeats[candidate].append(time)
    return min(repeats, key=lambda c: median(repeats[c]) if all(0 < time < inf for time in repeats[c]) else inf)
