"""Any table of timings: a row for each problem and candidate. `columns.py` says which column is what."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from math import inf
from statistics import median
from typing import Any

from ..core.records import BackendSpec, Batch, Candidate, Item, Measurement, OpSpec, Problem, Run, Value, to_text
from ..store import codec
from . import spreadsheet
from .cells import Numbers, Spellings, knob_of, plain, shape_reader
from .columns import Columns, columns_of, dtype_column, folded, is_count, question
from .foreign import Hints, rejected, run_for, spec_for, timed
from .headings import Headings
from .input_file import InputFile

NAME = "a table"
MAX_PREAMBLE = 50
_VENDORS = ("cublas", "cublaslt", "cudnn", "hipblaslt", "rocblas", "torch", "vendor")

Notes = dict[Candidate, tuple[str, str]]  # the column, and what it says


def recognises(source: InputFile) -> bool:
    return not source.is_json and bool(re.search(r"[,;\t|]", source.head))


def read(source: InputFile, hints: Hints) -> Iterator[Item]:
    if source.head.startswith(",".join(spreadsheet.HEADER[:6])):
        raise ValueError("tunedb's CSV is for spreadsheets; to move rows, export them as .jsonl or .db")
    if not (hints.op and hints.sizes):
        raise ValueError("if this is a table of timings, name its op and its sizes: add, say, --op gemm --sizes M,N,K")
    target, known = hints.target(), hints.known(hints.op)
    spec = known or spec_for(hints.op, hints.sizes, hints.traits, [])
    if {*map(str.casefold, hints.sizes)} != {*map(str.casefold, spec.sizes)}:
        raise ValueError(f"the op {spec.name} exists, and has the sizes {', '.join(spec.sizes)}; choose another --op")
    spec = replace(spec, traits={trait: [] for trait in hints.traits} | dict(spec.traits))
    headings = Headings(source.path)
    try:
        header, delimiter, rows = _open(source, hints.sizes, headings)
        if not (known and known.traits):
            spec = replace(spec, traits={**spec.traits, **{name: [] for name in dtype_column(header, spec, hints)}})
        columns = columns_of(header, spec, hints)
        numbers = Numbers(delimiter)
        problems, notes = _collect(rows, header, columns, spec, numbers, headings)
    except csv.Error as error:
        raise ValueError(f"it is not valid CSV ({error})") from None
    source.place = ""
    numbers.finish(source.path)
    if hints.where and not problems:
        raise ValueError(f"no row has {to_text(hints.where)}")
    source.columns = {
        "sizes": [*spec.sizes],
        "traits": [name for name in columns.shape if name not in spec.sizes],
        "time": [header[columns.time]],
        "knobs": [*columns.knobs],
        "ignored": columns.ignored,
    }
    if hints.where:
        source.columns["only rows with"] = [f"{name}={value}" for name, value in hints.where.items()]
    candidates = {candidate for found in problems.values() for candidate in found[::2]}
    yield replace(spec, backends=_backends(spec, candidates) | dict(spec.backends))
    run = run_for(source, NAME, target, hints, source.columns)
    for values, found in problems.items():
        problem: Problem = spec.problem(dict(zip(columns.shape, values, strict=True)))
        measurements = _measurements(found, run, columns.unit_us)
        if values in notes:
            _require_no_note_on_the_winner(measurements, notes[values])
        yield Batch(problem, target, run, measurements, default=spec.defaults.get(target.device))


def _open(source: InputFile, sizes: Sequence[str], headings: Headings) -> tuple[list[str], str, Iterator[list[str]]]:
    """The header is the first line that has all the sizes, which also tells the delimiter."""
    lines, wanted = headings.watching(map(plain, source.lines())), {*map(folded, sizes)}
    for line in islice(lines, MAX_PREAMBLE):
        for delimiter in ",;\t|":
            header = [
                cell.strip()
                for cell in next(csv.reader([line.lstrip("# ")], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if len(header) > 1 and wanted <= {*map(folded, header)}:
                return header, delimiter, csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    source.place = ""
    first = source.head.partition("\n")[0]
    raise ValueError(
        f"none of its first {MAX_PREAMBLE} lines has the columns {', '.join(sizes)}; it begins {first!r:.100}"
    )


def _collect(
    rows: Iterable[list[str]], header: list[str], columns: Columns, spec: OpSpec, number: Numbers, headings: Headings
) -> tuple[dict[tuple[Value, ...], list[Any]], dict[tuple[Value, ...], Notes]]:
    """For each shape, its candidates and their times in turn; and its notes.

    A million rows must be quick, and small in memory.
    """
    delimiter, spellings = number.delimiter, Spellings()

    def cell_reader(name: str) -> Callable[[str], Value]:
        read = shape_reader(spec, name)
        return cache(lambda cell: spellings.check(name, read(cell)))

    cell_readers = [(place, cell_reader(name)) for name, place in columns.shape.items()]
    places = [*columns.knobs.values(), *([] if columns.backend is None else [columns.backend])]

    @cache
    def candidate_of(cells: tuple[str, ...]) -> Candidate:
        config = {name: knob_of(cell.strip(), delimiter) for name, cell in zip(columns.knobs, cells, strict=False)}
        backend = "" if columns.backend is None else cells[-1].strip()
        for name, value in (("backend", backend), *config.items()):
            if re.fullmatch(r"\d+ \D+", str(spellings.check(name, value))) and is_count(name):
                raise ValueError(f"{name}={value} has a unit; write the number alone")
        return codec.candidate_of(backend or "kernel", {name: v for name, v in config.items() if v is not ...})

    problems: dict[tuple[Value, ...], list[Any]] = defaultdict(list)
    notes: dict[tuple[Value, ...], Notes] = defaultdict(dict)
    width, needed = len(header), max(place for place, name in enumerate(header) if name) + 1
    for row in rows:
        try:
            if len(row) != width or columns.blank:
                _require_width(row, needed, chain(columns.blank, range(width, len(row))))
            if columns.where and any(row[p].strip().casefold() != value for p, value in columns.where.items()):
                continue
            shape = tuple([read(row[place]) for place, read in cell_readers])
            time = number.time(row[columns.time])
            entry = candidate_of(tuple([row[place] for place in places])), time
        except ValueError:
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells[0].startswith("#") or cells == header:
                continue
            raise
        headings.check(shape, header)
        problems[shape] += entry
        for place in columns.notes:
            if note := row[place].strip():
                notes[shape][entry[0]] = header[place], note
    return problems, notes


def _require_width(row: Sequence[str], needed: int, unnamed: Iterable[int]) -> None:
    if len(row) < needed:
        raise ValueError(f"the row is cut short: it has {len(row)} cells, and the header {needed}")
    if any(row[place].strip() for place in unnamed if place < len(row)):
        raise ValueError("the row has a cell under no heading; quote any value that holds the delimiter")


def _measurements(found: Sequence[Any], run: Run, unit_us: float) -> list[Measurement]:
    """A candidate that has several rows gets their median, unless one of them failed."""
    repeats = defaultdict(list)
    for candidate, time in zip(found[::2], found[1::2], strict=True):
        repeats[candidate].append(time)
    rows = []
    for candidate, times in repeats.items():
        if len(times) == 1:
            rows.append(timed(candidate, run, times[0], unit_us))
        elif all(0 < time < inf for time in times):
            rows.append(timed(candidate, run, median(times), unit_us, samples=len(times)))
        else:
            rows.append(rejected(candidate, run, "one of its rows has no valid time"))
    return rows


def _require_no_note_on_the_winner(rows: Iterable[Measurement], notes: Notes) -> None:
    """A note may say that its row is wrong."""
    winner = min((m for m in rows if m.time_us), key=lambda m: m.time_us or inf, default=None)
    if winner and winner.candidate in notes:
        column, note = notes[winner.candidate]
        raise ValueError(f"the winner {winner.candidate} has the note {note!r:.60}, so {question([column])}")


def _backends(spec: OpSpec, candidates: Iterable[Candidate]) -> dict[str, BackendSpec]:
    """Knobs such as BLOCK_M and SPLIT_K say by their names which size they divide, which helps interpolation."""
    values: dict[str, dict[str, list[Any]]] = {}
    for candidate in sorted(candidates):
        knobs = values.setdefault(candidate.backend, defaultdict(list))
        for knob, value in candidate.config.items():
            knobs[knob].append(value)
    backends = {}
    for backend, knobs in values.items():
        whole = [knob for knob, found in knobs.items() if all(type(v) is int and 0 < v < 2**31 for v in found)]
        blocks, splits = (
            {s: k for s in spec.sizes for k in whole if re.fullmatch(prefix + re.escape(s), k, re.IGNORECASE)}
            for prefix in ("(block_size_|block_|tile_|b)", "split_?")
        )
        steps = {size: knob for size, knob in blocks.items() if size.upper() == "K" or size in splits}
        tiles = {size: knob for size, knob in blocks.items() if size not in steps}
        smallest = {size: min(knobs[knob]) for size, knob in blocks.items()}
        backends[backend] = BackendSpec(backend.casefold() in _VENDORS, tiles, steps, splits, smallest)
    return backends
