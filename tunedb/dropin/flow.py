"""Following a kernel's source as the compiler would, with each value standing for what it was made from.

Nothing is launched. A `Watcher` hears of each operation, and says what its result is made from.
"""

import ast
import builtins
import inspect
import operator
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from ..runtime import triton_adapter

# Of Triton's functions and methods: those that only make one address from another, and those that write through one.
ADDRESSING = {
    *("advance", "broadcast_to", "cast", "constexpr", "expand_dims", "make_block_ptr", "make_tensor_descriptor"),
    *("max_constancy", "max_contiguous", "multiple_of", "permute", "ravel", "reshape", "to", "trans", "view", "where"),
}
STORING = {"store", "scatter", "store_tensor_descriptor"}
_DESCRIBING = {"dtype", "type", "shape", "strides", "block_shape", "block_type", "numel"}
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class Value:
    sources: frozenset[Hashable] = frozenset()
    known: Any = ...  # a constant, a function or a module
    parts: Mapping[int | str, "Value"] = field(default_factory=dict)  # of a tuple, by place and by name
    form: int = field(default=0, compare=False)  # equal for two values that were computed alike


class Watcher(ABC):
    @abstractmethod
    def call(self, name: str, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        """Of a function of Triton's or Python's, or of a method, whose owner is then the first argument."""

    @abstractmethod
    def unknown(self, values: Sequence[Value]) -> Value:
        """Something that cannot be followed was given these."""

    def compared(self, left: Value, right: Value) -> Value:
        return Value()

    def branch(self, test: Value) -> None:
        """On a value that is not known."""
        return

    @contextmanager
    def loop(self, is_counted: bool) -> Iterator[None]:
        yield

    def turns(self, bound: Value) -> Value:
        """What a loop runs over, or its condition. Gives its variable."""
        return joined([bound])


def follow(function: FunctionType, arguments: Mapping[str, Value], watcher: Watcher) -> None:
    _Body(function, dict(arguments), watcher, ()).run()


def constant(given: Any) -> Value:
    if isinstance(given, ModuleType):
        return Value(known=given)
    given = triton_adapter.python_function(given)
    if type(given) in (bool, int, str, type(None), FunctionType):
        return Value(known=given, form=hash(repr(given)))
    return Value()


def of_tuple(items: Sequence[Value], names: Iterable[str] = ()) -> Value:
    parts: dict[int | str, Value] = {**dict(enumerate(items)), **dict(zip(names, items, strict=False))}
    whole = joined(items)
    return Value(whole.sources, parts=parts, form=whole.form)


def joined(values: Iterable[Value], how: object = None) -> Value:
    values = [*values]
    sources = frozenset[Hashable]().union(*(value.sources for value in values))
    return Value(sources, form=hash((how, *(value.form for value in values))))


def _either(a: Mapping[str, Value], b: Mapping[str, Value]) -> dict[str, Value]:
    """The variables where two paths meet."""
    differing = [name for name, value in a.items() if b.get(name, value) is not value and b[name] != value]
    return {**a, **b, **{name: joined([a[name], b[name]]) for name in differing}}


def _is_tritons(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return name.partition(".")[0] == "triton"


@cache
def _definition(function: FunctionType) -> ast.stmt | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return None


class _Body:
    """One call of the kernel, or of a function that it calls."""

    def __init__(
        self, function: FunctionType, variables: dict[str, Value], watcher: Watcher, callers: tuple[FunctionType, ...]
    ) -> None:
        self._function, self._variables, self._watcher, self._callers = function, variables, watcher, callers
        self._results: list[Value] = []

    def run(self) -> Value:
        definition = _definition(self._function)
        if not isinstance(definition, ast.FunctionDef) or self._function in self._callers:
            return self._watcher.unknown([*self._variables.values()])
        self._block(definition.body)
        return self._results[0] if len(self._results) == 1 else joined(self._results)

    def _unknown(self, node: ast.AST) -> Value:
        """It may use all that it names, and set it too."""
        names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
        result = self._watcher.unknown([self._variables[name.id] for name in names if name.id in self._variables])
        for name in names:
            if isinstance(name.ctx, ast.Store) or name.id in self._variables:
                self._variables[name.id] = result
        return result

    def _block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value) | ast.Assert(value):
                self._value(value)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, kind, value):
                self._assign(target, joined([self._value(target), self._value(value)], type(kind)))
            case ast.Return(ast.expr() as value):
                self._results.append(self._value(value))
            case ast.If(test, body, orelse):
                self._branch(self._value(test), body, orelse)
            case ast.For() | ast.While() if not node.orelse:
                with self._watcher.loop(isinstance(node, ast.For)):
                    self._loop(node)
            case ast.Return() | ast.Pass():
                pass
            case _:
                self._unknown(node)

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self._variables[name] = value
            case ast.Tuple(items) if all(isinstance(item, ast.Name) for item in items):
                for place, item in enumerate(items):
                    self._assign(item, value.parts.get(place, joined([value], place)))
            case _:
                self._watcher.unknown([value])
                self._unknown(target)

    def _branch(self, test: Value, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        if test.known is not ...:
            self._block(body if test.known else orelse)
            return
        self._watcher.branch(test)
        before = dict(self._variables)
        self._block(body)
        taken, self._variables = self._variables, before
        self._block(orelse)
        self._variables = _either(taken, self._variables)

    def _loop(self, node: ast.For | ast.While) -> None:
        """Until one more turn changes nothing."""
        before = None
        while self._variables != before:
            before = dict(self._variables)
            if isinstance(node, ast.For):
                self._assign(node.target, self._watcher.turns(self._value(node.iter)))
            else:
                self._watcher.turns(self._value(node.test))
            self._block(node.body)
            self._variables = _either(before, self._variables)

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value):
                return constant(value)
            case ast.JoinedStr():
                return Value()
            case ast.Name(name):
                return self._variables.get(name) or constant(self._global(name))
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.Tuple(items) | ast.List(items):
                return of_tuple([*map(self._value, items)])
            case ast.Subscript(owner, index):
                whole, place = self._value(owner), self._value(index)
                return whole.parts.get(place.known) or joined([whole, place], ast.Subscript)
            case ast.Call():
                return self._call(node)
            case ast.Compare(left, [kind], [right]):
                sides = self._value(left), self._value(right)
                return _compared(kind, *sides) or self._watcher.compared(*sides)
            case ast.UnaryOp(ast.Not(), operand):
                found = self._value(operand)
                return joined([found], ast.Not) if found.known is ... else Value(known=not found.known)
            case ast.BoolOp(kind, operands):
                return _combined(kind, [*map(self._value, operands)])
            case ast.IfExp(test, body, orelse):
                if (chosen := self._value(test)).known is not ...:
                    return self._value(body if chosen.known else orelse)
                self._watcher.branch(chosen)
                return joined([chosen, self._value(body), self._value(orelse)], ast.IfExp)
            case ast.BinOp() | ast.UnaryOp() | ast.Slice():
                parts = [self._value(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
                return joined(parts, type(getattr(node, "op", node)))
        return self._unknown(node)

    def _global(self, name: str) -> Any:
        cells = dict(zip(self._function.__code__.co_freevars, self._function.__closure__ or (), strict=True))
        if name not in cells:
            return self._function.__globals__.get(name, ...)
        with suppress(ValueError):  # it is not set yet
            return cells[name].cell_contents
        return ...

    def _call(self, node: ast.Call) -> Value:
        args = [*map(self._value, node.args)]
        keywords = {keyword.arg or "**": self._value(keyword.value) for keyword in node.keywords}
        callee = self._value(node.func)
        name = callee.known.__name__ if _is_tritons(callee.known) else ""
        if isinstance(node.func, ast.Attribute):
            owner = self._value(node.func.value)
            if _is_tritons(owner.known):
                name = node.func.attr
            elif not isinstance(owner.known, ModuleType):  # a method of a tensor or a descriptor
                name, args = node.func.attr, [owner, *args]
        elif isinstance(node.func, ast.Name) and self._is_pythons(node.func.id):
            name = node.func.id
        if name:
            given = [*args, *keywords.values()]
            for function in (value.known for value in given if isinstance(value.known, FunctionType)):
                if not _is_tritons(function):  # as a reduction takes
                    self._enter(function, [Value()] * len(inspect.signature(function).parameters), {})
            return self._watcher.call(name, args, keywords)
        is_plain = "**" not in keywords and not any(isinstance(arg, ast.Starred) for arg in node.args)
        if isinstance(callee.known, FunctionType) and is_plain:
            return self._enter(callee.known, args, keywords)
        return self._watcher.unknown([callee, *args, *keywords.values()])

    def _is_pythons(self, name: str) -> bool:
        return hasattr(builtins, name) and name not in self._variables and self._global(name) is ...

    def _enter(self, function: FunctionType, args: list[Value], keywords: dict[str, Value]) -> Value:
        signature = inspect.signature(function)
        is_variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values())
        if is_variadic or "_semantic" in signature.parameters:  # which is the compiler itself
            return self._watcher.unknown([*args, *keywords.values()])
        defaults = {name: constant(parameter.default) for name, parameter in signature.parameters.items()}
        variables = defaults | dict(zip(signature.parameters, args, strict=False)) | keywords
        return _Body(function, variables, self._watcher, (*self._callers, self._function)).run()


def _attribute(owner: Value, name: str) -> Value:
    if isinstance(owner.known, ModuleType):
        return constant(getattr(owner.known, name, ...))
    if name in owner.parts:
        return owner.parts[name]
    return Value() if name in _DESCRIBING else joined([owner], name)


def _compared(kind: ast.cmpop, left: Value, right: Value) -> Value | None:
    """If that is known."""
    a, b = left.known, right.known
    if a is ... or b is ...:
        return None
    if isinstance(kind, ast.Is | ast.IsNot) and (a is None or b is None):
        return Value(known=(a is b) == isinstance(kind, ast.Is))
    if type(kind) in _COMPARISONS and type(a) is type(b) and type(a) in (bool, int, str):
        return Value(known=_COMPARISONS[type(kind)](a, b))
    return None


def _combined(kind: ast.boolop, operands: list[Value]) -> Value:
    """`and` or `or`, from the left, as far as the operands are known."""
    for operand in operands[:-1]:
        if operand.known is ...:
            return joined(operands, type(kind))
        if bool(operand.known) == isinstance(kind, ast.Or):
            return operand
    return operands[-1]
