"""Picking figures out of the data file's tables, and summing them up."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import exp, log
from typing import NamedTuple

from .data import Table

Patterns = Mapping[str, str]  # for some columns, a regular expression that is searched for in the row's cell


class Figure(NamedTuple):
    """One cell. Where it is the geomean of several cases, its row has their `worst`, and may have their `cases`."""

    table: Table
    row: Mapping[str, str]
    text: str
    worst: str | None
    cases: int | None

    @property
    def value(self) -> float:
        return number(self.text)


class Summary(NamedTuple):
    """Of speeds. What the section did not print is None."""

    cases: int | None
    geomean: float
    worst: float
    best: float | None
    speeds: Sequence[float]  # those of single cases


def number(text: str) -> float:
    return float(text.rstrip("x%").replace(",", ""))


def figures_in(
    table: Table, column: str, where: Patterns, unless: Patterns, is_geomean: bool, cases: str | None
) -> Iterator[Figure]:
    """The cells of each column whose heading matches `column`. The worst of a geomean is in the next such column."""
    places = [place for place, heading in enumerate(table.columns) if re.fullmatch(column, heading)]
    for cells in table.rows:
        row = dict(zip(table.columns, cells, strict=True))
        if not all(_matches(row, where)) or any(_matches(row, unless)):
            continue
        for place in places:
            if not cells[place]:
                continue
            if not is_geomean:
                yield Figure(table, row, cells[place], None, 1)
                continue
            later = zip(table.columns[place:], cells[place:], strict=True)
            worst = next(cell for heading, cell in later if heading.startswith("worst"))
            yield Figure(table, row, cells[place], worst, int(row[cases]) if cases else None)


def _matches(row: Mapping[str, str], patterns: Patterns) -> Iterator[bool]:
    return (name in row and bool(re.search(pattern, row[name])) for name, pattern in patterns.items())


def summary_of(figures: Sequence[Figure], of_times: bool) -> Summary:
    """With `of_times` the figures are our time over the other side's, so each is inverted."""
    power = -1 if of_times else 1
    speeds = [figure.value**power for figure in figures]
    weights = [figure.cases or 1 for figure in figures]
    geomean = exp(sum(weight * log(speed) for weight, speed in zip(weights, speeds, strict=True)) / sum(weights))
    worst = min(number(figure.worst or figure.text) ** power for figure in figures)
    if any(figure.worst for figure in figures):
        return Summary(sum(weights) if figures[0].cases else None, geomean, worst, None, [])
    return Summary(len(speeds), geomean, worst, max(speeds), speeds)
