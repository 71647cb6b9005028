"""The report's tables and sentences, which the terminal, Markdown and the page all show."""

from collections.abc import Iterator, Sequence

from ..core.kernel_names import is_widened
from ..core.records import to_text
from . import study_text
from .blocks import Block, Table, markdown_lines, print_blocks
from .gains import Section, summary, totals
from .kernel_times import kernel_times
from .markdown import literal
from .studies import Study
from .tables import import_notes, micros, say, times

TEXT_COLUMNS = 2


def title(section: Section) -> str:
    return f"{section.spec.name} on {section.gpu}{', widened' if is_widened(section.spec.sizes) else ''}"


def paired(found: Sequence[Section], studies: Sequence[Study]) -> list[tuple[Section, Study | None]]:
    """Each with its study, if it has one. The kernels come first, in the order of the time that they take."""
    by_section = {id(study.section): study for study in studies}
    places = {(time.op, time.gpu): place for place, time in enumerate(kernel_times(studies))}

    def place(section: Section) -> tuple[int, bool]:
        return places.get((section.replaced_by or section.spec.name, section.gpu), len(places)), bool(
            section.replaced_by
        )

    return [(section, by_section.get(id(section))) for section in sorted(found, key=place)]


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
    if section.replaced_by:
        yield f"The program's time is counted under {section.replaced_by}, its widened or later version."
    for baseline in ("default", "vendor"):
        if (spread := found[f"over_{baseline}"]) and not (section.is_triton_kernel and len(section.rows) == 1):
            yield (
                f"Gain over the {baseline}: " + ", ".join(f"{name} {gain:.2f}x" for name, gain in spread.items()) + "."
            )
    failures = ", ".join(f"{count} {kind}" for kind, count in found["failures"].items()) or "none"
    baselines = "the default" if section.is_triton_kernel else "the default or the vendor"
    if not section.is_triton_kernel or found["losses"] or found["without_winner"] or found["failures"]:
        yield (
            f"Problems: {len(section.rows)}. Slower than {baselines}: {found['losses']}. "
            f"With no winner: {found['without_winner']}. Failed candidates: {failures}."
        )
    if found["losses"]:
        yield "The slower winners tie within the noise, or cost the host much less to launch."
    yield from import_notes(row.result for row in section.rows)
    if total := found["weighted"]:
        yield _estimate("The workload", total)
    if section.uncovered_calls:
        yield f"Calls with no tuned bucket, which that leaves out: {section.uncovered_calls:,.0f}."


def closing(found: Sequence[Section]) -> list[str]:
    """Kernels alone have their own total."""
    if all(section.is_triton_kernel for section in found):
        return []
    return [_estimate(f"End to end on {gpu}, in these ops alone", total) for gpu, total in totals(found).items()]


def _estimate(subject: str, total: dict[str, float]) -> str:
    times = f"{total['time_us'] / 1e3:,.2f} ms, against {total['default_us'] / 1e3:,.2f} ms with the defaults"
    return f"{subject}: {total['calls']:,.0f} calls take about {times}: {total['gain']:.2f}x."


def _problems(section: Section, study: Study | None) -> list[Block]:
    if study and section.is_triton_kernel:
        return [*study_text.overview(study)]
    return [Table(*table(section), TEXT_COLUMNS)]


def print_terminal(found: Sequence[Section], studies: Sequence[Study], is_brief: bool) -> None:
    for section, study in paired(found, studies):
        say(title(section))
        print_blocks([*_problems(section, study), *sentences(section)])
        if study:
            print_blocks(study_text.details(study, is_brief))
        say()
    for line in closing(found):
        say(line)
    print_blocks(study_text.program(kernel_times(studies)))


def markdown(found: Sequence[Section], studies: Sequence[Study], is_brief: bool) -> str:
    lines = [*markdown_lines(study_text.program(kernel_times(studies)))]
    for section, study in paired(found, studies):
        lines += [f"## {literal(title(section))}", "", *(f"- {literal(line)}" for line in sentences(section)), ""]
        lines += markdown_lines(_problems(section, study))
        if study:
            lines += markdown_lines(study_text.details(study, is_brief))
    return "\n".join([*lines, *map(literal, closing(found))])
