"""The files that a back end's code names, such as a `.cu` file and its headers. Nothing is run to find them.

Names come from the strings and paths in the code that the back end reaches, and in the statements that made its
globals. They are sought beside that code, and in the folders that it names.
"""

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from glob import glob
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .triton_adapter import python_function

# Their versions are part of the target instead, or for Helion of the fingerprint.
_LIBRARIES = {"torch", "triton", "numpy", "tunedb", "helion", *sys.stdlib_module_names}

_SOURCE = re.compile(r"\.(cuh?|cc?|[ch]pp|[ch]xx|hh?|in[lc]|hip|cl|ptx|ll|mlir|ttg?ir|llir)\Z")
_PROGRAM = re.compile(r"__global__|__device__|__kernel|#\s*include|\.entry|;\s*}")
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">\n]+)', re.MULTILINE)
# Code that has one of these words may write the files that it names, so only the sources among those count.
_WRITING_CALLS = {"write", "write_text", "write_bytes", "writelines", "dump", "save", "touch", "unlink", "FileHandler"}
_WRITING_WORDS = re.compile(r"\A[wax][bt+]{0,2}\Z|(\A|\s)-o(\s|\Z)")
_SUBFOLDER_DEPTH = 4


class Reached(NamedTuple):
    files: set[Path]
    programs: set[str]  # strings of C++ or PTX


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def folders_around(scope: Mapping[str, Any]) -> list[Path]:
    """A module's folder, and those above it as far as the one beyond its package's place. They all move with it."""
    if not scope.get("__file__"):
        return []
    depth = len(scope["__package__"].split(".")) if scope.get("__package__") else 0
    files = Path(scope["__file__"]).absolute(), Path(scope["__file__"]).resolve()
    folders = (folder for file in files for folder in file.parents[: depth + 2] if folder != folder.parent)
    return [*dict.fromkeys(folders)]


def reached_from(values: Iterable[Any]) -> Reached:
    """What these functions, strings, paths and containers name."""
    mentions = _Mentions(values)
    places = [_with_subfolders(folder, mentions.names) for folder in mentions.folders]
    files: set[Path] = set()
    for name in mentions.names:
        words = [word for word in re.findall(r"[\w./*+-]+", name) if _SOURCE.search(word)]
        if name not in mentions.written and re.search(r"\.\w+\Z", name) and "*" not in name:
            words.append(name)
        for word in words:
            files.update(_nearest(word, places))
    code = {Path(scope["__file__"]).resolve() for scope in mentions.scopes.values() if scope.get("__file__")}
    return Reached(with_headers(files - code, places), set(filter(_PROGRAM.search, mentions.names)))


