"""Every setting, and where databases are found."""

import os
from collections.abc import Iterable
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_data_path

from .errors import DatabaseError

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

_named: list[Path] | None = None


def as_paths(paths: Paths) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser().absolute() for path in listed]


def name_databases(paths: Paths | None) -> None:
    global _named
    _named = None if paths is None else as_paths(paths)


def named_databases() -> list[Path]:
    if _named is not None:
        return _named
    return as_paths(filter(None, os.environ.get("TUNEDB_DB", "").split(os.pathsep)))


def user_database() -> Path:
    return user_data_path("tunedb") / "tunedb.db"


def shipped_databases() -> list[Path]:
    """Every `*.db` in a package that a `tunedb.databases` entry point names. The package is not run."""
    specs = [find_spec(point.module) for point in sorted(entry_points(group="tunedb.databases"), key=lambda p: p.name)]
    folders = [Path(folder) for spec in specs if spec for folder in spec.submodule_search_locations or ()]
    return [path for folder in folders for path in sorted(folder.glob("*.db"))]


def layers() -> list[Path]:
    """The databases to read, strongest first."""
    user = [user_database()] if os.path.isfile(user_database()) else []  # noqa: PTH113 (Path.is_file can raise)
    return list(dict.fromkeys([*named_databases(), *user, *shipped_databases()]))


def writable_database() -> Path:
    """The first layer that can be written and is not shipped."""
    shipped = {path.resolve() for path in shipped_databases()}
    for path in [*named_databases(), user_database()]:
        folder = next(parent for parent in path.parents if os.access(parent, os.F_OK))
        can_write = os.access(folder, os.W_OK) and (os.access(path, os.W_OK) or not os.access(path, os.F_OK))
        if can_write and path.resolve() not in shipped:
            return path
    raise DatabaseError(f"no database can be written, not even {user_database()}: name one with --db or TUNEDB_DB")


def revision() -> str | None:
    """The source revision to record, for trees that are not git checkouts."""
    return os.environ.get("TUNEDB_REVISION")
