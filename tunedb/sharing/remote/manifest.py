"""The list of a store's objects, for readers that cannot list a folder. Only a store over HTTP depends on it."""

import json
from collections.abc import Mapping

NAME = "tunedb.manifest"
MAX_BYTES = 32 << 20  # a quarter of a million objects


def encoded(sizes: Mapping[str, int]) -> bytes:
    return json.dumps({"tunedb_store": 1, "objects": sizes}, sort_keys=True, indent=0).encode()


def decoded(content: bytes) -> dict[str, int] | None:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return None
    match value:
        case {"tunedb_store": 1, "objects": dict(sizes)} if all(type(size) is int for size in sizes.values()):
            return sizes
    return None
