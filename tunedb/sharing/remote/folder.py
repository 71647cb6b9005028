"""A store in a folder, on a local disk or on NFS."""

import errno
import fcntl
import os
import stat
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ...core.errors import UsageError
from ...core.files import drafting
from . import manifest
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
        # In a sticky folder nobody can replace another's file, so all who may push must be able to write this one.
        is_rewritten = name == manifest.NAME and bool(mode & stat.S_ISVTX)
        with drafting(path, _replace_or_rewrite if is_rewritten else Path.replace) as draft:
            draft.write_bytes(content)
            _share(draft, mode & (0o666 if is_rewritten else 0o644))
        _flush(path.parent)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)

    def is_protected(self, name: str) -> bool:
        path = self._root / name
        with suppress(OSError):
            folder = path.parent.stat()
            if folder.st_mode & stat.S_ISVTX:
                return os.geteuid() not in (0, folder.st_uid, path.stat().st_uid)
        return False


def _replace_or_rewrite(draft: Path, path: Path) -> None:
    """A reader who meets a rewrite half way finds no manifest in it, and changes nothing."""
    try:
        draft.replace(path)
    except PermissionError:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.truncate()
            file.write(draft.read_bytes())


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
