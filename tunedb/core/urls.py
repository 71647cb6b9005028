"""URLs, which name a shared store and never a file, and which may hold credentials."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from .errors import UsageError

_SCHEME = r"[A-Za-z][\w+-]+(?:::[\w+-]+)*"


def scheme_of(location: str | os.PathLike[str]) -> str | None:
    """None for a path. A `Path` keeps only one of a URL's two slashes."""
    found = re.match(rf"({_SCHEME}):/", os.fspath(location))
    return found[1].lower() if found else None


def shown(url: str | os.PathLike[str]) -> str:
    """Without its user, password and query, even where those hold characters that a URL should not."""
    scheme = scheme_of(url)
    if scheme is None:
        return os.fspath(url)
    rest = os.fspath(url).partition(":/")[2].removeprefix("/")
    address, *query = re.split(r"[?#]", rest, maxsplit=1)
    if "@" in "".join(query) and ":" in address:  # the `?` may be part of a password
        return f"{scheme}://..."
    user, _, place = address.rpartition("@")
    is_revision = scheme == "hf" and "/" in user and ":" not in user  # as in hf://datasets/team/rows@main
    return f"{scheme}://{address if is_revision else place}"


def without_credentials(text: str, words: Iterable[str]) -> str:
    """For a message that may quote these words of a command line: as they are, as a path, or by `repr`."""
    urls = [found[0] for word in words if (found := re.search(rf"{_SCHEME}:/.*[@?#].*", word, re.DOTALL))]
    for url in sorted(urls, key=len, reverse=True):
        for form in (url, str(PurePath(url))):
            text = text.replace(form, shown(url)).replace(repr(form)[1:-1], shown(url))
    return text


def refuse_url(path: str | os.PathLike[str]) -> None:
    """For where a file is expected."""
    if scheme_of(path):
        raise UsageError(
            f"{shown(path)} is a URL, and this takes a local file. `tunedb pull URL --db FILE` fetches a shared store, "
            "and `tunedb push URL --db FILE` adds to one. Download any other file first"
        )
