"""A store's objects: listing them while they change, fetching and checking their blocks, and adding more."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from ...core.errors import TunedbError, UsageError
from ...core.records import Item, OpSpec
from ...core.settings import PathLike
from ...core.urls import scheme_of
from . import manifest, objects
from .folder import Folder
from .objects import Block, Index, Part, Unusable
from .place import Place, Span, explained

log = logging.getLogger("tunedb")

T = TypeVar("T")
Progress = Callable[[float, str], None]

FIRST_READ = 16 << 10  # bytes, which hold most objects' index, and all of a small one
MAX_SPANS = 32  # requests for one object's blocks
THREADS = 16
ROUNDS = 40  # of listing again, while others change the store
MISSES = 5  # of one object that stays listed, before it counts as missing
MANY_OBJECTS = 500
NAMED = 10  # foreign files, each in a line of its own

_NAME = re.compile(r"([A-Za-z0-9-]{1,100})/([0-9a-f]{64})\.jsonl\.gz")
_EXPECTED = manifest.NAME, "README.md", "lost+found/"


class Listed(NamedTuple):
    folder: str
    sha256: str
    size: int

    @property
    def name(self) -> str:
        return f"{self.folder}/{self.sha256}.jsonl.gz"


@dataclass(frozen=True)
class Opened:
    """An object whose index has been read, with the bytes that this took."""

    listed: Listed
    index: Index
    head: bytes


def place_at(url: PathLike, *, writing: bool) -> Place:
    text, scheme = os.fspath(url), scheme_of(url)
    if not text:
        raise UsageError("the store's URL is empty; give a folder, or a URL such as s3://bucket/tunedb")
    if scheme is None:
        return Folder(Path(text))
    rest = text.partition(":/")[2]
    if scheme in ("file", "local"):
        return Folder(Path(unquote(re.sub(r"^\w+:(//(localhost(?=/))?)?", "", text))))
    text = f"{scheme}://{rest.removeprefix('/')}"
    if scheme in ("http", "https"):
        from .web import Web

        web = Web(text)
        if writing:
            web.refuse_changes()
        return web
    from .buckets import Bucket, HubRepository

    return HubRepository(text) if scheme == "hf" and not text.startswith("hf://buckets/") else Bucket(text)


class Store:
    """One command's view of a store. With `strict`, an object that cannot be used is an error."""

    def __init__(self, url: PathLike, *, writing: bool, may_be_new: bool = False, strict: bool = False) -> None:
        self._place = place_at(url, writing=writing)
        self._may_be_new, self._strict = may_be_new, strict
        self.shown, self.is_folder = self._place.shown, isinstance(self._place, Folder)
        self.listed: list[Listed] = []  # at the last look
        self.foreign: set[str] = set()
        self.skipped: dict[str, str] = {}  # objects, with the reason
        self._reads: list[int] = []

    @property
    def bytes_read(self) -> int:
        return sum(self._reads)

    def look(self) -> list[Listed]:
        """A listing takes time, so it can miss both a compaction's new object and those that it then deletes.

        Two in a row, between which nothing went, miss nothing that was there before the first.
        """
        files = self._files()
        for _ in range(ROUNDS):
            earlier, files = files, self._files()
            if earlier.keys() <= files.keys():
                break
        self.listed = _objects_among(files)
        self._name_foreign(files.keys() - {listed.name for listed in self.listed} - {*_EXPECTED})
        return self.listed

    def gather(
        self, is_wanted: Callable[[Listed], bool], work: Callable[[Listed], T], progress: Progress | None = None
    ) -> dict[Listed, T]:
        """Do the work on each wanted object of the last look. If one has gone, its successor is looked for."""
        results: dict[Listed, T] = {}
        misses: dict[Listed, int] = {}
        for _ in range(ROUNDS):
            todo = [o for o in self.listed if o not in results and o.name not in self.skipped and is_wanted(o)]
            gone = []
            with closing(self._attempts(todo, work)) as attempts:
                for number, (listed, attempt) in enumerate(attempts, 1):
                    try:
                        results[listed] = attempt()
                    except FileNotFoundError:
                        gone.append(listed)
                        misses[listed] = misses.get(listed, 0) + 1
                    except Unusable as error:
                        self.skip(listed, str(error))
                    if progress:
                        progress(number / len(todo), "reading the store")
            if not gone:
                return results
            for listed in gone:
                if misses[listed] == MISSES:
                    self.skip(listed, f"is listed, but is not there. A push writes {manifest.NAME} anew")
            time.sleep(0.1 * (max(map(misses.__getitem__, gone)) - 1))  # a manifest follows a deletion shortly
            self.look()
        raise TunedbError(f"{self.shown} keeps changing under this command. Try again, with fewer compactions at once")

    def open(self, listed: Listed, *, whole: bool = False) -> Opened:
        if listed.size > objects.MAX_BYTES:
            raise Unusable(f"has {listed.size >> 20:,} MiB, and is over the limit of {objects.MAX_BYTES >> 20}")
        if listed.size < 1:
            raise objects.damaged("it is empty")
        [head] = self._read(listed.name, [(0, min(listed.size, FIRST_READ))])
        needed = min(listed.size, objects.index_end(head))
        end = listed.size if whole else needed
        if end > len(head):
            head += self._read(listed.name, [(len(head), end)])[0]
        index = objects.index_of(head, listed.folder, listed.size)
        if whole or len(head) == listed.size:
            _require_hash(head, listed.sha256)
        return Opened(listed, index, head)

    def fetch(self, opened: Opened, is_wanted: Callable[[Block], bool]) -> list[Part]:
        """Those blocks, and the declarations of their ops."""
        listed, index, head = opened.listed, opened.index, opened.head
        chosen = [is_wanted(block) for block in index.blocks]
        ops = {block.op for block, is_chosen in zip(index.blocks, chosen, strict=True) if is_chosen}
        wanted = [
            (block, span)
            for block, span, is_chosen in zip(index.blocks, index.spans, chosen, strict=True)
            if is_chosen or (block.kind == "declaration" and block.op in ops)
        ]
        if len(wanted) == len(index.blocks) and len(head) < listed.size:
            head += self._read(listed.name, [(len(head), listed.size)])[0]
            _require_hash(head, listed.sha256)
        spans = _few([span for _, span in wanted if span[1] > len(head)])
        pieces = [((0, len(head)), head), *zip(spans, self._read(listed.name, spans) if spans else (), strict=True)]
        parts = []
        for block, (start, end) in wanted:
            offset, piece = next((first, piece) for (first, last), piece in pieces if first <= start and end <= last)
            packed = piece[start - offset : end - offset]
            _require_hash(packed, block.sha256)
            parts.append((block, packed))
        return parts

    def unpacked(
        self, fetched: Mapping[Listed, Sequence[Part]], specs: Mapping[str, OpSpec]
    ) -> Iterator[tuple[Listed, list[Item]]]:
        """Each object's items. It is skipped if it declares an op otherwise than `specs` or an earlier object does."""
        known = {name: [spec] for name, spec in specs.items()}
        for listed in sorted(fetched):
            try:
                items = objects.items_in(fetched[listed])
                declared = [item for item in items if isinstance(item, OpSpec)]
                for spec in declared:
                    for other in [*known.get(spec.name, ()), *declared]:
                        if difference := clash(spec, other):
                            raise Unusable(f"holds another op called {spec.name}, {difference}. Rename one of them")
            except Unusable as error:
                self.skip(listed, str(error))
                continue
            for spec in declared:
                if spec not in known.setdefault(spec.name, []):
                    known[spec.name].append(spec)
            yield listed, items

    def skip(self, listed: Listed, reason: str) -> None:
        if self._strict:
            raise TunedbError(f"nothing was changed, since {listed.name} in {self.shown} {reason}")
        if listed.name not in self.skipped:
            log.warning("skipped %s in %s, which %s", listed.name, self.shown, reason)
        self.skipped[listed.name] = reason

    def add(self, folder: str, content: bytes) -> Listed:
        listed = Listed(folder, hashlib.sha256(content).hexdigest(), len(content))
        with explained(self._place, "write to"):
            self._place.write(listed.name, content)
        return listed

    def delete(self, gone: Collection[Listed]) -> None:
        with explained(self._place, "delete from"):
            self._place.delete([listed.name for listed in gone])

    def is_protected(self, listed: Listed) -> bool:
        return self._place.is_protected(listed.name)

    def require_right_to_delete(self, folder: str) -> None:
        """A bucket tells only when one tries, so this deletes an object that cannot exist."""
        self.delete([Listed(folder, "0" * 64, 0)])

    def publish(self) -> None:
        """Make the manifest true. Whoever writes it looks again afterwards, so the last to write has seen it all."""
        written = None
        try:
            for _ in range(ROUNDS):
                files = self._files()
                sizes = {listed.name: listed.size for listed in _objects_among(files)}
                stored = self._manifest(files[manifest.NAME]) if manifest.NAME in files else None
                if not sizes or stored == sizes:
                    return
                if written and stored and stored != written and written.keys() & sizes.keys() <= stored.keys():
                    return  # a later writer has listed all that this one did, and will look again itself
                with explained(self._place, "write to"):
                    self._place.write(manifest.NAME, manifest.encoded(sizes))
                written = sizes
        except TunedbError as error:
            raise TunedbError(
                f"{error}. The rows are stored, but a pull over HTTP may lack them until a push renews {manifest.NAME}"
            ) from None
        log.warning("%s keeps changing, so its %s is left to those who change it", self.shown, manifest.NAME)

    def _manifest(self, listed_size: int) -> dict[str, int] | None:
        with suppress(FileNotFoundError, TunedbError):  # another writer may replace it in the middle of the read
            [content] = self._read(manifest.NAME, [(0, min(listed_size + FIRST_READ, manifest.MAX_BYTES))])
            return manifest.decoded(content)
        return None

    def _files(self) -> dict[str, int]:
        try:
            with explained(self._place, "list", may_be_missing=True):
                return self._place.files()
        except FileNotFoundError:
            if self._may_be_new:
                return {}
        raise TunedbError(f"there is no store at {self.shown}. Check the URL and your access; `tunedb push` makes one")

    def _read(self, name: str, spans: Sequence[Span]) -> list[bytes]:
        with explained(self._place, f"read {name} in", may_be_missing=True):
            pieces = self._place.read(name, spans)
        self._reads.append(sum(map(len, pieces)))
        return pieces

    def _attempts(
        self, todo: Sequence[Listed], work: Callable[[Listed], T]
    ) -> Generator[tuple[Listed, Callable[[], T]], None, None]:
        """Over a network they run side by side."""
        if self.is_folder:
            yield from ((listed, partial(work, listed)) for listed in todo)
            return
        pool = ThreadPoolExecutor(THREADS)
        try:
            yield from [(listed, pool.submit(work, listed).result) for listed in todo]
        finally:
            pool.shutdown(cancel_futures=True)

    def _name_foreign(self, names: set[str]) -> None:
        new = sorted(names - self.foreign)
        self.foreign |= names
        for name in new[:NAMED]:
            log.warning("skipped %.200s in %s, which is not an object of a store", name, self.shown)
        if new[NAMED:]:
            log.warning("skipped %d more such files", len(new[NAMED:]))


