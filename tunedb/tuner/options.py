"""How a job is to be run, from what its caller typed. Imports no torch."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..core import settings
from ..core.checks import Overrules
from ..core.errors import UsageError
from ..store.reader import Reader

Progress = Callable[[float, str], None]


def no_progress(done: float, problem: str) -> None:
    """For a caller that shows none."""


@dataclass(frozen=True)
class Options:
    db: settings.PathLike | None = None
    device: str | None = None
    quick: bool = False
    retune: bool = False
    dry_run: bool = False
    timeout_s: float = 60.0
    label: str | None = None
    progress: Progress = no_progress
    budget_s: float | None = None
    ray: str | None = None
    shard: tuple[int, int] = 0, 1
    overrules: Overrules = field(default_factory=dict)
    widen: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.timeout_s <= 86400:
            raise UsageError(f"timeout={self.timeout_s} must be more than 0 seconds, and at most a day")

    @cached_property
    def path(self) -> Path:
        """The database to write. A wrong file is refused here, before anything slow."""
        path = settings.writable_database() if self.db is None else settings.as_paths(self.db)[0]
        if os.access(path, os.F_OK):
            Reader(path).close()
        return path


def seconds_of(budget: float | str) -> float:
    """Read `90`, `45s`, `10m` or `1h30m`."""
    text, number = str(budget).lower().replace(" ", ""), r"(\d{1,9}(?:\.\d*)?|\.\d+)"
    found = re.fullmatch(rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text)
    parts = zip(found.groups(), (3600, 60, 1), strict=True) if found else ()
    seconds = sum(float(part or 0) * unit for part, unit in parts)
    if seconds and not re.search(r"[hmn][\d.]+$", text):  # 1h30 could mean minutes or seconds
        return seconds
    raise UsageError(f"budget={budget!r} is not a length of time above zero; write it as 45s, 10m or 1h30m")


def shard_of(shard: str | tuple[int, int] | None) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if found and int(found[1]) < int(found[2]):
        return int(found[1]), int(found[2])
    raise UsageError(f"shard={shard!r} must be I/N, with I from 0 to N - 1: the first of four is 0/4")
