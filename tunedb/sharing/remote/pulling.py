"""`tunedb pull`."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from ...core import hardware, registry, settings
from ...core.errors import TunedbError, UsageError
from ...core.files import scratch
from ...core.kernel_names import plain_name
from ...core.records import Item, Target
from ...core.settings import PathLike
from .holdings import Holdings
from .objects import Part
from .packing import ANY_GPU, folder_for
from .store import MANY_OBJECTS, Listed, Progress, Store
from .transfer import Transfer

log = logging.getLogger("tunedb")


def pull(
    url: PathLike,
    db: PathLike | None = None,
    *,
    ops: Sequence[str] = (),
    gpu: str | None = None,
    digest: str | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Transfer:
    """Merge into a database what it lacks of a shared store, in one transaction.

    url: a folder, or a URL such as `s3://bucket/tunedb`, `hf://datasets/team/tunedb` or `https://host/tunedb`.
    db: by default, the database that `tune` writes to. It is created if need be.
    ops, gpu: only the rows of these. Every revert comes all the same.
    digest: change nothing, and raise, unless the database then has this digest. If it has it already, it stays so.
    strict: change nothing, and raise, if an object cannot be used. Otherwise that one is skipped, with a warning.
    progress: called with the fraction done and the step in hand.

    The result has the new `measurements` and `decisions`, the `objects` and `bytes` read, and what was `skipped`.
    """
    [path] = settings.as_paths(db or settings.writable_database())
    wanted_digest = None if digest is None else _digest_name(digest)
    store = Store(url, writing=False, strict=strict)
    done = Transfer(store.shown, path, skipped=store.skipped, digest=wanted_digest)
    with closing(Holdings(path)) as holdings:
        if wanted_digest and path.exists() and _digest_of(path) == wanted_digest:
            return done
        delivery = _Delivery(store, holdings, [ops] if isinstance(ops, str) else ops, progress or _no_progress)
        delivery.fetch(gpu)
        if wanted_digest or delivery.fetched or not path.exists():
            before = holdings.decisions()
            done.measurements = _merge_to(wanted_digest, delivery, path) if wanted_digest else delivery.merge_into(path)
            with closing(Holdings(path)) as after:
                done.decisions = len(after.decisions() - before)
    done.objects, done.bytes = delivery.objects, store.bytes_read
    if len(store.listed) > MANY_OBJECTS:
        log.warning("%s has %d objects; `tunedb compact` makes it quicker to use", store.shown, len(store.listed))
    return done


class _Delivery:
    """The blocks that a database lacks. All are fetched before its lock is taken."""

    def __init__(self, store: Store, holdings: Holdings, ops: Sequence[str], progress: Progress) -> None:
        self._store, self._holdings, self._ops, self._progress = store, holdings, ops, progress
        self._specs = holdings.specs()
        self._ops_seen = {*self._specs}
        self._partly_held: set[Listed] = set()
        self.fetched: Mapping[Listed, Sequence[Part]] = {}
        self.objects = 0

    def fetch(self, gpu: str | None) -> None:
        store = self._store
        if not store.look():
            if store.foreign:
                raise TunedbError(f"{store.shown} is not a store: none of its files was written by `tunedb push`")
            log.warning("nothing has been pushed to %s yet", store.shown)
        folder = gpu and _folder_called(gpu, store)

        def is_wanted(listed: Listed) -> bool:
            return (not folder or listed.folder in (folder, ANY_GPU)) and not self._has_receipt(listed.sha256)

        self.fetched = store.gather(is_wanted, self._fetch_one, lambda done, step: self._progress(0.3 * done, step))
        self._require_a_usable_object()
        for name in self._ops:
            if not any(name in (op, plain_name(op)) for op in self._ops_seen):
                if name not in registry.names():
                    known = ", ".join(sorted(self._ops_seen)) or "none"
                    raise UsageError(f"{store.shown} has no op called {name!r}; its ops are: {known}")
                log.warning("%s has no rows of %s", store.shown, name)

    def merge_into(self, path: Path) -> int:
        """Gives the number of new measurements."""
        from ..contents import add_to  # it imports NumPy, which a pull of nothing new has no time for

        # If a prune came between, what was found in the file may be gone.
        unsure = set() if self._holdings.is_unchanged else self._partly_held
        merged: list[Listed] = []

        def items() -> Iterator[Item]:
            total, done = sum(map(_text_size, self.fetched.values())), 0.0
            for listed, unpacked in self._store.unpacked(self.fetched, self._specs):
                step = _text_size(self.fetched[listed]) / max(1, len(unpacked))
                for item in unpacked:
                    done += step
                    self._progress(0.3 + 0.7 * done / total, "merging")
                    yield item
                merged.append(listed)
            self._require_a_usable_object()

        receipts = (name for listed in merged if listed not in unsure for name in self._receipts_for(listed.sha256))
        count = add_to(path, items(), receipts)
        self.objects = sum(1 for listed in merged if self.fetched[listed])
        return count

    def _fetch_one(self, listed: Listed) -> list[Part]:
        opened = self._store.open(listed)
        blocks, replaces = opened.index.blocks, opened.index.replaces
        self._ops_seen.update(block.op for block in blocks if block.op)
        if replaces and all(map(self._has_receipt, replaces)):
            self._partly_held.add(listed)
            return []
        chosen = {block for block in blocks if self._is_chosen(block.op)}
        held = {block for block in chosen if self._holdings.has(block)}
        if any(block.kind != "declaration" for block in held):
            self._partly_held.add(listed)
        return self._store.fetch(opened, (chosen - held).__contains__)

    def _is_chosen(self, op: str) -> bool:
        return not self._ops or not op or op in self._ops or plain_name(op) in self._ops

    def _receipts_for(self, sha256: str) -> list[str]:
        return [f"{sha256} {op}" for op in self._ops] or [sha256]

    def _has_receipt(self, sha256: str) -> bool:
        receipts = self._holdings.receipts
        return sha256 in receipts or receipts.issuperset(self._receipts_for(sha256))

    def _require_a_usable_object(self) -> None:
        store = self._store
        if store.listed and all(listed.name in store.skipped for listed in store.listed):
            raise TunedbError(f"nothing was changed, since no object of {store.shown} can be used")


def _merge_to(digest: str, delivery: _Delivery, path: Path) -> int:
    """The merge is tried on a copy first."""
    from ..contents import items_in, write

    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch(path.parent) as folder:
        trial = folder / "trial.db"
        write(trial, items_in(path) if path.exists() else ())
        count = delivery.merge_into(trial)
        if (found := _digest_of(trial)) != digest:
            advice = "The store has other rows than those: check its URL, the digest, --op and --gpu"
            if path.exists():
                advice = (
                    "A pull only adds, so a file that has other rows cannot go back: give --db a new file, "
                    "and serve that one. If that fails too, check the URL, the digest, --op and --gpu"
                )
            raise TunedbError(
                f"nothing was changed, since this pull would give {path} the digest {found}, and not {digest}. {advice}"
            )
        try:
            path.hardlink_to(trial)
        except OSError:  # there is such a file
            return delivery.merge_into(path)
    return count


def _folder_called(gpu: str, store: Store) -> str:
    folders = {listed.folder for listed in store.listed} - {ANY_GPU}
    models = [Target(folder.replace("-", " ")) for folder in sorted(folders)]
    folder = folder_for(hardware.find(folder_for(hardware.canonical(gpu)).replace("-", " "), models).gpu)
    if folder not in folders:
        log.warning("%s has no rows of %s", store.shown, gpu)
    return folder


def _digest_name(digest: str) -> str:
    found = re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", digest.strip().lower())
    if found is None:
        raise UsageError(f"{digest!r} is not a digest; give all of what `tunedb digest FILE` prints")
    return f"sha256:{found[1]}"


def _digest_of(path: Path) -> str:
    from ..exporting import digest_of

    return digest_of(path)


def _text_size(parts: Sequence[Part]) -> int:
    return sum(block.text_size for block, _ in parts)


def _no_progress(done: float, step: str) -> None:
    pass
