"""A folder for Triton's cache, for a user who cannot write to its own."""

import logging
import os
import stat
import tempfile
from pathlib import Path

from triton import knobs

log = logging.getLogger("tunedb")


def use() -> None:
    """All of a user's processes share it. Binaries are loaded from it, so no one else may have made it."""
    folder = Path(tempfile.gettempdir(), f"tunedb-triton-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        found = folder.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
            folder = Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
    log.warning("Triton cannot write to %s, so kernels are compiled into %s", knobs.cache.dir, folder)
    knobs.cache.dir = str(folder)
