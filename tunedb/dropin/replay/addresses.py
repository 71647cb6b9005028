"""Where a kernel is defined, so that another process can find it."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from ...core.files import write_whole
from ...workloads import constants, places, scripts
from ...workloads.replay_folder import CODE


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
    root = places.path_of(address["place"]) if "place" in address else address["path"]
    sys.path += [path for path in (root, str(folder / CODE)) if path and path not in sys.path]
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # which would put its own path into the folder
    try:
        if address["script"]:
            script = folder / CODE / address["script"]
            module = _definitions(script, script.read_bytes(), address["package"], address["name"].partition(".")[0])
        else:
            module = importlib.import_module(address["module"])
    finally:
        sys.dont_write_bytecode = before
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
        write_whole(folder / CODE / (script or f"{name}.py"), constants.with_values(text, scope), folder)
    root = file.parents[len(package.split(".")) if package else 0]
    path = None if root.name in ("site-packages", "dist-packages") else str(root)
    return {"module": name, "package": package, "path": path, "script": script}


@cache
def _definitions(script: Path, text: bytes, package: str, name: str) -> ModuleType:
    module = ModuleType(script.stem)
    module.__file__, module.__package__ = str(script), package
    sys.modules[module.__name__] = module
    exec(compile(scripts.excerpt(decode_source(text), [name]), script, "exec"), vars(module))
    return module
