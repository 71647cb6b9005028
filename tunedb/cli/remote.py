"""Commands that move rows to and from a shared store."""

import atexit
import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ..report.amounts import many
from .common import Db, Gpu, Json, OnlyOps, print_json
from .progress import show_progress

if TYPE_CHECKING:
    from ..sharing.remote.transfer import Transfer

YOUNG_OBJECTS = 200_000  # that are made between two collections of garbage

Url = Annotated[str, typer.Argument(metavar="URL", help="A folder, or a URL of s3, gs or hf.")]


def push(url: Url, db: Db = None, ops: OnlyOps = None, gpu: Gpu = None, as_json: Json = False) -> None:
    """Add to a shared store the rows, pins, bans and reverts that it lacks."""
    from ..sharing.remote import pushing

    with _at_work() as progress:
        done = pushing.push(url, db, ops=ops or (), gpu=gpu, progress=progress)
    if as_json:
        print_json(asdict(done))
    elif done.objects:
        _say(f"Pushed {_news(done)} to {done.store}")
    else:
        _say(f"Nothing new: {done.store} has all of it")


def pull(
    url: Annotated[str, typer.Argument(metavar="URL", help="A folder, or a URL of s3, gs, hf or https.")],
    db: Db = None,
    ops: OnlyOps = None,
    gpu: Gpu = None,
    digest: Annotated[
        str | None, typer.Option(metavar="sha256:...", help="Change nothing unless the database then has this digest.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Change nothing if an object cannot be used.")] = False,
    as_json: Json = False,
) -> None:
    """Merge what is new in a shared store into a database, which is created if need be."""
    from ..sharing.remote import pulling

    with _at_work() as progress:
        done = pulling.pull(url, db, ops=ops or (), gpu=gpu, digest=digest, strict=strict, progress=progress)
    if as_json:
        print_json(asdict(done))
        return
    if done.measurements or done.decisions:
        _say(f"Pulled {_news(done)} into {done.db}")
    else:
        _say(f"Nothing new for {done.db}")
    if done.digest:
        _say(done.digest)


def compact(url: Url, as_json: Json = False) -> None:
    """Join a shared store's objects into few, while it is in use. No row is dropped."""
    from ..sharing.remote import compacting

    with _at_work() as progress:
        done = compacting.compact(url, progress=progress)
    if as_json:
        print_json(asdict(done))
    elif done.replaced:
        _say(f"Compacted {many(done.replaced, 'object')} into {done.written:,} in {done.store}")
    else:
        _say(f"Nothing to compact in {done.store}")


@contextmanager
def _at_work() -> Iterator[Callable[[float, str], None]]:
    """The storage libraries log each retry with its URL or headers, which may hold credentials."""
    logging.getLogger().addHandler(logging.NullHandler())
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
    # Importing one makes a great many objects that never die. Searching those for garbage is a fifth of a short pull.
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)
    with show_progress() as progress:
        yield progress


def _news(done: "Transfer") -> str:
    parts = []
    if done.measurements:
        parts.append(many(done.measurements, "measurement"))
    if done.decisions:
        parts.append(many(done.decisions, "pin, ban or revert", "pins, bans or reverts"))
    return f"{' and '.join(parts) or 'declarations of ops'} ({done.bytes / 1000:,.1f} kB)"


def _say(line: str) -> None:
    from ..report.tables import say

    say(line)
