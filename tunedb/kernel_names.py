"""How the key of a Triton kernel's call becomes an op and a problem, for live kernels and imported ones alike."""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import groupby

from .records import Value
from .shapes import MAX_SIZE

BACKEND = "triton"


def is_kernel(op: str) -> bool:
    """Whether this names a kernel, as in `add_kernel.3fa9c1d2`, and not a declared op."""
    return "." in op


def op_name(name: str, sizes: Iterable[str], body: str = "") -> str:
    suffix = hashlib.sha256("\n".join([body, *sorted(sizes)]).encode()).hexdigest()[:8]
    return f"{name}.{suffix}"


def shape_of(keys: Mapping[str, Value], dtypes: Iterable[Value]) -> tuple[dict[str, Value], tuple[str, ...]]:
    """The shape, and which of its names are sizes: the keys that are positive integers.

    Its `dtype` is `bfloat16` if all are, or else their list, as in `3xbfloat16+float32`.
    """
    runs = [(name, len([*run])) for name, run in groupby(dtypes)]
    dtype = "+".join(f"{count}x{name}" if count > 1 and len(runs) > 1 else f"{name}" for name, count in runs) or "any"
    sizes = tuple(name for name, value in keys.items() if type(value) is int and 0 < value <= MAX_SIZE)
    return {**keys, "dtype_" if "dtype" in keys else "dtype": dtype}, sizes
