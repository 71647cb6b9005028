"""The comments of a table. One that heads a section may say what no column does, such as the dtype."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator

from ..core.shapes import dtype_of
from .columns import folded, is_remark

log = logging.getLogger("tunedb")


class Headings:
    def __init__(self, file: object) -> None:
        self._file, self._has_warned = file, False
        self._said: dict[str, str] = {}  # the last value of each name; under "", the last comment that sets none
        self._first: dict[object, dict[str, str]] = {}  # what was said above each shape's first row

    def watching(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            if "#" in line and (comment := re.match(r'[\s"]*#+\s*([^\W\d].*)', line)):
                text = comment[1].strip('",;| \t')
                values = {folded(name): value for name, value in re.findall(r"(\w+)\s*[=:]\s*([^\s,;]+)", text)}
                if dtypes := [*filter(None, map(dtype_of, re.findall(r"\w+\d", text)))]:
                    values["dtype"] = ",".join(dtypes)
                self._said = self._said | (values or {"": text})
            yield line

    def check(self, shape: object, columns: Collection[str]) -> None:
        """Of a row that was just read."""
        first = self._first.setdefault(shape, self._said)
        if first is self._said:
            return
        for name, value in self._said.items():
            if value == first.get(name) or is_remark(name) or (name and name in map(folded, columns)):
                continue
            if name:
                raise ValueError(
                    f"this row is under a comment that says {name}={value}, and an earlier row of its problem is not. "
                    f"Give the table a column {name}, or delete those comments if they make no difference"
                )
            if not self._has_warned:
                log.warning("%s: rows above and below the comment %r count as one problem's", self._file, value)
                self._has_warned = True
        self._first[shape] = self._said
