"""Taking turns with other processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """One at a time, by a lock file that is beside `path` meanwhile. Whoever holds it may take it again."""
    name = Path(os.path.realpath(path) + "-lock")
    lock = FileLock(name, is_singleton=True)
    with lock:
        try:
            yield
        finally:
            if lock.lock_counter == 1:  # a waiter that then locks the removed file notices, and makes another
                name.unlink(missing_ok=True)
