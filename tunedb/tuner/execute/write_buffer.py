"""A job's one writer. It gathers the rows of every GPU, and commits them together."""

import logging
import time
from typing import Self

from ...core.records import Batch
from ...core.winner import passed, rank_finalists
from ...runtime.devices import INTERPRETER
from ...store.writer import Writer

log = logging.getLogger("tunedb")

SAVE_EVERY_S = 0.5  # the most finished work that a kill can cost


class WriteBuffer:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._saved_at = writer, time.monotonic()
        self._unsaved: dict[object, Batch] = {}
        self.screens = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.save()

    def add(self, batch: Batch) -> None:
        key = batch.problem, batch.target, batch.run.uid
        self.screens += sum(m.stage == "screen" for m in batch.rows)
        for m in batch.rows:
            would_serve = m.candidate == batch.default or batch.is_bottom
            if m.failure in ("crash", "timeout", "unstable") or (m.failure and would_serve):
                log.warning("%s: %s failed (%s): %s", batch.problem, m.candidate, m.failure, m.reason)
                self._saved_at = 0  # so that no rerun has to suffer it again
        if batch.target == INTERPRETER:
            batch = _untimed(batch)
        self._unsaved[key] = joined(self._unsaved[key], batch) if key in self._unsaved else batch
        self.save_if_due()

    def save_if_due(self) -> None:
        if time.monotonic() > self._saved_at + SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            self._writer.add_all(self._unsaved.values())
        self._unsaved, self._saved_at = {}, time.monotonic()


def joined(earlier: Batch, later: Batch) -> Batch:
    return later._replace(rows=[*earlier.rows, *later.rows])


def _untimed(batch: Batch) -> Batch:
    """The interpreter's times mean nothing: keep only which passed, and which won."""
    winner = rank_finalists((m for m in batch.rows if m.stage == "final" and passed(m)), batch.default)[:1]
    rows = [m for m in batch.rows if m.stage == "screen" or m.failure or m in winner]
    losers = [m.candidate for m in batch.rows if m not in rows and not batch.exhaustive]
    untimed = [m._replace(time_us=None, spread_us=None, samples=0) for m in rows]
    return batch._replace(rows=untimed, excused=(*batch.excused, *losers))
