"""`tunedb compact`.

The union is written before anything is deleted, and only what went into it is. A new object names those that it
replaces, and its own name is a hash of that. So it is never one of them or of their forebears, and two compactions at
once cannot each delete what the other relies on.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...core.files import scratch
from ...core.records import Item, OpSpec
from ...core.settings import PathLike
from ..contents import items_in, write
from .keys import keyed
from .objects import Part
from .packing import Packer
from .store import Listed, Progress, Store

log = logging.getLogger("tunedb")


@dataclass
class Compacted:
    store: str  # its URL, with no credentials
    replaced: int = 0
    written: int = 0
    skipped: dict[str, str] = field(default_factory=dict)


def compact(url: PathLike, *, progress: Progress | None = None) -> Compacted:
    """Join each GPU's objects in a shared store, while others push and pull. No row is dropped.

    progress: called with the fraction done and the step in hand.

    The result has the number of objects `replaced` and `written`, and those that were `skipped` and left as they are.
    """
    store = Store(url, writing=True)
    done = Compacted(store.shown, skipped=store.skipped)
    folders = sorted({listed.folder for listed in store.look()})
    for number, folder in enumerate(folders):
        if progress:
            progress((number + 0.1) / len(folders), f"compacting {folder}")
        replaced, written = _compact(store, folder)
        done.replaced += replaced
        done.written += written
    if protected := [listed.name for listed in store.listed if store.is_protected(listed)]:
        done.skipped |= dict.fromkeys(protected, "is another user's, in a sticky folder")
        log.warning(
            "left %d of the objects in %s, which are other users' and lie in sticky folders. "
            "They can compact their own, or the folders' owners can run `chmod -t`",
            len(protected),
            store.shown,
        )
    store.publish()
    return done


def _compact(store: Store, folder: str) -> tuple[int, int]:
    def fetch(listed: Listed) -> tuple[Sequence[str], list[Part]]:
        opened = store.open(listed, whole=True)
        return opened.index.replaces, store.fetch(opened, lambda _: True)

    store.look()
    found = store.gather(lambda listed: listed.folder == folder and not store.is_protected(listed), fetch)
    origins = {tuple(replaces) or listed for listed, (replaces, _) in found.items()}
    if len(origins) < 2:  # one push, or one compaction
        return 0, 0
    store.require_right_to_delete(folder)  # or the union would only make the store grow
    read: list[Listed] = []

    def items() -> Iterator[Item]:
        for listed, unpacked in store.unpacked({listed: parts for listed, (_, parts) in found.items()}, {}):
            yield from unpacked
            read.append(listed)

    packer, specs = Packer(folder), {}
    with scratch() as drafts:
        write(drafts / "union.db", items())
        if len(read) < 2:
            return 0, 0
        for item in items_in(drafts / "union.db"):
            packer.add(keyed(item))
            if isinstance(item, OpSpec):
                specs[item.name] = item
    written = [store.add(folder, content) for content in packer.objects(specs, [listed.sha256 for listed in read])]
    store.delete(read)
    store.publish()
    return len(read), len(written)
