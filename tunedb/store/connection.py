"""Opening a database safely, and saying what is wrong with one.

Files use SQLite's rollback journal, not its write-ahead log: a finished database is then one file that opens from a
read-only folder or over NFS. Readers wait only while a writer commits.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..core.errors import DatabaseError, LockedError
from . import codec, schema
from .winners import renew_winners

LOCK_WAIT_S = 60.0
OLDEST_SQLITE = (3, 31)

_NOT_OURS = "is not a tunedb database; it was left untouched. Name another file"
_EXPLANATIONS = {
    sqlite3.SQLITE_NOTADB: _NOT_OURS,
    sqlite3.SQLITE_CORRUPT: "is damaged; restore it from a copy, or tune into a new file",
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. What was saved is intact; free some space and run again",
    sqlite3.SQLITE_IOERR: "had an I/O error; the disk may be full or over quota. What was saved is intact",
    sqlite3.SQLITE_BUSY: "is locked by another process; try again when it has finished",
    sqlite3.SQLITE_READONLY: "is read-only, or its folder is; name a file that can be written",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; check that it is a file, and its permissions",
}


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into one that names the file."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        kind = LockedError if code == sqlite3.SQLITE_BUSY else DatabaseError
        raise kind(f"{path} {_EXPLANATIONS.get(code, f'cannot be used: {error}')}") from error
    except OSError as error:
        raise DatabaseError(f"{path} cannot be used: {error.strerror}") from error


def connect(path: Path, *, create: bool, wait_s: float = LOCK_WAIT_S) -> sqlite3.Connection:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise DatabaseError(
            f"{path} cannot be opened: this Python has SQLite {sqlite3.sqlite_version}, "
            f"and tunedb needs {'.'.join(map(str, OLDEST_SQLITE))} or later. Use a newer build of Python"
        )
    # Readers ask for "rw" too, which SQLite lowers to read-only where it must. A connection opened as "ro"
    # could not roll back the journal of a writer that was killed in the middle of a commit.
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
    connection = sqlite3.connect(uri, uri=True, timeout=wait_s, isolation_level=None, check_same_thread=False)
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection


def is_foreign(path: Path) -> bool:
    """Of an SQLite file: whether another program made it."""
    with path.open("rb") as file:
        return int.from_bytes(file.read(72)[68:]) != schema.APPLICATION_ID


def version_of(connection: sqlite3.Connection, path: Path) -> int:
    """The file's format version; 0 for an empty file. Refuses any file that is not ours to read."""
    application, version, objects = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # SQLite reads a one-byte file as an empty database.
    if (application != schema.APPLICATION_ID and (application or version or objects)) or path.stat().st_size == 1:
        raise DatabaseError(f"{path} {_NOT_OURS}")
    if version > len(schema.MIGRATIONS):
        raise DatabaseError(
            f"{path} has format version {version}, and this tunedb reads up to {len(schema.MIGRATIONS)}; "
            "it was left untouched. Upgrade tunedb"
        )
    return int(version)


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turn a stored value that is not what it should be into an error that names the file."""
    try:
        yield
    except codec.MALFORMED as error:
        raise DatabaseError(f"{path} is damaged: a row cannot be read ({error})") from error


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Hold the write lock from the start, so that what is read inside stays true."""
    try:
        connection.execute("BEGIN IMMEDIATE")
        yield
        connection.execute("COMMIT")
    finally:
        connection.rollback()


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    """Bring the file to today's format, in one transaction. Its winners are worked out afresh, by today's rule."""
    if version_of(connection, path) == len(schema.MIGRATIONS):
        return
    with transaction(connection):
        # Read again under the lock: another process may have migrated it meanwhile.
        for migration in schema.MIGRATIONS[version_of(connection, path) :]:
            for statement in migration:
                connection.execute(statement)
        with decoding(path):
            renew_winners(
                connection, connection.execute("SELECT DISTINCT problem_id, target_id FROM tunings").fetchall()
            )
        connection.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")
