"""`tunedb import` and `tunedb merge`."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from ..core import registry, settings
from ..core.anonymity import anonymous
from ..core.errors import UsageError
from ..core.files import scratch
from ..core.records import Item, OpSpec, to_text
from ..core.stamps import in_force
from ..core.urls import refuse_url
from ..formats import READERS, jsonl, table, vllm
from ..formats.foreign import Hints
from ..formats.input_file import InputFile
from ..lookup.catalog import Catalog
from ..store.connection import is_foreign
from ..store.reader import Reader
from ..workloads.workload import Line, counted
from .contents import Counts, add_to, items_in
from .precedence import EarlierImports

log = logging.getLogger("tunedb")

_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".db")  # what is looked at in a folder


@dataclass
class Imported:
    db: Path
    files: list[dict[str, Any]] = field(default_factory=list)
    workload: list[dict[str, Any]] = field(default_factory=list)  # from TunableOp's untuned files


def import_files(paths: Sequence[Path], db: Path | None, hints: Hints) -> Imported:
    """Files, and every file of a known format under folders. If one is bad, nothing is stored."""
    for path in paths:
        refuse_url(path)
    result = Imported(db or settings.writable_database())
    files = [*_recognised(paths, hints, result.db)]
    ours = [file for file in files if file[1] in (None, jsonl)]
    theirs = [file for file in files if file[1] not in (None, jsonl)]
    vllm.require_one_of_each(source for source, reader in theirs if reader is vllm)
    with Catalog(result.db if result.db.exists() else []) as existing:
        stored = {name: existing.spec(name) for name in existing.op_names()}
        earlier = EarlierImports(tuning for name in stored if theirs for tuning in existing.tunings(name))

    @cache
    def known(op: str) -> OpSpec | None:
        if op in stored or op not in registry.names():
            return stored.get(op)
        with Catalog(settings.shipped_databases()) as shipped:  # which spares importing the op
            return shipped.spec(op)

    def knobs_of(op: str) -> set[str]:
        with Catalog([*filter(Path.exists, [result.db]), *settings.shipped_databases()]) as catalog:
            candidates = [candidate for reader in catalog.readers for candidate in reader.candidates(op)]
        engines = vllm.KNOBS if op in (vllm.MOE, vllm.BLOCK_FP8) else ()
        return {*engines, *(knob for candidate in candidates for knob in candidate.config)}

    calls: Counter[str] = Counter()
    informed = replace(hints, known=known, knobs_of=knobs_of, declared_knobs=_declared_knobs)

    def items(files: Sequence[tuple[InputFile, Any]]) -> Iterator[Item]:
        for source, reader in files:
            counts, before = Counts(), calls.total()
            counting = counts.counting if reader in (None, jsonl) else counts.counting_distinct
            yield from counting(_read(source, reader, informed, calls))
            if not counts.measurements and not counts.decisions and calls.total() == before:
                log.warning("%s holds no results", source.path)
            sizes = {"problems": counts.problems, "measurements": counts.measurements}
            result.files.append({"file": source.path, "format": reader.NAME if reader else "tunedb", **sizes})
            if source.columns:
                result.files[-1]["columns"] = source.columns

    stream = chain(items(ours), earlier.outranked_by(anonymous(items(theirs)), len(theirs) > 1))
    if (first := next(stream, None)) is not None:  # a workload alone must not create a database
        add_to(result.db, chain([first], stream))
    result.workload = counted(calls.items())
    return result


def _declared_knobs(op: str) -> set[str]:
    candidates = registry.load(op).every_candidate() if op in registry.names() else ()
    return {knob for candidate in candidates for knob in candidate.config}


def files_under(paths: Sequence[Path]) -> list[Path]:
    """Those that an import of these files and folders may read."""
    return [
        file for path in paths for file in (sorted(filter(_worth_a_look, path.rglob("*"))) if path.is_dir() else [path])
    ]


def merge(out: Path, inputs: Sequence[Path]) -> Imported:
    """Add databases and JSON Lines exports to `out`, which keeps what it has."""
    refuse_url(out)
    if out.suffix == ".jsonl":
        raise UsageError(f"a merge gives a database, not {out}; name a .db, and `tunedb export` that")
    for path in inputs:
        _require_ours(path)
    result = import_files(inputs, out, Hints())
    if not out.exists():
        add_to(out, [])
    with closing(Reader(out)) as reader:
        for spec in filter(None, map(reader.spec, reader.op_names())):
            pins = Counter((to_text(o.shape or {}), o.gpu) for o in in_force(reader.overrides(spec)) if o.kind == "pin")
            for shape, gpu in (key for key, count in pins.items() if count > 1):
                log.warning("%s %s has several pins on %s, and the latest serves; pin it again", spec.name, shape, gpu)
    return result


@contextmanager
def opened(path: Path) -> Iterator[Catalog]:
    """A database, or a JSON Lines export as one."""
    with scratch() as folder:
        if not _require_ours(path):
            merge(copy := folder / "copy.db", [path])
            path = copy
        with Catalog(path) as catalog:
            yield catalog


def _require_ours(path: Path) -> bool:
    """Whether it is a database, and not JSON Lines."""
    refuse_url(path)
    source = InputFile(path)
    with source.located():
        if _is_database(path):
            return True
        if not jsonl.recognises(source):
            raise ValueError("this is not a tunedb database or export; `tunedb import` reads other tools' files")
    return False


def _is_database(path: Path) -> bool:
    if path.exists() and not path.is_file():
        raise ValueError("this is not a regular file")
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def _recognised(paths: Sequence[Path], hints: Hints, db: Path) -> Iterator[tuple[InputFile, Any]]:
    """Each file with its reader; a database has none."""
    for given in paths:
        in_folder, skipped, found = given.is_dir(), [], 0
        for path in files_under([given]):
            source = InputFile(path)
            with source.located():
                database = _is_database(path)
                reader = None if database else next((r for r in READERS if r.recognises(source)), None)
                unknown = is_foreign(path) if database else reader is None or (reader is table and not hints.op)
                if in_folder and unknown:
                    skipped.append(path.name)
                    continue
                if not database and reader is None:
                    _explain(source)
            found += 1
            if not (db.exists() and path.samefile(db)):
                yield source, reader
        if in_folder and not found:
            raise UsageError(f"{given} holds no file of a format that tunedb reads")
        if skipped:
            log.warning("%s: skipped %d files of no known format, such as %s", given, len(skipped), skipped[0])


def _worth_a_look(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_SUFFIXES) and path.name[0] != "." and path.is_file()


def _explain(source: InputFile) -> None:
    if not source.head:
        raise ValueError("it is empty")
    if vllm.looks_alike(source):
        raise ValueError(
            "of vLLM's and SGLang's files, only those of fused MoE and block fp8 are read, and by their names. "
            "Was it renamed? Give it its name back, as in E=8,N=7168,device_name=NVIDIA_H200.json"
        )
    if re.match(r'[\[\s]*\{\s*"op"', source.head):
        raise ValueError("this is a workload, which holds no results; give it to `tunedb tune --workload`")
    if source.is_json:
        json.loads(source.text())  # says where, if it is cut short
    raise ValueError(f"this is none of: a tunedb database, {', '.join(reader.NAME for reader in READERS)}")


def _read(source: InputFile, reader: Any, hints: Hints, calls: Counter[str]) -> Iterator[Item]:
    if reader is None:
        yield from items_in(source.path)
        return
    with source.located():
        for item in reader.read(source, hints):
            if isinstance(item, Line):
                calls[json.dumps({"op": item.op, "shape": item.shape})] += 1
                continue
            if isinstance(item, OpSpec) and (known := hints.known(item.name)) and {*known.sizes} != {*item.sizes}:
                raise ValueError(
                    f"the op {item.name} exists, with the sizes {', '.join(known.sizes)}; give another --op"
                )
            yield item
