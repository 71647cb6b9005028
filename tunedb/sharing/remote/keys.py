"""Short names for items, by which a machine tells what a store holds without fetching it.

A key is a hash of what an item is about, its *subject*, and then one of all that it says. Objects hold keys, so they
must be the same in every release. They are taken from the JSON Lines form, which is.
"""

import hashlib
import json
from base64 import urlsafe_b64encode
from collections.abc import Iterable, Iterator
from itertools import tee
from typing import NamedTuple

from ...core.anonymity import anonymous
from ...core.records import Batch, Item, OpSpec, Override
from ...formats import jsonl

SUBJECT, LENGTH = 6, 16  # characters, of six bits each

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Keyed(NamedTuple):
    """What was seen of a run grows while it lasts, so a batch has one key for its rows and one for its run's record."""

    item: Item
    text: str
    key: str
    run_key: str | None = None

    @property
    def keys(self) -> list[str]:
        return [self.key, self.run_key] if self.run_key else [self.key]


def keyed(item: Item) -> Keyed:
    text = jsonl.lines(item)
    if not isinstance(item, Batch):
        subject = f"{type(item).__name__} {op_of(item) or getattr(item, 'uid', '')}"
        return Keyed(item, text, _key(subject, text))
    first_line, _, rows = text.partition("\n")
    head = json.loads(first_line)
    run = head.pop("run")
    subject = _canonical([head["op"], head["traits"], head["sizes"], head["target"], item.run.uid])
    run_subject = _canonical([item.problem.op, item.target.gpu, item.run.uid])
    return Keyed(item, text, _key(subject, _canonical(head) + rows), _key(run_subject, _canonical(run)))


def with_scrubbed(items: Iterable[Item]) -> Iterator[tuple[Keyed, Keyed]]:
    """Each item as it is, and as it may leave this machine. A store that has either has the item."""
    originals, copies = tee(items)
    for item, scrubbed in zip(originals, anonymous(copies), strict=True):
        original = keyed(item)
        yield original, original if scrubbed == item else keyed(scrubbed)


def subject_of(key: str) -> str:
    return key[:SUBJECT]


def op_of(item: Item) -> str:
    """Empty for an item of no op, such as a revert."""
    if isinstance(item, Batch):
        return item.problem.op
    if isinstance(item, OpSpec):
        return item.name
    return item.op if isinstance(item, Override) else ""


def _key(subject: str, content: str) -> str:
    return _hash(subject)[:SUBJECT] + _hash(f"{subject}\n{content}")[: LENGTH - SUBJECT]


def _hash(text: str) -> str:
    return urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode()
