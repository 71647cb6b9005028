"""Which of its tensors a kernel may read, from its source.

A tensor counts as read unless every use of it is a known one: arithmetic on its address, or a store through that.
"""

from collections.abc import Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor

from ..flow import ADDRESSING, STORING, Value, Watcher, constant, follow, joined, of_tuple


def tensors_read(function: FunctionType, arguments: Mapping[str, Any]) -> set[Hashable]:
    """Their ids. `arguments` has every parameter, the config's too."""
    reads = _Reads()
    follow(function, {name: _value_of(value) for name, value in arguments.items()}, reads)
    return reads.ids


def _value_of(given: Any) -> Value:
    if isinstance(given, Tensor):
        return Value(frozenset([id(given)]))
    if isinstance(base := getattr(given, "base", None), Tensor):
        return _value_of(base)
    if isinstance(given, tuple | list):
        return of_tuple([*map(_value_of, given)], getattr(given, "_fields", ()))
    if isinstance(given, dict):
        return joined(map(_value_of, given.values()))
    return constant(given)


class _Reads(Watcher):
    def __init__(self) -> None:
        self.ids: set[Hashable] = set()

    def call(self, name: str, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        if name in ADDRESSING:
            return joined([*args, *keywords.values()])
        if name in STORING:
            return self.unknown([*args[1:], *(value for key, value in keywords.items() if key != "pointer")])
        return self.unknown([*args, *keywords.values()])

    def unknown(self, values: Sequence[Value]) -> Value:
        self.ids |= joined(values).sources
        return Value()
