"""What the processes of a program that is being tuned leave for its supervisor. Imports no torch.

One process tunes at a time. Before it runs a candidate it writes down the failure to store should it never come back.
"""

import os
import pickle
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...core.files import write_whole
from ...core.locks import exclusively
from ...core.records import Failure, Measurement, Problem, Target
from ...core.settings import ProgramJob
from ...store.writer import Writer


class InHand(NamedTuple):
    pid: int
    problem: Problem
    target: Target
    failure: Measurement


class Reached(NamedTuple):
    problem: Problem
    target: Target
    legal: int
    timed: int = 0
    compiled: int = 0


class Journal:
    """The job's folder is private to its user and is gone when the job ends, so pickle is safe in it."""

    def __init__(self, job: ProgramJob) -> None:
        self._db, self._folder = Path(job.db), Path(job.folder)
        self._in_hand = self._folder / "in-hand"
        self._read_up_to: Counter[str] = Counter()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with exclusively(self._in_hand):
            self.settle()  # whoever had the last turn may have died in it
            yield

    def take(self, entry: InHand) -> None:
        write_whole(self._in_hand, pickle.dumps(entry), self._folder)

    def release(self) -> None:
        self._in_hand.unlink(missing_ok=True)

    def blame(self, failure: Failure, reason: str) -> InHand | None:
        """Say why the candidate in hand is not coming back."""
        if entry := self._read():
            self.take(entry._replace(failure=entry.failure._replace(failure=failure, reason=reason)))
        return entry

    def end_if_hung(self, timeout_s: float) -> None:
        with suppress(FileNotFoundError, ProcessLookupError):
            hung = time.time() > self._in_hand.stat().st_mtime + timeout_s
            if hung and (entry := self.blame("timeout", f"no result within {timeout_s:g} s")):
                os.kill(entry.pid, signal.SIGKILL)

    def settle(self) -> None:
        """Store the failure that a dead process left."""
        if entry := self._read():
            with Writer(self._db) as writer:
                writer.add(entry.problem, entry.target, entry.failure.run, [entry.failure])
            self._append("deaths", entry)
            self.release()

    def note(self, reached: Reached) -> None:
        self._append("reached", reached)

    def deaths(self) -> list[InHand]:
        """Those since this object was last asked."""
        return self._entries("deaths")

    def reached(self) -> list[Reached]:
        """Those since this object was last asked."""
        return self._entries("reached")

    def _read(self) -> InHand | None:
        with suppress(FileNotFoundError):
            return pickle.loads(self._in_hand.read_bytes())  # type: ignore[no-any-return]
        return None

    def _append(self, name: str, entry: object) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(pickle.dumps(entry))

    def _entries(self, name: str) -> list[Any]:
        entries = []
        with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), (self._folder / name).open("rb") as file:
            file.seek(self._read_up_to[name])
            while True:
                entries.append(pickle.load(file))
                self._read_up_to[name] = file.tell()
        return entries
