"""Copying many rows into a database, and deleting many from it.

Where two copies of one thing differ, the rule that picks between them gives the same in any order and any number of
times. That is what makes merging idempotent and independent of order.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any

from ..core.errors import DatabaseError
from ..core.records import Batch, Item, OpSpec, Override, Problem, Revert, Run, Value
from . import codec
from .connection import explained
from .writer import COLUMNS, Writer

SPILL_PAGES = 40_000  # a transaction of over 160 MB goes to the file early, and readers then wait for it

_RESULT = COLUMNS[5:]


def _standing(table: str) -> str:
    return f"({table}.failure NOT NULL, {', '.join(f'quote({table}.{column})' for column in _RESULT)})"


@cache
def _insert(given: tuple[str, ...]) -> str:
    """A failure outranks a pass: it replaces one when a candidate crashes after its screen."""
    columns = (*COLUMNS[:4], *given)
    return f"""INSERT INTO measurements AS m ({", ".join(columns)}) VALUES ({", ".join("?" * len(columns))})
        ON CONFLICT (problem_id, target_id, run_id, stage, candidate_id)
        DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in _RESULT)}
        WHERE ({", ".join(f"m.{column}" for column in _RESULT)}) IS NOT ({", ".join(f"excluded.{c}" for c in _RESULT)})
            AND {_standing("excluded")} > {_standing("m")}"""


_TUNING = """INSERT INTO tunings (problem_id, target_id, run_id, default_id, exhaustive, is_bottom, tried, excused)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (problem_id, target_id, run_id) DO UPDATE SET
    exhaustive = max(exhaustive, excluded.exhaustive), is_bottom = min(is_bottom, excluded.is_bottom),
    tried = max(tried, excluded.tried), excused = coalesce(max(excused, excluded.excused), excused, excluded.excused),
    default_id = (SELECT id FROM candidates WHERE id IN (default_id, excluded.default_id) ORDER BY backend, config)"""
_ORPHANS = """
    DELETE FROM problems WHERE NOT EXISTS (SELECT 1 FROM measurements WHERE problem_id = problems.id)
        AND id NOT IN (SELECT problem_id FROM overrides WHERE problem_id NOT NULL);
    DELETE FROM candidates WHERE id NOT IN (SELECT candidate_id FROM measurements);
    DELETE FROM runs WHERE id NOT IN (SELECT run_id FROM measurements);
    DELETE FROM targets WHERE id NOT IN (SELECT target_id FROM measurements);
    DELETE FROM ops WHERE instr(name, '.') AND name NOT IN (SELECT op FROM problems UNION SELECT op FROM overrides)"""


class BulkWriter(Writer):
    """Its own methods go inside one `transaction`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._target_ids = cache(lambda target: self._id("targets", asdict(target)))
        self._run_ids, self._candidate_ids = cache(self._joined_run_id), cache(self._candidate_id)

    def absorb(self, items: Iterable[Item], receipts: Iterable[str] = ()) -> int:
        """Add all of these or none, in a transaction by itself. Gives how many measurements were new or changed."""
        changed = 0
        with explained(self.path):
            self._db.execute(f"PRAGMA cache_spill = {SPILL_PAGES}")
        with self.transaction():
            for item in items:
                if isinstance(item, Batch):
                    changed += self._put(item)
                elif isinstance(item, Override | Revert):
                    self._put_decision(item)
                elif (stored := self._stored_spec(item)) != item or [*stored.sizes] != [*item.sizes]:
                    self._put_spec(self._joined_spec(stored or item, item))
            self._db.conn.executemany("INSERT OR IGNORE INTO receipts VALUES (?)", zip(receipts))
        return changed

    def rewrite(self, problem: Problem, batches: Iterable[Batch]) -> None:
        """Make these the problem's only rows."""
        row = self._id("problems", problem.stored)
        for table in ("measurements", "tunings"):
            self._db.conn.execute(f"DELETE FROM {table} WHERE problem_id = ?", (row,))
        for batch in batches:
            self._put(batch)

    def drop_orphans(self) -> None:
        for statement in _ORPHANS.split(";"):
            self._db.conn.execute(statement)

    def vacuum(self) -> None:
        with explained(self.path):
            self._db.execute("PRAGMA cache_spill = ON")
            self._db.vacuum()

    def _put(self, batch: Batch) -> int:
        op, run = batch.problem.op, self._run_ids(batch.run)
        key = self._id("problems", batch.problem.stored), self._target_ids(batch.target), run
        candidate_id = self._candidate_ids
        candidates, sources, _, *result = zip(*batch.rows, strict=True)
        # Binding None is slow, so a column that holds nothing else is left out.
        given = {
            name: values for name, values in zip(COLUMNS[4:], result, strict=True) if values.count(None) < len(values)
        }
        ids = [*map(candidate_id, repeat(op), candidates, sources)]
        rows = zip(*map(repeat, key), ids, *given.values(), strict=False)
        changed = self._db.conn.executemany(_insert((*given,)), rows).rowcount
        self._changed.add(key[:2])
        if batch.finished:
            default = ids[candidates.index(batch.default)] if batch.default in candidates else None
            ending = batch.exhaustive, batch.is_bottom, batch.tried, codec.candidates_text(batch.excused)
            self._db.conn.execute(_TUNING, (*key, default, *ending))
        return int(changed)

    def _joined_run_id(self, run: Run) -> int:
        """A copy taken while the run lasted has seen less of it. A file imported twice keeps its first date."""
        row = asdict(run)
        for stored in self._db.query("SELECT * FROM runs WHERE uid = ?", [run.uid]):
            known = {name: [v for v in (stored[name], value) if v is not None] for name, value in row.items()}
            row = {name: max(both, default=None) for name, both in known.items()}
            before = replace(run, started_at=stored["started_at"], follows=stored["follows"])
            first = min(before, run, key=lambda copy: (copy.stamp, copy.started_at))
            row |= {"started_at": first.started_at, "follows": first.follows}
            if first.stamp != before.stamp or row["method"] != stored["method"]:
                self._changed_runs.add(run.uid)
            self._db.table("runs").update(stored["id"], row)
        return self._id("runs", row)

    def _joined_spec(self, a: OpSpec, b: OpSpec) -> OpSpec:
        def refuse(x: Any, y: Any) -> Any:
            raise DatabaseError(f"{self.path} holds an op {a.name} with the trait default {x!r}, not {y!r}. Rename one")

        def values(x: list[Value], y: list[Value]) -> list[Value]:
            return sorted({json.dumps(v): v for v in x + y}.values(), key=json.dumps) if x and y else []

        def later(x: Any, y: Any) -> Any:
            return max(x, y, key=lambda value: json.dumps(value, sort_keys=True))

        ours, theirs = codec.spec_fields(a), codec.spec_fields(b)
        rules = {"traits": values, "trait_defaults": refuse, "backends": later, "defaults": later, "alike": later}
        fields = ours | {name: _union(ours[name], theirs[name], rule) for name, rule in rules.items()}
        return replace(
            codec.spec_of(**fields), sizes=max(a.sizes, b.sizes, key=json.dumps), lineage=max(a.lineage, b.lineage)
        )


def _union(a: Mapping[str, Any], b: Mapping[str, Any], settle: Callable[[Any, Any], Any]) -> dict[str, Any]:
    return {**a, **b} | {name: settle(a[name], b[name]) for name in a if name in b and a[name] != b[name]}
