"""What passes between the tuner and its children: where ops are declared, and how a candidate fared."""

import errno
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import TunedbError, UsageError
from ..records import Failure
from ..runtime.definition import Op

Modules = tuple[str, ...]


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


def modules_of(ops: Iterable[Op]) -> Modules:
    """The modules that declare these ops and their back ends; the main script is given by its path."""
    names = dict.fromkeys(name for op in ops for name in op.modules)
    script = getattr(sys.modules["__main__"], "__file__", "")
    if "__main__" in names and not script.endswith(".py"):
        raise UsageError("candidates run in a worker process, which must import the op: declare it in a .py file")
    return tuple(script if name == "__main__" else name for name in names)


def import_modules(modules: Modules) -> None:
    for name in modules:
        spec = importlib.util.spec_from_file_location("__tunedb_main__", name) if name.endswith(".py") else None
        if spec and spec.loader:
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[spec.name])
            except (Exception, SystemExit) as error:
                raise UsageError(
                    f"a worker imports {name} to find its op, and that raised {error!r}. "
                    'Put the script\'s own work under `if __name__ == "__main__":`'
                ) from error
        else:
            importlib.import_module(name)