def clash(one: OpSpec, other: OpSpec) -> str | None:
    """Why no database can hold both."""
    if one.name != other.name:
        return None
    if one.sizes.keys() != other.sizes.keys():
        return f"with the sizes {', '.join(one.sizes)} and not {', '.join(other.sizes)}"
    for name, value in one.trait_defaults.items():
        if other.trait_defaults.get(name, value) != value:
            return f"whose {name} is {value!r} by default and not {other.trait_defaults[name]!r}"
    return None


def _objects_among(files: Mapping[str, int]) -> list[Listed]:
    matches = filter(None, map(_NAME.fullmatch, files))
    return sorted(Listed(match[1], match[2], files[match[0]]) for match in matches)


def _require_hash(content: bytes, sha256: str) -> None:
    if hashlib.sha256(content).hexdigest() != sha256:
        raise objects.damaged("its bytes do not match their hash")


def _few(spans: Sequence[Span]) -> list[Span]:
    """Joined where they touch, and over all but the widest gaps."""
    if not spans:
        return []
    gaps = [(before[1], after[0]) for before, after in pairwise(spans) if before[1] < after[0]]
    widest = sorted(sorted(gaps, key=lambda gap: gap[0] - gap[1])[: MAX_SPANS - 1])
    edges = [spans[0][0], *(edge for gap in widest for edge in gap), spans[-1][1]]
    return [*zip(edges[::2], edges[1::2], strict=True)]
