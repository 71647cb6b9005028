"""tunedb's own text form, which holds all that a database does.

A header, the reverts, then for each op: its declaration, its overrides, and each batch followed by its measurements. No
line refers to another by number, so adding rows changes no other line. The last line proves that nothing was cut off.
A digest is the hash of this text, and must not change with the release, so a newer field is left out at its default.
What an earlier release would misread, such as a ban that was lifted, is spelt so that it refuses the file.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import lru_cache
from itertools import filterfalse
from typing import Any

from ..core.records import Batch, Candidate, Item, Measurement, OpSpec, Override, Problem, Revert, Run, Target
from ..store import codec
from .foreign import Hints
from .input_file import InputFile

NAME, VERSION = "tunedb JSON Lines", 1

_RESULT = Measurement._fields[3:]
_ROW_KEYS = {"backend", "config", "source", *_RESULT}
_OPTIONAL = "alike", "lineage"
_decode, _decode_start = json.JSONDecoder().decode, json.JSONDecoder().raw_decode
_encode = json.JSONEncoder(separators=(",", ":")).encode


def lines(item: Item) -> str:
    if isinstance(item, OpSpec):
        return _encode(_declaration(item)) + "\n"
    if isinstance(item, Override):
        return _encode(_override_fields(item)) + "\n"
    if isinstance(item, Revert):
        return _encode({"unrevert" if item.lifted else "revert": item.uid, "stamp": item.stamp}) + "\n"
    head = {"op": item.problem.op, **_problem(item.problem), "target": _known(item.target), "run": _known(item.run)}
    if item.finished:
        head["tuning"] = _tuning(item)
    results = [{name: v for name, v in zip(_RESULT, m[3:], strict=True) if v is not None} for m in item.rows]
    # Encoding them all at once is several times quicker. A quote inside a string is escaped, so this cannot split one.
    ends = f"}},{_encode(results)[1:-2]}".split('},{"stage"')[1:]
    rows = [f'{_row_start(m[0], m[1])}"stage"{end}}}\n' for m, end in zip(item.rows, ends, strict=True)]
    return f"{_encode(head)}\n{''.join(rows)}"


FIRST_LINE, LAST_LINE = f'{{"tunedb":{VERSION}}}\n', '{"end":true}\n'


def _declaration(spec: OpSpec) -> dict[str, Any]:
    declared = json.loads(json.dumps(codec.spec_fields(spec), sort_keys=True)) | {"sizes": [*spec.sizes.items()]}
    for backend in declared["backends"].values():
        if backend["interpolate"]:
            del backend["interpolate"]
    optional = {name: value for name in _OPTIONAL if (value := declared.pop(name))}
    return {"declare": declared} | optional


def _problem(problem: Problem) -> dict[str, Any]:
    return {"traits": dict(problem.traits), "sizes": dict(problem.sizes)}


def _override_fields(override: Override) -> dict[str, Any]:
    found: dict[str, Any] = {
        f"un{override.kind}" if override.lifted else override.kind: override.op,
        "gpu": override.gpu,
    }
    if override.problem:
        found |= _problem(override.problem)
        found["sizes"] |= {name: [override.problem[name], end] for name, end in override.up_to}
    found |= codec.candidate_fields(override.candidate)
    return found | {"stamp": override.stamp} if override.stamp else found


def _tuning(batch: Batch) -> dict[str, Any]:
    found: dict[str, Any] = {
        "default": batch.default and codec.candidate_fields(batch.default),
        "exhaustive": batch.exhaustive,
    }
    if batch.is_bottom:
        found["is_bottom"] = True
    if not batch.exhaustive and batch.tried > batch.listed:
        found["tried"] = batch.tried
    if batch.excused:
        found["excused"] = [*map(codec.candidate_fields, sorted(batch.excused))]
    return found


@lru_cache(maxsize=1024)
def _known(record: Target | Run) -> dict[str, Any]:
    return {field.name: value for field in fields(record) if (value := getattr(record, field.name)) is not None}


@lru_cache(maxsize=65536)
def _row_start(candidate: Candidate, source: str) -> str:
    return _encode(codec.candidate_fields(candidate) | {"source": source})[:-1] + ","


def recognises(source: InputFile) -> bool:
    return bool(re.match(r'\{\s*"tunedb"\s*:', source.head))


def read(source: InputFile, hints: Hints) -> Iterator[Item]:
    filled = filterfalse(str.isspace, source.lines())
    if (version := _decode(next(filled))["tunedb"]) != VERSION:
        raise ValueError(f"it has format version {version!r:.20}, and this tunedb reads {VERSION}. Upgrade tunedb")
    yield from _items(filled)
    if next(filled, None) is not None:
        raise ValueError("more follows the last line. To join two exports, import both")


def _decoded(line: str, starts: dict[str, tuple[Candidate, str]]) -> tuple[Any, tuple[Candidate, str] | None]:
    """A line's value and, if it is a measurement, its candidate and source. Each such start of a line is read once."""
    cut = line.rfind('"stage":')
    if known := starts.get(line[:cut]):
        try:
            value, end = _decode_start("{" + line[cut:])
            if line[cut + end - 1 :] == "\n":
                return value, known
        except json.JSONDecodeError:
            pass  # the error of the whole line has the right column
    value = _decode(line)
    if "stage" not in value:
        return value, None
    known = _candidate(value["backend"], _encode(value["config"])), codec.text(value["source"])
    starts[_row_start(*known)] = known
    return value, known


