"""The ops that this process knows, and those that installed packages announce."""

import importlib
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from .errors import UsageError
from .kernel_names import is_kernel
from .records import DeclaredOp, OpSpec

declared: dict[str, DeclaredOp] = {}
_loading = threading.RLock()  # ops import each other, so two threads could each find the other's module half run


@cache
def entry_points(group: str) -> dict[str, Any]:
    """What installed packages announce under `tunedb.<group>`, by name."""
    from importlib import metadata  # slow to import, and a lookup in a named file never needs it

    return {point.name: point for point in metadata.entry_points(group=f"tunedb.{group}")}


@cache
def announced() -> dict[str, str]:
    """The module that declares each installed op."""
    return {name: point.module for name, point in entry_points("ops").items()}


def names() -> list[str]:
    return sorted({*declared, *announced()})


def require(name: str) -> None:
    """Refuse an unknown op, without importing any."""
    if is_kernel(name):
        raise UsageError(f"{name} is a Triton kernel, which needs real arguments. Run: tunedb tune -- YOUR COMMAND")
    if name not in declared and name not in announced():
        raise UsageError(
            f"unknown op {name!r}; the ops are: {', '.join(names()) or 'none'}. For one of your own, pass --import FILE"
        )


def load(name: str) -> DeclaredOp:
    require(name)
    if name not in declared:
        with _loading:
            import_ops(announced()[name])
    if name not in declared:
        raise UsageError(f"{announced()[name]} is announced as op {name!r}, but declares no op of that name")
    return declared[name]


def spec(name: str) -> OpSpec:
    return load(name).spec


def import_ops(module: str) -> None:
    """Import a module that declares ops, given its name or its file."""
    if module.endswith(".py"):
        path = Path(module).absolute()
        if not path.is_file():
            raise UsageError(f"cannot import {module}: no such file")
        sys.path.insert(0, str(path.parent))
        module = path.stem
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"cannot import {module}: {error}") from error
