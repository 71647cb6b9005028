"""tunedb stores no host, user or home folder. But a person may type one into a label, or an error may quote one.

Such texts are scrubbed when they are first stored, so that a database has the digest of its own export or push. They
are scrubbed again as they leave, since an earlier release stored them as they were. A digest itself scrubs nothing, or
one file would have another on each machine.
"""

import getpass
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from .records import Batch, Item, Run

ItemT = TypeVar("ItemT", bound=Item)


def anonymous(items: Iterable[ItemT]) -> Iterator[ItemT]:
    scrub = cache(scrubber())

    @cache
    def run_of(run: Run) -> Run:
        return replace(run, label=scrub(run.label), revision=scrub(run.revision))

    for item in items:
        if isinstance(item, Batch):
            rows = [m._replace(reason=scrub(m.reason)) if m.reason else m for m in item.rows]
            item = item._replace(run=run_of(item.run), rows=rows)
        yield item


def scrubber() -> Callable[[str | None], str | None]:
    """A name that is a plain word, such as `root`, counts only in a path or an account. Any other counts anywhere."""
    host, homes = socket.gethostname(), [r"/(home|Users)/[^/\s]+"]
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name and no home
        names[getpass.getuser()] = "USER"
        homes += filter(None, [re.escape(str(Path.home()).rstrip("/"))])
    home = re.compile(rf"(?<![\w~])({'|'.join(homes)})(?![\w-])")
    name = re.compile(rf"(?<![^\W_])({'|'.join(map(re.escape, filter(None, names)))})(?![^\W_])")

    def in_word(word: re.Match[str]) -> str:
        is_place = re.search(r"""(^|["'(=:,.])[/~]|@|^(user|host)(name)?[=:]""", word[0], re.IGNORECASE)
        return name.sub(lambda found: names[found[0]] if is_place or not found[0].isalpha() else found[0], word[0])

    return lambda text: text and re.sub(r"\S+", in_word, home.sub("~", text))
