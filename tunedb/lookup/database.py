"""`tunedb.Database`."""

from typing import Self

from ..core import settings
from ..core.records import Choice
from ..core.shapes import Shape
from .catalog import Catalog
from .comparison import Comparison, compare


class Database:
    """One file, several in layers (strongest first), or with no argument all that a serving process would read.

    Rows are read when first needed and then kept, so open a new `Database` to see later tuning.
    """

    def __init__(self, path: settings.Paths | None = None) -> None:
        self._catalog = Catalog(path)

    def lookup(self, op: str, shape: Shape, gpu: str | None = None) -> Choice:
        """What would be launched for `shape` on the named GPU, or on this machine.

        If the op is imported, its constraints and source fingerprints are applied as well.
        """
        return self._catalog.lookup(op, shape, gpu)

    def compare(self, op: str, shape: Shape, backend: str, gpu: str | None = None) -> Comparison | None:
        """How `backend` did against the best candidate that may serve, on the nearest problem where both were timed.

        That is for a caller who must choose between the op and a way of its own. None if no such problem is stored.
        """
        return compare(self._catalog, op, shape, backend, gpu)

    def close(self) -> None:
        self._catalog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
