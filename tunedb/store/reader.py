"""Reading one database. Only the rows asked for are read, through indexes.

This uses `sqlite3` directly: importing sqlite-utils imports numpy and pandas, which is too slow for a lookup.
"""

import json
import sqlite3
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
    Final,
    Measurement,
    OpSpec,
    Origin,
    Override,
    Problem,
    Revert,
    Run,
    Target,
    Traits,
    Tuning,
    to_json,
)
from ..core.stamps import reverted_by
from ..core.winner import standing
from . import codec, schema
from .connection import LOCK_WAIT_S, connect, decoding, explained, migrate, version_of
from .decoder import FINAL, MEASUREMENT, WITH_SCREENS, WITHOUT_SCREENS, Decoder

T = TypeVar("T")

_IS_PROBLEM = "op = ? AND traits = ? AND sizes = ?"
_PAGE = 32  # problems that are read at once
_place = itemgetter(1, 2)  # the problem and target of a row that `tunings` reads

ProblemKey = tuple[str, ...]  # its op, traits and sizes as they are stored, which is the same in every file


class Activity(NamedTuple):
    """What one run stored of one op on one GPU."""

    run: Run
    op: str
    gpu: str
    problems: int
    measurements: int
    failures: int


class History(NamedTuple):
    """All that counts of one problem on one target."""

    rows: Sequence[Measurement] = ()
    finals: Sequence[Final] = ()


def key_of(problem: Problem) -> ProblemKey:
    return tuple(problem.stored.values())


