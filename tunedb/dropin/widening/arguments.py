"""A launch's arguments taken apart: tuples into their items, and descriptors into their tensor and its layout."""

import hashlib
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ...runtime import triton_adapter
from ..identity import is_constant
from ..tensors import extent

Kind = Literal["constant", "absent", "tensor", "integer", "float"]


class Leaf(NamedTuple):
    """`path` leads from the parameter to it, as in `[0]` or `.shape[1]`. A flag counts as an integer."""

    parameter: str
    path: str
    kind: Kind
    value: Any
    is_described: bool = False  # of a tensor: whether it is the base of the descriptor at `path`

    @property
    def name(self) -> str:
        return self.parameter + self.path


def bound_by(signature: inspect.Signature, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Every parameter's value. Launch options are left out."""
    bound = signature.bind(*args, **{name: value for name, value in keywords.items() if name in signature.parameters})
    bound.apply_defaults()
    return bound.arguments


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
        yield Leaf(parameter, path, "tensor", value.base, is_described=True)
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


def aliases(found: Iterable[Leaf]) -> dict[str, str]:
    """Each tensor that begins where an earlier one does, and the name of that."""
    first: dict[object, str] = {}
    names = {leaf.name: first.setdefault(_start(leaf.value), leaf.name) for leaf in found if leaf.kind == "tensor"}
    return {name: other for name, other in names.items() if name != other}


def _start(tensor: Any) -> object:
    """A stand-in has no address, but it has a storage."""
    if getattr(tensor, "is_meta", False):
        return tensor.untyped_storage(), tensor.data_ptr()
    return tensor.data_ptr()


def circumstances(
    signature: inspect.Signature, args: Sequence[Any], keywords: Mapping[str, Any], keyed: Collection[str]
) -> str:
    """A digest of what no problem holds: the other scalars, and how the tensors overlap. Empty if there is neither."""
    found = leaves(signature.parameters, bound_by(signature, args, keywords))
    scalars = [
        (leaf.name, leaf.value) for leaf in found if leaf.kind in ("integer", "float") and leaf.name not in keyed
    ]
    spans = [(leaf.name, *_span(leaf.value)) for leaf in found if leaf.kind == "tensor"]
    overlaps = [
        (name, other, begin - start)
        for (name, start, end), (other, begin, stop) in combinations(spans, 2)
        if start < stop and begin < end
    ]
    return hashlib.sha256(repr((scalars, overlaps)).encode()).hexdigest()[:12] if scalars or overlaps else ""


def _span(value: Any) -> tuple[int, int]:
    tensor = value if isinstance(value, Tensor) else getattr(value, "base", None)
    if not isinstance(tensor, Tensor):
        return value.data_ptr(), value.data_ptr() + 1
    return tensor.data_ptr(), tensor.data_ptr() + (extent(tensor) if tensor.numel() else 0)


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
