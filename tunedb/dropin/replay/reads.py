"""Which of its tensors a kernel may read, from its source. Nothing is launched.

The source is followed as the compiler would follow it, with each value standing for the tensors that it may point into.
A tensor counts as read unless every use of it is a known one: arithmetic on its address, or a store through that.
"""

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ...runtime import triton_adapter

# Of Triton's functions and methods: those that only make one address from another, and those that write through one.
_ADDRESSING = {
    *("advance", "broadcast_to", "cast", "constexpr", "expand_dims", "make_block_ptr", "make_tensor_descriptor"),
    *("max_constancy", "max_contiguous", "multiple_of", "permute", "ravel", "reshape", "to", "trans", "view", "where"),
}
_STORING = {"store", "scatter", "store_tensor_descriptor"}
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
class _Value:
    tensors: frozenset[int] = frozenset()  # by their ids
    known: Any = ...  # a constant, a function or a module
    parts: Mapping[int | str, "_Value"] = field(default_factory=dict)  # of a tuple, by place and by name


def tensors_read(function: FunctionType, arguments: Mapping[str, Any]) -> set[int]:
    """Their ids. `arguments` has every parameter, the config's too."""
    read: set[int] = set()
    _Body(function, {name: _value_of(value) for name, value in arguments.items()}, read, ()).run()
    return read


def _value_of(given: Any) -> _Value:
    if isinstance(given, Tensor):
        return _Value(frozenset([id(given)]))
    if isinstance(given, ModuleType):
        return _Value(known=given)
    if isinstance(base := getattr(given, "base", None), Tensor):
        return _value_of(base)
    if isinstance(given, tuple | list):
        return _tuple([*map(_value_of, given)], getattr(given, "_fields", ()))
    if isinstance(given, dict):
        return _joined(map(_value_of, given.values()))
    given = triton_adapter.python_function(given)
    return _Value(known=given) if type(given) in (bool, int, str, type(None), FunctionType) else _Value()


def _tuple(items: list[_Value], names: Iterable[str] = ()) -> _Value:
    parts: dict[int | str, _Value] = {**dict(enumerate(items)), **dict(zip(names, items, strict=False))}
    return _Value(_joined(items).tensors, parts=parts)


def _joined(values: Iterable[_Value]) -> _Value:
    return _Value(frozenset().union(*(value.tensors for value in values)))


