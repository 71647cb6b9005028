"""What a database has of a store already."""

import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ...core.records import Item, OpSpec
from ...store.reader import Reader
from .keys import with_scrubbed
from .objects import Block


class Holdings:
    """A *receipt* in the database says that it has all of an object, or all of one op in it.

    Receipts are committed with the rows, so a copy of the file has true ones, and deleting a row deletes them all.
    They only save time: without one, an object's keys are compared with those of the rows themselves.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._stamp = path, _stamp(path)
        self._reader = Reader(path) if self._stamp else None
        self.receipts = self._reader.receipts() if self._reader else set()
        self._lock = threading.Lock()
        self._keys, self._runs = cache(self._read_keys), cache(self._read_runs)

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def specs(self) -> dict[str, OpSpec]:
        if self._reader is None:
            return {}
        return {spec.name: spec for spec in map(self._reader.spec, self._reader.op_names()) if spec}

    def has(self, block: Block) -> bool:
        with self._lock:
            if block.kind != "batches":
                return self._keys(None).issuperset(block.keys)
            return block.run in self._runs() and self._keys(block.op).issuperset(block.keys)

    def decisions(self) -> set[Item]:
        """Its pins, bans and reverts."""
        return {item for item in self._items(None) if not isinstance(item, OpSpec)}

    @property
    def is_unchanged(self) -> bool:
        """Whether the file is still as it was when it was looked at."""
        return _stamp(self._path) == self._stamp

    def _read_runs(self) -> set[str]:
        return self._reader.run_uids() if self._reader else set()

    def _read_keys(self, op: str | None) -> set[str]:
        return {key for forms in with_scrubbed(self._items(op)) for form in forms for key in form.keys}

    def _items(self, op: str | None) -> Iterable[Item]:
        """An op's, or else all that are not batches."""
        from ..contents import items_of  # it imports NumPy, which a pull of nothing new has no time for

        if self._reader is None:
            return ()
        return items_of(self._reader, [op]) if op else items_of(self._reader, rows=False)


def _stamp(path: Path) -> tuple[Any, ...] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
