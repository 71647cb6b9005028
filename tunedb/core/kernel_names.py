"""How the key of a Triton kernel's call becomes an op and a problem, for live kernels and imported ones alike."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from .records import Value
from .shapes import MAX_SIZE

BACKEND = "triton"
ABSENT = "absent_args"  # the trait that names the arguments that are None, where a tensor might have been
GRID = "grid.x", "grid.y", "grid.z"  # the sizes that every widened kernel has
GIVEN_OPTIONS = "launch.options"  # its trait that has the options of the program's own launch
# The launch options that widening varies. A kernel's source does not show them.
LAUNCH_OPTIONS = "num_warps", "num_stages", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack", "grf_mode"

# Options that older Tritons had, or that a config need not set. At 0, False or None they say nothing.
_DORMANT = {"maxnreg", "pre_hook", "ir_override", "enable_warp_specialization", "enable_persistent"}
_DORMANT |= {"num_buffers_warp_spec", "num_consumer_groups", "reg_dec_producer", "reg_inc_consumer"}


def is_kernel(op: str) -> bool:
    """Whether this names a kernel, as in `add_kernel.3fa9c1d2`, and not a declared op."""
    return "." in op


def is_widened(sizes: Collection[str]) -> bool:
    """Whether an op with these sizes is of a kernel that was tuned beyond its author's choice."""
    return GRID[0] in sizes


def plain_name(op: str) -> str:
    """A kernel's name without its suffix."""
    return op.rpartition(".")[0]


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


def imported_shape(key: Sequence[Any], names: Sequence[str]) -> tuple[dict[str, Value], tuple[str, ...]]:
    """The same from a key of Triton's own: the keys' values, then dtypes. With no `names`, they are key0, key1..."""
    count = len(names) or next((n + 1 for n in reversed(range(len(key))) if not _is_dtype(key[n])), 0)
    if len(key) < count or not all(map(_is_dtype, key[count:])):
        raise ValueError(
            f"the key {key!r:.200} does not hold one value for each of {', '.join(names)}, and then dtypes"
        )
    plain = [*map(_stored, key)]
    return shape_of(dict(zip(names or [f"key{n}" for n in range(count)], plain, strict=False)), plain[count:])


def stored_knobs(knobs: Mapping[str, Any]) -> dict[str, Any]:
    """A config from another tool's file, in the form that `tunedb.autotune` stores."""
    kept = {name: _stored(value) for name, value in knobs.items() if value or name not in _DORMANT}
    if isinstance(override := kept.get("ir_override"), str):
        kept["ir_override"] = override.rpartition("/")[2]
    return kept


def _stored(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return f"({' '.join(str(_stored(item)) for item in value)})"
    return value.removeprefix("torch.") if isinstance(value, str) else value


def _is_dtype(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("torch.", "fp8", "uint", "int", "bf16", "fp16", "fp32"))
