"""A Triton kernel in the database's words: its op, a call's problem, and its configs as candidates."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from math import isfinite
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from ..core.kernel_names import ABSENT, BACKEND, imported_shape, op_name, shape_of
from ..core.records import BackendSpec, Buckets, Candidate, Measurement, OpSpec, Problem, Target, Value
from ..lookup.catalog import Catalog
from ..lookup.imported import speller
from ..lookup.rejections import UNSAFE, Viewpoint
from ..runtime import triton_adapter
from ..runtime.codegen import define
from ..runtime.fingerprint import Source, own_text


@dataclass(frozen=True, eq=False)
class KernelOp:
    spec: OpSpec
    code: Source

    def source(self, backend: str) -> str | None:
        return self.code.fingerprint if backend == BACKEND else None

    def is_current(self, row: Measurement) -> bool:
        return self.code.matches(row.source)


class Naming(NamedTuple):
    """What the decorator says of a kernel's op."""

    keys: Sequence[str] = ()
    name: str | None = None
    buckets: Mapping[str, Buckets] = {}
    interpolate: bool = True


class Identity:
    """The op's name is the kernel's, then a hash of its literal body and of which keys are sizes.

    No file or line counts. If only the names of its locals have changed, it goes on under the stored op's name.
    """

    def __init__(self, function: Any, naming: Naming, device_index: Callable[[], int | None]) -> None:
        self.function, self.naming, self.code = function, naming, Source(function)
        self._parameters = parameters = inspect.signature(function).parameters
        self._keys = [key for key in dict.fromkeys(naming.keys) if key in parameters]
        self._ops: dict[tuple[str, ...], KernelOp] = {}
        self.key = _key_function(parameters, self._keys, device_index)

    def problem(
        self, args: Sequence[Any], keywords: Mapping[str, Any], default: Candidate, catalog: Catalog
    ) -> tuple[KernelOp, Problem]:
        key, given = self.key(*args, **keywords), self._given(args, keywords)
        keys = {name: plain(value) for name, value in zip(self._keys, key[1:], strict=False)}
        shape, sizes = shape_of(keys, [plain(dtype) for dtype in key[1 + len(keys) :] if dtype is not None])
        varying = {name: p for name, p in self._parameters.items() if not is_constant(p) and name not in keys}
        shape[ABSENT] = "+".join(name for name, p in varying.items() if given.get(name, p.default) is None)
        if sizes not in self._ops:
            spec = OpSpec(
                self._op_name(sizes, catalog),
                {size: self.naming.buckets.get(size, "exact") for size in sizes},
                {name: [] for name in shape if name not in sizes},
                {ABSENT: ""},
                backends={BACKEND: BackendSpec(interpolate=self.naming.interpolate)},
                defaults=dict.fromkeys(("cuda", "cpu"), default),
                lineage=lineage_of(self.function),
            )
            self._ops[sizes] = KernelOp(spec, self.code)
        return self._ops[sizes], self._ops[sizes].spec.problem(shape)

    def clear(self) -> None:
        self._ops.clear()

    def stock_key(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
        """The key that Triton files this call under, in `Autotuner.cache`."""
        given = self._given(args, keywords)
        dtypes = [str(value.dtype) for value in given.values() if hasattr(value, "dtype")]
        return *(given[key] for key in self.naming.keys if key in given), *dtypes

    def stored_ops(self, catalog: Catalog) -> list[str]:
        """Those that are called as this kernel is, whatever their code."""
        return catalog.kernels_called(self.naming.name or self.function.__name__)

    def own_ops(self, catalog: Catalog) -> list[str]:
        """Those of this code. There is one for each set of keys that have been sizes."""
        specs = filter(None, map(catalog.known_spec, self.stored_ops(catalog)))
        return [spec.name for spec in specs if spec.name == self._op_name([*spec.sizes], catalog)]

    def ever_unsafe(self, catalog: Catalog, target: Target) -> set[Candidate]:
        """The configs that gave a wrong result or did harm, for any key and on any GPU."""
        viewpoint = Viewpoint(target, lambda row: self.code.matches(row.source))
        return {c for op in self.own_ops(catalog) for c in catalog.rejections.anywhere(op, viewpoint, UNSAFE)}

    def key_values(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        given = self._given(args, keywords)
        return [given[key] for key in self._keys if key in given]

    def _given(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._parameters, args, strict=False)) | dict(keywords)
        return {name: value for name, value in named.items() if name in self._parameters}

    def _op_name(self, sizes: Sequence[str], catalog: Catalog) -> str:
        if self.naming.name:
            return op_name(self.naming.name, sizes)
        if (name := op_name(self.function.__name__, sizes, own_text(self.function))) in catalog.op_names():
            return name
        return catalog.kernel_with_source(self.function.__name__, sizes, self.code.fingerprint) or name

    def as_imported(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Problem]:
        """The problems that this call would be, had another tool tuned it and its file been imported.

        Those tools key on what the call gives, and skip descriptors. Triton lists dtypes in the order of the call, and
        triton-dejavu in that of the parameters. A file may or may not have been given its keys' names.
        """
        parameters, given, problems = self._parameters, self._given(args, keywords), []
        keys = [key for key in self._keys if key in given]
        values = [str(v) if isinstance(v, torch.dtype) else plain(v) for v in map(given.get, keys)]
        for order in (given, [name for name in parameters if name in given]):
            key = [*values, *(str(given[name].dtype) for name in order if hasattr(given[name], "dtype"))]
            for names in (keys, ()):
                with suppress(ValueError):
                    shape, sizes = imported_shape(key, names)
                    ops = [op_name(name, sizes) for name in filter(None, (self.naming.name, self.function.__name__))]
                    problems += [OpSpec(op, dict.fromkeys(sizes, "exact"), {}).problem(shape) for op in ops]
        return [*dict.fromkeys(problems)]


def lineage_of(function: Any) -> str:
    """Every script is the module `__main__`, so there the file's name counts."""
    module = PurePath(function.__code__.co_filename).stem if "main__" in function.__module__ else function.__module__
    return hashlib.sha256(f"{module}.{function.__qualname__}".encode()).hexdigest()[:12]


def is_constant(parameter: inspect.Parameter) -> bool:
    return "constexpr" in str(parameter.annotation)


def _key_function(
    parameters: Mapping[str, inspect.Parameter], keys: Sequence[str], device_index: Callable[[], int | None]
) -> Callable[..., tuple[Any, ...]]:
    """From a launch's arguments to the device, the keys' values, and each argument's dtype or None.

    It is generated, since it runs in every launch. A descriptor's dtype is that of its `base`.
    """
    starred = {name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL}
    value, dtype = "__get({0}, 'dtype', {0})", "__get(__get({0}, 'base', {0}), 'dtype', None)"
    parts = [f"(*[{value.format('__x')} for __x in {n}],)" if n in starred else value.format(n) for n in keys]
    varying = [name for name, p in parameters.items() if not is_constant(p)]
    parts += [f"*[{dtype.format('__x')} for __x in {n}]" if n in starred else dtype.format(n) for n in varying]
    signature = [f"*{name}" if name in starred else f"{name}=__defaults[{name!r}]" for name in parameters]
    text = f"def key({', '.join([*signature, '**__options'])}):\n    return (__device(), {', '.join(parts)})"
    defaults = {name: None if p.default is p.empty else p.default for name, p in parameters.items()}
    return define(text, "key", {"__get": getattr, "__defaults": defaults, "__device": device_index})


def argument_names(function: Any, count: int) -> list[str]:
    """Those of so many positional arguments. What `*xs` takes is `xs[0]`, `xs[1]` and so on."""
    names: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        starred = parameter.kind is parameter.VAR_POSITIONAL
        names += [f"{name}[{place}]" for place in range(count)] if starred else [name]
    return names[:count]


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


def finder(configs: Sequence[Any]) -> Callable[[Candidate], Candidate | None]:
    """Gives a stored or an imported candidate as one of these configs, or None."""

    @cache
    def known() -> tuple[dict[Candidate, Any], Callable[[Candidate], Candidate]]:
        candidates = candidates_of(configs)
        return candidates, speller(candidates)

    def find(stored: Candidate) -> Candidate | None:
        candidates, spelt = known()
        return spelt(stored) if spelt(stored) in candidates else None

    return find


@lru_cache(maxsize=16384)
def _candidate(knobs: tuple[tuple[str, Any], ...]) -> Candidate:
    return Candidate.of(BACKEND, {n: PurePath(v).name if n == "ir_override" else plain(v) for n, v in knobs})


def plain(value: Any) -> Value:
    """A JSON value that is the same in every process."""
    value = triton_adapter.python_function(value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and isfinite(value)):
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple):
        return f"({' '.join(str(plain(item)) for item in value)})"
    return str(getattr(value, "__name__", value)).removeprefix("torch.")
