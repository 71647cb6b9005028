"""How a candidate fared."""

import errno
import re
from collections.abc import Iterable
from typing import NamedTuple

from ...core.errors import TunedbError
from ...core.records import Failure, Measurement

# What a reason holds where a module, a tool, a file or memory was lacking.
_LACKING = re.compile(
    r"\b(ModuleNotFound|Import|OS|FileNotFound|NotADirectory|Permission|Connection\w*|PackageNotFound)Error:"
    r"|KeyError: '[A-Z_]*(HOME|PATH|DIR|ROOT)'"
    r"|No module named|No such file or directory|cannot open shared object|command not found|exit status 127"
    r"|Ninja is required|Failed to find (a )?C compiler|Cannot find (ptxas|nvcc)|ALLOC_FAILED|out of memory"
)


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
    registers: int | None = None
    spills: int | None = None
    moved_bytes: int | None = None


def failed(failure: Failure, cause: BaseException | str, error: float | None = None) -> Outcome:
    """A failure, with a short reason that names no folder of this machine. A full disk is no candidate's fault."""
    if "No space left on device" in str(cause) or getattr(cause, "errno", None) in (errno.EDQUOT, errno.EFBIG):
        raise TunedbError(f"the disk is full ({cause}); what was saved is intact. Free some space and run again")
    text = cause if isinstance(cause, str) else _described(cause)
    text = " ".join(re.sub(r"(?<![\w/])/(?:[^\s/]+/)+", "", text).split())
    return Outcome(error=error, failure=failure, reason=text if len(text) <= 400 else f"{text[:200]} ... {text[-195:]}")


def _described(error: BaseException) -> str:
    """Where its text does not show that something was lacking, it ends with the error that does."""
    text = f"{type(error).__name__}: {error}"
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    cause = next((link for link in chain if isinstance(link, ImportError | OSError)), None)
    if cause is None or _LACKING.search(text):
        return text
    return f"{text} ({'ImportError' if isinstance(cause, ImportError) else 'OSError'}: {str(cause)[:150]})"


def may_pass_next_time(row: Measurement) -> bool:
    """Whether its failure says more about the machine at that moment than about the candidate."""
    return row.failure == "memory" or (row.failure in ("error", "compile") and bool(_LACKING.search(row.reason or "")))


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """The first failure, or else the largest error."""
    error = 0.0
    for outcome in outcomes:
        if outcome.failure:
            return outcome
        error = max(error, outcome.error or 0.0)
    return Outcome(error=error)
