"""The database files that are read together: opening them, doing without a bad one, and noticing a change."""

import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from ..core import settings
from ..core.errors import DatabaseError, LockedError
from ..store.reader import Reader
from .rejections import Rejections

log = logging.getLogger("tunedb")

SERVING_LOCK_WAIT_S = 2.0


class Stamp(NamedTuple):
    """It changes with a file's content and permissions."""

    inode: int
    size: int
    changed_ns: int


class Layer(NamedTuple):
    """A file as it was when it was opened, and why it is left out, if it is."""

    path: Path
    stamp: Stamp | None
    error: DatabaseError | None


class Layers:
    """Strongest first.

    With no path, a file that cannot be read is left out. A `quiet` catalog neither waits for it nor warns of it.
    """

    def __init__(self, path: settings.Paths | None = None, *, quiet: bool = False) -> None:
        self.readers: list[Reader] = []
        self.rejections = Rejections(self.readers)
        self._names: list[str] | None = None
        self._skipped: dict[Path, DatabaseError] = {}
        self._stamps: dict[Path, Stamp | None] = {}
        self._as_opened: dict[Path, Stamp | None] = {}
        self._quiet = quiet
        if path is not None:
            self.readers += [Reader(file, layer=layer) for layer, file in enumerate(settings.as_paths(path))]
            return
        expected = filter(None, [*settings.named_databases(), settings.user_database()])
        self._stamps = {file: stamp_of(file) for file in expected}
        wait_s = 0 if quiet else SERVING_LOCK_WAIT_S
        # Nobody asked for one of these files in particular, so a bad one must not stop the others.
        for layer, file in enumerate(settings.layers()):
            self._as_opened[file] = self._stamps.setdefault(file, stamp_of(file))
            try:
                self.readers.append(Reader(file, layer=layer, wait_s=wait_s, on_error=partial(self._skip, file)))
            except DatabaseError as error:
                self._skip(file, error)

    @property
    def is_blind(self) -> bool:
        """Whether a file is there and cannot be read, so that its rejections are not known."""
        return any(self._stamps[file] for file in self._skipped)

    @property
    def is_locked(self) -> bool:
        return any(isinstance(error, LockedError) for error in self._skipped.values())

    def layers(self) -> list[Layer]:
        """Those that were found with no path given."""
        return [Layer(file, stamp, self._skipped.get(file)) for file, stamp in self._as_opened.items()]

    def catch_up(self, wait_s: float = 0) -> bool:
        """Take in the rejections that other processes have stored since. False if that takes a new catalog.

        It does once a file has come, or has become readable. A lock that outlasts a wait is an error.
        """
        readers = {reader.path: reader for reader in self.readers}
        for file, before in self._stamps.items():
            stamp = stamp_of(file)
            if file in self._skipped:
                # A file with a damaged row opens as well as ever, so it must have changed.
                is_hopeful = file not in readers or stamp != before or isinstance(self._skipped[file], LockedError)
                if (before and not stamp) or (stamp and is_hopeful and _opens(file, wait_s)):
                    return False
                self._stamps[file] = stamp
            elif stamp and stamp != before:
                if file not in readers or before is None or stamp.inode != before.inode:
                    return False
                self._stamps[file], self._names = stamp, None
                self.rejections.forget(readers[file])
        return True

    def op_names(self) -> list[str]:
        if self._names is None:
            self._names = sorted({name for reader in self.readers for name in reader.op_names()})
        return self._names

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _skip(self, file: Path, error: DatabaseError) -> None:
        """It reads as empty from now on."""
        self._skipped[file] = error
        if not self._quiet:
            log.warning("skipping a database until it can be read: %s", error)


def stamp_of(file: Path) -> Stamp | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_ctime_ns)


def _opens(file: Path, wait_s: float) -> bool:
    try:
        Reader(file, wait_s=wait_s).close()
    except DatabaseError as error:
        if wait_s and isinstance(error, LockedError):
            raise
        return False
    return True
