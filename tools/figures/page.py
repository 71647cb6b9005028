"""docs/benchmarks.md and its charts, as `page.md.jinja` lays them out. The template calls the methods of `Layout`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import log
from pathlib import Path
from textwrap import TextWrapper
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .data import DATA, Table, read
from .selection import Figure, Patterns, Summary, figures_in, summary_of

PAGE = DATA.with_suffix(".md")
WIDTH = 160  # of a paragraph
SOURCE = "section, machine and commit"
TICKS = 0.5, 0.75, 1, 1.5, 2, 3, 5  # of a chart's axis, which goes no further
_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


class Line(NamedTuple):
    what: str
    against: str
    summary: Summary
    machine: str
    source: str


class Layout:
    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self.asked: set[str] = set()  # sections
        self.shown: set[tuple[str, str]] = set()  # sections, and their machines
        self.charts: dict[str, str] = {}

    def take(
        self,
        section: str,
        column: str,
        where: Patterns | None = None,
        unless: Patterns | None = None,
        is_geomean: bool = False,
        cases: str | None = None,
    ) -> list[Figure]:
        """`section` may name several, with a space between."""
        self.asked.update(section.split())
        tables = [table for table in self._tables if table.section in section.split()]
        found = [f for table in tables for f in figures_in(table, column, where or {}, unless or {}, is_geomean, cases)]
        self.shown.update((figure.table.section, figure.table.machine) for figure in found)
        return found

    def line(self, what: str, against: str, figures: Sequence[Figure], by: str = "", times: bool = False) -> list[Line]:
        """One for each machine, and for each text in the column `by`, which goes in the braces of `what`."""
        groups = defaultdict(list)
        for figure in figures:
            groups[what.format(figure.row.get(by)), figure.table.machine].append(figure)
        return [
            Line(name, against, summary_of(group, times), machine, _source(figure.table for figure in group))
            for (name, machine), group in groups.items()
        ]

    def speeds(self, *groups: Sequence[Line], chart: str = "") -> str:
        lines = [line for group in groups for line in group]
        rows = [[line.what, line.against, *_cells(line.summary), line.source] for line in lines]
        text = _markdown(["what", "against", "cases", "geomean", "worst", "best", SOURCE], rows)
        if not (chart and lines):
            return text
        self.charts[name := f"benchmarks-{chart}.svg"] = _chart(lines)
        return f"{text}\n\n![The table above, with a dot for each case]({name})"

    def grid(self, title: str, by: str, columns: Mapping[str, Sequence[Figure]]) -> str:
        """Cells as they were printed. `by` names a row, with its columns in braces."""
        groups: dict[tuple[str, str], dict[str, Figure]] = defaultdict(dict)
        for heading, figures in columns.items():
            for figure in figures:
                groups[by.format_map(figure.row), figure.table.machine][heading] = figure
        rows = []
        for (name, _), found in groups.items():
            cells = [found[heading].text if heading in found else "" for heading in columns]
            rows.append([name, *cells, _source(figure.table for figure in found.values())])
        return _markdown([title, *columns, SOURCE], rows)

    def one(self, section: str, column: str, where: Patterns | None = None) -> str:
        """A figure for a sentence, from the machine that `source` names."""
        machine = self._machine(section)
        [figure] = (figure for figure in self.take(section, column, where) if figure.table.machine == machine)
        return figure.text

    def source(self, section: str) -> str:
        """Empty if the section has no figures."""
        self.asked.add(section)
        machine = self._machine(section)
        return _source(table for table in self._tables if (table.section, table.machine) == (section, machine))

    def unmeasured(self) -> list[str]:
        return sorted(self.asked - {table.section for table in self._tables})

    def _machine(self, section: str) -> str | None:
        return min((table.machine for table in self._tables if table.section == section), default=None)


def _source(tables: Iterable[Table]) -> str:
    sources = [(f"`{table.section}`", table.machine, table.commit) for table in tables]
    return ", ".join(" ".join(dict.fromkeys(names)) for names in zip(*sources, strict=True))


def _speed(speed: float | None) -> str:
    return "" if speed is None else f"{speed:.{2 if speed < 10 else 0}f}x"


def _cells(summary: Summary) -> list[str]:
    """A loss is bold."""
    speeds = [summary.geomean, None, None] if summary.cases == 1 else [summary.geomean, summary.worst, summary.best]
    texts = map(_speed, speeds)
    return [str(summary.cases or ""), *(f"**{text}**" if text.startswith("0") else text for text in texts)]


def _markdown(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows))


def _chart(lines: Sequence[Line]) -> str:
    """Its scale is logarithmic, so that a loss and an equal gain lie equally far from 1."""
    worst = min(line.summary.worst for line in lines)
    best = max(line.summary.best or line.summary.geomean for line in lines)
    low, high = max(TICKS[0], min(0.75, worst / 1.05)), min(TICKS[-1], max(1.5, best * 1.05))

    def share(speed: float) -> float:
        return min(1, max(0, log(speed / low) / log(high / low)))

    ticks = [tick for tick in TICKS if low <= tick <= high]
    return _TEMPLATES.get_template("chart.svg.jinja").render(lines=lines, ticks=ticks, share=share) + "\n"


def files_of(layout: Layout) -> dict[Path, str]:
    calls = "take", "line", "speeds", "grid", "one", "source", "unmeasured"
    text = _TEMPLATES.get_template("page.md.jinja").render({name: getattr(layout, name) for name in calls})
    blocks = [block.strip() for block in re.split(r"\n\s*\n", text) if block.strip()]
    page = "\n\n".join(map(_wrapped, blocks)) + "\n"
    return {PAGE: page} | {PAGE.with_name(name): chart for name, chart in layout.charts.items()}


def _wrapped(block: str) -> str:
    if block.startswith("|"):
        return block
    indent = "  " if block.startswith("- ") else ""
    wrapper = TextWrapper(WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(" ".join(item.split())) for item in re.split(r"\n(?=- )", block))


def redraw() -> None:
    for path, text in files_of(Layout(read())).items():
        path.write_text(text, encoding="utf-8")
