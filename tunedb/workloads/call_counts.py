"""Recording the problems that a program calls, in all of its processes.

Each process lists its problems in a file of its own, and counts the calls in another. Nothing waits for a clean exit,
so the counts are right even for a worker that is killed. Nothing that goes wrong here may harm the program.
"""

import json
import logging
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from ..core import settings
from ..core.files import scratch
from ..core.records import Problem
from ..store.outputs import WORKLOAD, Output
from . import programs, replay_folder
from .workload import MAX_PROBLEMS, as_text, counted

log = logging.getLogger("tunedb")

WIDTH = 8  # bytes of a count
# A process that cannot write renames the first of these files to the second and an errno, which takes no room.
WHOLE, LOST = "whole", "lost-"


class _Tally:
    """This process's two files. A mapped file would be quicker, but on a full disk a write to it kills the process."""

    def __init__(self, folder: Path) -> None:
        self._problems = folder / f"{uuid.uuid4().hex}.problems"
        self._slots: dict[str, int] = {}
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._file = self._problems.with_suffix(".counts").open("wb", buffering=0)

    def count(self, line: str) -> None:
        with self._lock:
            if line not in self._slots:
                if len(self._slots) == MAX_PROBLEMS:
                    return
                with self._problems.open("a") as file:
                    print(line, file=file)
                self._slots[line] = len(self._slots)
            self._counts[line] += 1
            os.pwrite(self._file.fileno(), self._counts[line].to_bytes(WIDTH), WIDTH * self._slots[line])


_tallies: dict[Path, _Tally] = {}
_abandoned: set[Path] = set()
os.register_at_fork(after_in_child=_tallies.clear)


def counter(problem: Problem) -> Callable[[], None] | None:
    """What counts one call of this problem, if this process is being recorded."""
    folder = settings.policy().recording
    if folder is None or not problem.work:
        return None
    line = json.dumps({"op": problem.op, "shape": problem.shape})

    def count() -> None:
        if folder in _abandoned:
            return
        try:
            (_tallies.get(folder) or _tallies.setdefault(folder, _Tally(folder))).count(line)
        except OSError as error:
            _abandoned.add(folder)
            report_loss(folder, error)

    return count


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
    patch_triton: bool = False,
    force: bool = False,
) -> Recording:
    """Run `command`, and write its workload or its replay folder, unless it called nothing."""
    output = Output(out, WORKLOAD, [*map(Path, command), *settings.layers()], force).checked() if out else None
    with scratch() as folder, replay_folder.drafting(replay, force) if replay else nullcontext() as draft:
        (folder / WHOLE).touch()
        variables = {settings.RECORD: str(folder), settings.REPLAY: str(draft or "")}
        status = programs.run(command, variables, patches=["triton"] if patch_triton else []) or 0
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
