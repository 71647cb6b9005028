"""Finding the private names of torch and Triton, which any release of theirs may drop."""

import logging
from pkgutil import resolve_name
from typing import Any

log = logging.getLogger("tunedb")

missing: list[str] = []


def private(name: str, public: Any = None) -> Any:
    """What `module:attribute` names. If that is gone, `public` stands in, and the first such loss is reported."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        if not missing:
            log.warning(
                "%s is not in this version of %s, so tunedb takes a slower, public way. Upgrade tunedb",
                name.replace(":", "."),
                name.partition(":")[0].partition(".")[0],
            )
        missing.append(name)
        return public
