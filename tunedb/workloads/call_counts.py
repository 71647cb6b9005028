"""Recording the problems that a program calls, in all of its processes.

Each process lists its problems in a file of its own, and counts the calls in a memory-mapped one. Nothing waits for a
clean exit, so the counts are right even for a worker that is killed.
"""

import json
import mmap
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from ..core import settings
from ..core.files import scratch
from ..core.records import Problem
from ..store.outputs import WORKLOAD, Output
from . import programs, replay_folder
from .workload import MAX_PROBLEMS, as_text, counted


class _Tally:
    """This process's two files."""

    def __init__(self, folder: Path) -> None:
        self._problems = folder / f"{uuid.uuid4().hex}.problems"
        self._slots: dict[str, int] = {}
        self._lock = threading.Lock()
        with self._problems.with_suffix(".counts").open("w+b") as file:
            file.truncate(8 * MAX_PROBLEMS)  # sparse
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def count(self, line: str) -> None:
        with self._lock:
            if line not in self._slots:
                if len(self._slots) == MAX_PROBLEMS:
                    return
                with self._problems.open("a") as file:
                    print(line, file=file)
                self._slots[line] = len(self._slots)
            self._counts[self._slots[line]] += 1


_tallies: dict[Path, _Tally] = {}
os.register_at_fork(after_in_child=_tallies.clear)


def counter(problem: Problem) -> Callable[[], None] | None:
    """What counts one call of this problem, if this process is being recorded."""
    folder = settings.policy().recording
    if folder is None or not problem.work:
        return None
    line = json.dumps({"op": problem.op, "shape": problem.shape})

    def count() -> None:
        # A process may outlive its recording, and must go on serving.
        if folder in _tallies or folder.is_dir():
            try:
                (_tallies.get(folder) or _tallies.setdefault(folder, _Tally(folder))).count(line)
            except FileNotFoundError:
                _tallies.pop(folder, None)

    return count


def collected(folder: Path) -> Counter[str]:
    """Each problem that the program's processes called, as a line of a workload, and how often."""
    calls: Counter[str] = Counter()
    for file in folder.glob("*.problems"):
        counts = memoryview(file.with_suffix(".counts").read_bytes()).cast("q")
        calls.update(dict(zip(file.read_text().split("\n")[:-1], counts, strict=False)))
    return calls


def record(
    command: Sequence[str],
    out: Path | None,
    replay: Path | None = None,
    patch_triton: bool = False,
    force: bool = False,
) -> tuple[int, Counter[str]]:
    """Run `command`, and write its workload or its replay folder, unless it called nothing.

    Gives its exit status and the counts.
    """
    output = out and Output(out, WORKLOAD, [*map(Path, command), *settings.layers()], force).checked()
    with scratch() as folder, replay_folder.drafting(replay, force) if replay else nullcontext() as draft:
        variables = {settings.RECORD: str(folder), settings.REPLAY: str(draft or "")}
        status, calls = programs.run(command, variables, patches=["triton"] * patch_triton) or 0, collected(folder)
        text = as_text(counted(sorted(calls.items(), key=lambda call: (-call[1], call[0]))))
        if calls and draft:
            (draft / replay_folder.WORKLOAD).write_text(text, encoding="utf-8")
    if calls and output:
        output.write(text)
    return status, calls
