"""A back end's source fingerprint: it changes with the code that the back end reaches, and with nothing else.

Comments, docstrings, layout, line numbers, file names, the names of locals and the Python version do not count.
Neither does the back end's own decorator, so its config space can grow without making its rows stale.

Rows may also carry an older kind. One counts the folders that a back end names, and not the files that it reads. The
*literal* one also counts the names of locals, and does not look into classes.
"""

import ast
import hashlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

from ..core.hardware import installed
from . import triton_adapter
from .cuda_kernel import CudaKernel
from .source_files import folders_around, is_library, reached_from

_FILES_DIGITS, _DIGITS, _LITERAL_DIGITS = 24, 20, 16  # so a stored one shows its kind
_CONSTANTS = (bool, int, float, str, bytes, type(None))
_LARGE_BYTES = 256 << 20  # of a larger file, only the size counts


class Source:
    """The code that one function reaches."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._reached: set[Any] = set()  # functions, classes, strings and paths, once `_text` has been read

    @cached_property
    def fingerprint(self) -> str:
        return self._of_the_code

    def matches(self, stored: str) -> bool:
        if len(stored) == _LITERAL_DIGITS:
            return stored == self._literal
        return stored == (self._of_the_code if len(stored) == _DIGITS else self.fingerprint)

    def mentions(self, name: str) -> bool:
        return repr(name) in self._text

    @cached_property
    def _text(self) -> str:
        return "\n".join(_describe(self._function, self._reached, False, root=True))

    @cached_property
    def _of_the_code(self) -> str:
        return _hash(self._text, _DIGITS)

    @cached_property
    def _literal(self) -> str:
        text = "\n".join(_describe(self._function, set(), True, root=True))
        return _hash(text, _LITERAL_DIGITS)


class BackendSource(Source):
    """With the content of the files that it or its configs name, and without the place where its package lies."""

    def __init__(self, build: Callable[..., Any], configs: Sequence[Any] = ()) -> None:
        super().__init__(build)
        self._configs = configs

    @cached_property
    def fingerprint(self) -> str:
        text = _without_places(self._text, [value for value in self._reached if isinstance(value, FunctionType)])
        files, programs = reached_from([self._function, self._configs, *self._reached])
        unseen = [program for program in programs if repr(program) not in self._text]
        compilers = [f"helion {installed('helion')}"] if self.mentions("helion") else []
        text = "\n".join([text, *sorted(map(_content, files)), *sorted(unseen), *compilers])
        return self._of_the_code if text == self._text else _hash(text, _FILES_DIGITS)


def _hash(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def _content(file: Path) -> str:
    try:
        size = file.stat().st_size
        return repr((file.name, size if size > _LARGE_BYTES else hashlib.sha256(file.read_bytes()).hexdigest()))
    except OSError:  # the back end will meet the same error
        return file.name


def _without_places(text: str, functions: Sequence[FunctionType]) -> str:
    scopes = [function.__globals__ for function in functions]
    places = {str(place) for scope in scopes for place in folders_around(scope)}
    places.update(scope["__file__"] for scope in scopes if scope.get("__file__"))
    for place in sorted(places, key=len, reverse=True):
        text = re.sub(re.escape(repr(place)[1:-1]) + r"(?![\w.-])", "<place>", text)
    return text


def own_text(function: FunctionType) -> str:
    """The function's literal body and what it closes over, without the helpers and constants of its module."""
    cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return "\n".join([_text(function, True, True)[0], *_describe(cells, {function}, True)])


def _describe(value: Any, seen: set[Any], literal: bool, root: bool = False) -> Iterator[str]:
    value = triton_adapter.python_function(value)
    parts: Iterable[Any] = ()
    if isinstance(value, str | PurePath):
        seen.add(value)
    if isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, CudaKernel):
        yield value.digest
    elif isinstance(value, partial):
        parts = value.func, value.args, tuple(value.keywords.items())
    elif isinstance(value, tuple):
        parts = value if literal else (*value, type(value))
    elif hasattr(value, "__wrapped__"):
        yield from _describe(value.__wrapped__, seen, literal, root)
    elif isinstance(value, FunctionType):
        if value not in seen and not is_library(value.__module__):
            seen.add(value)
            text, references = _text(value, root, literal)
            yield text
            parts = *(_resolved(value, name) for name in references), value.__defaults__
    elif not literal:
        parts = _members(value, seen)
    for part in parts:
        yield from _describe(part, seen, literal)


def _resolved(function: FunctionType, dotted: Sequence[str]) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found = cells[dotted[0]].cell_contents if dotted[0] in cells else function.__globals__.get(dotted[0], ...)
    for attribute in dotted[1:]:
        if isinstance(found, ModuleType) and not is_library(found.__name__):
            found = getattr(found, attribute, ...)
    return found


def _members(value: Any, seen: set[Any]) -> Iterator[Any]:
    """The methods and constants of a class, or of an object's. What Python generates for a class is left out."""
    if isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, property | cached_property):
        yield value.fget if isinstance(value, property) else value.func
    elif (cls := value if isinstance(value, type) else type(value)) not in seen and not is_library(cls.__module__):
        seen.add(cls)
        yield cls.__bases__
        for name, member in sorted(vars(cls).items()):
            code = getattr(inspect.unwrap(triton_adapter.python_function(member)), "__code__", None)
            if name == "hash_attrs":  # where Triton keeps the methods of an aggregate, its `__init__` too
                yield tuple(member[:1])
            elif not (code.co_filename.startswith("<") or "annotate" in name if code else name.endswith("_")):
                yield name, member


@cache
def _text(function: FunctionType, root: bool, literal: bool) -> tuple[str, list[tuple[str, ...]]]:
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
    if not literal:
        _number_locals(tree)
    names = {_dotted(node) for node in ast.walk(tree)}
    return _dump(tree), sorted(name for name in names if name and name[0] not in code.co_varnames + code.co_cellvars)


def _number_locals(tree: ast.AST) -> None:
    """Parameters keep their names, since callers and configs use them."""
    nodes = [*ast.walk(tree)]
    kept = {node.arg for node in nodes if isinstance(node, ast.arg)}
    kept.update(*(node.names for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)))
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id not in kept]
    stored = dict.fromkeys(node.id for node in names if isinstance(node.ctx, ast.Store))
    numbers = {name: f"<{number}>" for number, name in enumerate(stored)}
    for node in names:
        node.id = numbers.get(node.id, node.id)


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
