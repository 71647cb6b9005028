"""Writing a file so that it appears whole or not at all."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import DatabaseError, UsageError


def require_writable(path: Path, what: str) -> None:
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        raise UsageError(f"cannot write {what} to {path}: name a file in a folder that exists and can be written")


@contextmanager
def drafting(path: Path, publish: Callable[[Path, Path], object] = Path.replace) -> Iterator[Path]:
    """Gives a file beside `path` to write, which takes its place if all goes well."""
    draft = path.with_name(f".tunedb-{uuid.uuid4().hex}")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        publish(draft, path)
    except DatabaseError as error:
        raise DatabaseError(str(error).replace(str(draft), str(path))) from error
    finally:
        draft.unlink(missing_ok=True)
