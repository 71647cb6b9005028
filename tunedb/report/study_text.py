"""The tables and sentences for a kernel's author."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from shlex import quote

from ..core.kernel_names import is_widened, plain_name
from ..core.records import to_text
from .blocks import Block, Code, Heading, Note, Table
from .knobs import KnobValue
from .labels import in_common, labels_of
from .results import KernelTime
from .studies import Study
from .tables import NOTABLE, candidate, micros, times
from .trials import Race, Trial

FEW_PROBLEMS, FEW_CONFIGS = 3, 8  # whose configs a brief report shows
_LEGEND = (
    "Registers and spills are each thread's, in words of 4 bytes. A time with ~ is from one short look. "
    "The winner may trail others by less than the noise."
)


def program(found: Sequence[KernelTime]) -> Iterator[Block]:
    for gpu, group in groupby(found, key=lambda time: time.gpu):
        kernels = [*group]
        before, after = sum(k.before_us for k in kernels), sum(k.after_us for k in kernels)
        is_counted = kernels[0].launches is not None
        launches = sum(k.launches or 0 for k in kernels)
        subject = f"{launches:,.0f} launches take" if is_counted else "One launch of each tuned problem takes"
        yield Heading(f"The program's Triton kernels on {gpu}")
        if timed := [kernel for kernel in kernels if kernel.before_us]:
            yield f"{subject} {micros(after)} µs after tuning, and {micros(before)} µs before: {times(before / after)}."
            yield _kernels_table(timed, before, is_counted)
        yield Note(" ".join(_program_notes(kernels, is_counted)))


def _kernels_table(kernels: Sequence[KernelTime], total_us: float, is_counted: bool) -> Table:
    rows = []
    for kernel in kernels:
        launches = [f"{kernel.launches:,.0f}"] if is_counted else []
        numbers = micros(kernel.before_us), micros(kernel.after_us), times(kernel.before_us / kernel.after_us)
        remark = "has a change to paste" if kernel.change and kernel.is_widened else ""
        rows.append([kernel.op, *numbers, *launches, f"{kernel.before_us / total_us:.0%}", remark])
    columns = ["kernel", "before µs", "after µs", "gain", *(["launches"] if is_counted else []), "share before", ""]
    return Table(columns, rows, 1, bars=[kernel.before_us / kernels[0].before_us for kernel in kernels])


def _program_notes(kernels: Sequence[KernelTime], is_counted: bool) -> Iterator[str]:
    yield "Each kernel was timed alone."
    if any(kernel.is_widened for kernel in kernels):
        yield "Before is the program's own launch, or the best of a kernel's list."
    else:
        yield "Before is the first config of each list; Triton's autotuner would find the winners too."
    if left_out := sum(kernel.other_launches for kernel in kernels):
        yield f"That leaves out {left_out:,.0f} launches whose problems have no times."
    if not is_counted:
        yield "To count a program's launches, record them, and give the file to --workload."


def job(found: Sequence[KernelTime], db: str) -> Iterator[Block]:
    """For the end of `tune`."""
    yield from program(found)
    for kernel in found:
        if kernel.change and kernel.is_widened:
            yield from (Heading(plain_name(kernel.op)), kernel.change.advice, Code(kernel.change.code))
    if found:
        yield Heading(f"For each config's time, registers and spills: tunedb report --db {quote(db)}")


def overview(study: Study) -> Iterator[Block]:
    """A kernel's problems, in place of the table that compares back ends."""
    section, races = study.section, study.problems
    unfinished = [row.result.shape for row in section.rows if not row.tuning]
    shapes = [*(race.shape for race in races), *unfinished]
    labels, is_counted = labels_of(shapes), section.uncovered_calls is not None
    columns = ["problem", "winner µs", "default µs", "gain", "GB/s", "of memory's speed"]
    columns += ["launches", "winner"] if is_counted else ["winner"]
    rows = [[label, *_problem_cells(race, is_counted)] for label, race in zip(labels, races, strict=False)]
    rows += [[label, *["-"] * (len(columns) - 2), "none"] for label in labels[len(races) :]]
    yield Table(columns, rows, 1, bad=[place for place, row in enumerate(rows) if row[-1] == "none"])
    if notes := " ".join(_memory_notes(races)):
        yield Note(notes)
    if common := in_common(shapes):
        yield Note("The rest of each shape: " + ", ".join(to_text({name: value}) for name, value in common.items()))


def _problem_cells(race: Race, is_counted: bool) -> list[str]:
    speed, share = (race.memory.gb_per_s, race.memory.share) if race.memory else (None, None)
    return [
        micros(race.time_us),
        micros(race.default_us),
        times(race.gain),
        _count(speed),
        "-" if share is None else f"{share:.0%}",
        *([_count(race.launches)] if is_counted else []),
        (to_text(race.winner.config) or "no knobs") if race.winner else "none",
    ]


