"""`tunedb push`."""

import logging
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ...core import settings
from ...core.errors import DatabaseError, TunedbError, UsageError
from ...core.files import scratch
from ...core.records import Batch, Item, OpSpec, Override
from ...core.settings import PathLike
from ...lookup.catalog import Catalog
from ...store.connection import connect, explained
from ...store.reader import Reader
from ..contents import items_in, items_of, write
from . import index_cache, objects
from .keys import Keyed, keyed, op_of, subject_of, with_scrubbed
from .objects import Block, Part
from .packing import ANY_GPU, Packer, folder_of
from .store import Listed, Opened, Progress, Store, clash
from .transfer import Transfer

log = logging.getLogger("tunedb")


def push(
    url: PathLike,
    db: PathLike | None = None,
    *,
    ops: Sequence[str] = (),
    gpu: str | None = None,
    progress: Progress | None = None,
) -> Transfer:
    """Add to a shared store the rows, pins, bans and reverts that it lacks. The database is only read.

    url: a folder, or a URL such as `s3://bucket/tunedb`, `gs://bucket/tunedb` or `hf://datasets/team/tunedb`.
    db: by default, the database that `tune` writes to.
    ops, gpu: only the rows of these.
    progress: called with the fraction done and the step in hand.

    The result has the new `measurements` and `decisions`, the `objects` and `bytes` written, and what was `skipped`.
    """
    [path] = settings.as_paths(db or settings.writable_database())
    store = Store(url, writing=True, may_be_new=True)
    with scratch() as folder, _snapshot(path, folder / "snapshot.db") as reader:
        names, model = _resolved(reader, [ops] if isinstance(ops, str) else ops, gpu)
        opened = _indexes(store)
        outbox = _Outbox({key for entry in opened.values() for block in entry.index.blocks for key in block.keys})
        total, is_scrubbed = len(reader.op_names()), False
        for original, scrubbed in with_scrubbed(items_of(reader, names, model)):
            outbox.consider(original, scrubbed)
            is_scrubbed = is_scrubbed or original is not scrubbed
            if progress and isinstance(original.item, OpSpec):
                progress(0.4 * len(outbox.specs) / total, "finding what is new")
        if outbox.doubtful:
            for entry in _news_among(outbox, store, opened, folder / "union.db"):
                outbox.send(entry)
    done = Transfer(store.shown, path, outbox.measurements, outbox.decisions, skipped=store.skipped)
    if progress and outbox.packers:
        progress(0.5, "packing")
    contents = [*outbox.objects()]  # all are checked before any is written
    for place, content in contents:
        listed = store.add(place, content)
        opened[listed] = Opened(listed, objects.index_of(content, place, listed.size), content)
        done.objects, done.bytes = done.objects + 1, done.bytes + listed.size
        if progress:
            progress(0.7 + 0.3 * done.objects / len(contents), "sending")
    if not store.is_folder:
        index_cache.save(store.shown, {o.name: entry.head[: entry.index.start] for o, entry in opened.items()})
    store.publish()
    if is_scrubbed and done.objects:
        log.warning(
            "%s names this machine or a user, and the store's rows do not. For their digest, pull them into a new file",
            path,
        )
    return done


@contextmanager
def _snapshot(path: Path, copy: Path) -> Iterator[Reader]:
    """A job that is still tuning waits only for this copy."""
    Reader(path).close()  # which says what is wrong with the file
    try:
        with explained(path), closing(connect(path, create=False)) as connection:
            connection.execute("VACUUM INTO ?", [str(copy)])
    except DatabaseError as error:
        raise type(error)(f"while copying it to {copy.parent.parent}: {error}") from error
    with closing(Reader(copy)) as reader:
        reader.path = path  # for its messages
        yield reader


def _resolved(reader: Reader, ops: Sequence[str], gpu: str | None) -> tuple[list[str], str | None]:
    """The stored names of the ops and of the GPU. Each must choose something."""
    with Catalog(reader.path) as catalog:
        versions = {op: catalog.every_version([op]) for op in ops}
        model = None if gpu is None else catalog.target(gpu).gpu
    listing = f"`tunedb list --db {shlex.quote(str(reader.path))}` shows what it has"
    for op, names in versions.items():
        if not _has_any(reader, names, model):
            where = f" on {model}" if model else ""
            raise UsageError(f"nothing was pushed, since {reader.path} has no rows of {op}{where}; {listing}")
    if model and not ops and not _has_any(reader, (), model):
        raise UsageError(f"nothing was pushed, since {reader.path} has no rows of {model}; {listing}")
    return [name for names in versions.values() for name in names], model


def _has_any(reader: Reader, ops: Sequence[str], gpu: str | None) -> bool:
    """A pin or a ban counts as a row, but one for every GPU does not count for this one."""
    for item in items_of(reader, ops, gpu):
        if isinstance(item, Batch) or (isinstance(item, Override) and gpu in (None, item.gpu)):
            return True
    return False