def _either(a: Mapping[str, _Value], b: Mapping[str, _Value]) -> dict[str, _Value]:
    """The variables where two paths meet."""
    differing = [name for name, value in a.items() if b.get(name, value) is not value and b[name] != value]
    return {**a, **b, **{name: _joined([a[name], b[name]]) for name in differing}}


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
        self, function: FunctionType, variables: dict[str, _Value], read: set[int], callers: tuple[FunctionType, ...]
    ) -> None:
        self._function, self._variables, self._read, self._callers = function, variables, read, callers
        self._results: list[_Value] = []

    def run(self) -> _Value:
        definition = _definition(self._function)
        if not isinstance(definition, ast.FunctionDef) or self._function in self._callers:
            return self._reading(self._variables.values())
        self._block(definition.body)
        return self._results[0] if len(self._results) == 1 else _joined(self._results)

    def _reading(self, values: Iterable[_Value]) -> _Value:
        self._read |= _joined(values).tensors
        return _Value()

    def _unknown(self, node: ast.AST) -> _Value:
        """It may read all that it names, and set it too."""
        names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
        self._reading(self._variables[name.id] for name in names if name.id in self._variables)
        for name in names:
            if isinstance(name.ctx, ast.Store) or name.id in self._variables:
                self._variables[name.id] = _Value()
        return _Value()

    def _block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self._value(value)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, _, value):
                self._assign(target, _joined([self._value(target), self._value(value)]))
            case ast.Return(ast.expr() as value):
                self._results.append(self._value(value))
            case ast.If(test, body, orelse):
                self._branch(self._value(test), body, orelse)
            case ast.For() | ast.While() if not node.orelse:
                self._loop(node)
            case _:
                self._unknown(node)

    def _assign(self, target: ast.expr, value: _Value) -> None:
        match target:
            case ast.Name(name):
                self._variables[name] = value
            case ast.Tuple(items) if all(isinstance(item, ast.Name) for item in items):
                for place, item in enumerate(items):
                    self._assign(item, value.parts.get(place, _joined([value])))
            case _:
                self._reading([value])
                self._unknown(target)

    def _branch(self, test: _Value, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        if test.known is not ...:
            self._block(body if test.known else orelse)
            return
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
                self._assign(node.target, _joined([self._value(node.iter)]))
            else:
                self._value(node.test)
            self._block(node.body)
            self._variables = _either(before, self._variables)

    def _value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Constant(value):
                return _value_of(value)
            case ast.Name(name):
                return self._variables.get(name) or self._global(name)
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.Tuple(items) | ast.List(items):
                return _tuple([*map(self._value, items)])
            case ast.Subscript(owner, index):
                whole, place = self._value(owner), self._value(index)
                return whole.parts.get(place.known) or _joined([whole, place])
            case ast.Call():
                return self._call(node)
            case ast.Compare(left, [kind], [right]):
                return _compared(kind, self._value(left), self._value(right))
            case ast.UnaryOp(ast.Not(), operand):
                known = self._value(operand).known
                return _Value() if known is ... else _Value(known=not known)
            case ast.BoolOp(kind, operands):
                return _combined(kind, [*map(self._value, operands)])
            case ast.BinOp() | ast.UnaryOp() | ast.IfExp() | ast.Slice():
                return _joined([self._value(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)])
        return self._unknown(node)

    def _global(self, name: str) -> _Value:
        is_captured = name in self._function.__code__.co_freevars
        return _Value() if is_captured else _value_of(self._function.__globals__.get(name, ...))

    def _call(self, node: ast.Call) -> _Value:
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
        if name in _ADDRESSING:
            return _joined([*args, *keywords.values()])
        if name in _STORING:
            keywords.pop("pointer", None)
            return self._reading([*args[1:], *keywords.values()])
        is_plain = "**" not in keywords and not any(isinstance(arg, ast.Starred) for arg in node.args)
        if isinstance(callee.known, FunctionType) and not name and is_plain:
            return self._enter(callee.known, args, keywords)
        return self._reading([callee, *args, *keywords.values()])

    def _enter(self, function: FunctionType, args: list[_Value], keywords: dict[str, _Value]) -> _Value:
        signature = inspect.signature(function)
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()):
            return self._reading([*args, *keywords.values()])
        defaults = {name: _value_of(parameter.default) for name, parameter in signature.parameters.items()}
        variables = defaults | dict(zip(signature.parameters, args, strict=False)) | keywords
        return _Body(function, variables, self._read, (*self._callers, self._function)).run()


def _attribute(owner: _Value, name: str) -> _Value:
    if isinstance(owner.known, ModuleType):
        return _value_of(getattr(owner.known, name, ...))
    if name in owner.parts:
        return owner.parts[name]
    return _Value() if name in _DESCRIBING else _joined([owner])


def _compared(kind: ast.cmpop, left: _Value, right: _Value) -> _Value:
    a, b = left.known, right.known
    if a is ... or b is ...:
        return _Value()
    if isinstance(kind, ast.Is | ast.IsNot) and (a is None or b is None):
        return _Value(known=(a is b) == isinstance(kind, ast.Is))
    if type(kind) in _COMPARISONS and type(a) is type(b) and type(a) in (bool, int, str):
        return _Value(known=_COMPARISONS[type(kind)](a, b))
    return _Value()


def _combined(kind: ast.boolop, operands: list[_Value]) -> _Value:
    """`and` or `or`, from the left, as far as the operands are known."""
    for operand in operands[:-1]:
        if operand.known is ...:
            return _joined(operands)
        if bool(operand.known) == isinstance(kind, ast.Or):
            return operand
    return operands[-1]
