"""Any table of timings: a row for each problem and candidate. Columns with no other role are the config."""

import csv
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from math import inf
from statistics import median
from typing import Any, NamedTuple

from ..records import BackendSpec, Batch, Candidate, Item, Measurement, OpSpec, Problem, Run, Value
from ..store import codec
from . import spreadsheet
from .cells import Numbers, knob_of, shape_reader
from .foreign import Hints, rejected, run_for, spec_for, timed
from .source import Source

log = logging.getLogger("tunedb")

NAME = "a table"
MAX_PREAMBLE, MAX_COLUMNS = 50, 256
MAX_FRACTIONS = 8  # more values than this that are not whole, and a column is hardly a knob

_UNITS = {"ns": 1e-3, "us": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6}  # the micro sign folds to this mu
_TIMES = ("us", "μs", "ms", "time_us", "time_ms")
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_VENDORS = ("cublas", "cublaslt", "cudnn", "hipblaslt", "rocblas", "torch", "vendor")


class _Columns(NamedTuple):
    """Places in a row."""

    shape: dict[str, int]
    knobs: dict[str, int]
    backend: int | None
    time: int
    unit_us: float
    blank: list[int]


def recognises(source: Source) -> bool:
    return not source.is_json and bool(re.search(r"[,;\t|]", source.head))


def read(source: Source, hints: Hints) -> Iterator[Item]:
    if source.head.startswith(",".join(spreadsheet.HEADER[:6])):
        raise ValueError("tunedb's CSV is for spreadsheets; to move rows, export them as .jsonl or .db")
    if not (hints.op and hints.sizes):
        raise ValueError("if this is a table of timings, name its op and its sizes: add, say, --op gemm --sizes M,N,K")
    target, known = hints.target(), hints.known(hints.op)
    spec = known or spec_for(hints.op, hints.sizes, hints.traits, [])
    if {*map(str.casefold, hints.sizes)} != {*map(str.casefold, spec.sizes)}:
        raise ValueError(f"the op {spec.name} exists, and has the sizes {', '.join(spec.sizes)}; choose another --op")
    spec = replace(spec, traits={trait: [] for trait in hints.traits} | dict(spec.traits))
    try:
        header, delimiter, rows = _open(source, hints.sizes)
        columns = _columns(header, spec, hints.time)
        problems = _collect(rows, header, columns, spec, delimiter)
    except csv.Error as error:
        raise ValueError(f"it is not valid CSV ({error})") from None
    candidates = {candidate for found in problems.values() for candidate in found[::2]}
    _warn_of_results(source, candidates)
    yield replace(spec, backends=_backends(spec, candidates) | dict(spec.backends))
    run = run_for(source, NAME, target, hints)
    for values, found in problems.items():
        problem: Problem = spec.problem(dict(zip(columns.shape, values, strict=True)))
        yield Batch(
            problem, target, run, _measurements(found, run, columns.unit_us), default=spec.defaults.get(target.device)
        )


