"""What a child process imports, so that it knows the tuner's ops."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable

from ...core.errors import UsageError
from ..measure.case import Case

Modules = tuple[str, ...]


def modules_of(cases: Iterable[Case]) -> Modules:
    """The modules that declare these cases' ops and their back ends; the main script is given by its path."""
    names = dict.fromkeys(name for case in cases for name in case.modules)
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
