"""From items to objects."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...core.errors import TunedbError
from ...core.records import Batch, Item, OpSpec, Override
from . import objects
from .keys import Keyed, keyed, op_of
from .objects import Part

ANY_GPU = "any-gpu"  # the folder of what holds for every GPU
BLOCK_TEXT, OBJECT_TEXT = 256 << 10, 64 << 20  # bytes of text at which the next one begins


def folder_for(gpu: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9]+", gpu))[:100] or ANY_GPU


def folder_of(item: Item) -> str:
    if isinstance(item, Batch):
        return folder_for(item.target.gpu)
    return folder_for(item.gpu) if isinstance(item, Override) and item.gpu else ANY_GPU


@dataclass
class _Draft:
    """A block that is being filled."""

    op: str
    run: str
    started_at: str
    texts: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    size: int = 0


class Packer:
    """Makes one folder's objects. Only the blocks of the op in hand are held unpacked."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.ops: set[str] = set()  # those that its objects will declare
        self._drafts: dict[str, _Draft] = {}  # by the run's uid
        self._parts: list[tuple[str, Part]] = []  # each with its run's start
        self._run_keys: set[str] = set()
        self._op = ""

    def add(self, entry: Keyed) -> None:
        item, op = entry.item, op_of(entry.item)
        if op:
            self.ops.add(op)
        if isinstance(item, OpSpec):
            return
        if op != self._op:
            self._close_all()
            self._op = op
        uid, started_at = (item.run.uid, item.run.started_at) if isinstance(item, Batch) else ("", "")
        draft = self._drafts.setdefault(uid, _Draft(op, uid, started_at))
        draft.texts.append(entry.text)
        draft.keys.append(entry.key)
        draft.size += len(entry.text)
        if entry.run_key and entry.run_key not in self._run_keys:
            # The run's record goes in a small block, since it is fetched again by whoever has a later copy.
            self._run_keys.add(entry.run_key)
            draft.keys.append(entry.run_key)
            self._close(uid)
        elif draft.size >= BLOCK_TEXT:
            self._close(uid)

    def objects(self, specs: Mapping[str, OpSpec], replaces: Sequence[str] = ()) -> Iterator[bytes]:
        """Each is read back first, since a reader skips all of an object for one row that it cannot take."""
        self._close_all()
        # A reader then finds an op's blocks side by side, and its newest runs together.
        self._parts.sort(key=lambda entry: (entry[1][0].kind == "batches", entry[1][0].op, entry[0], entry[1][0].run))
        groups: list[list[Part]] = [[]]
        size = 0
        for _, part in self._parts:
            if size >= OBJECT_TEXT:
                groups.append([])
                size = 0
            groups[-1].append(part)
            size += part[0].text_size
        without_rows = self.ops - {block.op for _, (block, _) in self._parts}
        for group in groups:
            ops = {block.op for block, _ in group if block.op} | without_rows
            parts = [*(_declaration(specs[op]) for op in sorted(ops)), *group]
            if parts:
                yield self._checked(parts, replaces)

    def _checked(self, parts: Sequence[Part], replaces: Sequence[str]) -> bytes:
        content = objects.assembled(self._folder, replaces, parts)
        try:
            if len(content) > objects.MAX_BYTES:
                raise objects.Unusable(f"is over the limit of {objects.MAX_BYTES >> 20} MiB")
            objects.index_of(content, self._folder, len(content))
            objects.items_in(parts)
        except objects.Unusable as error:
            raise TunedbError(f"the rows of {self._folder} are not sent, since their object {error}") from None
        return content

    def _close(self, uid: str) -> None:
        draft = self._drafts.pop(uid)
        kind: objects.Kind = "batches" if draft.started_at or uid else "decisions"
        self._parts.append((draft.started_at, objects.part_of(kind, draft.op, uid, "".join(draft.texts), draft.keys)))

    def _close_all(self) -> None:
        for uid in [*self._drafts]:
            self._close(uid)


def _declaration(spec: OpSpec) -> Part:
    entry = keyed(spec)
    return objects.part_of("declaration", spec.name, "", entry.text, entry.keys)
