"""What each column of a table is. One that is not known is asked about.

Taken for a knob, it could make a failed row or another GPU's the winner. Left out, it could merge different configs.
"""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from shlex import quote
from typing import NamedTuple

from ..core.records import OpSpec
from .foreign import Hints

log = logging.getLogger("tunedb")

MAX_COLUMNS = 256

_UNITS = {"ns": 1e-3, "us": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6}  # the micro sign folds to this mu
_TIMES = ("us", "μs", "ms", "time_us", "time_ms")
_DTYPES = ("dtype", "data_type", "datatype")
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
_CUSTOMARY = re.compile(r"(block|group|split)_", re.IGNORECASE)
# What follows from the time, says when it was taken, or numbers the rows as pandas does. A unit may follow in brackets.
_RESULT = re.compile(
    r"([kmgtp]?flop(s|/s|s/s)|[gt]ops|[mgt]i?b(/s|ps|_s)|speed_?up|throughput|bandwidth|perf|std(dev)?)(_?[(\[].*[)\]])?"
    r"|timestamp|date|unnamed:_0"
)
_NOTE = re.compile(r"(remark|note|comment)s?")


class Columns(NamedTuple):
    """Places in a row."""

    shape: dict[str, int]
    knobs: dict[str, int]
    backend: int | None
    time: int
    unit_us: float
    blank: list[int]
    ignored: list[str]
    notes: list[int]  # left out too, unless a winner has one
    where: dict[int, str]  # what a row must hold there to be read


def folded(name: str) -> str:
    return "_".join(name.split()).casefold()


def dtype_column(header: Sequence[str], spec: OpSpec, hints: Hints) -> list[str]:
    """The trait that a new op gets unasked, since results for one dtype never stand for another's."""
    taken = {*map(folded, (*spec.sizes, *spec.traits, *hints.knobs, *hints.ignore))}
    return [name for name in map(folded, header) if name in _DTYPES and name not in taken]


def columns_of(header: Sequence[str], spec: OpSpec, hints: Hints) -> Columns:
    header, names = ["_".join(name.split()) for name in header], [*map(folded, header)]
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"it has over {MAX_COLUMNS} columns")
    if twice := [header[place] for place, name in enumerate(names) if name and name in names[:place]]:
        raise ValueError(f"two columns are called {twice[0]}")
    if absent := [name for name in (*hints.knobs, *hints.ignore, *hints.where) if folded(name) not in names]:
        raise ValueError(f"it has no column {absent[0]}; the columns are {', '.join(header)}")
    free = {name: place for place, name in enumerate(names) if name}
    shape = {name: free.pop(folded(name)) for name in (*spec.sizes, *spec.traits) if folded(name) in free}
    if missing := [name for name in spec.traits if name not in shape and name not in spec.trait_defaults]:
        raise ValueError(f"it has no column {missing[0]}, which is a trait of {spec.name}")

    unwanted = {*map(folded, hints.ignore)}
    time, unit_us = _time_column(free.keys() - unwanted, header, hints.time)
    place, backend = free.pop(time), None if "backend" in unwanted else free.pop("backend", None)
    asked = {folded(name): "_".join(name.split()) for name in hints.knobs}
    where = {names.index(folded(name)): value.strip().casefold() for name, value in hints.where.items()}
    known = {name: name for name in _OPTIONS} | _unambiguous(hints.knobs_of(spec.name)) | asked
    others = [name for name in free if name not in known and name not in unwanted]
    notes = [free[name] for name in others if _NOTE.fullmatch(name) and free[name] not in where]
    unwanted |= {name for name in others if name in _TIMES or _RESULT.fullmatch(name) or free[name] in (*notes, *where)}
    typed = {header[p]: p for name, p in free.items() if name not in unwanted}
    unknown = [name for name in typed if folded(name) not in known and not _is_tile(name, spec.sizes)]
    if unknown:  # only now, since it imports the op
        known = _unambiguous(hints.declared_knobs(spec.name)) | known
        unknown = [name for name in unknown if folded(name) not in known]
    if unknown:
        raise ValueError(question(unknown))

    recased = any(header[shape[size]] != size for size in spec.sizes)
    recased |= any(name != name.lower() for name in header if folded(name) in (*_OPTIONS, *_TIMES))
    capitals = recased or any(_CUSTOMARY.match(name) and name.isupper() for name in typed)
    knobs = {known.get(folded(name)) or _by_custom(name, capitals): p for name, p in typed.items()}
    if recased and (guessed := [name for name in knobs if folded(name) not in known and not _CUSTOMARY.match(name)]):
        log.warning(
            "the header's capitals were changed; if %s is spelt otherwise, name it in --knobs", ", ".join(guessed)
        )
    # An unnamed first column is a row number, as pandas writes.
    blank = [place for place, name in enumerate(names) if place and not name]
    ignored = [header[p] for name, p in free.items() if name in unwanted]
    return Columns(shape, knobs, backend, place, unit_us, blank, ignored, notes, where)


def question(unknown: Sequence[str]) -> str:
    if unknown[1:]:  # which may each be of another kind
        subject, names, pair = f"the columns {', '.join(unknown)} are", "COLUMNS", "COLUMN=VALUE"
    else:
        subject, names, pair = f"the column {unknown[0]} is", quote(unknown[0]), quote(f"{unknown[0]}=VALUE")
    return (
        f"say what {subject}. Add --knobs {names} for a part of the config, --traits {names} for a part of the "
        f"problem, --where {pair} to read only one GPU's rows or those that passed, or --ignore {names} to leave it "
        "out. A size belongs in --sizes"
    )


def is_remark(name: str) -> bool:
    """Whether a value of this name says nothing of what was timed."""
    return bool(_NOTE.fullmatch(name) or _RESULT.fullmatch(name))


def is_count(knob: str) -> bool:
    return knob in _OPTIONS or bool(_CUSTOMARY.match(knob))


def _is_tile(name: str, sizes: Iterable[str]) -> bool:
    """Whether it is called as Triton kernels call their tiles: `BLOCK_M`, `BLOCK_SIZE`, `SPLIT_K`, `BM`."""
    size = "|".join(re.escape(folded(size)) for size in sizes)
    pattern = rf"block(_size)?|(block|tile|group|split)_(size_)?([a-z]|{size})|(b|split)([mnk])"
    return bool(re.fullmatch(pattern, folded(name)))


def _time_column(free: Collection[str], header: Sequence[str], time: str | None) -> tuple[str, float]:
    named = folded(time or "")
    column, _, unit = named.rpartition(":") if named.rpartition(":")[2] in _UNITS and ":" in named else (named, "", "")
    times = [name for name in ([column] if time else _TIMES) if name in free]
    if len(times) != 1:
        raise ValueError(f"say which column is the time, as in --time latency:ms; the columns are {', '.join(header)}")
    if not (unit := unit or next((word for word in re.split(r"[\W_]+", times[0])[::-1] if word in _UNITS), "")):
        way = quote(f"{time}:ms")
        log.warning("the column %s names no unit, so it is read as µs; otherwise write --time %s", time, way)
    return times[0], _UNITS[unit or "us"]


def _unambiguous(knobs: Iterable[str]) -> dict[str, str]:
    """Of two spellings, the one in capitals."""
    return {folded(name): name for name in sorted(knobs, reverse=True)}


def _by_custom(typed: str, capitals: bool) -> str:
    """A knob's case matters to its kernel. Where a spreadsheet has changed it, Triton's customs restore it."""
    if _CUSTOMARY.match(typed) and (capitals or not typed.islower()):
        return typed.upper()
    return typed.lower() if typed.istitle() and len(typed) > 2 else typed
