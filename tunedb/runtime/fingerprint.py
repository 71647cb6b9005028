"""A back end's source fingerprint: it changes with the code that the back end reaches, and with nothing else.

Comments, docstrings, layout, line numbers, file names and the Python version do not
count. Neither does the back end's own decorator, so its config space can grow without making its rows stale.
"""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

from . import triton_adapter

# Their versions are part of the target instead.
_LIBRARIES = {"torch", "triton", "numpy", "tunedb", *sys.stdlib_module_names}
_CONSTANTS = (bool, int, float, str, bytes, type(None))


def fingerprint(function: Callable[..., Any]) -> str:
    return hashlib.sha256("\n".join(_describe(function, set(), root=True)).encode()).hexdigest()[:16]


def own_text(function: FunctionType) -> str:
    """The function's body and what it closes over, without the helpers and constants of its module."""
    cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return "\n".join([_parse(function, True)[0], *_describe(cells, {function})])


def _describe(value: Any, seen: set[Any], root: bool = False) -> Iterator[str]:
    value = triton_adapter.python_function(value)
    if isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, partial):
        yield from _describe((value.func, value.args, tuple(value.keywords.items())), seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe(item, seen)
    elif hasattr(value, "__wrapped__"):
        yield from _describe(value.__wrapped__, seen, root)
    elif isinstance(value, FunctionType) and value not in seen and not _is_library(value.__module__):
        seen.add(value)
        text, references = _parse(value, root)
        yield text
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        scope = value.__globals__ | {name: cell.cell_contents for name, cell in cells}
        for name, *attributes in references:
            found = scope.get(name, ...)
            for attribute in attributes:
                if isinstance(found, ModuleType) and not _is_library(found.__name__):
                    found = getattr(found, attribute, ...)
            yield from _describe(found, seen)
        yield from _describe(value.__defaults__, seen)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@cache
def _parse(function: FunctionType, root: bool) -> tuple[str, list[tuple[str, ...]]]:
    """The function's syntax tree as text, and the dotted names from outside that it uses."""
    code = function.__code__
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of an expression
        return code.co_code.hex(), [(name,) for name in (*code.co_names, *code.co_freevars)]
    if isinstance(tree, ast.FunctionDef):
        tree.name, tree.returns = "", None
        tree.body = tree.body[1:] if ast.get_docstring(tree) is not None else tree.body
        if root:
            tree.decorator_list = []
            for node in ast.walk(tree.args):
                if isinstance(node, ast.arg):
                    node.annotation = None
    names = {_dotted(node) for node in ast.walk(tree)}
    return _dump(tree), sorted(name for name in names if name and name[0] not in code.co_varnames + code.co_cellvars)


def _dotted(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute) and (base := _dotted(node.value)):
        return (*base, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _dump(node: Any) -> str:
    """Like `ast.dump` without empty fields, which come and go between Python versions."""
    if isinstance(node, list):
        return f"[{','.join(map(_dump, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (f"{name}={_dump(value)}" for name, value in ast.iter_fields(node) if value is not None and value != [])
    return f"{type(node).__name__}({','.join(fields)})"
