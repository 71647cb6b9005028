"""The digests of the databases that a serving process has loaded.

One takes seconds of Python, which would hold up the program's threads, so another process works it out. That reads a
copy, since a long read of the file itself would keep a writer waiting, and a waiting writer keeps out other readers.
A shipped database can spare every machine that work, with a note from `write_note`.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from ..core import settings
from ..core.files import scratch, write_whole
from ..lookup.layers import Layer, Stamp, stamp_of
from .exporting import digest_of

PENDING, UNKNOWN = "pending", "unknown"
WAIT_S = 8.0  # Prometheus gives up after ten
NOTE = ".digest"  # in place of `.db`: a file beside a shipped database, with the hash of its bytes and its digest


class _Digest:
    def __init__(self, path: Path, stamp: Stamp) -> None:
        self._deadline, self._name = time.monotonic() + WAIT_S, _shipped_digest(path, stamp) or PENDING
        if self._name != PENDING:
            return
        command = [sys.executable, "-P", "-m", __name__, str(path), *map(str, stamp)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        quiet = subprocess.DEVNULL
        try:
            self._process = subprocess.Popen(
                command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, env=environment, text=True
            )
        except OSError:
            self._name = UNKNOWN

    def name(self) -> str:
        if self._name == PENDING:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, self._deadline - time.monotonic()))
                words = self._process.communicate()[0].split()
                self._name = next((word for word in words if word.startswith("sha256:")), UNKNOWN)
        return self._name


_lock = threading.Lock()
_digests: dict[tuple[Path, Stamp], _Digest] = {}


def digests(layers: Sequence[Layer]) -> dict[Path, str]:
    """Of those that could be read. Each is `unknown` if its file changed before it was first asked for."""
    wanted = [(layer.path, layer.stamp) for layer in layers if layer.stamp and not layer.error]
    with _lock:
        kept = {key: _digests.get(key) or _Digest(*key) for key in wanted}
        _digests.clear()
        _digests.update(kept)
        return {path: digest.name() for (path, _), digest in kept.items()}


def write_note(database: Path) -> None:
    """Call it whenever a shipped database has changed. Until then the old note is ignored."""
    database.with_suffix(NOTE).write_text(f"{_hash_of(database)} {digest_of(database)}\n")


def _shipped_digest(path: Path, loaded: Stamp) -> str | None:
    """No other file is opened in this process, since closing it would drop SQLite's locks on it."""
    if path in settings.shipped_databases() and stamp_of(path) == loaded:
        with suppress(OSError):
            return _noted(path.with_suffix(NOTE), _hash_of(path))
    return None


def _noted(note: Path, key: str) -> str | None:
    with suppress(OSError, ValueError):
        known, digest = note.read_text().split()
        if known == key:
            return digest
    return None


def _hash_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _digests.clear()


def _main(path: Path, loaded: Stamp) -> None:
    with scratch() as folder:
        copy = shutil.copyfile(path, folder / "copy.db")
        if stamp_of(path) == loaded:
            print(_remembered(copy))


def _remembered(file: Path) -> str:
    """Its digest, by way of at most 256 notes in the user's cache."""
    key = _hash_of(file)
    try:
        note = user_cache_path("tunedb").expanduser() / "digests" / key[:2]
    except RuntimeError:  # the user has no home
        return digest_of(file)
    if not (digest := _noted(note, key)):
        digest = digest_of(file)
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            write_whole(note, f"{key} {digest}\n".encode(), note.parent)
    return digest


os.register_at_fork(after_in_child=_after_fork)

if __name__ == "__main__":
    _main(Path(sys.argv[1]), Stamp(*map(int, sys.argv[2:])))