@lru_cache(maxsize=65536)
def _candidate(backend: str, config: str) -> Candidate:
    return codec.candidate_of(backend, _decode(config))


def _items(filled: Iterable[str]) -> Iterator[Item]:
    specs: dict[str, OpSpec] = {}
    starts: dict[str, tuple[Candidate, str]] = {}
    batch, rows = None, list[Measurement]()
    for line in filled:
        value, measured = _decoded(line, starts)
        if measured:
            if batch is None:
                raise ValueError("a measurement comes before the line of its problem")
            if not _ROW_KEYS.issuperset(value):
                raise ValueError(f"a measurement has no {min(value.keys() - _ROW_KEYS)!r}")
            rows.append(Measurement(*measured, batch.run, *codec.storable_result([*map(value.get, _RESULT)])))
            continue
        if batch and rows:
            yield batch._replace(rows=rows)
        batch, rows = None, []
        if "end" in value:
            return
        if "declare" in value:
            declared = value["declare"] | {"sizes": dict(value["declare"]["sizes"])}
            spec = codec.spec_of(**declared, **{name: value.get(name) for name in _OPTIONAL})
            yield specs.setdefault(spec.name, spec)
            continue
        kind = next(
            (kind for kind in ("op", "pin", "ban", "unpin", "unban", "revert", "unrevert") if kind in value), None
        )
        if kind in ("revert", "unrevert"):
            yield codec.revert_of(value[kind], value["stamp"], kind == "unrevert")
            continue
        if kind is None or value[kind] not in specs:
            raise ValueError("this is not a line of an export, or its op is not declared above")
        spec = specs[value[kind]]
        if kind == "op":
            batch = _batch(spec, value)
        else:
            yield _override(spec, kind, value)
    raise ValueError("the file is cut short: its last line is missing")


def _override(spec: OpSpec, word: str, value: dict[str, Any]) -> Override:
    problem, up_to = None, {}
    if "sizes" in value:
        starts = dict(value["sizes"].items())
        for name, size in value["sizes"].items():
            if type(size) is list:
                starts[name], up_to[name] = size
        problem = codec.problem_of(spec, value["traits"], starts)
    kind: Any = word.removeprefix("un")
    gpu, candidate = value["gpu"] and codec.text(value["gpu"]), codec.candidate_of(value["backend"], value["config"])
    ends, stamp = codec.ends_of(problem, up_to), codec.text(value.get("stamp", ""))
    return Override(kind, spec.name, gpu, problem, *candidate, ends, stamp, lifted=kind != word)


def _batch(spec: OpSpec, value: dict[str, Any]) -> Batch:
    problem = codec.problem_of(spec, value["traits"], value["sizes"])
    batch = Batch(problem, _record(Target, *value["target"].items()), _record(Run, *value["run"].items()), [], False)
    if tuning := value.get("tuning"):
        default = tuning["default"] and codec.candidate_of(**tuning["default"])
        exhaustive, is_bottom = bool(tuning["exhaustive"]), bool(tuning.get("is_bottom"))
        tried, excused = codec.count_of(tuning.get("tried", 0)), codec.candidates_of(tuning.get("excused", ()))
        return Batch(*batch[:4], True, default, exhaustive, is_bottom, tried, excused)
    return batch


@lru_cache(maxsize=1024)
def _record(kind: Any, *pairs: tuple[str, Any]) -> Any:
    record = kind(**dict(pairs))
    return (codec.target_of if kind is Target else codec.run_of)(*(getattr(record, f.name) for f in fields(kind)))
