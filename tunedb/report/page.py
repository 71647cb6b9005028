"""The report as one HTML file, which loads nothing from anywhere."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from plotly.offline import get_plotlyjs

from ..sharing.anonymity import scrubber
from . import gain_text
from .charts import charts
from .gains import Section
from .tables import plain

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<style>
  body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
  h1 { margin-bottom: 0 } h2 { border-bottom: 1px solid #d5dae1; margin-top: 2rem; overflow-wrap: anywhere }
  h3 { margin: 1.75rem 0 0 } .caption { color: #5a6472; margin: 0 }
  .scroll { overflow: auto; max-height: 32rem; margin-top: .5rem }
  table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; white-space: nowrap }
  th, td { padding: .2rem .7rem; text-align: left } th { position: sticky; top: 0; background: #eef1f5 }
  tr:nth-child(odd) { background: #f8f9fb } tr.bad { background: #fdecea }
  .numbers :is(th, td):nth-child(n + 3):not(:last-child) { text-align: right }
</style>"""


def page(found: Sequence[Section]) -> str:
    parts = ["<h1>What tuning bought</h1>", *(_tag("p", line) for line in gain_text.closing(found))]
    for section in found:
        parts += _section(section)
    return document("tunedb report", parts)


def document(title: str, parts: Iterable[str]) -> str:
    return "\n".join([_HEAD, _tag("title", title), f"<script>{get_plotlyjs()}</script>", *parts, "</html>\n"])


def drawn(figure: Any) -> str:
    config = {"displayModeBar": False, "responsive": True}
    return str(
        figure.to_html(full_html=False, include_plotlyjs=False, config=config, default_height=figure.layout.height)
    )


def _tag(name: str, text: object, attributes: str = "") -> str:
    return f"<{name}{attributes}>{escape(plain(text))}</{name}>"


def _section(section: Section) -> Iterator[str]:
    yield _tag("h2", gain_text.title(section))
    yield f"<ul>{''.join(_tag('li', line) for line in gain_text.sentences(section))}</ul>"
    for heading, caption, figure in charts(section):
        yield _tag("h3", heading) + _tag("p", caption, ' class="caption"')
        yield drawn(figure)
    columns, rows = gain_text.table(section)
    bad = [row.is_loss or row.result.backend is None for row in section.rows]
    yield "<h3>Problems</h3>" + _tag("p", "Losses, and problems with no winner, come first.", ' class="caption"')
    yield _table(columns, sorted(zip(bad, rows, strict=True), key=lambda pair: not pair[0]), "numbers")
    yield "<h3>Provenance</h3>"
    yield _provenance(section)


def _provenance(section: Section) -> str:
    scrub = scrubber()
    runs = Counter((row.tuning.run, row.tuning.target) for row in section.rows if row.tuning)
    rows = [
        {
            "problems": count,
            "when (UTC)": run.started_at[:16].replace("T", " "),
            "method": run.method,
            "label": scrub(run.label),
            "driver": target.driver,
            "runtime": target.runtime,
            "Triton": target.triton,
            "torch": target.torch,
            "tunedb": run.tunedb_version,
            "revision": scrub(run.revision),
            "SM MHz": run.sm_clock_mhz,
            "power limit W": run.power_limit_w,
            "throttling": run.throttling,
            "other processes": run.other_processes,
        }
        for (run, target), count in runs.most_common()
    ]
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] is not None for row in rows)]
    return _table(columns, [(False, ["-" if row[name] is None else row[name] for name in columns]) for row in rows], "")


def _table(columns: Sequence[str], rows: Iterable[tuple[bool, Sequence[object]]], kind: str) -> str:
    head = "".join(_tag("th", column) for column in columns)
    body = "\n".join(f"<tr{' class=bad' * bad}>{''.join(_tag('td', cell) for cell in row)}</tr>" for bad, row in rows)
    return f'<div class="scroll"><table class="{kind}"><tr>{head}</tr>\n{body}</table></div>'
