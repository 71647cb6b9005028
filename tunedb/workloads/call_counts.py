"""`tunedb record`: the problems that a program calls, in all of its processes.

Each process lists its problems in a file of its own, and writes each call's count into another at once. So the counts
are right even for a worker that is killed. Nothing that goes wrong here may harm the program.
"""

import logging
import os
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from ..core import settings
from ..core.files import scratch
from ..core.records import Problem
from ..store.outputs import WORKLOAD, Output
from . import programs, replay_folder
from .workload import MAX_PROBLEMS, as_text, counted, line_of

log = logging.getLogger("tunedb")

WIDTH = 8  # bytes of a count
# A process that cannot write renames the first of these files to the second and an errno, which takes no room.
WHOLE, LOST = "whole", "lost-"


class _Files:
    """This process's two. A mapped file would be quicker, but on a full disk a write to it kills the process."""

    def __init__(self, folder: Path) -> None:
        self._problems = folder / f"{uuid.uuid4().hex}.problems"
        self._slots: dict[Problem, int] = {}
        self._counts: Counter[int] = Counter()
        self._file = self._problems.with_suffix(".counts").open("wb", buffering=0)

    def add(self, problem: Problem, count: int) -> None:
        if (slot := self._slots.get(problem)) is None:
            if len(self._slots) == MAX_PROBLEMS:
                return
            with self._problems.open("a") as file:
                print(line_of(problem), file=file)
            slot = self._slots[problem] = len(self._slots)
        self._counts[slot] += count
        os.pwrite(self._file.fileno(), self._counts[slot].to_bytes(WIDTH), WIDTH * slot)


_files: dict[Path, _Files] = {}
_abandoned: set[Path] = set()
os.register_at_fork(after_in_child=_files.clear)


def add(folder: Path, problem: Problem, count: int) -> None:
    """Write so many more calls into the recording. One thread at a time."""
    if folder in _abandoned:
        return
    try:
        if folder not in _files:
            _files[folder] = _Files(folder)
        _files[folder].add(problem, count)
    except OSError as error:
        _abandoned.add(folder)
        report_loss(folder, error)


def report_loss(folder: Path, error: OSError) -> None:
    """Says that this process could not write into `folder`, to its user and to the command that records it."""
    if not os.access(folder, os.F_OK) and isinstance(error, FileNotFoundError):
        return  # it has outlived its recording
    log.warning("cannot record into %s: %s. The program runs on", folder.parent, error.strerror)
    if recording := settings.policy().recording:
        with suppress(OSError):
            (recording / WHOLE).rename(recording / f"{LOST}{error.errno or 0}")


def collected(folder: Path) -> Counter[str]:
    """Each problem that the program's processes called, as a line of a workload, and how often."""
    calls: Counter[str] = Counter()
    for file in folder.glob("*.problems"):
        content = file.with_suffix(".counts").read_bytes()
        counts = [int.from_bytes(content[end - WIDTH : end]) for end in range(WIDTH, len(content) + 1, WIDTH)]
        calls.update(dict(zip(file.read_text().split("\n")[:-1], counts, strict=False)))
    return calls


class Recording(NamedTuple):
    status: int  # the program's
    calls: Counter[str]
    loss: str | None  # why some calls could not be written down
    kept: list[Path]  # what is left as it was, since the recording did not succeed. If anything is, nothing is written


def record(
    command: Sequence[str],
    out: Path | None,
    replay: Path | None = None,
    patches: Sequence[str] = (),
    force: bool = False,
) -> Recording:
    """Run `command`, and write its workload or its replay folder, unless it called nothing."""
    output = Output(out, WORKLOAD, [*map(Path, command), *settings.layers()], force).checked() if out else None
    with scratch() as folder, replay_folder.drafting(replay, force) if replay else nullcontext() as draft:
        (folder / WHOLE).touch()
        variables = {settings.RECORD: str(folder), settings.REPLAY: str(draft or "")}
        status = programs.run(command, variables, patches=patches) or 0
        calls, loss = collected(folder), _loss(folder)
        kept = _earlier(output, replay) if status or loss else []
        text = as_text(counted(sorted(calls.items(), key=lambda call: (-call[1], call[0]))))
        if calls and draft and not kept:
            (draft / replay_folder.WORKLOAD).write_text(text, encoding="utf-8")
    if calls and output and not kept:
        output.write(text)
    return Recording(status, calls, loss, kept)


def _loss(folder: Path) -> str | None:
    return next((os.strerror(int(file.name.removeprefix(LOST))) for file in folder.glob(f"{LOST}*")), None)


def _earlier(output: Output | None, replay: Path | None) -> list[Path]:
    """What a new recording would replace."""
    found = [output.path] if output and output.replaces else []
    if replay and any((replay / name).exists() for name in (replay_folder.MARKER, replay_folder.WORKLOAD)):
        found.append(replay)
    return found
