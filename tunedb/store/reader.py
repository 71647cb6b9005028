"""Reading one database. Only the rows asked for are read, through indexes.

This uses `sqlite3` directly: importing sqlite-utils imports numpy and pandas, which is too slow for a lookup.
"""

import json
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, fields
from functools import cache, lru_cache, partial
from itertools import groupby
from operator import index, itemgetter
from pathlib import Path
from typing import Any, TypeVar

from ..core.errors import DatabaseError
from ..core.records import (
    Batch,
    Candidate,
    Measurement,
    OpSpec,
    Origin,
    Override,
    Problem,
    Run,
    Target,
    Traits,
    Tuning,
    to_json,
)
from . import codec, schema
from .connection import LOCK_WAIT_S, connect, explained, migrate, version_of

T = TypeVar("T")

_TARGET = ", ".join(field.name for field in fields(Target))
_RUN = ", ".join(field.name for field in fields(Run))
_RESULT = ", ".join(Measurement._fields[3:])
_IS_PROBLEM = "op = ? AND traits = ? AND sizes = ?"
_PAGE = 32  # problems that are read at once

ProblemKey = tuple[str, ...]  # its op, traits and sizes as they are stored, which is the same in every file


def key_of(problem: Problem) -> ProblemKey:
    return tuple(problem.stored.values())


