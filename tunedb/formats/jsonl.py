"""tunedb's own text form, which holds all that a database does.

A header, then for each op: its declaration, its overrides, and each batch followed by its measurements. No line refers
to another by number, so adding rows changes no other line. The last line proves that nothing was cut off.
A digest is the hash of this text, and must not change with the release, so a newer field is left out at its default.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import lru_cache
from typing import Any

from ..core.records import Batch, Candidate, Item, Measurement, OpSpec, Override, Problem, Run, Target
from ..store import codec
from .foreign import Hints
from .input_file import InputFile

NAME, VERSION = "tunedb JSON Lines", 1

_RESULT = Measurement._fields[3:]
_ROW_KEYS = {"backend", "config", "source", *_RESULT}
_OPTIONAL = "alike", "lineage"
_decode = json.JSONDecoder().decode
_encode = json.JSONEncoder(separators=(",", ":")).encode


def lines(item: Item) -> str:
    if isinstance(item, OpSpec):
        return _encode(_declaration(item)) + "\n"
    if isinstance(item, Override):
        where = _problem(item.problem) if item.problem else {}
        return _encode({item.kind: item.op, "gpu": item.gpu, **where, **_candidate(item.candidate)}) + "\n"
    head = {"op": item.problem.op, **_problem(item.problem), "target": _known(item.target), "run": _known(item.run)}
    if item.finished:
        head["tuning"] = {"default": item.default and _candidate(item.default), "exhaustive": item.exhaustive}
        if item.is_bottom:
            head["tuning"]["is_bottom"] = True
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


def _candidate(candidate: Candidate) -> dict[str, Any]:
    return {"backend": candidate.backend, "config": candidate.config}


@lru_cache(maxsize=1024)
def _known(record: Target | Run) -> dict[str, Any]:
    return {field.name: value for field in fields(record) if (value := getattr(record, field.name)) is not None}


@lru_cache(maxsize=65536)
def _row_start(candidate: Candidate, source: str) -> str:
    return _encode(_candidate(candidate) | {"source": source})[:-1] + ","


def recognises(source: InputFile) -> bool:
    return bool(re.match(r'\{\s*"tunedb"\s*:', source.head))


def read(source: InputFile, hints: Hints) -> Iterator[Item]:
    values = (_decode(line) for line in source.lines() if not line.isspace())
    if (version := next(values)["tunedb"]) != VERSION:
        raise ValueError(f"it has format version {version!r:.20}, and this tunedb reads {VERSION}. Upgrade tunedb")
    yield from _items(values)
    if next(values, None) is not None:
        raise ValueError("more follows the last line. To join two exports, import both")


def _items(values: Iterable[dict[str, Any]]) -> Iterator[Item]:
    specs: dict[str, OpSpec] = {}
    candidates: dict[object, tuple[Candidate, str]] = {}
    batch, rows = None, list[Measurement]()
    for value in values:
        if "stage" in value:
            if batch is None:
                raise ValueError("a measurement comes before the line of its problem")
            if unknown := value.keys() - _ROW_KEYS:
                raise ValueError(f"a measurement has no {min(unknown)!r}")
            if (key := (value["backend"], repr(value["config"]), value["source"])) not in candidates:
                candidates[key] = codec.candidate_of(value["backend"], value["config"]), codec.text(value["source"])
            result = codec.storable(codec.result_of([*map(value.get, _RESULT)]))
            rows.append(Measurement(*candidates[key], batch.run, *result))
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
        kind: Any = next((kind for kind in ("op", "pin", "ban") if kind in value), None)
        if kind is None or value[kind] not in specs:
            raise ValueError("this is not a line of an export, or its op is not declared above")
        spec = specs[value[kind]]
        if kind == "op":
            batch = _batch(spec, value)
        else:
            problem = codec.problem_of(spec, value["traits"], value["sizes"]) if "sizes" in value else None
            gpu, candidate = (
                value["gpu"] and codec.text(value["gpu"]),
                codec.candidate_of(value["backend"], value["config"]),
            )
            yield Override(kind, spec.name, gpu, problem, *candidate)
    raise ValueError("the file is cut short: its last line is missing")


def _batch(spec: OpSpec, value: dict[str, Any]) -> Batch:
    problem = codec.problem_of(spec, value["traits"], value["sizes"])
    batch = Batch(problem, _record(Target, *value["target"].items()), _record(Run, *value["run"].items()), [], False)
    if tuning := value.get("tuning"):
        default = tuning["default"] and codec.candidate_of(**tuning["default"])
        exhaustive, is_bottom = bool(tuning["exhaustive"]), bool(tuning.get("is_bottom"))
        return batch._replace(finished=True, default=default, exhaustive=exhaustive, is_bottom=is_bottom)
    return batch


@lru_cache(maxsize=1024)
def _record(kind: Any, *pairs: tuple[str, Any]) -> Any:
    record = kind(**dict(pairs))
    return (codec.target_of if kind is Target else codec.run_of)(*(getattr(record, f.name) for f in fields(kind)))
