"""From stored or imported values to records. Whatever is not what it should be raises one of `MALFORMED`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from ..core.records import BackendSpec, Candidate, OpSpec, Problem, Revert, Run, Target, Value, is_buckets
from ..core.shapes import MAX_SIZE

MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError)

MAX_TEXT = 16384  # characters in a name, or in a config as JSON
MAX_DEPTH = 8  # of lists and objects in a config

_TEXT, _WHOLE, _NUMBER = (str, type(None)), (int, type(None)), (int, float, type(None))
_RESULT = ((str,), _NUMBER, _NUMBER, _WHOLE, _NUMBER, _WHOLE, _NUMBER, _TEXT, _TEXT, *[_WHOLE] * 4)
_TARGET = ((str,), _TEXT, _WHOLE, _WHOLE, *[_TEXT] * 4)
_RUN = (*[(str,)] * 4, _TEXT, _TEXT, _WHOLE, _WHOLE, _NUMBER, _TEXT, _WHOLE, _TEXT)


def text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError(f"{value!r:.60} is not text")
    if len(value) > MAX_TEXT:
        raise ValueError(f"{value[:40]!r}... is over {MAX_TEXT:,} characters long")
    value.encode()  # JSON can spell half a surrogate pair, which SQLite cannot store
    return value


@cache
def _fits(found: tuple[type, ...], wanted: tuple[tuple[type, ...], ...]) -> bool:
    return len(found) == len(wanted) and all(kind in kinds for kind, kinds in zip(found, wanted, strict=True))


def _typed(values: Sequence[Any], wanted: tuple[tuple[type, ...], ...], what: str) -> Sequence[Any]:
    if not _fits(tuple(map(type, values)), wanted):
        raise ValueError(f"{what} holds a value of the wrong type: {values!r:.200}")
    return values


def storable(values: Sequence[Any]) -> Sequence[Any]:
    """For values that do not come from SQLite, and so may not fit in it."""
    for value in values:
        if type(value) is str:
            text(value)
        elif type(value) is int and abs(value) > MAX_SIZE:
            raise ValueError(f"{value} is too large")
    return values


def result_of(values: Sequence[Any]) -> Sequence[Any]:
    """A measurement's columns, from `stage` on."""
    if values[0] not in ("screen", "final"):
        raise ValueError(f"{values[0]!r:.60} is not a stage")
    return _typed(values, _RESULT, "a measurement")


def storable_result(values: Sequence[Any]) -> Sequence[Any]:
    """`result_of` and `storable` in one, which is quick for a row that has no text but its stage."""
    stage, _, _, samples, _, shared_bytes, _, _, _, position, registers, spills, moved_bytes = values
    is_plain = _fits_a_plain_result(tuple(map(type, values))) and stage in ("screen", "final")
    wholes = filter(None, (samples, shared_bytes, position, registers, spills, moved_bytes))
    if is_plain and sum(map(abs, wholes)) <= MAX_SIZE:
        return values
    return storable(result_of(values))


@cache
def _fits_a_plain_result(found: tuple[type, ...]) -> bool:
    real, nothing = (float, type(None)), (type(None),)
    wanted: list[tuple[type, ...]] = [(str,), real, real, _WHOLE, real, _WHOLE, real, nothing, nothing, *[_WHOLE] * 4]
    return _fits(found, tuple(wanted))


def require_results(rows: Sequence[Sequence[Any]], start: int) -> None:
    """The same for many rows, whose results begin at `start`. A column at a time is several times quicker."""
    columns = [*zip(*rows, strict=True)][start:]
    fine = all({*map(type, column)}.issubset(kinds) for column, kinds in zip(columns, _RESULT, strict=False))
    if not columns or (fine and {*columns[0]} <= {"screen", "final"}):
        return
    for row in rows:
        result_of(row[start:])


def target_of(*values: Any) -> Target:
    target = Target(*storable(_typed(values, _TARGET, "a target")))
    if min(target.sm_count or 1, target.shared_memory or 1) < 1:
        raise ValueError(f"{target} is impossible")
    return target


def run_of(*values: Any) -> Run:
    return Run(*storable(_typed(values, _RUN, "a run")))