class _Mentions:
    """The strings and paths that some values lead to, and the modules on the way."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.names: set[str] = set()
        self.written: set[str] = set()
        self.scopes: dict[int, Mapping[str, Any]] = {}
        self._visited: dict[object, object] = {}  # holding a value keeps its id its own
        self._pending = [(value, False) for value in values]  # each with whether code that writes files names it
        while self._pending:
            self._visit(*self._pending.pop())

    @property
    def folders(self) -> list[Path]:
        """Innermost first."""
        folders = {folder for scope in self.scopes.values() for folder in folders_around(scope)}
        return sorted(folders, key=lambda folder: (-len(folder.parts), folder))

    def _visit(self, value: Any, writes: bool) -> None:
        if isinstance(value, str | PurePath):
            self.names.add(str(value))
            if writes:
                self.written.add(str(value))
        elif self._is_new((id(value), writes), value):
            if isinstance(value, FunctionType):
                self._add_function(value)
            self._pending += [(part, writes) for part in _parts(value)]

    def _is_new(self, key: object, value: object = None) -> bool:
        is_new = key not in self._visited
        self._visited[key] = value
        return is_new

    def _add_function(self, function: FunctionType) -> None:
        if not is_library(function.__module__):
            held = [*_contents(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
            self._add_code(function.__code__, function.__globals__, held, function.__doc__)

    def _add_code(self, code: CodeType, scope: Mapping[str, Any], held: Any = (), docstring: str | None = None) -> None:
        self.scopes[id(scope)] = scope
        blocks = [*_blocks(code)]
        names = {name for block in blocks for name in block.co_names}
        constants = [constant for block in blocks for constant in block.co_consts if constant != docstring]
        words = [word for constant in constants for word in (constant, *_parts(constant)) if isinstance(word, str)]
        writes = bool(names & _WRITING_CALLS) or any(map(_WRITING_WORDS.search, words))
        self._pending.append(([words, held], writes))
        self._add_globals(names, scope, writes)

    def _add_globals(self, names: set[str], scope: Mapping[str, Any], writes: bool) -> None:
        for name in names & scope.keys():
            if not self._is_new((id(scope), name, writes, frozenset(names))):
                continue
            value = scope[name]
            if not isinstance(value, list | dict | set):  # what those hold may depend on what has run
                self._pending.append((value, writes))
            if isinstance(value, ModuleType) and not is_library(value.__name__):
                self._add_globals(names, vars(value), writes)
            if not _speaks_for_itself(value):
                self._add_origin(name, scope)

    def _add_origin(self, name: str, scope: Mapping[str, Any]) -> None:
        """A compiled kernel or a loaded library does not say what it was made from. The statement that made it does."""
        if not self._is_new((id(scope), name)):
            return
        for statement in _statements(scope.get("__file__") or "").get(name, ()):
            if isinstance(statement, ast.ImportFrom):
                self._add_imported(name, statement, scope)
            else:
                self._add_code(compile(ast.Module([statement], []), "<statement>", "exec"), scope)

    def _add_imported(self, name: str, statement: ast.ImportFrom, scope: Mapping[str, Any]) -> None:
        with suppress(ImportError, KeyError):  # the import may be in a branch that was not taken
            module = resolve_name("." * statement.level + (statement.module or ""), scope.get("__package__"))
            original = next(alias.name for alias in statement.names if (alias.asname or alias.name) == name)
            if not is_library(module):
                self._add_origin(original, vars(sys.modules[module]))


def _speaks_for_itself(value: Any) -> bool:
    value = python_function(value)
    if isinstance(value, tuple):
        return all(map(_speaks_for_itself, value))
    return isinstance(value, FunctionType | type | str | PurePath | int | float)


def _parts(value: Any) -> list[Any]:
    """What a container or a user's object holds, and the function under a decorator."""
    if isinstance(value, dict):
        return [*value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return [*value]
    if isinstance(value, ModuleType | type):
        return []
    held = getattr(value, "__dict__", {})
    if "__wrapped__" in held:
        return [held["__wrapped__"]]
    return [] if is_library(type(value).__module__) else [v for v in held.values() if isinstance(v, str | PurePath)]


def _contents(cells: Iterable[Any]) -> Iterator[Any]:
    for cell in cells:
        with suppress(ValueError):  # it has no value yet
            yield cell.cell_contents


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _blocks(constant)


@cache
def _statements(file: str) -> dict[str, list[ast.stmt]]:
    """By global name, the statements of a module that assign or import it."""
    found: dict[str, list[ast.stmt]] = {}
    with suppress(OSError, SyntaxError, ValueError):  # as for a compiled module
        pending: list[ast.AST] = [ast.parse(Path(file).read_bytes())] if file.endswith(".py") else []
        for node in pending:
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    found.setdefault(alias.asname or alias.name, []).append(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.With):
                for part in ast.walk(node):
                    if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                        found.setdefault(part.id, []).append(node)
            elif isinstance(node, ast.Module | ast.If | ast.Try | ast.ExceptHandler):
                pending.extend(ast.iter_child_nodes(node))
    return found


def _with_subfolders(folder: Path, names: Iterable[str]) -> list[Path]:
    """It, the folders in it that these name, and so on."""
    steps = sorted({name.removeprefix("-I").strip("/") for name in names if len(name) < 256} - {"", "."})
    found = level = [folder]
    for _ in range(_SUBFOLDER_DEPTH):
        level = [parent / step for parent in level for step in steps if ".." not in step and _is_dir(parent / step)]
        found = found + level
    return found + sorted(Path(name) for name in names if name.startswith(f"{folder}/") and _is_dir(name))


def _nearest(name: str, places: Iterable[list[Path]]) -> set[Path]:
    """The files of this name in the first of `places` that has any. A source's name may be the end of an f-string."""
    if os.path.isabs(name) and os.path.isfile(name):  # noqa: PTH113, PTH117 (pathlib's raise for a long name)
        return set() if name.startswith(("/proc/", "/sys/")) else {Path(name).resolve()}
    name = name.lstrip("/")
    patterns = [name, f"*{name}"] if _SOURCE.search(name) else [name]
    if name.startswith("*"):  # as for `rglob`
        patterns.append(f"**/{name}")
    for pattern in patterns:
        for folders in places:
            if files := {file for folder in folders for file in _files(folder, pattern)}:
                return files
    return set()


def _files(folder: Path, pattern: str) -> list[Path]:
    names = glob(pattern, root_dir=folder, recursive=True) if "*" in pattern else [pattern]  # noqa: PTH207
    return [(folder / name).resolve() for name in names if os.path.isfile(folder / name)]  # noqa: PTH113


def _is_dir(path: str | Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (pathlib's raises for a long name)


def with_headers(files: set[Path], places: list[list[Path]]) -> set[Path]:
    """And what they include, from beside themselves or from these folders."""
    found = [*files]
    for file in found:
        with suppress(OSError):
            included = _INCLUDE.findall(file.read_bytes()) if _SOURCE.search(file.name) else []
            for name in map(os.fsdecode, included):
                folders = [file.parent, *(folder for place in places for folder in place)]
                headers = [header for folder in folders for header in _files(folder, name)]
                found += [header for header in headers[:1] if header not in found]
    return set(found)
