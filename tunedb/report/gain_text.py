"""The report's tables and sentences, which the terminal, Markdown and the page all show."""

from collections.abc import Iterator, Sequence

from ..core.records import to_text
from .gains import Section, summary, totals
from .markdown import literal, table_lines
from .tables import import_notes, micros, print_table, say, times

TEXT_COLUMNS = 2


def title(section: Section) -> str:
    return f"{section.spec.name} on {section.gpu}"


def table(section: Section) -> tuple[list[str], list[list[str]]]:
    backends = sorted({backend for row in section.rows for backend in row.backends})
    counted = section.uncovered_calls is not None
    columns = ["shape", "winner", *["calls"] * counted, *(f"{name} µs" for name in backends)]
    rows = [
        [
            to_text(row.result.shape),
            row.result.backend or "none",
            *[f"{row.calls or 0:,.0f}"] * counted,
            *(micros(row.backends.get(name)) for name in backends),
            times(row.result.gain),
            times(row.vendor_gain),
            ", ".join([*["loss"] * row.is_loss, *(f"{count} {kind}" for kind, count in row.failures.items())]),
        ]
        for row in section.rows
    ]
    return [*columns, "over default", "over vendor", "losses and failures"], rows


def sentences(section: Section) -> Iterator[str]:
    found = summary(section.rows)
    for baseline in ("default", "vendor"):
        if spread := found[f"over_{baseline}"]:
            yield (
                f"Gain over the {baseline}: " + ", ".join(f"{name} {gain:.2f}x" for name, gain in spread.items()) + "."
            )
    failures = ", ".join(f"{count} {kind}" for kind, count in found["failures"].items()) or "none"
    yield (
        f"Problems: {len(section.rows)}. Slower than the default or the vendor: {found['losses']}. "
        f"With no winner: {found['without_winner']}. Failed candidates: {failures}."
    )
    yield from import_notes(row.result for row in section.rows)
    if total := found["weighted"]:
        yield _estimate("The workload", total)
    if section.uncovered_calls:
        yield f"Calls with no tuned bucket, which that leaves out: {section.uncovered_calls:,.0f}."


def closing(found: Sequence[Section]) -> list[str]:
    return [_estimate(f"End to end on {gpu}, in these ops alone", total) for gpu, total in totals(found).items()]


def _estimate(subject: str, total: dict[str, float]) -> str:
    times = f"{total['time_us'] / 1e3:,.2f} ms, against {total['default_us'] / 1e3:,.2f} ms with the defaults"
    return f"{subject}: {total['calls']:,.0f} calls take about {times}: {total['gain']:.2f}x."


def print_terminal(found: Sequence[Section]) -> None:
    for section in found:
        say(title(section))
        print_table(*table(section), TEXT_COLUMNS, tail=True)
        for line in [*sentences(section), ""]:
            say(line)
    for line in closing(found):
        say(line)


def markdown(found: Sequence[Section]) -> str:
    lines = []
    for section in found:
        lines += [f"## {literal(title(section))}", "", *(f"- {literal(line)}" for line in sentences(section)), ""]
        lines += [*table_lines(*table(section), TEXT_COLUMNS), ""]
    return "\n".join([*lines, *map(literal, closing(found))])