def candidate_of(backend: Any, config: Any) -> Candidate:
    if type(config) is not dict:
        raise ValueError(f"the config {config!r:.60} is not an object")
    level: list[Any] = [config]
    for _ in range(MAX_DEPTH):
        level = [v for x in level for v in (x.values() if type(x) is dict else x) if type(v) in (dict, list, tuple)]
        if not level:
            return Candidate(*map(text, Candidate.of(backend, config)))
    raise ValueError(f"a config is nested over {MAX_DEPTH} deep")


def candidate_fields(candidate: Candidate) -> dict[str, Any]:
    """What `candidate_of` takes."""
    return {"backend": candidate.backend, "config": candidate.config}


def candidates_of(listed: Any) -> tuple[Candidate, ...]:
    return tuple(sorted({candidate_of(**fields) for fields in listed}))


def candidates_text(candidates: Sequence[Candidate]) -> str | None:
    return json.dumps([*map(candidate_fields, sorted(candidates))]) if candidates else None


def count_of(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_SIZE:
        raise ValueError(f"{value!r:.60} is not a count")
    return value


def revert_of(uid: Any, stamp: Any, lifted: Any) -> Revert:
    return Revert(text(uid), text(stamp), bool(lifted))


def ends_of(problem: Problem | None, up_to: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
    """An override's `up_to`."""
    starts = dict(problem.sizes if problem else ())
    for name, end in up_to.items():
        if name not in starts or count_of(end) < starts[name]:
            raise ValueError(f"a range of {name!r:.60} cannot end at {end!r:.60}")
    return tuple(sorted(up_to.items()))


def problem_of(spec: OpSpec, traits: Mapping[str, Any], sizes: Mapping[str, Any]) -> Problem:
    if sizes.keys() != spec.sizes.keys() or not all(type(v) is int and 0 < v <= MAX_SIZE for v in sizes.values()):
        raise ValueError(
            f"{spec.name} needs {', '.join(spec.sizes)} as whole numbers from 1 to 2^62, not {sizes!r:.200}"
        )
    if not all(
        name not in sizes and isinstance(v, Value) and v == v and v not in _ENDLESS for name, v in traits.items()
    ):
        raise ValueError(f"the traits {traits!r:.200} must be words, numbers, true, false or null")
    return spec.problem({**traits, **sizes})


_ENDLESS = (float("inf"), float("-inf"))


def spec_of(
    name: Any,
    sizes: Any,
    traits: Any,
    trait_defaults: Any,
    backends: Any,
    defaults: Any,
    alike: Any = None,
    lineage: Any = None,
) -> OpSpec:
    lists = [*traits.values(), *(alike := alike or {}).values()]
    if not all(map(is_buckets, sizes.values())) or not all(type(values) is list for values in lists):
        raise ValueError(f"the sizes or traits of {name} are malformed")
    if odd := [size for size in sizes if '"' in size or size in traits]:  # SQLite's JSON paths cannot hold a quote
        raise ValueError(f"{odd[0]!r} cannot be the name of a size")
    specs = {backend: BackendSpec(**fields) for backend, fields in backends.items()}
    for spec in specs.values():
        knobs = [*spec.tiles.values(), *spec.steps.values(), *spec.splits.values()]
        if {*map(type, knobs)} - {str} or not all(
            type(n) is int and 0 <= n <= MAX_SIZE for n in spec.smallest.values()
        ):
            raise ValueError(f"the back ends of {name} are malformed")
    candidates = {device: candidate_of(**candidate) for device, candidate in defaults.items()}
    return OpSpec(
        text(name), sizes, traits, dict(trait_defaults.items()), specs, candidates, alike, text(lineage or "")
    )


SPEC_ROW = "SELECT * FROM ops WHERE name = ?"


def spec_of_row(name: str, *columns: str | None) -> OpSpec:
    return spec_of(name, *(json.loads(column or "null") for column in columns))


def spec_fields(spec: OpSpec) -> dict[str, Any]:
    """What `spec_of` takes."""
    defaults = {device: candidate_fields(c) for device, c in spec.defaults.items()}
    return asdict(spec) | {"defaults": defaults}


def mapping(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError(f"{text[:40]!r} is not a JSON object")
    return value
