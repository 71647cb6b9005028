"""The indexes of a store's objects, kept so that each push need not fetch them all again. Objects never change."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from ...core.files import write_whole
from ...store.codec import MALFORMED

_FAILURES = OSError, RuntimeError, *MALFORMED  # a user may have no home


def load(store: str) -> dict[str, bytes]:
    """Each object's first bytes, by its name."""
    with suppress(*_FAILURES):
        return {name: head.encode("latin-1") for name, head in json.loads(_path(store).read_bytes()).items()}
    return {}


def save(store: str, heads: Mapping[str, bytes]) -> None:
    with suppress(*_FAILURES):
        path = _path(store)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps({n: head.decode("latin-1") for n, head in heads.items()}).encode(), path.parent)


def _path(store: str) -> Path:
    return (user_cache_path("tunedb") / "stores").expanduser() / f"{hashlib.sha256(store.encode()).hexdigest()}.json"
