"""Whether a file may give way to a new export: it is an unchanged export itself, or its rows are all still at hand."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path

from ..core.errors import DatabaseError
from ..core.records import Batch, Candidate, Measurement, OpSpec, Override, Revert
from ..formats import vllm
from ..store import schema
from ..store.connection import connect, explained
from ..store.reader import Reader, key_of
from .contents import items_in

_ATTRIBUTE = "user.tunedb.sha256"


def mark_database(path: Path) -> None:
    """SQLite counts a file's commits in its header, so any later change by any program shows. This is one commit."""
    commits = _commits(path) + 1
    with explained(path), closing(connect(path, create=False)) as connection:
        connection.execute(f"CREATE VIEW export AS SELECT {commits} AS commits")


def _commits(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(file.read(28)[24:])


def database_is_expendable(sources: Sequence[Reader], path: Path) -> bool:
    with suppress(DatabaseError, sqlite3.Error):
        with closing(connect(path, create=False)) as connection:
            names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE sql NOT NULL")}
            if "export" in names and connection.execute("SELECT * FROM export").fetchall() == [(_commits(path),)]:
                return True
        return names <= {*schema.names(), "export"} and _rows_are_in(sources, path)
    return False


def _rows_are_in(sources: Sequence[Reader], path: Path) -> bool:
    def identity(m: Measurement) -> tuple[str, Candidate]:
        return m.run.original, m.candidate

    decisions: list[Override | Revert] = [revert for source in sources for revert in source.reverts()]
    for item in items_in(path):
        if isinstance(item, OpSpec):
            decisions += [override for source in sources for override in source.overrides(item)]
        elif isinstance(item, Batch):
            kept = {identity(m) for source in sources for m in _rows_of(source, item)}
            if not kept.issuperset(map(identity, item.rows)):
                return False
        elif not any(other.subject == item.subject and other.stamp >= item.stamp for other in decisions):
            return False
    return True


def _rows_of(source: Reader, batch: Batch) -> list[Measurement]:
    """Those of its problem and target, from reverted runs too."""
    return [m for target, m in source.on_every_target(key_of(batch.problem)) if target == batch.target]


def mark_config_file(path: Path) -> None:
    """An engine would trip over any mark inside the file. Not every file system has such attributes."""
    with suppress(OSError):
        os.setxattr(path, _ATTRIBUTE, hashlib.sha256(path.read_bytes()).digest())


def config_file_is_expendable(stored: Collection[tuple[str, str]], path: Path) -> bool:
    """`stored` has each M, with the JSON of each config that the database holds for it under this file's name."""
    content = path.read_bytes()
    with suppress(OSError):
        if os.getxattr(path, _ATTRIBUTE) == hashlib.sha256(content).digest():
            return True
    with suppress(ValueError, AttributeError, TypeError):
        configs = json.loads(content).items()
        return all(
            (m, Candidate.of("", vllm.typed(config or {})).config_json) in stored
            for m, config in configs
            if m != "triton_version"
        )
    return False
