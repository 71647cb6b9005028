"""Redraw the manual's pictures from the H100's seed: `python -m tools.pictures`. It needs Chromium, and no GPU."""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import plotly.graph_objects as go

from tunedb.lookup.catalog import Catalog
from tunedb.lookup.ranking import standings
from tunedb.report.page import document, drawn

ROOT = Path(__file__).parents[1]
SEED = ROOT / "seeds/h100-sxm.db"
ROWS = 1, 4, 16, 64, 256, 1024, 4096
_OFFLINE = "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"


def gains(op: str) -> dict[int, float]:
    """By M: the winners' speed over that of the fastest stock way in the same final, as a geomean over the layers."""
    found = defaultdict(list)
    for tuning in Catalog(SEED).tunings(op):
        finalists = [m for m in standings(tuning).ranked if m.stage == "final" and m.time_us]
        stock = [m.time_us or 0 for m in finalists if m.candidate.backend in ("cublas", "cublaslt")]
        if stock and tuning.problem["M"] in ROWS and tuning.problem["dtype"] != "float32":
            found[tuning.problem["M"]].append(min(stock) / (finalists[0].time_us or 1))
    return {rows: geometric_mean(found[rows]) for rows in ROWS}


def chart() -> Any:
    figure = go.Figure()
    for op, colour in (("linear", "#0072b2"), ("gated_linear", "#009e73")):
        found = gains(op)
        labels = [f"{gain:.2f}x" for gain in found.values()]
        heights = [gain - 1 for gain in found.values()]
        figure.add_bar(x=[*map(str, found)], y=heights, base=1, name=op, marker_color=colour, text=labels)
    figure.update_traces(textposition="outside", cliponaxis=False)
    figure.update_layout(template="plotly_white", height=330, margin={"t": 50, "b": 50})
    figure.update_layout(title="Speed over PyTorch on an H100: the geomean over the shipped database's layers")
    return figure.update_xaxes(title="tokens in the batch").update_yaxes(ticksuffix="x")


def photograph(page: Path, picture: Path, width: int, height: int) -> None:
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--hide-scrollbars", "--virtual-time-budget=5000"]
    flags += [*_OFFLINE, f"--user-data-dir={page.parent}/profile"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    sizes = f"--window-size={width},{height}", f"--screenshot={picture}"
    subprocess.run(["chromium", *flags, *sizes, page.as_uri()], check=True, capture_output=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (page := Path(scratch, "chart.html")).write_text(document("tunedb", [drawn(chart())]), encoding="utf-8")
        photograph(page, ROOT / "docs/gains.png", 960, 390)
        page = Path(scratch, "report.html")
        subprocess.run([sys.executable, "-m", "tunedb", "report", "linear", "--db", SEED, "--html", page], check=True)
        photograph(page, ROOT / "docs/report.png", 1200, 1130)


if __name__ == "__main__":
    main()
