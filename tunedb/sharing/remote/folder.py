"""A store in a folder, on a local disk or on NFS."""

import errno
import os
import stat
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ...core.errors import UsageError
from ...core.files import drafting
from .place import Span


class Folder:
    """fsspec would write in place, so that a reader could meet half a file."""

    advice = "Check the folder, and its permissions"

    def __init__(self, path: Path) -> None:
        self.shown, self._root = str(path), path.expanduser()
        if self._root.is_file():
            raise UsageError(
                f"{path} is a file, and a store is a folder or a URL. `tunedb merge` joins databases and exports"
            )

    def files(self) -> dict[str, int]:
        found = _sizes(self._root)
        for folder in [name for name in found if name.endswith("/") and name != "lost+found/"]:
            del found[folder]
            with suppress(FileNotFoundError):
                found |= {folder + name: size for name, size in _sizes(self._root / folder).items()}
        return found

    def read(self, name: str, spans: Sequence[Span]) -> list[bytes]:
        try:
            with (self._root / name).open("rb") as file:
                return [os.pread(file.fileno(), end - start, start) for start, end in spans]
        except OSError as error:
            if error.errno == errno.ESTALE:  # another machine has deleted it
                raise FileNotFoundError from error
            raise

    def write(self, name: str, content: bytes) -> None:
        """Whoever may use the store's folder may use what is in it, whatever the writer's umask."""
        path = self._root / name
        self._root.mkdir(parents=True, exist_ok=True)
        mode = stat.S_IMODE(self._root.stat().st_mode)
        with suppress(FileExistsError):
            path.parent.mkdir()
            _share(path.parent, mode)
        with drafting(path, Path.replace) as draft:
            draft.write_bytes(content)
            _share(draft, mode & 0o644)
        _flush(path.parent)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)


def _sizes(folder: Path) -> dict[str, int]:
    """Hidden files, such as drafts, are left out. A pipe or a device counts as empty, and so is never opened."""
    found = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith("."):
                with suppress(FileNotFoundError):
                    found[f"{entry.name}/" if entry.is_dir() else entry.name] = entry.stat().st_size
    return found


def _share(path: Path, mode: int) -> None:
    with suppress(OSError):  # not every file system has modes
        path.chmod(mode)


def _flush(folder: Path) -> None:
    """So that a power cut cannot undo a write and keep the deletions that follow it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
