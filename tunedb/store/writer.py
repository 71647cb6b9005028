"""Writing one database. Each call is one transaction, so a kill or a full disk loses no earlier call."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, Self

import sqlite_utils

from ..core.anonymity import anonymous
from ..core.errors import DatabaseError
from ..core.records import (
    IMPORTED,
    Batch,
    Candidate,
    Measurement,
    OpSpec,
    Override,
    Problem,
    Revert,
    Run,
    Target,
    now,
    to_json,
)
from ..core.stamps import ahead_of
from . import codec
from .connection import connect, decoding, explained, migrate, transaction
from .decoder import Decoder
from .winners import renew_winners

COLUMNS = ("problem_id", "target_id", "run_id", "candidate_id", *Measurement._fields[3:])
_INSERT = f"INSERT OR REPLACE INTO measurements ({', '.join(COLUMNS)}) VALUES ({', '.join('?' * len(COLUMNS))})"
_LATEST_RUN = f"""SELECT coalesce(max(coalesce(follows || ' ', '') || started_at), '') FROM runs
    WHERE method NOT GLOB '{IMPORTED}*' AND uid NOT IN (SELECT uid FROM reverts WHERE NOT lifted)"""


class Writer:
    """Creates or migrates the file, and adds rows to it. Many processes may hold one on the same file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._changed: set[tuple[int, int]] = set()  # the ids of each problem and target in this transaction
        self._changed_runs: set[str] = set()  # the uids of those whose say has changed in it
        with explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            connection = connect(path, create=True)
            try:
                migrate(connection, path)
                # Spilling a large transaction to the file early would lock readers out until it commits.
                connection.execute("PRAGMA cache_spill = OFF")
                self._ahead = ahead_of(now(), connection.execute(_LATEST_RUN).fetchone())  # what a new run follows
            except BaseException:
                connection.close()
                raise
            self._db = sqlite_utils.Database(connection, execute_plugins=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def declare(self, spec: OpSpec) -> None:
        with self.transaction():
            self._stored_spec(spec)
            self._put_spec(spec)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with explained(self.path), transaction(self._db.conn):
            self._changed.clear()
            self._changed_runs.clear()
            yield
            with decoding(self.path):
                renew_winners(self._db.conn, self._changed | self._places_of(self._changed_runs))

    def add(
        self,
        problem: Problem,
        target: Target,
        run: Run,
        measurements: Sequence[Measurement],
        *,
        finished: bool = False,
        default: Candidate | None = None,
        exhaustive: bool = True,
    ) -> None:
        """Store a run's measurements of one problem. `finished` says that they end with its finalists."""
        self.add_all([Batch(problem, target, run, measurements, finished, default, exhaustive)])

    def add_all(self, batches: Iterable[Batch]) -> None:
        with self.transaction():
            run_id, candidate_id = cache(self._run_id), cache(self._candidate_id)
            for batch in anonymous(batches):
                problem, target, run, rows, finished, default, exhaustive, is_bottom, tried, excused = batch
                key = self._id("problems", problem.stored), self._id("targets", asdict(target)), run_id(run)
                ids = {m.candidate: candidate_id(problem.op, m.candidate, m.source) for m in rows}
                self._db.conn.executemany(_INSERT, [(*key, ids[m.candidate], *m[3:]) for m in rows])
                self._changed.add(key[:2])
                if finished:
                    ending = {
                        "default_id": default and ids.get(default),
                        "exhaustive": exhaustive,
                        "is_bottom": is_bottom,
                        "tried": tried,
                        "excused": codec.candidates_text(excused),
                    }
                    self._db.table("tunings").insert(dict(zip(COLUMNS, key, strict=False)) | ending, replace=True)

    def decide(self, decisions: Iterable[Override | Revert]) -> None:
        with self.transaction():
            for decision in decisions:
                self._put_decision(decision)

    def _stored_spec(self, spec: OpSpec) -> OpSpec | None:
        """What the file holds under this op's name. It must have the same sizes."""
        if (row := self._db.execute(codec.SPEC_ROW, [spec.name]).fetchone()) is None:
            return None
        with decoding(self.path):
            stored = codec.spec_of_row(*row)
        if stored.sizes.keys() != spec.sizes.keys():
            raise DatabaseError(
                f"{self.path} holds another op called {spec.name}, with the sizes "
                f"{', '.join(stored.sizes)}. Rename yours, or use another file"
            )
        return stored

    def _put_spec(self, spec: OpSpec) -> None:
        row = {name: value if name == "name" else json.dumps(value) for name, value in codec.spec_fields(spec).items()}
        self._db.table("ops").upsert(row, pk="name", alter=True)

    def _put_decision(self, decision: Override | Revert) -> None:
        """It takes the place of an earlier word on its subject, as in `stamps.in_force`, and yields to a later one."""
        if isinstance(decision, Revert):
            table, subject = "reverts", {"uid": decision.uid}
        else:
            table, subject = "overrides", self._override_row(decision)
        row, execute = subject | {"stamp": decision.stamp, "lifted": decision.lifted}, self._db.conn.execute
        same = f"FROM {table} WHERE {' AND '.join(f'{name} IS :{name}' for name in subject)}"
        if execute(f"SELECT 1 {same} AND (stamp, NOT lifted) >= (:stamp, NOT :lifted)", row).fetchone():
            return
        execute(f"DELETE {same}", subject)
        execute(_statements(table, *row)[1], [*row.values()])
        if isinstance(decision, Revert):
            self._changed_runs.add(decision.uid)

    def _override_row(self, override: Override) -> dict[str, Any]:
        return {
            "kind": override.kind,
            "op": override.op,
            "gpu": override.gpu,
            "problem_id": override.problem and self._id("problems", override.problem.stored),
            "backend": override.backend,
            "config": override.config_json,
            "up_to": to_json(dict(override.up_to)),
        }

    def _places_of(self, uids: set[str]) -> set[tuple[int, int]]:
        """The ids of each problem and target that these runs measured."""
        if not uids:
            return set()
        execute, run = self._db.conn.execute, Decoder(self._db.conn).run
        ids = [str(row) for (row,) in execute("SELECT id FROM runs") if uids & {run(row).uid, run(row).original}]
        return {*execute(f"SELECT DISTINCT problem_id, target_id FROM measurements WHERE run_id IN ({', '.join(ids)})")}

    def _run_id(self, run: Run) -> int:
        """What was seen of the clocks and of throttling grows while the run lasts. Its place among runs stays."""
        row = asdict(run)
        del row["follows"]
        if stored := self._db.execute("SELECT id FROM runs WHERE uid = ?", [run.uid]).fetchone():
            self._db.table("runs").update(stored[0], row)
            return int(stored[0])
        follows = ahead_of(run.started_at, [self._ahead, run.follows or ""])
        return self._id("runs", row | {"follows": follows or None})

    def _candidate_id(self, op: str, candidate: Candidate, source: str) -> int:
        row = {"op": op, "backend": candidate.backend, "config": candidate.config_json, "source": source}
        return self._id("candidates", row)

    def _id(self, table: str, row: dict[str, Any]) -> int:
        """Find or add a row. `Table.lookup` would inspect the schema each time, and add an index."""
        (select, insert), values, execute = _statements(table, *row), [*row.values()], self._db.conn.execute
        return int((execute(select, values).fetchone() or [execute(insert, values).lastrowid])[0])


@cache
def _statements(table: str, *columns: str) -> tuple[str, str]:
    return (
        f"SELECT id FROM {table} WHERE {' AND '.join(f'{column} IS ?' for column in columns)}",
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
    )
