"""A file that is being imported: its text within limits, and errors that say where."""

import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from ..core.errors import UsageError
from ..store.codec import MALFORMED

MAX_DOCUMENT = 128 << 20  # bytes of one JSON document, which is parsed whole
MAX_TEXT = 4 << 30  # bytes of a file that is read a line at a time
MAX_LINE = 1 << 20
MAX_EXPANSION, FREE_EXPANSION = 200, 8 << 20  # gzip may give so many bytes for one, once it has given the first few


class InputFile:
    """`place` is where the reader is, for messages. `columns` is what a table's columns were taken for."""

    def __init__(self, path: Path) -> None:
        self.path, self.name, self.place = path, path.name.removesuffix(".gz"), ""
        self.columns: dict[str, list[str]] = {}

    @contextmanager
    def located(self) -> Iterator[None]:
        """Whatever goes wrong inside names the file and the place."""
        try:
            yield
        except UnicodeDecodeError:
            raise UsageError(f"{self.path} is not UTF-8 text; save it as UTF-8") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self._error(f"the gzip data is cut short or damaged ({error})") from None
        except json.JSONDecodeError as error:
            self.place = f"{self.place or f'line {error.lineno}'}, column {error.colno}"
            raise self._error(f"{error.msg.removesuffix(' at')}; the JSON is cut short or malformed") from None
        except RecursionError:
            raise self._error("it is nested too deeply") from None
        except KeyError as error:
            raise self._error(f"{error} is missing") from None
        except MALFORMED as error:
            raise self._error(str(error) if isinstance(error, ValueError) else f"this is malformed ({error})") from None
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from None

    @cached_property
    def head(self) -> str:
        with self._text(MAX_TEXT) as file:
            return file.read(4096).lstrip()

    @property
    def is_json(self) -> bool:
        return self.name.endswith((".json", ".jsonl")) or self.head.startswith(("{", "["))

    @cached_property
    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def text(self) -> str:
        self._require_within(MAX_DOCUMENT)
        with self._text(MAX_DOCUMENT) as file:
            return file.read()

    def lines(self) -> Iterator[str]:
        self._require_within(MAX_TEXT)
        with self._text(MAX_TEXT) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                self.place = f"line {number}"
                if len(line) > MAX_LINE:
                    raise ValueError(f"the line is over {MAX_LINE >> 20} MiB long")
                yield line

    def _require_within(self, limit: int) -> None:
        """Unpacking is a hundred times quicker than parsing, so a gzip's limits are checked in a pass of their own."""
        with self.path.open("rb") as file:
            unpacked = _Limited(file, limit)
            while unpacked.is_gzip and unpacked.read(1 << 20):
                pass

    @contextmanager
    def _text(self, limit: int) -> Iterator[IO[str]]:
        with (
            self.path.open("rb") as file,
            io.TextIOWrapper(io.BufferedReader(_Limited(file, limit)), "utf-8-sig") as text,
        ):
            yield text

    def _error(self, message: str) -> UsageError:
        where = f"{self.path}, {self.place}" if self.place else self.path
        return UsageError(f"{where}: {message}")


class _Limited(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, limit: int) -> None:
        self._file, self._limit, self._given = file, limit, 0
        self.is_gzip = file.peek(2).startswith(b"\x1f\x8b")
        self._plain = gzip.GzipFile(fileobj=file) if self.is_gzip else file
        self._refuse_over(Path(file.name).stat().st_size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._given += (count := self._plain.readinto(buffer))
        self._refuse_over(self._given)
        if self._given > FREE_EXPANSION + MAX_EXPANSION * self._file.tell():
            raise ValueError(f"it expands to over {MAX_EXPANSION} times its size; if that is right, unpack it first")
        return count

    def _refuse_over(self, size: int) -> None:
        if size > self._limit:
            raise ValueError(f"it is over the limit of {self._limit >> 20:,} MiB; split it")
