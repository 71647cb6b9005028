"""Describing a run. Nothing here names the machine, the user or a folder."""

import inspect
import subprocess
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from .. import __version__, settings
from ..records import Run
from ..runtime.definition import Op


def new_run(ops: Sequence[Op], method: str, label: str | None) -> Run:
    started_at = datetime.now(UTC).isoformat(timespec="microseconds")
    revision = settings.revision() or ",".join(sorted({commit for op in ops if (commit := _commit(op))}))
    return Run(uuid.uuid4().hex, started_at, __version__, method, revision or None, label)


def _commit(op: Op) -> str | None:
    """The commit of the checkout that tracks the op's file. An environment inside some other checkout has none."""
    file = Path(inspect.getfile(op.reference))

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=file.parent, capture_output=True, text=True, check=True).stdout

    with suppress(OSError, subprocess.CalledProcessError):
        git("ls-files", "--error-unmatch", "--", file.name)
        return git("describe", "--always", "--dirty", "--abbrev=12", "--exclude=*").strip()
    return None
