"""Where a recorded program's own modules lie.

A path tells who recorded, and on what. So a replay folder holds only a random name for it, and the path itself is in a
file of that name in the user's data folder.
"""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from ..core import settings


def name_of(path: str) -> str:
    name = uuid.uuid4().hex
    if folder := _folder():
        with suppress(OSError):  # the recording is of use without it
            folder.mkdir(0o700, parents=True, exist_ok=True)
            for file in folder.iterdir():
                if file.read_bytes() == os.fsencode(path):
                    return file.name
            (folder / name).write_bytes(os.fsencode(path))
    return name


def path_of(name: str) -> str:
    """For another user, or on another machine, the current folder stands in."""
    if folder := _folder():
        with suppress(OSError):
            return os.fsdecode((folder / name).read_bytes())
    return str(Path.cwd())


def _folder() -> Path | None:
    database = settings.user_database()
    return database and database.parent.with_name("tunedb-places")
