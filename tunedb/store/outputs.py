"""The files that commands write, and what they refuse to write over."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from ..core.errors import UsageError
from ..core.files import drafting, is_stream, keep_a_copy
from . import schema
from .connection import is_foreign

DATABASE, EXPORT, SPREADSHEET, WORKLOAD = "a tunedb database", "a JSON Lines export", "a CSV export", "a workload"
PAGE, JSON = "a report", "another program's JSON"

# What a file holds, by how it begins. Any other text is written over, once a copy of it is kept.
_BEGINNINGS = {
    rb'\s*\{\s*"tunedb"\s*:\s*1\s*\}': EXPORT,
    rb'\s*\{\s*"tunedb"\s*:': "an export of a newer version of tunedb",
    rb'(\s*#.*\n)*[\s\[]*\{\s*"(op|shape|count)"': WORKLOAD,
    rb"op,gpu,shape,backend,config,": SPREADSHEET,
    rb"(?s)<!doctype html>.*<title>tunedb report</title>": PAGE,
    rb"\s*(\{\s*[\"}]|\[\s*[{\[])": JSON,
    rb"(?s)\x1f\x8b|.*\x00": "binary data",
}


@dataclass(frozen=True)
class Output:
    """Check it before the work begins, with `checked`; `writing` checks it again, since the work may be long."""

    path: Path
    kind: str  # what it will hold. It may replace an earlier file of that kind
    inputs: Iterable[Path] = ()
    force: bool = False
    is_expendable: Callable[[Path], bool] = lambda _: True  # of such an earlier file: whether no result is lost with it

    def checked(self) -> "Output":
        path = self.path
        if is_stream(path):
            return self
        real = Path(os.path.realpath(path))
        if real.is_dir() or not (
            real.parent.is_dir() and (os.access(real.parent, os.W_OK) or os.access(real, os.W_OK))
        ):
            raise UsageError(f"cannot write to {path}: name a file in a folder that exists and can be written")
        if real.exists() and not self.force and (content := self._at_stake()):
            raise UsageError(f"{path} is {content}. Name another file, or add --force to write over it")
        for side in (real.with_name(real.name + ending) for ending in ("-journal", "-wal")):
            if side.is_file() and side.stat().st_size:  # SQLite would play it into the new file
                raise UsageError(
                    f"{path} is being written, or was when its writer died, since {side.name} is beside it. "
                    f"Wait, or run `tunedb doctor --db {quote(str(path))}`"
                )
        return self

    @property
    def replaces(self) -> bool:
        """Whether there is anything to lose."""
        return not is_stream(self.path) and self.path.exists() and self.path.stat().st_size > 0

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with drafting(self.checked().path) as draft:
            yield draft
            if self.replaces and not self.force and not self._is_ours():
                keep_a_copy(self.path)

    def write(self, text: str) -> None:
        with self.writing() as draft:
            draft.write_text(text, encoding="utf-8")

    def _is_ours(self) -> bool:
        return is_recorded(self.path) if self.kind == WORKLOAD else _content(self.path) == self.kind

    def _at_stake(self) -> str | None:
        if any(os.access(other, os.F_OK) and self.path.samefile(other) for other in self.inputs):
            return "one of this command's own inputs"
        if (content := _content(self.path)) != self.kind:
            return content
        return None if self.is_expendable(self.path) else f"{content}, with results that would be lost"


def is_recorded(path: Path) -> bool:
    """Whether it is a workload as tunedb writes them: with no comment, range or list, and a count on every line."""
    with path.open("rb") as file:
        return all(map(_is_recorded_line, file))


def _is_recorded_line(line: bytes) -> bool:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return False
    match entry:
        case {"op": str(), "shape": dict(shape), "count": int()} if line == f"{json.dumps(entry)}\n".encode():
            return not any(isinstance(value, list) or ".." in str(value) for value in shape.values())
    return False


def _content(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(4096).removeprefix(b"\xef\xbb\xbf")
    if head.startswith(b"SQLite format 3\0"):
        if is_foreign(path):
            return "another program's database"
        return DATABASE if int.from_bytes(head[60:64]) <= len(schema.MIGRATIONS) else "a newer version's database"
    found = next((content for beginning, content in _BEGINNINGS.items() if re.match(beginning, head)), None)
    is_table = path.suffix.lower() in (".csv", ".tsv") and re.search(rb"[,;\t|].*[\r\n].*[,;\t|]", head, re.DOTALL)
    return found or ("a table that tunedb did not write" if is_table else None)
