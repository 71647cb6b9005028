"""How a candidate fared."""

import errno
import re
from collections.abc import Iterable
from typing import NamedTuple

from ...core.errors import TunedbError
from ...core.records import Failure


class Outcome(NamedTuple):
    """The result columns of a measurement."""

    time_us: float | None = None
    spread_us: float | None = None
    samples: int | None = None
    launch_us: float | None = None
    shared_bytes: int | None = None
    error: float | None = None
    failure: Failure | None = None
    reason: str | None = None


def failed(failure: Failure, cause: BaseException | str, error: float | None = None) -> Outcome:
    """A failure, with a short reason that names no folder of this machine. A full disk is no candidate's fault."""
    if "No space left on device" in str(cause) or getattr(cause, "errno", None) in (errno.EDQUOT, errno.EFBIG):
        raise TunedbError(f"the disk is full ({cause}); what was saved is intact. Free some space and run again")
    text = cause if isinstance(cause, str) else f"{type(cause).__name__}: {cause}"
    text = " ".join(re.sub(r"(?<![\w/])/(?:[^\s/]+/)+", "", text).split())
    return Outcome(error=error, failure=failure, reason=text if len(text) <= 400 else f"{text[:200]} ... {text[-195:]}")


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """The first failure, or else the largest error."""
    error = 0.0
    for outcome in outcomes:
        if outcome.failure:
            return outcome
        error = max(error, outcome.error or 0.0)
    return Outcome(error=error)
