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
from typing import Any, NamedTuple, TypeVar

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
from .connection import LOCK_WAIT_S, connect, decoding, explained, migrate, version_of
from .decoder import MEASUREMENT, WITH_SCREENS, WITHOUT_SCREENS, Decoder

T = TypeVar("T")

_IS_PROBLEM = "op = ? AND traits = ? AND sizes = ?"
_PAGE = 32  # problems that are read at once

ProblemKey = tuple[str, ...]  # its op, traits and sizes as they are stored, which is the same in every file


class Final(NamedTuple):
    run: Run
    exhaustive: bool
    is_bottom: bool


class History(NamedTuple):
    """All that is stored of one problem on one target."""

    rows: Sequence[Measurement] = ()
    finals: Sequence[Final] = ()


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
        with explained(path):
            if not path.exists():
                raise DatabaseError(f"{path} does not exist; `tunedb tune --db` creates a database")
            self._connection = connect(path, create=False, wait_s=wait_s)
            try:
                self.version = version_of(self._connection, path)
                if self.version in schema.READ_IN_PLACE:
                    self._connection.executescript(schema.READ_IN_PLACE[self.version])
                elif self.version < len(schema.MIGRATIONS):
                    # An older file may be shared or read-only, so a private copy is migrated.
                    stored, self._connection = self._connection, sqlite3.connect("", check_same_thread=False)
                    stored.backup(self._connection)
                    stored.close()
                    migrate(self._connection, path)
                self._connection.execute("PRAGMA query_only = ON")
            except BaseException:
                self._connection.close()
                raise
        self._decoder = Decoder(self._connection)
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
        return self._read(sql, (op,), lambda traits: tuple(sorted(codec.mapping(traits).items())))

    def targets(self) -> list[Target]:
        return self._read("SELECT id FROM targets", (), self._decoder.target)

    def tunings(self, spec: OpSpec, traits: Traits | None = None) -> list[Tuning]:
        """The op's finished tunings: all of them, or those with these traits."""

        names = list(spec.sizes)

        @cache
        def origin(traits: str, target: int, run: int) -> Origin:
            found = spec.problem(dict.fromkeys(names, 1) | codec.mapping(traits)).traits
            load = partial(self._measurements, target)
            return Origin(
                spec, found, self._decoder.target(target), self._decoder.run(run), load, self.path, self._layer
            )

        def build(
            traits: str, problem: int, target: int, run: int, default: int, full: int, is_bottom: int, *sizes: int
        ) -> Tuning:
            if min(map(index, sizes), default=1) < 1:
                raise ValueError(f"the sizes {sizes} are not positive")
            candidate = None if default is None else self._decoder.candidate(default)[0]
            return Tuning(origin(traits, target, run), sizes, candidate, bool(full), problem, bool(is_bottom))

        stored = self.spec(spec.name)
        if stored is None or stored.sizes.keys() != spec.sizes.keys():
            return []  # another op of the same name
        # SQLite takes the sizes apart several times faster than `json` would.
        sql = f"""SELECT traits, problem_id, target_id, run_id, default_id, exhaustive, is_bottom
            {", json_extract(sizes, ?)" * len(names)}
            FROM problems p CROSS JOIN tunings ON problem_id = p.id WHERE op = ?"""
        parameters = [*(f"$.{json.dumps(name)}" for name in names), spec.name]
        if traits is None:
            return self._read(sql, parameters, build)
        return self._read(f"{sql} AND traits = ?", [*parameters, to_json(dict(traits))], build)

    def overrides(self, spec: OpSpec) -> list[Override]:
        def build(kind: Any, gpu: str | None, traits: str, sizes: str | None, backend: str, config: str) -> Override:
            problem = None if sizes is None else Problem(spec.name, tuple(codec.mapping(sizes).items()), ())
            if problem and problem.shape.keys() == spec.sizes.keys():
                problem = spec.problem(problem.shape | codec.mapping(traits))
            return Override(kind, spec.name, gpu, problem, *Candidate.of(backend, codec.mapping(config)))

        sql = """SELECT kind, gpu, traits, sizes, backend, config
            FROM overrides o LEFT JOIN problems p ON p.id = problem_id WHERE o.op = ? ORDER BY 1, 2, 3, 4, 5, 6"""
        return self._read(sql, (spec.name,), build)

    def candidates(self, op: str) -> list[Candidate]:
        return self._read("SELECT id FROM candidates WHERE op = ?", (op,), lambda row: self._decoder.candidate(row)[0])

    def has_source(self, op: str, source: str) -> bool:
        return bool(self._read("SELECT 1 FROM candidates WHERE op = ? AND source = ? LIMIT 1", (op, source), int))

    def history(self, problem: Problem, target: Target) -> History:
        same_target = " AND ".join(f"{field.name} IS ?" for field in fields(Target))
        sql = f"SELECT p.id, t.id FROM problems p, targets t WHERE {_IS_PROBLEM} AND {same_target}"
        key = (*key_of(problem), *astuple(target))
        for problem_id, target_id in self._read(sql, key, lambda *ids: ids):
            sql = "SELECT run_id, exhaustive, is_bottom FROM tunings WHERE problem_id = ? AND target_id = ?"
            finals = self._read(sql, (problem_id, target_id), self._final)
            return History(self._measurements(target_id, problem_id), finals)
        return History()

    def failed(
        self, op: str, failures: Sequence[str], problem: ProblemKey | None = None
    ) -> list[tuple[ProblemKey, Candidate]]:
        """Which candidates ever had one of these failures, and where: on any problem of the op, or on this one."""
        sql = f"""SELECT DISTINCT candidate_id, op, traits, sizes
            FROM problems p CROSS JOIN measurements ON problem_id = p.id
            WHERE {_IS_PROBLEM if problem else "op = ?"} AND failure IN ({", ".join("?" * len(failures))})"""
        return self._read(
            sql, [*(problem or [op]), *failures], lambda row, *key: (key, self._decoder.candidate(row)[0])
        )

    def on_every_target(self, problem: ProblemKey) -> list[tuple[Target, Measurement]]:
        """A problem's measurements."""
        sql = f"""SELECT {MEASUREMENT}, target_id
            FROM problems p CROSS JOIN measurements ON problem_id = p.id WHERE {_IS_PROBLEM}"""

        def build(rows: list[Any]) -> list[tuple[Target, Measurement]]:
            return [
                (self._decoder.target(row[-1]), m)
                for row, m in zip(rows, self._decoder.measurements(rows), strict=True)
            ]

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

    def _final(self, run: int, exhaustive: int, is_bottom: int) -> Final:
        return Final(self._decoder.run(run), bool(exhaustive), bool(is_bottom))

    def _measurements(self, target: int, problem: int, screens: bool = True) -> list[Measurement]:
        sql = WITH_SCREENS if screens else WITHOUT_SCREENS
        return self._read_all(sql, {"problem": problem, "target": target}, self._decoder.measurements)

    def _batches(self, spec: OpSpec, row: int, traits: str, sizes: str) -> list[Batch]:
        problem, batches = codec.problem_of(spec, _traits(traits), codec.mapping(sizes)), []
        sql = "SELECT target_id, run_id, default_id, exhaustive, is_bottom FROM tunings WHERE problem_id = ?"
        finished = {found[:2]: found[2:] for found in self._connection.execute(sql, (row,))}
        sql = f"SELECT {MEASUREMENT}, target_id FROM measurements WHERE problem_id = ? ORDER BY target_id, run_id"
        for key, group in groupby(self._connection.execute(sql, (row,)), key=itemgetter(-1, 1)):
            rows = sorted(self._decoder.measurements([*group]), key=itemgetter(3, 0, 1))
            default, exhaustive, is_bottom = finished.get(key, (None, False, False))
            ending = key in finished, default and self._decoder.candidate(default)[0], bool(exhaustive), bool(is_bottom)
            batches.append(Batch(problem, self._decoder.target(key[0]), self._decoder.run(key[1]), rows, *ending))
        return sorted(batches, key=lambda batch: (repr(batch.target), batch.run.uid)) if batches[1:] else batches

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
            with explained(self.path), decoding(self.path):
                yield
        except DatabaseError as error:
            if self._on_error is None:
                raise
            self._failed = True
            self._on_error(error)


_traits = lru_cache(maxsize=256)(codec.mapping)
