"""Writing a file so that it appears whole or not at all, and stays the kind of file that it was."""

import errno
import fcntl
import itertools
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import DatabaseError, TunedbError

log = logging.getLogger("tunedb")

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """A private folder for a while. One that a killed process left in `parent` goes when the next is made there."""
    parent = parent or Path(tempfile.gettempdir())
    for left in parent.glob(f".tunedb-{'[0-9a-f]' * 32}.lock"):
        with suppress(OSError), os.fdopen(os.open(left, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(left)
    name = parent / f".tunedb-{uuid.uuid4().hex}.lock"
    with name.open("x") as lock:
        try:
            with suppress(OSError):  # where there are no locks, nothing is cleared away either
                fcntl.flock(lock, fcntl.LOCK_EX)
            name.with_suffix("").mkdir(0o700)
            yield name.with_suffix("")
        finally:
            _remove(name)


def _remove(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    lock.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes, drafts: Path) -> None:
    """A quick `drafting`, with no flush, for files of our own. `drafts` is a folder on the same file system."""
    draft = drafts / uuid.uuid4().hex
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def keep_a_copy(path: Path) -> None:
    """Of a file that someone else wrote, and that is about to be replaced. Copies are numbered as by `cp --backup`."""
    names = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    with drafting(copy) as draft:
        shutil.copy2(path, draft)
    log.warning("tunedb did not write %s, so what it held is kept in %s", path, copy.name)


def descriptor_of(path: Path) -> int | None:
    """The open file of this process that a name such as `/dev/stdout` stands for."""
    for _ in range(40):  # as many links as Linux follows
        if path.name.isdigit() and Path(os.path.realpath(path.parent)) == Path("/proc/self/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """Whether writing to it replaces nothing: a pipe, a device, or a file that the shell has opened."""
    return descriptor_of(path) is not None or (path.exists() and not path.is_file() and not path.is_dir())


@contextmanager
def drafting(path: Path, publish: Callable[[Path, Path], object] | None = None) -> Iterator[Path]:
    """Gives a file to write, in a folder of its own. If all goes well, `path` then has its content."""
    real = path if is_stream(path) else Path(os.path.realpath(path))
    beside = not is_stream(path) and os.access(real.parent, os.W_OK)
    if publish is None:
        publish = _replace if beside else _copy
    try:
        with scratch(real.parent if beside else None) as folder:
            draft = folder / "draft"
            try:
                yield draft
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                publish(draft, real)
            except DatabaseError as error:
                raise DatabaseError(
                    re.sub(rf"{re.escape(str(folder))}/\w+", lambda _: str(path), str(error))
                ) from error
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TunedbError(f"cannot write {path}: {error.strerror}") from error


def _replace(draft: Path, path: Path) -> None:
    """A rename is all or nothing, but would part the file from its other names, its owner or its mount."""
    if path.exists():
        status = path.stat()
        try:
            os.chown(draft, status.st_uid, status.st_gid)
        except OSError:
            if os.access(path, os.W_OK):
                return _copy(draft, path)
        if status.st_nlink > 1 and os.access(path, os.W_OK):
            return _copy(draft, path)
        shutil.copymode(path, draft)
    try:
        draft.replace(path)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EXDEV):
            raise
        _copy(draft, path)
    return None


def _copy(draft: Path, path: Path) -> None:
    number, stream = descriptor_of(path), is_stream(path)
    with (
        draft.open("rb") as source,
        os.fdopen(os.open(path, os.O_WRONLY) if number is None else os.dup(number), "wb") as out,
    ):
        if not stream:  # so that a full disk shows before the old content is touched
            os.posix_fallocate(out.fileno(), 0, max(1, draft.stat().st_size))
        shutil.copyfileobj(source, out)
        if not stream:
            out.truncate()
