"""Describing a run. Nothing here names the machine, the user or a folder."""

import inspect
import subprocess
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ..core import settings
from ..core.records import Run, now
from ..core.stamps import ahead_of
from ..core.version import __version__


def new_run(
    functions: Iterable[Callable[..., object]], method: str, label: str | None, after: Iterable[str] = ()
) -> Run:
    """It sorts `after` these stamps, and after the runs of the file that it is written to."""
    revision = settings.revision() or ",".join(sorted({commit for f in functions if (commit := _commit(f))}))
    started_at = now()
    follows = ahead_of(started_at, after) or None
    return Run(uuid.uuid4().hex, started_at, __version__, method, revision or None, label, follows=follows)


def _commit(function: Callable[..., object]) -> str | None:
    """The commit of the checkout that tracks its file. An environment inside some other checkout has none."""
    file = Path(inspect.getfile(function))

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=file.parent, capture_output=True, text=True, check=True).stdout

    with suppress(OSError, subprocess.CalledProcessError):
        git("ls-files", "--error-unmatch", "--", file.name)
        return git("describe", "--always", "--dirty", "--abbrev=12", "--exclude=*").strip()
    return None
