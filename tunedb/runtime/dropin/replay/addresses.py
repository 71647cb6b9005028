"""Where a kernel is defined, so that another process can find it."""

import ast
import hashlib
import importlib
import inspect
import symtable
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from ....workloads.replay_folder import CODE


class NotReplayable(Exception):
    """Its text completes "cannot be replayed: "."""


def layers(value: Any) -> Iterator[Any]:
    """It, and all that lies under it as a decorator of Triton's."""
    while value is not None:
        yield value
        value = inspect.getattr_static(value, "fn", None)


def address_of(value: Any, near: Any, folder: Path) -> dict[str, Any]:
    """A name in the module of the function or class `near` that leads to `value`, perhaps through decorators."""
    scope: Mapping[str, Any] = getattr(near, "__globals__", None) or vars(sys.modules[near.__module__])
    for name in [near.__qualname__, *scope]:
        with suppress(KeyError, AttributeError):
            if (depth := next((n for n, v in enumerate(layers(_at(scope, name))) if v is value), None)) is not None:
                return _module_of(scope, folder) | {"name": name, "depth": depth}
    raise NotReplayable(f"{near.__qualname__} is not defined at the top level of a module")


def find(address: Mapping[str, Any], folder: Path) -> Any:
    sys.path += [path for path in (address["path"], str(folder / CODE)) if path and path not in sys.path]
    if address["script"]:
        module = _definitions(folder / CODE / address["script"], address["package"], address["name"].partition(".")[0])
    else:
        module = importlib.import_module(address["module"])
    return [*layers(_at(vars(module), address["name"]))][address["depth"]]


def _at(scope: Mapping[str, Any], name: str) -> Any:
    first, *rest = name.split(".")
    return reduce(getattr, rest, scope[first])


def _module_of(scope: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    name, package, file = (
        scope["__name__"],
        scope.get("__package__") or "",
        Path(scope.get("__file__") or "").absolute(),
    )
    if file.suffix != ".py":
        raise NotReplayable("it is not defined in a .py file")
    is_script = name in ("__main__", "__mp_main__") or getattr(sys.modules.get(name), "__dict__", None) is not scope
    text = file.read_bytes()
    script = f"script_{hashlib.sha256(text).hexdigest()[:12]}.py" if is_script else None
    if script or not package:
        (folder / CODE / (script or file.name)).write_bytes(text)
    root = file.parents[len(package.split(".")) if package else 0]
    path = None if root.name in ("site-packages", "dist-packages") else str(root)
    return {"module": name, "package": package, "path": path, "script": script}


@cache
def _definitions(script: Path, package: str, name: str) -> ModuleType:
    """Importing a script would run it, training and all. So only the statements that `name` needs are run."""
    tree, module = ast.parse(script.read_bytes()), ModuleType(script.stem)
    names = {
        statement: _names(statement)
        for statement in tree.body
        if not isinstance(statement, ast.For | ast.While | ast.With)
    }
    wanted = {name, "*"}
    while more := set[str]().union(*(used for bound, used in names.values() if bound & wanted)) - wanted:
        wanted |= more
    tree.body = [statement for statement, (bound, _) in names.items() if bound & wanted]
    module.__file__, module.__package__ = str(script), package
    sys.modules[module.__name__] = module
    exec(compile(tree, script, "exec"), vars(module))
    return module


def _names(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The globals that it binds, and those that it uses. An import that is always needed binds `*`."""
    if isinstance(statement, ast.ImportFrom) and (statement.module == "__future__" or statement.names[0].name == "*"):
        return {"*"}, set()
    if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
        return set(), set()
    tables = [top := symtable.symtable(ast.unparse(statement), "<script>", "exec")]
    for table in tables:
        tables += table.get_children()
    used = {s.get_name() for table in tables for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    return {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}, used
