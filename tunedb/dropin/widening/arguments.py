"""A launch's arguments taken apart: tuples into their items, and descriptors into their tensor and its layout."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ...runtime import triton_adapter
from ..identity import is_constant

Kind = Literal["constant", "absent", "tensor", "integer", "float"]


class Leaf(NamedTuple):
    """`path` leads from the parameter to it, as in `[0]` or `.shape[1]`. A flag counts as an integer."""

    parameter: str
    path: str
    kind: Kind
    value: Any

    @property
    def name(self) -> str:
        return self.parameter + self.path


def leaves(parameters: Mapping[str, inspect.Parameter], bound: Mapping[str, Any]) -> list[Leaf]:
    found = []
    for name, value in bound.items():
        if is_constant(parameters[name]):
            found.append(Leaf(name, "", "constant", value))
        else:
            found += _leaves(name, "", value)
    return found


def _leaves(parameter: str, path: str, value: Any) -> Iterator[Leaf]:
    if isinstance(value, tuple):
        for place, item in enumerate(value):
            yield from _leaves(parameter, f"{path}[{place}]", item)
    elif isinstance(value, triton_adapter.DESCRIPTORS):
        yield Leaf(parameter, path, "tensor", value.base)
        yield Leaf(parameter, f"{path}.block_shape", "constant", tuple(value.block_shape))
        for field in ("shape", "strides"):
            yield from _leaves(parameter, f"{path}.{field}", tuple(getattr(value, field)))
    else:
        yield Leaf(parameter, path, _kind(value), value)


def _kind(value: Any) -> Kind:
    if value is None:
        return "absent"
    if hasattr(value, "data_ptr"):
        return "tensor"
    if isinstance(value, int):
        return "integer"
    return "float" if isinstance(value, float) else "constant"


def hint(leaf: Leaf, unspecialised: Collection[str], unaligned: Collection[str]) -> str:
    """What Triton compiles a tensor or an integer for: `1`, `d` if 16 divides it, or `n`. A capital has 64 bits."""
    is_tensor = leaf.kind == "tensor"
    number = leaf.value.data_ptr() if is_tensor else leaf.value
    if isinstance(number, bool):
        return "n"
    if leaf.parameter in unspecialised:
        letter = "n"
    elif number == 1 and not is_tensor:
        return "1"
    else:
        letter = "d" if number % 16 == 0 and leaf.parameter not in unaligned else "n"
    return letter if is_tensor or -(2**31) <= number < 2**31 else letter.upper()