class Reader:
    """One open file. Threads may share it.

    With `on_error`, a file that fails after it was opened is reported once and then reads as empty.
    `tunings` and `history` leave out the runs that are reverted, in this file or by what `other_reverts` gives.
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
        self.other_reverts: Callable[[], Iterable[Revert]] = tuple
        with explained(path):
            if not path.exists():
                raise DatabaseError(f"{path} does not exist; `tunedb tune --db` creates a database")
            self._connection = connect(path, create=False, wait_s=wait_s)
            try:
                self.version = version_of(self._connection, path)
                if script := schema.read_in_place(self.version):
                    self._connection.executescript(script)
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

    def reverts(self) -> list[Revert]:
        """This file's last word on each run, undoings included."""
        sql = "SELECT uid, stamp, lifted FROM reverts ORDER BY uid"
        return self._read(sql, (), codec.revert_of) if self._has_table("reverts") else []

    def reverted(self) -> frozenset[str]:
        """It is read afresh, since a run and its revert may both have come since the file was opened."""
        return reverted_by([*self.reverts(), *self.other_reverts()])

    def receipts(self) -> set[str]:
        return {*self._read("SELECT name FROM receipts", (), str)} if self._has_table("receipts") else set()

    def run_uids(self) -> set[str]:
        return {*self._read("SELECT uid FROM runs", (), str)}

    def activity(self) -> list[Activity]:
        """This reads every measurement."""
        sql = """SELECT run_id, op, gpu, count(DISTINCT problem_id), count(*), count(failure)
            FROM problems p CROSS JOIN measurements ON problem_id = p.id JOIN targets t ON t.id = target_id
            GROUP BY run_id, op, gpu"""
        return self._read(sql, (), lambda run, *rest: Activity(self._decoder.run(run), *rest))

    def tunings(
        self, spec: OpSpec, traits: Traits | None = None, is_gone: Callable[[Tuning, Measurement], bool] | None = None
    ) -> list[Tuning]:
        """The op's finished tunings: all of them, or those with these traits.

        Those that failed to displace an earlier one are left out. So of a problem on a target, the latest stands.
        """
        names, reverted = list(spec.sizes), self.reverted()
        contests: dict[object, dict[Tuning, Final]] = defaultdict(dict)  # where a problem on a target has several

        @cache
        def origin(traits: str, target: int, run: int) -> Origin:
            found = spec.problem(dict.fromkeys(names, 1) | codec.mapping(traits)).traits
            load = partial(self._measurements, reverted, target)
            return Origin(
                spec, found, self._decoder.target(target), self._decoder.run(run), load, self.path, self._layer
            )

        def tuning(row: Any) -> Tuning:
            traits, problem, target, run, default, exhaustive, is_bottom = row[:7]
            if min(map(index, sizes := row[9:]), default=1) < 1:
                raise ValueError(f"the sizes {sizes} are not positive")
            candidate = None if default is None else self._decoder.candidate(default)[0]
            return Tuning(origin(traits, target, run), sizes, candidate, bool(exhaustive), problem, bool(is_bottom))

        def build(rows: list[Any]) -> list[Tuning]:
            if reverted:
                rows = [row for row in rows if self._decoder.run(row[3]).original not in reverted]
            found = [*map(tuning, rows)]
            if len({*map(_place, rows)}) < len(rows):
                counts = Counter(map(_place, rows))
                for row, rival in zip(rows, found, strict=True):
                    if counts[_place(row)] > 1:
                        contests[_place(row)][rival] = self._decoder.final(*row[3:9])
            return found

        stored = self.spec(spec.name)
        if stored is None or stored.sizes.keys() != spec.sizes.keys():
            return []  # another op of the same name
        # SQLite takes the sizes apart several times faster than `json` would.
        sql = f"""SELECT traits, problem_id, target_id, {FINAL}
            {", json_extract(sizes, ?)" * len(names)}
            FROM problems p CROSS JOIN tunings ON problem_id = p.id WHERE op = ?"""
        parameters = [*(f"$.{json.dumps(name)}" for name in names), spec.name]
        if traits is not None:
            sql, parameters = f"{sql} AND traits = ?", [*parameters, to_json(dict(traits))]
        tunings = self._read_all(sql, parameters, build)
        outranked = {loser for contest in contests.values() for loser in _outranked(contest, is_gone)}
        return [found for found in tunings if found not in outranked] if outranked else tunings

    def overrides(self, spec: OpSpec) -> list[Override]:
        """This file's last word on each, removals included."""

        def build(kind: Any, gpu: str | None, traits: str, sizes: str | None, *rest: Any) -> Override:
            backend, config, up_to, stamp, lifted = rest
            problem = None if sizes is None else Problem(spec.name, tuple(codec.mapping(sizes).items()), ())
            if problem and problem.shape.keys() == spec.sizes.keys():
                problem = spec.problem(problem.shape | codec.mapping(traits))
            candidate, ends = Candidate.of(backend, codec.mapping(config)), codec.ends_of(problem, codec.mapping(up_to))
            return Override(kind, spec.name, gpu, problem, *candidate, ends, codec.text(stamp), bool(lifted))

        sql = """SELECT kind, gpu, traits, sizes, backend, config, up_to, stamp, lifted
            FROM overrides o LEFT JOIN problems p ON p.id = problem_id WHERE o.op = ? ORDER BY 1, 2, 3, 4, 5, 6, 7"""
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
            sql = f"SELECT {FINAL} FROM tunings WHERE problem_id = ? AND target_id = ?"
            finals, reverted = self._read(sql, (problem_id, target_id), self._decoder.final), self.reverted()
            counting = [final for final in finals if final.run.original not in reverted]
            return History(self._measurements(reverted, target_id, problem_id), counting)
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
        Reverted runs are then left out.
        """
        lacks_a_final = """AND EXISTS (SELECT 1 FROM targets t WHERE
            EXISTS (SELECT 1 FROM measurements WHERE problem_id = p.id AND target_id = t.id)
            AND NOT EXISTS (SELECT 1 FROM tunings WHERE problem_id = p.id AND target_id = t.id))"""
        sql = f"""SELECT id, traits, sizes FROM problems p WHERE op = ? AND (traits, sizes) > (?, ?)
            {lacks_a_final * unfinished} ORDER BY traits, sizes LIMIT {_PAGE}"""

        def build(row: int, traits: str, sizes: str) -> tuple[str, str, list[Batch]]:
            return traits, sizes, [b for b in self._batches(spec, row, traits, sizes) if b.run.original not in reverted]

        reverted = self.reverted() if unfinished else ()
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

    def _has_table(self, name: str) -> bool:
        """An older file has gained it only if another process has migrated it."""
        if self.version == len(schema.MIGRATIONS):
            return True
        return bool(self._read("SELECT 1 FROM main.sqlite_master WHERE name = ?", (name,), int))

    def _measurements(
        self, reverted: Collection[str], target: int, problem: int, screens: bool = True
    ) -> list[Measurement]:
        sql = WITH_SCREENS if screens else WITHOUT_SCREENS
        rows = self._read_all(sql, {"problem": problem, "target": target}, self._decoder.measurements)
        return [m for m in rows if m.run.original not in reverted] if reverted else rows

    def _batches(self, spec: OpSpec, row: int, traits: str, sizes: str) -> list[Batch]:
        problem, batches = codec.problem_of(spec, _traits(traits), codec.mapping(sizes)), []
        sql = f"SELECT target_id, {FINAL} FROM tunings WHERE problem_id = ?"
        finals = {found[:2]: self._decoder.final(*found[1:]) for found in self._connection.execute(sql, (row,))}
        sql = f"SELECT {MEASUREMENT}, target_id FROM measurements WHERE problem_id = ? ORDER BY target_id, run_id"
        for key, group in groupby(self._connection.execute(sql, (row,)), key=itemgetter(-1, 1)):
            rows = sorted(self._decoder.measurements([*group]), key=itemgetter(3, 0, 1))
            ending: tuple[Any, ...] = (True, *finals[key][1:]) if key in finals else (False,)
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


def _outranked(contest: dict[Tuning, Final], is_gone: Callable[[Tuning, Measurement], bool] | None) -> list[Tuning]:
    """Of one problem on one target, those that are later than the one that stands."""
    first = next(iter(contest))
    load = partial(first.origin.load, first.row, True)
    decisive = standing(contest.values(), load, partial(is_gone, first) if is_gone else None)
    return [tuning for tuning in contest if decisive and tuning.run.age > decisive.run.age]


_traits = lru_cache(maxsize=256)(codec.mapping)
