"""URLs, which name a shared store and never a file, and which may hold credentials."""

import os
import re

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


def refuse_url(path: str | os.PathLike[str]) -> None:
    """For where a file is expected."""
    if scheme_of(path):
        raise UsageError(
            f"{shown(path)} is a URL, and this takes a local file. `tunedb pull URL --db FILE` fetches a shared store, "
            "and `tunedb push URL --db FILE` adds to one. Download any other file first"
        )