def _indexes(store: Store) -> dict[Listed, Opened]:
    """A disk may damage a file unnoticed, so a folder's objects are checked whole before a push relies on them."""
    cached = {} if store.is_folder else index_cache.load(store.shown)

    def open_one(listed: Listed) -> Opened:
        if head := cached.get(listed.name):
            with suppress(objects.Unusable):
                return Opened(listed, objects.index_of(head, listed.folder, listed.size), head)
        entry = store.open(listed, whole=store.is_folder)
        return Opened(listed, entry.index, entry.head[: entry.index.start])

    store.look()
    return store.gather(lambda _: True, open_one)


class _Outbox:
    """Sorts items into those that the store has, those that it lacks, and those that it has in another form."""

    def __init__(self, held: set[str]) -> None:
        self._held, self._subjects = held, {*map(subject_of, held)}
        self._asked: set[str] = set()
        self.doubtful: list[Keyed] = []
        self.packers: dict[str, Packer] = {}
        self.specs: dict[str, OpSpec] = {}
        self._new_specs: list[Keyed] = []
        self.measurements = self.decisions = 0

    def consider(self, original: Keyed, scrubbed: Keyed) -> None:
        if isinstance(scrubbed.item, OpSpec):
            self.specs[scrubbed.item.name] = scrubbed.item
        pairs = zip(original.keys, scrubbed.keys, strict=True)
        lacking = {key for as_it_is, key in pairs if as_it_is not in self._held and key not in self._held}
        if scrubbed.key in lacking and subject_of(scrubbed.key) not in self._subjects:
            self.send(scrubbed)
        elif lacking - self._asked:  # one batch is enough to carry its run's record
            self._asked |= lacking
            self.doubtful.append(scrubbed)

    def send(self, entry: Keyed) -> None:
        if self._held.issuperset(entry.keys):
            return
        self._held.update(entry.keys)
        if isinstance(entry.item, OpSpec):
            self._new_specs.append(entry)
            return
        self._packer(folder_of(entry.item)).add(entry)
        if isinstance(entry.item, Batch):
            self.measurements += len(entry.item.rows)
        else:
            self.decisions += 1

    def objects(self) -> Iterator[tuple[str, bytes]]:
        """With their folders. Reverts and bans go first, so a push that is cut short leaves no run without them."""
        declared = {op for packer in self.packers.values() for op in packer.ops}
        for entry in self._new_specs:
            if op_of(entry.item) not in declared:
                self._packer(ANY_GPU).add(entry)
        for folder in sorted(self.packers, key=lambda folder: (folder != ANY_GPU, folder)):
            for content in self.packers[folder].objects(self.specs):
                yield folder, content

    def _packer(self, folder: str) -> Packer:
        if folder not in self.packers:
            self.packers[folder] = Packer(folder)
        return self.packers[folder]


def _news_among(outbox: _Outbox, store: Store, opened: dict[Listed, Opened], union: Path) -> Iterator[Keyed]:
    """The store's form may be the earlier one, or the later, or the one before a prune. Merging the two tells which."""
    subjects = {subject_of(key) for entry in outbox.doubtful for key in entry.keys}
    fetched = _blocks_about(subjects, store, opened)
    theirs = [item for _, items in store.unpacked(fetched, {}) for item in items]
    ours = [entry.item for entry in outbox.doubtful]
    specs = [outbox.specs[op] for op in {*map(op_of, ours)} if op]
    _require_no_clash(specs, theirs, store)
    write(union, theirs)
    before = {key for item in items_in(union) for key in keyed(item).keys}
    write(union, [*specs, *ours])
    for entry in map(keyed, items_in(union)):
        if not before.issuperset(entry.keys):
            before.update(entry.keys)
            yield entry


def _blocks_about(subjects: Collection[str], store: Store, opened: dict[Listed, Opened]) -> dict[Listed, list[Part]]:
    def is_about(block: Block) -> bool:
        return any(subject_of(key) in subjects for key in block.keys)

    def fetch(listed: Listed) -> list[Part]:
        entry = opened.get(listed) or store.open(listed)
        return store.fetch(entry, lambda block: is_about(block) and source.get(block.sha256, listed) == listed)

    # Each object repeats its ops' declarations, and one copy is enough.
    source = {block.sha256: listed for listed, entry in opened.items() for block in entry.index.blocks}
    return {listed: parts for listed, parts in store.gather(lambda _: True, fetch).items() if parts}


def _require_no_clash(specs: Iterable[OpSpec], theirs: Sequence[Item], store: Store) -> None:
    declared = [item for item in theirs if isinstance(item, OpSpec)]
    for spec in specs:
        for other in declared:
            if difference := clash(other, spec):
                raise TunedbError(
                    f"nothing was pushed, since {store.shown} holds another op called {spec.name}, {difference}. "
                    "Rename yours, or choose the other ops with --op"
                )
