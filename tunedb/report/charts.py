"""The page's charts. Plotly reads a little HTML in labels, so every name is escaped."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import cycle, pairwise
from math import log2
from statistics import geometric_mean
from typing import Any

import plotly.graph_objects as go

from ..core.records import to_text
from ..lookup.ranking import standings
from .gains import Row, Section
from .knobs import best_by_value
from .tables import candidate, plain

MAX_SERIES = 60  # the longest, or with a workload the most called
KNOB_SAMPLE = 300  # problems

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#666666")  # safe for colour blindness

Series = dict[str, list[Row]]


def charts(section: Section) -> Iterator[tuple[str, str, Any]]:
    """Each with its heading and its caption."""
    rows = [row for row in section.rows if row.tuning and row.result.backend]
    if rows and section.spec.sizes:
        spec = section.spec
        # The size to plot along: one with buckets, such as a batch, or else the one with the most values.
        axis = max(spec.sizes, key=lambda n: (spec.sizes[n] != "exact", len({row.result.shape[n] for row in rows})))
        series = _series(rows, axis)
        names = sorted({name for row in rows for name in (*row.backends, row.result.backend or "")})
        colours = dict(zip(names, cycle(_COLOURS)))
        if timed := {name: group for name, group in series.items() if any(row.backends for row in group)}:
            caption = "Each back end's best time. A dotted line marks where another back end takes the lead."
            yield f"Time against {axis}", caption, _times(timed, axis, colours)
        yield "Who wins where", "Point at a cell for its config.", _winners(series, axis, colours)
        if any(_gain(row) for row in rows):
            baseline = "default" if any(row.result.gain for row in rows) else "vendor"
            yield f"Gain over the {baseline}", "Blue is a gain, and red a loss.", _gains(series, axis)
    if costs := knob_costs(rows):
        caption = "How much slower a knob's worst stored value is than its best, with the other knobs tuned (geomean)."
        yield "How much each knob matters", caption, _knobs(costs)


def knob_costs(rows: Sequence[Row]) -> dict[tuple[str, str], float]:
    ratios = defaultdict(list)
    for tuning in filter(None, (row.tuning for row in rows[:: len(rows) // KNOB_SAMPLE + 1])):
        for knob, times in best_by_value(standings(tuning).times).items():
            ratios[knob].append(max(times.values()) / min(times.values()))
    return {key: geometric_mean(found) for key, found in ratios.items()}


def _label(text: object) -> str:
    return escape(plain(text), quote=False)


def _gain(row: Row) -> float | None:
    return row.result.gain or row.vendor_gain


def _series(rows: Sequence[Row], axis: str) -> Series:
    found = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.result.shape[axis]):
        others = {name: value for name, value in row.result.shape.items() if name != axis}
        found[_label(to_text(others) or "all")].append(row)
    order = sorted(found, key=lambda name: (-sum(row.calls or 0 for row in found[name]), -len(found[name]), name))
    return {name: found[name] for name in order[:MAX_SERIES]}


def _figure(traces: Sequence[Any], height: int, **layout: Any) -> Any:
    frame = {"template": "plotly_white", "margin": {"l": 10, "r": 10, "t": 40, "b": 10}, "height": height}
    return go.Figure(traces, frame | layout).update_xaxes(automargin=True).update_yaxes(automargin=True)


def _times(series: Series, axis: str, colours: dict[str, str]) -> Any:
    traces, owners, marks = [], [], {}
    for name, rows in series.items():
        for backend in sorted({backend for row in rows for backend in row.backends}):
            points = [(row.result.shape[axis], row.backends[backend]) for row in rows if backend in row.backends]
            x, y = zip(*points, strict=True)
            style = {
                "mode": "lines+markers",
                "line": {"color": colours[backend]},
                "visible": name == next(iter(series)),
            }
            traces.append(go.Scatter(x=x, y=y, name=_label(backend), **style))
            owners.append(name)
        turns = [
            (a.result.shape[axis] * b.result.shape[axis]) ** 0.5
            for a, b in pairwise(rows)
            if a.result.backend != b.result.backend
        ]
        line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"dash": "dot", "color": "#888", "width": 1}}
        marks[name] = [line | {"x0": turn, "x1": turn} for turn in turns]
    buttons = [
        {"label": name, "method": "update", "args": [{"visible": [o == name for o in owners]}, {"shapes": marks[name]}]}
        for name in series
    ]
    return _figure(
        traces,
        400,
        shapes=next(iter(marks.values())),
        showlegend=True,
        hovermode="x unified",
        xaxis={"type": "log", "title": _label(axis), "dtick": 0.30103 * 2, "tickformat": ",.0f"},
        yaxis={"type": "log", "title": "µs", "dtick": "D2", "tickformat": ",~g"},
        updatemenus=[{"buttons": buttons, "x": 0, "xanchor": "left", "y": 1.02, "yanchor": "bottom"}],
    )


def _map(series: Series, axis: str, value: Any, text: Any, **style: Any) -> Any:
    sizes = sorted({row.result.shape[axis] for rows in series.values() for row in rows})
    cells = [[*map({row.result.shape[axis]: row for row in rows}.get, sizes)] for rows in series.values()]
    z, texts = ([[row and read(row) for row in line] for line in cells] for read in (value, text))
    heat = go.Heatmap(
        x=[*map(str, sizes)],
        y=[*series],
        z=z,
        hovertext=texts,
        hoverinfo="x+y+text",
        hoverongaps=False,
        xgap=1,
        ygap=1,
        **style,
    )
    return _figure(
        [heat],
        120 + 18 * max(len(series), 5),
        xaxis={"type": "category", "title": _label(axis), "showgrid": False},
        yaxis={"type": "category", "autorange": "reversed", "showgrid": False, "dtick": 1},
    )


def _winners(series: Series, axis: str, colours: dict[str, str]) -> Any:
    names = [*colours]
    return _map(
        series,
        axis,
        lambda row: names.index(row.result.backend) + 0.5,
        lambda row: _label(candidate(row.result.backend, row.result.config)),
        zmin=0,
        zmax=len(names),
        colorscale=[((place + end) / len(names), colours[name]) for place, name in enumerate(names) for end in (0, 1)],
        colorbar={
            "tickvals": [place + 0.5 for place in range(len(names))],
            "ticktext": [*map(_label, names)],
            "lenmode": "pixels",
            "len": 30 + 30 * len(names),
            "y": 1,
            "yanchor": "top",
        },
    )


def _gains(series: Series, axis: str) -> Any:
    ticks = (0.67, 0.8, 1, 1.25, 1.5)
    return _map(
        series,
        axis,
        lambda row: _gain(row) and log2(_gain(row) or 1),
        lambda row: f"{_gain(row):.2f}x" if _gain(row) else "",
        zmin=-log2(1.5),
        zmax=log2(1.5),
        colorscale=[(0, "#b2182b"), (0.5, "#eeeeee"), (1, "#2166ac")],
        colorbar={
            "tickvals": [*map(log2, ticks)],
            "ticktext": [*(f"{t}x" for t in ticks[:-1]), "1.5x or more"],
            "lenmode": "pixels",
            "len": 160,
            "y": 1,
            "yanchor": "top",
        },
    )


def _knobs(costs: dict[tuple[str, str], float]) -> Any:
    order = sorted(costs, key=costs.__getitem__)[-MAX_SERIES:]
    percent = [100 * (costs[key] - 1) for key in order]
    names = [_label(f"{backend}: {knob}") for backend, knob in order]
    bars = go.Bar(x=percent, y=names, orientation="h", marker_color=_COLOURS[0], text=[f"{p:.0f}%" for p in percent])
    return _figure([bars], 110 + 26 * len(order), xaxis={"title": "% slower"}, yaxis={"type": "category"})
