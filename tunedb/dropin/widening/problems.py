"""A launch with no `key`, in the database's words.

Its traits say which binary Triton makes of it. Its sizes are its grid, and the integers that bound its work.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

from ...core.kernel_names import ABSENT, BACKEND, GIVEN_OPTIONS, GRID, op_name, shape_of
from ...core.records import BackendSpec, Buckets, Candidate, OpSpec, Problem, Value
from ...core.shapes import MAX_SIZE
from ...runtime import triton_adapter
from ...runtime.fingerprint import Source, own_text
from ..identity import Identity, KernelOp, lineage_of, plain
from .arguments import Leaf, aliases, bound_by, hint, leaves
from .usage import Usage, usage_of

HINTS, FIXED, ALIASES = "launch.hints", "launch.fixed", "launch.aliases"
MAX_USAGES = 1024


class Launched(NamedTuple):
    """A launch as Triton gets it, once hooks and heuristics have run."""

    bound: Mapping[str, Any]  # every parameter's value
    options: Mapping[str, Any]
    grid: tuple[int, ...]

    @classmethod
    def of(
        cls, signature: inspect.Signature, args: Sequence[Any], keywords: Mapping[str, Any], grid: Any
    ) -> "Launched":
        bound = bound_by(signature, args, keywords)
        options = {name: value for name, value in keywords.items() if name not in bound and value is not None}
        return cls(bound, options, tuple(map(int, grid(dict(bound)) if callable(grid) else grid)))


class Described(NamedTuple):
    op: KernelOp
    problem: Problem
    usage: Usage
    integers: Sequence[Leaf]  # those whose values are in the problem
    tensors: Sequence[Leaf]


class Problems:
    """Of one kernel. With `has_list`, a config may change its constants, so every integer that steers it counts."""

    def __init__(self, identity: Identity, kernel: Any, has_list: bool, lineage: str = "") -> None:
        self._lineage = lineage.partition(" ")[0] or lineage_of(identity.function)
        self.identity, self._has_list = identity, has_list
        self.signature = inspect.signature(identity.function)
        self._unspecialised = triton_adapter.unspecialised(kernel)
        self._usages: dict[object, Usage] = {}
        self._ops: dict[object, KernelOp] = {}

    def usage(self, launched: Launched) -> Usage:
        found = leaves(self.signature.parameters, launched.bound)
        kinds = [(leaf.name, leaf.kind, leaf.kind == "constant" and _trait(leaf.value)) for leaf in found]
        key = *kinds, *aliases(found).items()
        if key not in self._usages:
            if len(self._usages) >= MAX_USAGES:
                self._usages.clear()
            self._usages[key] = usage_of(self.identity.function, self.identity.code, launched.bound, found)
        return self._usages[key]

    def describe(self, launched: Launched) -> Described:
        found, usage = leaves(self.signature.parameters, launched.bound), self.usage(launched)
        counted = usage.bounds if usage.is_portable and not self._has_list else usage.bounds | usage.steering
        integers = [leaf for leaf in found if leaf.kind == "integer" and leaf.name in counted]
        numbers = {leaf.name: leaf.value for leaf in integers} | dict(zip(GRID, (*launched.grid, 1, 1), strict=False))
        sizes = {name: value if _is_size(value) else 1 for name, value in numbers.items()}
        hinted = [leaf for leaf in found if leaf.kind == "tensor" or leaf.name in usage.aligning]
        tensors = [leaf for leaf in found if leaf.kind == "tensor"]
        constants = {leaf.name: _trait(leaf.value) for leaf in found if leaf.kind == "constant"}
        traits = shape_of(constants, [plain(leaf.value.dtype) for leaf in tensors])[0] | {
            ABSENT: "+".join(leaf.name for leaf in found if leaf.kind == "absent"),
            GIVEN_OPTIONS: "+".join(f"{name}:{plain(value)}" for name, value in sorted(launched.options.items())),
            HINTS: "".join(hint(leaf, *self._unspecialised) for leaf in hinted),
            ALIASES: "+".join(f"{name}:{other}" for name, other in aliases(found).items()),
            FIXED: "+".join(f"{name}:{value}" for name, value in numbers.items() if not _is_size(value)),
        }
        op = self._op(tuple(sizes), tuple(traits), "pow2" if usage.is_portable else "exact")
        return Described(op, op.spec.problem(sizes | traits), usage, integers, tensors)

    def _op(self, sizes: Sequence[str], traits: Sequence[str], buckets: Buckets) -> KernelOp:
        if (sizes, traits, buckets) not in self._ops:
            function, name = self.identity.function, self.identity.naming.name
            constants = [p for p in self.signature.parameters.values() if p.name in traits]
            usual = {p.name: False if p.default is p.empty else _trait(p.default) for p in constants}
            spec = OpSpec(
                op_name(name or function.__name__, sizes, f"widened {buckets} {'' if name else own_text(function)}"),
                dict.fromkeys(sizes, buckets),
                {trait: [] for trait in traits},
                {ABSENT: "", GIVEN_OPTIONS: "", FIXED: "", ALIASES: ""} | usual,
                backends={BACKEND: BackendSpec(interpolate=False)},
                defaults=dict.fromkeys(("cuda", "cpu"), Candidate(BACKEND)),  # as the program launches it
                lineage=f"{self._lineage} {buckets}",  # or the two kinds would count as versions of each other
            )
            self._ops[sizes, traits, buckets] = KernelOp(spec, self.identity.code)
        return self._ops[sizes, traits, buckets]


def _is_size(value: int) -> bool:
    return type(value) is int and 0 < value <= MAX_SIZE


def _trait(value: Any) -> Value:
    """A function that the kernel is given is part of its code."""
    function = triton_adapter.python_function(value)
    if inspect.isfunction(function):
        return f"{function.__name__}@{_fingerprint(function)[:8]}"
    return plain(value)


@lru_cache(maxsize=MAX_USAGES)
def _fingerprint(function: FunctionType) -> str:
    return Source(function).fingerprint
