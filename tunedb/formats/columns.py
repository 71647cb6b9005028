"""What each column of a table is: a size, a trait, the time, the back end, a knob, or none of these."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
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
_NO_KNOB = re.compile(
    r"(.*[\W_])?([kmgtp]?flops?|[gt]ops|[mgt]i?b(/s|ps|_s)|speed_?up|throughput|bandwidth|std(dev)?)([\W_].*)?"
    r"|unnamed:_\d+|remarks?|notes?|comments?|timestamp|date|host(name)?"
)


class Columns(NamedTuple):
    """Places in a row."""

    shape: dict[str, int]
    knobs: dict[str, int]
    backend: int | None
    time: int
    unit_us: float
    blank: list[int]
    ignored: list[str]
    unsure: list[str]  # the knobs that nothing but their place in the table speaks for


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
    if absent := [name for name in (*hints.knobs, *hints.ignore) if folded(name) not in names]:
        raise ValueError(f"it has no column {absent[0]}; the columns are {', '.join(header)}")
    free = {name: place for place, name in enumerate(names) if name}
    shape = {name: free.pop(folded(name)) for name in (*spec.sizes, *spec.traits) if folded(name) in free}
    if missing := [name for name in spec.traits if name not in shape and name not in spec.trait_defaults]:
        raise ValueError(f"it has no column {missing[0]}, which is a trait of {spec.name}")

    unwanted = {*map(folded, hints.ignore)}
    time, unit_us = _time_column(free.keys() - unwanted, header, hints.time)
    place, backend = free.pop(time), None if "backend" in unwanted else free.pop("backend", None)
    asked = {folded(name): "_".join(name.split()) for name in hints.knobs}
    unwanted |= {name for name in free if name not in asked and (name in _TIMES or _NO_KNOB.fullmatch(name))}
    typed = {header[p]: p for name, p in free.items() if name not in unwanted}

    known = {name: name for name in _OPTIONS} | _unambiguous(hints.knobs_of(spec.name)) | asked
    recased = any(header[shape[size]] != size for size in spec.sizes)
    recased |= any(name != name.lower() for name in header if folded(name) in (*_OPTIONS, *_TIMES))
    capitals = recased or any(_CUSTOMARY.match(name) and name.isupper() for name in typed)
    knobs = {known.get(folded(name)) or _by_custom(name, capitals): p for name, p in typed.items()}
    unsure = [name for name in knobs if folded(name) not in asked.keys() | _OPTIONS and not _CUSTOMARY.match(name)]
    if recased and (guessed := [name for name in unsure if folded(name) not in known]):
        log.warning(
            "the header's capitals were changed; if %s is spelt otherwise, name it in --knobs", ", ".join(guessed)
        )
    # An unnamed first column is a row number, as pandas writes.
    blank = [place for place, name in enumerate(names) if place and not name]
    ignored = [header[p] for name, p in free.items() if name in unwanted]
    return Columns(shape, knobs, backend, place, unit_us, blank, ignored, unsure)


def _time_column(free: Collection[str], header: Sequence[str], time: str | None) -> tuple[str, float]:
    named = folded(time or "")
    column, _, unit = named.rpartition(":") if named.rpartition(":")[2] in _UNITS and ":" in named else (named, "", "")
    times = [name for name in ([column] if time else _TIMES) if name in free]
    if len(times) != 1:
        raise ValueError(f"say which column is the time, as in --time latency:ms; the columns are {', '.join(header)}")
    if not (unit := unit or next((word for word in re.split(r"[\W_]+", times[0])[::-1] if word in _UNITS), "")):
        log.warning("the column %s names no unit, so it is read as µs; otherwise write --time %s:ms", time, time)
    return times[0], _UNITS[unit or "us"]


def _unambiguous(knobs: Iterable[str]) -> dict[str, str]:
    """Of two spellings, the one in capitals."""
    return {folded(name): name for name in sorted(knobs, reverse=True)}


def _by_custom(typed: str, capitals: bool) -> str:
    """A knob's case matters to its kernel. Where a spreadsheet has changed it, Triton's customs restore it."""
    if _CUSTOMARY.match(typed) and (capitals or not typed.islower()):
        return typed.upper()
    return typed.lower() if typed.istitle() and len(typed) > 2 else typed
