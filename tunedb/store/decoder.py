"""From a database's rows to records. Each target, run and candidate is read once."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from typing import Any

from ..core.records import Candidate, Final, Measurement, Run, Target
from . import codec

MEASUREMENT = ", ".join(["candidate_id", "run_id", *Measurement._fields[3:]])
FINAL = "run_id, default_id, exhaustive, is_bottom, tried, excused"
_WIDTH = len(Measurement._fields) - 1
_OF_A_PROBLEM = "FROM measurements WHERE problem_id = :problem AND target_id = :target"
WITH_SCREENS = f"SELECT {MEASUREMENT} {_OF_A_PROBLEM}"
WITHOUT_SCREENS = f"""{WITH_SCREENS}
    AND (stage = 'final' OR candidate_id IN (SELECT candidate_id {_OF_A_PROBLEM} AND failure NOT NULL))"""


class Decoder:
    """`target`, `run` and `candidate` take an id. A candidate comes with its source's fingerprint."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.target, self.run, self.candidate = cache(self._target), cache(self._run), cache(self._candidate)

    def measurements(self, rows: Sequence[Any]) -> list[Measurement]:
        """Each row begins with the columns of `MEASUREMENT`."""
        codec.require_results(rows, 2)
        candidate, run, make = self.candidate, self.run, Measurement._make
        return [make((*candidate(row[0]), run(row[1]), *row[2:_WIDTH])) for row in rows]

    def final(
        self, run: int, default: int | None, exhaustive: int, is_bottom: int, tried: int, excused: str | None
    ) -> Final:
        """From the columns of `FINAL`."""
        return Final(
            self.run(run),
            None if default is None else self.candidate(default)[0],
            bool(exhaustive),
            bool(is_bottom),
            codec.count_of(tried),
            codec.candidates_of(json.loads(excused)) if excused else (),
        )

    def _target(self, row: int) -> Target:
        return codec.target_of(*self._row("targets", [field.name for field in fields(Target)], row))

    def _run(self, row: int) -> Run:
        return codec.run_of(*self._row("runs", [field.name for field in fields(Run)], row))

    def _candidate(self, row: int) -> tuple[Candidate, str]:
        backend, config, source = self._row("candidates", ["backend", "config", "source"], row)
        return codec.candidate_of(backend, codec.mapping(config)), codec.text(source)

    def _row(self, table: str, columns: Sequence[str], row: int) -> Any:
        sql = f"SELECT {', '.join(columns)} FROM {table} WHERE id = ?"
        if found := self._connection.execute(sql, (row,)).fetchone():
            return found
        raise ValueError(f"{table} has no row {row}")
