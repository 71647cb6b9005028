"""What a store needs of the place that holds it, and how a library's failure there is told."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Protocol

from ...core.errors import TunedbError

Span = tuple[int, int]  # the first byte, and the one after the last


class Place(Protocol):
    """Names are relative to the store. What is not there raises `FileNotFoundError`."""

    shown: str  # its URL, with no credentials
    advice: str  # what to check when it fails

    def files(self) -> dict[str, int]:
        """The size of each file at the top, and in the folders there. Deeper folders end in a slash."""

    def read(self, name: str, spans: Sequence[Span]) -> list[bytes]:
        """The spans are in order. One that passes the file's end is cut there. A broken transfer is an error."""

    def write(self, name: str, content: bytes) -> None:
        """It appears whole or not at all."""

    def delete(self, names: Collection[str]) -> None:
        """Some may be gone already."""

    def is_protected(self, name: str) -> bool:
        """Whether it is known that only another user may delete this file."""


def broken_off(place: Place, name: str) -> TunedbError:
    return TunedbError(f"the transfer of {name} from {place.shown} broke off. Check the network, and try again")


@contextmanager
def explained(place: Place, verb: str, *, may_be_missing: bool = False) -> Iterator[None]:
    """A library's own text may quote a password, a signed URL or a header, so none of it is passed on."""
    try:
        yield
    except TunedbError:
        raise
    except Exception as error:
        if may_be_missing and isinstance(error, FileNotFoundError):
            raise FileNotFoundError from None
        raise TunedbError(f"cannot {verb} {place.shown}: {cause_of(error)}. {place.advice}") from None


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of requests or huggingface_hub."""
    return getattr(getattr(error, "response", None), "status_code", None)


def cause_of(error: BaseException) -> str:
    """The kinds of the error and of its causes, each with its status or its number in words."""
    causes: list[str] = []
    link: BaseException | None = error
    while link is not None and len(causes) < 8:
        causes.append(_in_words(link))
        link = link.__cause__ or link.__context__
    first, last = causes[0], causes[-1]
    return first if first == last else f"{first} ({last})"


def _in_words(error: BaseException) -> str:
    for status in HTTPStatus:
        if status in (status_of(error), getattr(error, "code", None)):
            return f"HTTP {status.value}, {status.phrase}"
    match getattr(error, "response", None):
        case {"Error": {"Code": str(code)}} if code.isalpha():  # S3's, such as SignatureDoesNotMatch
            return code
    is_of_the_system = isinstance(error, OSError) and type(error).__module__ == "builtins"
    number = getattr(error, "errno", None)
    return os.strerror(number) if is_of_the_system and isinstance(number, int) else type(error).__name__
