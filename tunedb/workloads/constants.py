"""A running program's values, written into its source, so that an excerpt needs nothing else of where they came from.

Every line keeps its number, and the code that Triton compiles keeps its text.
"""

import ast
import io
import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import decode_source
from itertools import accumulate
from math import isfinite
from typing import Any

MAX_ITEMS = 256  # of a list that is written out

Edit = tuple[ast.stmt | ast.expr, str, str]  # a node, the statements that go before its new value, and that value


def with_values(source: bytes, scope: Mapping[str, Any]) -> bytes:
    """`Cfg.block` becomes `(16)`, and `KEY, N = "k", 4 * 16` becomes `KEY = "k"; N = (64)`."""
    text = decode_source(source)
    values = _Values(ast.parse(text), scope)
    text = _edited(text, values.assignments(ast.parse(text)))
    text = _edited(text, values.fields(ast.parse(text)))
    return text.encode(tokenize.detect_encoding(io.BytesIO(source).readline)[0], "backslashreplace")


class _Values:
    def __init__(self, tree: ast.Module, scope: Mapping[str, Any]) -> None:
        nodes = [*ast.walk(tree)]
        self._scope = dict(scope)
        self._bindings = Counter(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        self._spelt = {node.value for node in nodes if isinstance(node, ast.Constant)}
        self._compiled = {ast.unparse(arg) for node in nodes if _compiles(node) for arg in ast.iter_child_nodes(node)}

    def assignments(self, tree: ast.Module) -> Iterator[Edit]:
        """Constants get their values, and the names of a tuple each get a statement."""
        for statement in tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    if not isinstance(value, ast.Constant) and (constant := self._constant(name)):
                        yield value, "", constant
                case ast.Assign([ast.Tuple(targets) | ast.List(targets)], value):
                    names = [*map(ast.unparse, targets)]
                    parts = _parts(names, value)
                    texts = [self._constant(name) or parts.get(name, "") for name in names]
                    if names and all(texts) and all(map(str.isidentifier, names)):
                        before = "".join(f"{name} = {text}; " for name, text in zip(names[:-1], texts, strict=False))
                        yield statement, f"{before}{names[-1]} = ", texts[-1]

    def fields(self, tree: ast.Module) -> Iterator[Edit]:
        for statement in tree.body:
            yield from self._fields(statement, {*_bound(statement)})

    def _fields(self, node: ast.AST, shadowed: set[str]) -> Iterator[Edit]:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.ClassDef | ast.JoinedStr | ast.pattern):
            return
        if isinstance(node, ast.FunctionDef) and (node.decorator_list or node.name in self._compiled):
            children = [decorator for decorator in node.decorator_list if not _compiles(decorator)]
        elif isinstance(node, ast.Attribute | ast.Subscript | ast.Call) and _is_lookup(node, shadowed):
            with suppress(Exception):  # the name may not be set yet
                if self._is_plain(value := eval(ast.unparse(node), self._scope)):
                    yield node, "", ascii(value)
                    return
        for child in children:
            yield from self._fields(child, shadowed)

    def _constant(self, name: str) -> str:
        value = self._scope.get(name, ...)
        is_constant = self._bindings[name] == 1 and not isinstance(value, list | dict) and self._is_plain(value)
        return ascii(value) if is_constant else ""

    def _is_plain(self, value: Any) -> bool:
        """Text counts only if the source has it already, since any other may be a key from the environment."""
        if type(value) in (tuple, list, dict):
            items = value.items() if type(value) is dict else value
            return len(value) <= MAX_ITEMS and all(map(self._is_plain, items))
        if type(value) is str:
            return value in self._spelt
        return value is None or type(value) in (bool, int) or (type(value) is float and isfinite(value))


def _parts(names: list[str], value: ast.expr) -> dict[str, str]:
    """The code of each name's value, if they can be set one after the other."""
    if not isinstance(value, ast.Tuple | ast.List) or any(isinstance(part, ast.Starred) for part in value.elts):
        return {}
    if any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(value)):
        return {}
    return dict(zip(names, map(ast.unparse, value.elts), strict=False))


def _compiles(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("jit", "constexpr_function"))


def _bound(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                yield name


def _is_lookup(node: ast.expr, shadowed: set[str]) -> bool:
    """Whether it only reads a part of a global."""
    match node:
        case ast.Name(name):
            return name not in shadowed
        case ast.Attribute(owner, _, ast.Load()):
            return _is_lookup(owner, shadowed)
        case ast.Subscript(owner, key, ast.Load()):
            return _is_lookup(owner, shadowed) and _is_lookup(key, shadowed)
        case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(str()), *defaults], []):
            return all(_is_lookup(part, shadowed) for part in (owner, *defaults))
    return isinstance(node, ast.Constant)


def _edited(text: str, edits: Iterable[Edit]) -> str:
    content = text.encode()  # the nodes count bytes
    starts = [0, 0, *accumulate(len(line) + 1 for line in content.split(b"\n"))]
    for node, before, value in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        assert node.end_lineno and node.end_col_offset
        start, end = starts[node.lineno] + node.col_offset, starts[node.end_lineno] + node.end_col_offset
        breaks = "\n" * (node.end_lineno - node.lineno)
        content = content[:start] + f"{before}({value}{breaks})".encode() + content[end:]
    return content.decode()
