"""What the benchmarks print, kept as one HTML page in which each table of ratios has a plot."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from html import escape
from io import StringIO
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from tunedb.report import tables
from tunedb.report.page import document, drawn

from ..figures import recording

Rows = Sequence[Sequence[object]]
_figures: list[Any] = []  # of the section in hand


def print_table(columns: Sequence[str], rows: Rows, text_columns: int) -> None:
    """A row is one case, which its text columns name. A section may print a table in parts, under the same columns."""
    tables.print_table(columns, rows, text_columns)
    if path := os.environ.get(recording.FILE):
        recording.append(Path(path), columns, rows, text_columns)
    _figures.extend(filter(None, [plot(columns, rows, text_columns)]))


def plot(columns: Sequence[str], rows: Rows, text_columns: int) -> Any:
    """A dot for each cell such as `1.25x`, on a log scale, so that a loss and an equal gain lie equally far from 1."""
    traces = []
    for place, column in enumerate(columns):
        cells = {number: str(row[place]) for number, row in enumerate(rows)}
        if ratios := {number: float(cell[:-1]) for number, cell in cells.items() if re.fullmatch(r"[\d.]+x", cell)}:
            traces.append(go.Scatter(x=[*ratios.values()], y=[*ratios], name=column, mode="markers", marker_size=9))
    if not traces:
        return None
    # Counts, such as M, tell rows apart too. What was measured has a decimal point.
    names = [[*row[:text_columns], *(cell for cell in row[text_columns:] if type(cell) is int)] for row in rows]
    labels = [escape(", ".join(map(str, name)), quote=False) for name in names]
    figure = go.Figure(traces).add_vline(1, line_color="black", line_width=1)
    figure.update_layout(template="plotly_white", height=110 + 20 * len(rows), margin={"t": 40, "b": 30})
    figure.update_layout(showlegend=True, legend={"orientation": "h", "y": 1, "yanchor": "bottom"})
    figure.update_yaxes(tickvals=[*range(len(rows))], ticktext=labels, range=[len(rows) - 0.5, -0.5], zeroline=False)
    return figure.update_xaxes(type="log", ticksuffix="x", tickformat=".3~g").update_yaxes(automargin=True)


class _Echo(StringIO):
    def __init__(self) -> None:
        super().__init__()
        self._terminal = sys.stdout

    def write(self, text: str) -> int:
        print(text, end="", file=self._terminal, flush=True)
        return super().write(text)


class Page:
    """It is written after each section, so a run that is cut short keeps what it finished."""

    def __init__(self, path: Path | None, machine: str) -> None:
        print(machine)
        self._path, self._parts = path, ["<h1>Benchmarks</h1>", f"<p>{escape(machine)}</p>"]
        self._write()

    @contextmanager
    def section(self, name: str, about: str) -> Iterator[None]:
        print(f"\n== {name}: {about}", flush=True)
        _figures.clear()
        with redirect_stdout(_Echo()) as printed:
            yield
        self._parts += f"<h2>{escape(name)}</h2>", f'<p class="caption">{escape(about)}</p>', *map(drawn, _figures)
        self._parts.append(f'<pre class="scroll">{escape(printed.getvalue())}</pre>')
        self._write()

    def _write(self) -> None:
        if self._path:
            self._path.write_text(document("tunedb benchmarks", self._parts), encoding="utf-8")
