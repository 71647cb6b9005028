"""The report as one HTML file, which loads nothing from anywhere."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from plotly.offline import get_plotlyjs

from ..core.anonymity import scrubber
from ..core.kernel_names import is_widened
from . import gain_text, study_text
from .blocks import Block, Code, Heading, Note, Table
from .charts import charts
from .gains import Section
from .kernel_times import kernel_times
from .studies import Study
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
  tr.good { background: #e3f4e8; font-weight: 600 } .number { text-align: right } td { vertical-align: top }
  td:last-child { white-space: normal; min-width: 8rem; overflow-wrap: anywhere }
  .bar { min-width: 7rem; padding-left: 0 } .bar i { display: inline-block; height: .6rem; background: #7fb2d6 }
  p { margin: .5rem 0; overflow-wrap: anywhere } summary { cursor: pointer; margin-top: .5rem; overflow-wrap: anywhere }
  .note { color: #5a6472; font-size: 13px }
  pre { background: #f3f5f8; padding: .6rem .8rem; margin: .5rem 0; overflow: auto; font-size: 13px }
</style>"""


def page(found: Sequence[Section], studies: Sequence[Study]) -> str:
    parts = ["<h1>What tuning bought</h1>", *(_tag("p", line) for line in gain_text.closing(found))]
    parts += _blocks(study_text.program(kernel_times(studies)))
    for section, study in gain_text.paired(found, studies):
        parts += _section(section, study)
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


def _section(section: Section, study: Study | None) -> Iterator[str]:
    yield _tag("h2", gain_text.title(section))
    yield f"<ul>{''.join(_tag('li', line) for line in gain_text.sentences(section))}</ul>"
    if study and section.is_triton_kernel:
        yield from _blocks([*study_text.overview(study), *study_text.details(study)])
        if not is_widened(section.spec.sizes):  # whose sizes and grid grow together, and so make no series
            yield from _charts(section)
        yield _folded("Provenance", _provenance(section))
    else:
        yield from _charts(section)
        yield from _problems(section)
        if study:
            yield from _blocks(study_text.details(study))
        yield "<h3>Provenance</h3>"
        yield _provenance(section)


def _charts(section: Section) -> Iterator[str]:
    for heading, caption, figure in charts(section):
        yield _tag("h3", heading) + _tag("p", caption, ' class="caption"')
        yield drawn(figure)


def _problems(section: Section) -> Iterator[str]:
    columns, rows = gain_text.table(section)
    is_bad = [row.is_loss or row.result.backend is None for row in section.rows]
    ordered = [row for _, row in sorted(zip(is_bad, rows, strict=True), key=lambda pair: not pair[0])]
    yield "<h3>Problems</h3>" + _tag("p", "Losses, and problems with no winner, come first.", ' class="caption"')
    yield _table(Table(columns, ordered, gain_text.TEXT_COLUMNS, bad=range(sum(is_bad))))


def _blocks(blocks: Iterable[Block]) -> Iterator[str]:
    """Of the tables that fold, the first is open."""
    is_open = True
    for block in blocks:
        if isinstance(block, Heading):
            yield _tag("h3", block.text)
        elif isinstance(block, Code):
            yield "<pre>" + "\n".join(escape(plain(line)) for line in block.lines) + "</pre>"
        elif not isinstance(block, Table):
            yield _tag("p", block, ' class="note"' if isinstance(block, Note) else "")
        elif block.title:
            yield _folded(block.title, _table(block), is_open)
            is_open = False
        else:
            yield _table(block)


def _folded(title: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' if is_open else ''}>{_tag('summary', title)}{content}</details>"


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
    cells = [["-" if row[name] is None else str(row[name]) for name in columns] for row in rows]
    return _table(Table(columns, cells, len(columns)))


def _table(table: Table) -> str:
    numbers = range(table.text_columns, len(table.columns) - 1)

    def cells(name: str, texts: Sequence[str]) -> list[str]:
        return [_tag(name, text, " class=number" if place in numbers else "") for place, text in enumerate(texts)]

    head, lines = cells("th", table.columns), []
    if table.bars:
        head.insert(table.text_columns + 1, "<th></th>")
    for place, row in enumerate(table.rows):
        line = cells("td", row)
        if table.bars:
            line.insert(table.text_columns + 1, f'<td class=bar><i style="width: {table.bars[place]:.1%}"></i></td>')
        kind = " class=bad" if place in table.bad else " class=good" if place in table.good else ""
        lines.append(f"<tr{kind}>{''.join(line)}</tr>")
    body = "\n".join(lines)
    return f'<div class="scroll"><table><tr>{"".join(head)}</tr>\n{body}</table></div>'