def _memory_notes(races: Sequence[Race]) -> Iterator[str]:
    known = [race.memory for race in races if race.memory]
    if timed := [memory for memory in known if memory.gb_per_s]:
        peak = f" The memory's speed is {timed[0].peak_gb_per_s:,.0f} GB/s." if timed[0].peak_gb_per_s else ""
        yield f"GB/s counts each input once and whole, and the elements written.{peak}"
    if len(timed) < len(known):
        yield "A problem has no GB/s if its inputs are too large to have been read whole from memory in that time."


def details(study: Study, is_brief: bool = False) -> Iterator[Block]:
    if study.change:
        yield from (Heading("The change to paste"), study.change.advice, Code(study.change.code))
    elif is_widened(study.section.spec.sizes) and any(race.time_us for race in study.problems):
        yield from (Heading("The change to paste"), "None: no config that is safe to paste beats the program's own.")
    if study.knobs:
        yield from (Heading("Which value of each knob wins"), _knobs_table(study))
    races = study.problems[:FEW_PROBLEMS] if is_brief else study.problems
    if races:
        yield Heading("Each problem's configs")
        yield Note(_LEGEND)
    labels, hidden = labels_of([race.shape for race in study.problems]), 0
    for label, race in zip(labels, races, strict=False):
        shown = _by_time(race)
        if is_brief:
            shown = [trial for place, trial in enumerate(shown) if place < FEW_CONFIGS or trial.is_default]
        hidden += len(race.configs) - len(shown)
        yield _configs_table(label, race, shown, not study.section.is_triton_kernel)
    if hidden := hidden + sum(len(race.configs) for race in study.problems[len(races) :]):
        yield f"--configs shows {hidden:,} more."


def _knobs_table(study: Study) -> Table:
    """The knob that matters most comes first."""
    knobs = [[*group] for _, group in groupby(study.knobs, key=lambda found: (found.backend, found.knob))]
    rows = []
    for values in sorted(knobs, key=lambda values: -max(found.slowdown for found in values)):
        name = values[0].knob if study.section.is_triton_kernel else f"{values[0].backend}: {values[0].knob}"
        costs = ", ".join(f"{_value(found)} (+{found.slowdown - 1:.0%})" for found in values)
        rows.append([name, _wins(values), costs])
    return Table(["knob", "wins", "each value, and how much slower its best config is"], rows, 2)


def _wins(values: Sequence[KnobValue]) -> str:
    if max(found.slowdown for found in values) < NOTABLE:
        return "any"
    winners = sorted((found for found in values if found.wins), key=lambda found: -found.wins)
    if len(winners) == 1:
        return _value(winners[0])
    total = sum(found.wins for found in winners)
    return ", ".join(f"{_value(found)} (on {found.wins} of {total})" for found in winners)


def _value(found: KnobValue) -> str:
    return "unset" if found.value is None else to_text({"": found.value}).removeprefix("=")


def _by_time(race: Race) -> list[Trial]:
    winner = race.winner
    return sorted(race.configs, key=lambda trial: (trial is not winner, bool(trial.failure), trial.time_us or 0))


def _configs_table(label: str, race: Race, trials: Sequence[Trial], with_backends: bool) -> Table:
    rows, winner = [], race.winner
    for trial in trials:
        name = candidate(trial.backend, trial.config) if with_backends else to_text(trial.config) or "no knobs"
        look = "~" if trial.time_us and not trial.is_finalist else ""
        gain = race.default_us / trial.time_us if race.default_us and trial.time_us and not trial.failure else None
        resources = map(_count, (trial.registers, trial.spills, trial.shared_bytes))
        rows.append([name, look + micros(trial.time_us), times(gain), *resources, ", ".join(_remarks(trial, winner))])
    slowest = max((trial.time_us or 0 for trial in trials), default=0) or 1
    return Table(
        ["config", "time µs", "gain", "registers", "spills", "shared bytes", ""],
        rows,
        1,
        title=label + _summary(race),
        good=[place for place, trial in enumerate(trials) if trial is winner],
        bad=[place for place, trial in enumerate(trials) if trial.failure],
        bars=[(trial.time_us or 0) / slowest for trial in trials],
    )


def _summary(race: Race) -> str:
    parts = [f"a gain of {times(race.gain)}"] if race.gain else []
    if race.memory and race.memory.share:
        parts.append(f"up to {race.memory.share:.0%} of the memory's speed")
    return f": {', '.join(parts)}" if parts else ""


def _remarks(trial: Trial, winner: Trial | None) -> Iterator[str]:
    if trial is winner:
        yield "winner"
    if trial.is_default:
        yield "default"
    if trial.is_banned:
        yield "banned"
    if trial.failure:
        yield f"{trial.failure}: {trial.reason}" if trial.reason else trial.failure


def _count(number: float | None) -> str:
    return "-" if number is None else f"{number:,.0f}"
