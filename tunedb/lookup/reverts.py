"""Taking a run back, and letting it count again."""

from collections.abc import Collection, Iterable
from pathlib import Path

from ..core import settings
from ..core.errors import UsageError
from ..core.records import Revert, original_of
from ..core.stamps import reverted_by, stamp_after
from ..core.urls import refuse_url
from .catalog import Catalog

SHORTEST = 4  # characters that may stand for a whole uid


def revert(uid: str | Iterable[str], db: settings.PathLike | None = None, *, undo: bool = False) -> list[str]:
    """Take a run back, so that its rows count nowhere. They stay in the file. Gives the whole uid of each.

    uid: One or several, as `runs` lists them, or the start of each. A run that `db` lacks needs its whole uid.
    db: The file to store the revert in, which must exist. By default, the first layer that can be written.
    undo: Let a reverted run count again.
    """
    from ..store.writer import Writer

    refuse_url(db or "")
    path = settings.writable_database() if db is None else settings.as_paths(db)[0]
    if db is not None and not path.exists():
        raise UsageError(f"{path} does not exist. Name the database that has the run, or none to use the layers")
    with Catalog([*filter(Path.exists, [path])]) as own, Catalog() as layers:
        earlier = [*own.reverts(), *layers.reverts()]
        known = _uids_in(own) | _uids_in(layers)
        nearby = known if db is None else _uids_in(own)
        reverted = reverted_by(own.reverts()) | reverted_by(layers.reverts())
    starts = [uid] if isinstance(uid, str) else uid
    wholes = [start if start in known else _completed(start, nearby) for start in starts]
    uids = [*dict.fromkeys(map(original_of, wholes))]
    if undo and (counting := [found for found in uids if found not in reverted]):
        raise UsageError(f"the run {counting[0]} is not reverted; `tunedb runs` shows which are")
    words = [Revert(found, stamp_after(word.stamp for word in earlier if word.uid == found), undo) for found in uids]
    with Writer(path) as writer:
        writer.decide(words)
    return uids


def home_of(uid: str, db: Path | None) -> Path | None:
    """The file that has this run's rows: `db`, or else the strongest layer that does."""
    with Catalog(db or []) as own, Catalog(quiet=True) as layers:
        for reader in (*own.readers, *layers.readers):
            if uid in map(original_of, reader.run_uids()):
                return reader.path
    return None


def _uids_in(catalog: Catalog) -> set[str]:
    stored = {uid for reader in catalog.readers for uid in reader.run_uids()}
    return {*stored, *map(original_of, stored), *(word.uid for word in catalog.reverts())}


def _completed(start: str, known: Collection[str]) -> str:
    matches = sorted(uid for uid in known if start and uid.startswith(start))
    if not matches:
        raise UsageError(f"no run has the uid {start!r}; `tunedb runs` lists them")
    if matches[1:] or len(start) < SHORTEST:
        raise UsageError(f"{start!r} is too short to name one run; give its whole uid, such as {matches[0]}")
    return matches[0]
