"""A database as a stream of items, and a stream of items into a database."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ..core.files import drafting
from ..core.records import Batch, Candidate, Item, OpSpec
from ..store.bulk import BulkWriter
from ..store.reader import Reader

Thin = Callable[[Sequence[Batch]], Sequence[Batch]]


@dataclass
class Counts:
    problems: int = 0  # one for each problem and target
    measurements: int = 0
    decisions: int = 0  # pins, bans and reverts

    def counting(self, items: Iterable[Item]) -> Iterator[Item]:
        """For rows in the order of an export."""
        last = None
        for item in items:
            if isinstance(item, Batch):
                self.problems += last != (last := (item.problem, item.target))
                self.measurements += len(item.rows)
            elif not isinstance(item, OpSpec):
                self.decisions += 1
            yield item

    def counting_distinct(self, items: Iterable[Item]) -> Iterator[Item]:
        """For another tool's file, which may give a problem or a result twice. Each is stored once."""
        seen: dict[object, tuple[Candidate, ...]] = {}
        for item in items:
            if isinstance(item, Batch):
                before = seen.get(key := (item.problem, item.target), ())
                seen[key] = (*{*before, *(m.candidate for m in item.rows)},)
                self.problems, self.measurements = len(seen), self.measurements + len(seen[key]) - len(before)
            yield item


def items_of(
    reader: Reader,
    ops: Sequence[str] = (),
    gpu: str | None = None,
    thinner: Callable[[OpSpec], Thin] | None = None,
    rows: bool = True,
) -> Iterator[Item]:
    """In an order that follows the content alone. With `gpu`, an op that has nothing for it is left out.

    No filter leaves out a revert, since its run may be elsewhere. Without `rows`, there are no batches.
    """
    with reader.snapshot():
        yield from reader.reverts()
        for spec in filter(None, map(reader.spec, sorted(set(ops)) or reader.op_names())):
            head: list[Item] = [spec, *(o for o in reader.overrides(spec) if gpu is None or o.gpu in (None, gpu))]
            if gpu is None or head[1:]:
                yield from head
                head = []
            if not rows:
                continue
            thin = thinner(spec) if thinner else list
            for batches in reader.problems(spec):
                for batch in thin(batches):
                    if gpu in (None, batch.target.gpu):
                        yield from (*head, batch)
                        head = []


def items_in(path: Path) -> Iterator[Item]:
    with closing(Reader(path)) as reader:
        yield from items_of(reader)


def write(path: Path, items: Iterable[Item], receipts: Iterable[str] = ()) -> int:
    """Gives how many measurements were new or changed."""
    with BulkWriter(path) as writer:
        return writer.absorb(items, receipts)


def add_to(path: Path, items: Iterable[Item], receipts: Iterable[str] = ()) -> int:
    """All or nothing. A file that does not exist yet appears only once it is complete."""
    if path.exists():
        return write(path, items, receipts)
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path, _publish) as draft:
        return write(draft, items, receipts)


def _publish(draft: Path, path: Path) -> None:
    try:
        path.hardlink_to(draft)
    except FileExistsError:  # another process has made it meanwhile
        with closing(Reader(draft)) as reader:
            write(path, items_of(reader), reader.receipts())
