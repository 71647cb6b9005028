"""A Triton kernel in the database's words: its op, a call's problem, and its configs as candidates."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import isfinite
from pathlib import PurePath
from typing import Any

from ...kernel_names import BACKEND, op_name, shape_of
from ...records import BackendSpec, Buckets, Candidate, OpSpec, Problem, Value
from .. import adapter
from ..binding import define
from ..fingerprint import fingerprint, own_text


@dataclass(frozen=True, eq=False)
class KernelOp:
    spec: OpSpec
    fingerprint: str

    def source(self, backend: str) -> str | None:
        return self.fingerprint if backend == BACKEND else None


class Identity:
    """The op's name is the kernel's, then a hash of its body and of which keys are sizes. No file or line counts."""

    def __init__(
        self,
        function: Any,
        keys: Iterable[str],
        name: str | None,
        buckets: Mapping[str, Buckets],
        interpolate: bool,
        device_index: Callable[[], int],
    ) -> None:
        self._function, self._name, self._buckets, self._interpolate = function, name, buckets, interpolate
        parameters = inspect.signature(function).parameters
        self._keys = [key for key in dict.fromkeys(keys) if key in parameters]
        self._ops: dict[tuple[str, ...], KernelOp] = {}
        # Generated, since it runs in every launch. A descriptor's dtype is that of its `base`.
        values = [f"_get({key}, 'dtype', {key}), " for key in self._keys]
        varying = [n for n, p in parameters.items() if "constexpr" not in str(p.annotation)]
        dtypes = [f"_get(_get({n}, 'base', {n}), 'dtype', None), " for n in varying]
        signature = "".join(f"{n}=_defaults[{n!r}], " for n in parameters)
        text = f"def key({signature}**_options):\n    return (_device(), {''.join(values + dtypes)})"
        defaults = {n: None if p.default is p.empty else p.default for n, p in parameters.items()}
        self.key = define(text, "key", {"_get": getattr, "_defaults": defaults, "_device": device_index})

    def problem(self, key: Sequence[Any], default: Candidate) -> tuple[KernelOp, Problem]:
        """From what `key` gave for a call."""
        keys = {name: _plain(value) for name, value in zip(self._keys, key[1:], strict=False)}
        shape, sizes = shape_of(keys, [_plain(dtype) for dtype in key[1 + len(keys) :] if dtype is not None])
        if sizes not in self._ops:
            spec = OpSpec(
                op_name(self._name or self._function.__name__, sizes, "" if self._name else own_text(self._function)),
                {size: self._buckets.get(size, "exact") for size in sizes},
                {name: [] for name in shape if name not in sizes},
                backends={BACKEND: BackendSpec(interpolate=self._interpolate)},
                defaults=dict.fromkeys(("cuda", "cpu"), default),
            )
            self._ops[sizes] = KernelOp(spec, fingerprint(self._function))
        return self._ops[sizes], self._ops[sizes].spec.problem(shape)


def candidates_of(configs: Iterable[Any]) -> dict[Candidate, Any]:
    """Each `triton.Config` under its stored form. Hooks are never stored: a stored row only points at a config."""
    found: dict[Candidate, Any] = {}
    for config in configs:
        knobs, variant = tuple(config.all_kwargs().items()), 1
        candidate = _candidate(knobs)
        while found.setdefault(candidate, config) is not config and found[candidate] != config:
            variant += 1  # it differs only in what is not stored
            candidate = _candidate((*knobs, ("variant", variant)))
    return found


@lru_cache(maxsize=16384)
def _candidate(knobs: tuple[tuple[str, Any], ...]) -> Candidate:
    return Candidate.of(BACKEND, {n: PurePath(v).name if n == "ir_override" else _plain(v) for n, v in knobs})


def _plain(value: Any) -> Value:
    """A JSON value that is the same in every process."""
    value = adapter.python_function(value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and isfinite(value)):
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple):
        return f"({' '.join(str(_plain(item)) for item in value)})"
    return str(getattr(value, "__name__", value)).removeprefix("torch.")