def _open(source: Source, sizes: Sequence[str]) -> tuple[list[str], str, Iterator[list[str]]]:
    """The header is the first line that has all the sizes, which also tells the delimiter."""
    lines, wanted = source.lines(), {size.casefold() for size in sizes}
    for line in islice(lines, MAX_PREAMBLE):
        for delimiter in ",;\t|":
            header = [
                cell.strip()
                for cell in next(csv.reader([line.lstrip("# ")], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if len(header) > 1 and wanted <= {cell.casefold() for cell in header}:
                return header, delimiter, csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    source.place = ""
    first = source.head.partition("\n")[0]
    raise ValueError(
        f"none of its first {MAX_PREAMBLE} lines has the columns {', '.join(sizes)}; it begins {first!r:.100}"
    )


def _columns(header: Sequence[str], spec: OpSpec, time: str | None) -> _Columns:
    header = ["_".join(name.split()) for name in header]
    names = [name.casefold() for name in header]
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"it has over {MAX_COLUMNS} columns")
    if twice := [header[place] for place, name in enumerate(names) if name and name in names[:place]]:
        raise ValueError(f"two columns are called {twice[0]}")
    free = {name: place for place, name in enumerate(names) if name}
    shape = {name: free.pop(name.casefold()) for name in (*spec.sizes, *spec.traits) if name.casefold() in free}
    if missing := [name for name in spec.traits if name not in shape and name not in spec.trait_defaults]:
        raise ValueError(f"it has no column {missing[0]}, which is a trait of {spec.name}")

    named = "_".join((time or "").casefold().split())
    column, _, unit = named.rpartition(":") if named.rpartition(":")[2] in _UNITS and ":" in named else (named, "", "")
    times = [name for name in ([column] if time else _TIMES) if name in free]
    if len(times) != 1:
        raise ValueError(f"say which column is the time, as in --time latency:ms; the columns are {', '.join(header)}")
    if not (unit := unit or next((word for word in re.split(r"[\W_]+", times[0])[::-1] if word in _UNITS), "")):
        log.warning("the column %s names no unit, so it is read as µs; otherwise write --time %s:ms", time, time)
    place, backend = free[times[0]], free.pop("backend", None)
    recased = any(header[shape[size]] != size for size in spec.sizes)
    knobs = {_knob_name(header[p], recased): p for name, p in free.items() if p != place and name not in _TIMES}
    # An unnamed first column is a row number, as pandas writes.
    blank = [place for place, name in enumerate(names) if place and not name]
    return _Columns(shape, knobs, backend, place, _UNITS[unit or "us"], blank)


def _knob_name(typed: str, recased: bool) -> str:
    """A knob's case matters to its kernel. Where a spreadsheet has changed it, Triton's customs restore it."""
    if typed.lower() in _LAUNCH_OPTIONS:
        return typed.lower()
    customary = re.match(r"(block|group|split)_", typed, re.IGNORECASE)
    return typed.upper() if customary and (recased or not typed.islower()) else typed


def _collect(
    rows: Iterable[list[str]], header: list[str], columns: _Columns, spec: OpSpec, delimiter: str
) -> dict[tuple[Value, ...], list[Any]]:
    """For each shape, its candidates and their times in turn. A million rows must be quick, and small in memory."""
    number = Numbers(delimiter)
    cell_readers = [(place, cache(shape_reader(spec, name))) for name, place in columns.shape.items()]
    places = [*columns.knobs.values(), *([] if columns.backend is None else [columns.backend])]

    @cache
    def candidate_of(cells: tuple[str, ...]) -> Candidate:
        config = {name: knob_of(cell.strip(), delimiter) for name, cell in zip(columns.knobs, cells, strict=False)}
        backend = "" if columns.backend is None else cells[-1].strip()
        return codec.candidate_of(backend or "kernel", {name: v for name, v in config.items() if v is not ...})

    problems: dict[tuple[Value, ...], list[Any]] = defaultdict(list)
    width, needed = len(header), max(place for place, name in enumerate(header) if name) + 1
    for row in rows:
        try:
            if len(row) != width or columns.blank:
                _require_width(row, needed, chain(columns.blank, range(width, len(row))))
            shape = tuple([read(row[place]) for place, read in cell_readers])
            entry = candidate_of(tuple([row[place] for place in places])), number.time(row[columns.time])
        except ValueError:
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells[0].startswith("#") or cells == header:
                continue
            raise
        problems[shape] += entry
    return problems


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


def _warn_of_results(source: Source, candidates: Iterable[Candidate]) -> None:
    """A column such as TFLOP/s makes every row a config of its own, which leaves nothing to interpolate with."""
    fractions = defaultdict(set)
    for candidate in candidates:
        for knob, value in candidate.config.items():
            if type(value) is float:
                fractions[knob].add(value)
    for knob in (knob for knob, values in fractions.items() if len(values) > MAX_FRACTIONS):
        log.warning("%s: the column %s is read as a knob, but looks like a result; if so, remove it", source.path, knob)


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