class Reader:
    """One open file. Threads may share it.

    With `on_error`, a file that fails after it was opened is reported once and then reads as empty.
    """

    def __init__(
        self,
        path: Path,
        *,
        layer: int = 0,
        wait_s: float = LOCK_WAIT_S,
        on_error: Callable[[DatabaseError], None] | None = None,
    ) -> None:
        self.path, self._layer, self._on_error = path, layer, on_error
        self._lock = threading.RLock()
        self._failed = False
        self._target, self._run = cache(self._read_target), cache(self._read_run)
        self._candidate = cache(self._read_candidate)
        with explained(path):
            if not path.exists():
                raise DatabaseError(f"{path} does not exist; `tunedb tune --db` creates a database")
            self._connection = connect(path, create=False, wait_s=wait_s)
            try:
                self.version = version_of(self._connection, path)
                if self.version < len(schema.MIGRATIONS):
                    # An older file may be shared or read-only, so a private copy is migrated.
                    stored, self._connection = self._connection, sqlite3.connect("", check_same_thread=False)
                    stored.backup(self._connection)
                    stored.close()
                    migrate(self._connection, path)
                self._connection.execute("PRAGMA query_only = ON")
            except BaseException:
                self._connection.close()
                raise
        self._finalizer = weakref.finalize(self, self._connection.close)

    def close(self) -> None:
        self._finalizer()

    def op_names(self) -> list[str]:
        return self._read("SELECT name FROM ops ORDER BY name", (), str)

    def spec(self, op: str) -> OpSpec | None:
        return next(iter(self._read(codec.SPEC_ROW, (op,), codec.spec_of_row)), None)

    def traits(self, op: str) -> list[Traits]:
        """Each set of them that the op has a problem with."""
        sql = "SELECT DISTINCT traits FROM problems WHERE op = ?"
        return self._read(sql, (op,), lambda traits: tuple(sorted(_mapping(traits).items())))

    def targets(self) -> list[Target]:
        return self._read("SELECT id FROM targets", (), self._target)

    def tunings(self, spec: OpSpec, traits: Traits | None = None) -> list[Tuning]:
        """The op's finished tunings: all of them, or those with these traits."""

        names = list(spec.sizes)

        @cache
        def origin(traits: str, target: int, run: int) -> Origin:
            found = spec.problem(dict.fromkeys(names, 1) | _mapping(traits)).traits
            load = partial(self._measurements, target)
            return Origin(spec, found, self._target(target), self._run(run), load, self.path, self._layer)

        def build(traits: str, problem: int, target: int, run: int, default: int, full: int, *sizes: int) -> Tuning:
            if min(map(index, sizes), default=1) < 1:
                raise ValueError(f"the sizes {sizes} are not positive")
            candidate = None if default is None else self._candidate(default)[0]
            return Tuning(origin(traits, target, run), sizes, candidate, bool(full), problem)

        stored = self.spec(spec.name)
        if stored is None or stored.sizes.keys() != spec.sizes.keys():
            return []  # another op of the same name
        # SQLite takes the sizes apart several times faster than `json` would.
        sql = f"""SELECT traits, problem_id, target_id, run_id, default_id, exhaustive
            {", json_extract(sizes, ?)" * len(names)}
            FROM problems p CROSS JOIN tunings ON problem_id = p.id WHERE op = ?"""
        parameters = [*(f"$.{json.dumps(name)}" for name in names), spec.name]
        if traits is None:
            return self._read(sql, parameters, build)
        return self._read(f"{sql} AND traits = ?", [*parameters, to_json(dict(traits))], build)

    def overrides(self, spec: OpSpec) -> list[Override]:
        def build(kind: Any, gpu: str | None, traits: str, sizes: str | None, backend: str, config: str) -> Override:
            problem = None if sizes is None else Problem(spec.name, tuple(_mapping(sizes).items()), ())
            if problem and problem.shape.keys() == spec.sizes.keys():
                problem = spec.problem(problem.shape | _mapping(traits))
            return Override(kind, spec.name, gpu, problem, *Candidate.of(backend, _mapping(config)))

        sql = """SELECT kind, gpu, traits, sizes, backend, config
            FROM overrides o LEFT JOIN problems p ON p.id = problem_id WHERE o.op = ? ORDER BY 1, 2, 3, 4, 5, 6"""
        return self._read(sql, (spec.name,), build)

    def candidates(self, op: str) -> list[Candidate]:
        return self._read("SELECT id FROM candidates WHERE op = ?", (op,), lambda row: self._candidate(row)[0])

    def has_source(self, op: str, source: str) -> bool:
        return bool(self._read("SELECT 1 FROM candidates WHERE op = ? AND source = ? LIMIT 1", (op, source), int))

    def history(self, problem: Problem, target: Target) -> tuple[list[Measurement], list[tuple[Run, bool]]]:
        """Every measurement of a problem on a target, and the runs that finished it, with whether exhaustively."""
        same_target = " AND ".join(f"{field.name} IS ?" for field in fields(Target))
        sql = f"SELECT p.id, t.id FROM problems p, targets t WHERE {_IS_PROBLEM} AND {same_target}"
        key = (*key_of(problem), *astuple(target))
        for problem_id, target_id in self._read(sql, key, lambda *ids: ids):
            sql = "SELECT run_id, exhaustive FROM tunings WHERE problem_id = ? AND target_id = ?"
            finished = self._read(sql, (problem_id, target_id), lambda run, full: (self._run(run), bool(full)))
            return self._measurements(target_id, problem_id), finished
        return [], []

    def failed(
        self, op: str, failures: Sequence[str], problem: ProblemKey | None = None
    ) -> list[tuple[ProblemKey, Candidate]]:
        """Which candidates ever had one of these failures, and where: on any problem of the op, or on this one."""
        sql = f"""SELECT DISTINCT candidate_id, op, traits, sizes
            FROM problems p CROSS JOIN measurements ON problem_id = p.id
            WHERE {_IS_PROBLEM if problem else "op = ?"} AND failure IN ({", ".join("?" * len(failures))})"""
        return self._read(sql, [*(problem or [op]), *failures], lambda row, *key: (key, self._candidate(row)[0]))

    def on_every_target(self, problem: ProblemKey) -> list[tuple[Target, Measurement]]:
        """A problem's measurements."""
        sql = f"""SELECT candidate_id, run_id, {_RESULT}, target_id
            FROM problems p CROSS JOIN measurements ON problem_id = p.id WHERE {_IS_PROBLEM}"""

        def build(rows: list[Any]) -> list[tuple[Target, Measurement]]:
            return [(self._target(row[-1]), m) for row, m in zip(rows, self._decoded(rows), strict=True)]

        return self._read_all(sql, problem, build)

    def problems(self, spec: OpSpec, *, unfinished: bool = False) -> Iterator[list[Batch]]:
        """All of each problem's rows, in an order that does not depend on how they were written.

        With `unfinished`, only the problems that were measured on some target and have no final there.
        """
        lacks_a_final = """AND EXISTS (SELECT 1 FROM targets t WHERE
            EXISTS (SELECT 1 FROM measurements WHERE problem_id = p.id AND target_id = t.id)
            AND NOT EXISTS (SELECT 1 FROM tunings WHERE problem_id = p.id AND target_id = t.id))"""
        sql = f"""SELECT id, traits, sizes FROM problems p WHERE op = ? AND (traits, sizes) > (?, ?)
            {lacks_a_final * unfinished} ORDER BY traits, sizes LIMIT {_PAGE}"""

        def build(row: int, traits: str, sizes: str) -> tuple[str, str, list[Batch]]:
            return traits, sizes, self._batches(spec, row, traits, sizes)

        page = [("", "", list[Batch]())]
        while page := self._read(sql, (spec.name, *page[-1][:2]), build):
            yield from filter(None, (batches for _, _, batches in page))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Writers wait meanwhile, so all that is read inside is of one moment."""
        with explained(self.path):
            self._connection.execute("BEGIN")
        try:
            yield
        finally:
            if self._finalizer.alive:  # a stream of rows that was given up may outlive its reader
                self._connection.rollback()

    def damage(self) -> list[str]:
        """What SQLite's own check finds; this reads the whole file."""
        return [line for line in self._read("PRAGMA quick_check(3)", (), str) if line != "ok"]

    def _measurements(self, target: int, problem: int, screens: bool = True) -> list[Measurement]:
        rows = "FROM measurements WHERE problem_id = :problem AND target_id = :target"
        sql = f"SELECT candidate_id, run_id, {_RESULT} {rows}"
        if not screens:
            sql += f" AND (stage = 'final' OR candidate_id IN (SELECT candidate_id {rows} AND failure NOT NULL))"
        return self._read_all(sql, {"problem": problem, "target": target}, self._decoded)

    def _decoded(self, rows: Sequence[Any]) -> list[Measurement]:
        """Each row is a candidate, a run, and then the result."""
        codec.require_results(rows, 2)
        candidate, run, make = self._candidate, self._run, Measurement._make
        return [make((*candidate(row[0]), run(row[1]), *row[2:11])) for row in rows]

    def _batches(self, spec: OpSpec, row: int, traits: str, sizes: str) -> list[Batch]:
        problem, batches = codec.problem_of(spec, _traits(traits), _mapping(sizes)), []
        sql = "SELECT target_id, run_id, default_id, exhaustive FROM tunings WHERE problem_id = ?"
        finished = {found[:2]: found[2:] for found in self._connection.execute(sql, (row,))}
        sql = f"SELECT candidate_id, run_id, {_RESULT}, target_id FROM measurements WHERE problem_id = ? ORDER BY 12, 2"
        for key, group in groupby(self._connection.execute(sql, (row,)), key=itemgetter(11, 1)):
            rows = sorted(self._decoded([*group]), key=itemgetter(3, 0, 1))
            default, exhaustive = finished.get(key, (None, False))
            ending = key in finished, default and self._candidate(default)[0], bool(exhaustive)
            batches.append(Batch(problem, self._target(key[0]), self._run(key[1]), rows, *ending))
        return sorted(batches, key=lambda batch: (repr(batch.target), batch.run.uid)) if batches[1:] else batches

    def _row(self, table: str, columns: str, row: int) -> Any:
        if found := self._connection.execute(f"SELECT {columns} FROM {table} WHERE id = ?", (row,)).fetchone():
            return found
        raise ValueError(f"{table} has no row {row}")

    def _read_target(self, row: int) -> Target:
        return codec.target_of(*self._row("targets", _TARGET, row))

    def _read_run(self, row: int) -> Run:
        return codec.run_of(*self._row("runs", _RUN, row))

    def _read_candidate(self, row: int) -> tuple[Candidate, str]:
        backend, config, source = self._row("candidates", "backend, config, source", row)
        return codec.candidate_of(backend, _mapping(config)), codec.text(source)

    def _read(self, sql: str, parameters: Sequence[Any] | dict[str, Any], build: Callable[..., T]) -> list[T]:
        return self._read_all(sql, parameters, lambda rows: [build(*row) for row in rows])

    def _read_all(
        self, sql: str, parameters: Sequence[Any] | dict[str, Any], build: Callable[[list[Any]], list[T]]
    ) -> list[T]:
        with self._lock, self._guarded():
            if not self._failed:
                return build(self._connection.execute(sql, parameters).fetchall())
        return []

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with explained(self.path):
                try:
                    yield
                except codec.MALFORMED as error:
                    raise DatabaseError(f"{self.path} is damaged: a row cannot be read ({error})") from error
        except DatabaseError as error:
            if self._on_error is None:
                raise
            self._failed = True
            self._on_error(error)


def _mapping(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError(f"{text[:40]!r} is not a JSON object")
    return value


_traits = lru_cache(maxsize=256)(_mapping)
