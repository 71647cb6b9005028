"""Single functions from an installed package's source files, without importing the package.

An engine takes many seconds to import, in each of the tuner's processes. It loads compiled extensions, and its
launchers ask a running server for its settings. A Triton kernel needs none of that.
"""

import __future__

import ast
import builtins
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from tunedb import Target, UsageError

_HARMLESS = {"torch", "triton", *sys.stdlib_module_names}


class _Quiet:
    """Stands in for a logger, or for a function whose result is not used."""

    def __call__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, name: str) -> "_Quiet":
        return self


QUIET = _Quiet()


def folder_of(package: str) -> Path:
    if not ((spec := find_spec(package)) and spec.origin):
        raise UsageError(f"{package} is not installed in this environment. Its own kernels are what is tuned")
    return Path(spec.origin).parent


def capability_of(target: Target) -> int:
    """As the engines give it: 90 for Hopper. It is 0 for all but NVIDIA's GPUs."""
    return int(str(target.arch).removeprefix("sm_")) if target.maker == "nvidia" else 0


class Excerpt:
    """These `functions` of one file, and all in it that they reach. The package's other files are left unread."""

    def __init__(self, path: Path, *functions: str) -> None:
        statements = ast.parse(path.read_bytes()).body if path.is_file() else []
        named = {name: statement for statement in statements for name in _defines(statement)}
        if missing := [name for name in functions if name not in named]:
            raise UsageError(f"{path} has no {missing[0]}, so this version cannot be tuned")
        reached, waiting = dict[ast.stmt, None](), [*functions]
        while waiting:
            if (statement := named.get(waiting.pop())) and statement not in reached and _is_safe(statement, named):
                reached[statement] = None
                waiting += _uses(statement)
        kept = [statement for statement in statements if statement in reached]
        self.path, self.text = path, "\n".join(map(ast.unparse, kept))
        self._kernels = [node.name for node in kept if isinstance(node, ast.FunctionDef) and _is_kernel(node)]
        host = [node for node in kept if isinstance(node, ast.FunctionDef) and node.name not in self._kernels]
        self._host = self._compiled(host)
        self._shared: dict[str, Any] = {"__name__": path.stem, "__file__": str(path), "triton": triton, "tl": tl}
        exec(self._compiled(node for node in kept if node not in host), self._shared)

    def bound(self, wrap: Callable[[Any], Any] = lambda kernel: kernel, /, **stand_ins: Any) -> dict[str, Any]:
        """Fresh copies of its plain functions. They see each kernel wrapped, and the `stand_ins` for other names."""
        exec(self._host, names := dict(self._shared))
        names |= {name: wrap(self._shared[name]) for name in self._kernels} | stand_ins
        return names

    def _compiled(self, statements: Iterable[ast.stmt]) -> Any:
        """With the file's own name and lines, where Triton reads a kernel's source."""
        return compile(ast.Module([*statements], []), self.path, "exec", __future__.annotations.compiler_flag)


def _defines(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            return [name]
        case ast.Import(names=[alias]) if alias.name.partition(".")[0] in _HARMLESS:
            return [alias.asname or alias.name.partition(".")[0]]
        case ast.ImportFrom(module=str(module), level=0) if module.partition(".")[0] in _HARMLESS:
            return [alias.asname or alias.name for alias in statement.names]
    return []


def _uses(statement: ast.stmt) -> list[str]:
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]


def _is_safe(statement: ast.stmt, named: dict[str, ast.stmt]) -> bool:
    """An assignment runs at once, so it may use only what is imported."""
    imported = (name for name, source in named.items() if isinstance(source, ast.Import | ast.ImportFrom))
    return not isinstance(statement, ast.Assign) or {*_uses(statement)} <= {"tl", *imported, *vars(builtins)}


def _is_kernel(function: ast.FunctionDef) -> bool:
    return any(ast.unparse(decorator).startswith("triton.jit") for decorator in function.decorator_list)
