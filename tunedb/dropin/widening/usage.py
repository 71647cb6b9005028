"""What a kernel's source does with its integers, and whether its results could depend on how it is launched.

Triton means a kernel to compute the same under any launch options. That holds only for a *portable* one: it uses
nothing but Triton's known operations, is not told the options, and passes no value between threads through memory.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

import triton.language as tl
from triton.language.extra import libdevice

from ...core.kernel_names import LAUNCH_OPTIONS
from ...runtime.fingerprint import Source
from ..flow import STORING, Value, Watcher, constant, follow, joined, of_tuple
from .arguments import Leaf, aliases

_PYTHON = {"range", "len", "min", "max", "int", "float", "list", "isinstance", "getattr", "hasattr", "print"}
_OF_TYPES = {*dir(tl.dtype), *dir(tl.pointer_type), "gdc_wait", "gdc_launch_dependents"}
_KNOWN = {*dir(tl), *dir(tl.math), *dir(tl.tensor), *dir(tl.tensor_descriptor), *dir(libdevice), *_OF_TYPES, *_PYTHON}
_LOADING = {"load", "load_tensor_descriptor"}
_RANDOM = {"rand", "rand4x", "randint", "randint4x", "randn", "randn4x", "philox"}
_SIGNS_OF_WAITING = "atomic_add", "atomic_cas", "atomic_xchg", "atomic_or", "volatile", "inline_asm_elementwise"

# Beside the names of integers, a value's sources may be these, and pointers.
_INDEX, _BLOCK, _MEMORY = ("a program's or an element's index",), ("a block of indices",), ("a loaded value",)


class _Pointer(NamedTuple):
    tensor: str


class Usage(NamedTuple):
    """An integer that is in neither set only enters the values that are computed, as a seed or a step counter does."""

    bounds: frozenset[str]  # the integers that decide which elements are touched, or how long a loop runs
    steering: frozenset[str]  # the others that enter an address or a condition
    aligning: frozenset[str]  # those whose alignment decides how a block is loaded or stored
    is_portable: bool
    may_wait: bool  # for another program, which must then be resident at the same time
    loads_bounds: bool  # so that its arguments' sizes do not tell how much work it does
    has_pipeline: bool  # a loop with a matrix product, which is what `num_stages` changes
    block: int  # the longest of its ranges of indices, as far as their ends are known

    def covers(self, other: "Usage") -> bool:
        """Whether the sizes that identify a call of this one also identify a call of the other."""
        is_seen = other.bounds | other.steering <= self.bounds | self.steering
        return is_seen and not other.may_wait and not other.loads_bounds


def usage_of(function: FunctionType, code: Source, bound: Mapping[str, Any], leaves: Iterable[Leaf]) -> Usage:
    by_name = {leaf.name: leaf for leaf in leaves}
    by_name |= {name: by_name[other] for name, other in aliases(by_name.values()).items()}
    watcher = _Uses()
    watcher.bounds.update(n for n, leaf in by_name.items() if leaf.kind == "integer" and "." in leaf.path)
    follow(function, {name: _value_of(name, value, by_name) for name, value in bound.items()}, watcher)
    is_told = any(name in bound for name in LAUNCH_OPTIONS)
    may_wait = watcher.may_wait or (watcher.is_lost and any(map(code.mentions, _SIGNS_OF_WAITING)))
    return Usage(
        frozenset(name for name in watcher.bounds if isinstance(name, str)),
        frozenset(name for name in watcher.steering - watcher.bounds if isinstance(name, str)),
        frozenset(name for name in watcher.aligning | watcher.bounds if isinstance(name, str)),
        watcher.is_portable and not (is_told or watcher.is_lost or watcher.may_race()),
        may_wait or bool(watcher.polled & watcher.stores.keys()),
        _MEMORY in watcher.bounds,
        watcher.has_pipeline,
        watcher.block,
    )


def _value_of(name: str, given: Any, leaves: Mapping[str, Leaf]) -> Value:
    if name not in leaves:
        items = [_value_of(f"{name}[{place}]", item, leaves) for place, item in enumerate(given)]
        return of_tuple(items, getattr(given, "_fields", ()))
    if (kind := leaves[name].kind) == "tensor":
        return Value(frozenset([_Pointer(leaves[name].name)]), form=hash(leaves[name].name))
    if kind == "integer":
        return Value(frozenset([name]), form=hash(name))
    return replace(constant(given), form=hash(name))


def _argument(args: Sequence[Value], keywords: Mapping[str, Value], place: int, name: str) -> Value:
    return args[place] if place < len(args) else keywords.get(name, Value(known=None))


class _Uses(Watcher):
    def __init__(self) -> None:
        self.bounds: set[Hashable] = set()
        self.steering: set[Hashable] = set()
        self.aligning: set[Hashable] = set()
        self.loads: dict[_Pointer, set[int]] = defaultdict(set)  # the forms of each tensor's addresses
        self.stores: dict[_Pointer, set[int]] = defaultdict(set)
        self.polled: set[_Pointer] = set()  # loaded inside a `while`
        self.is_portable, self.is_lost, self.may_wait, self.has_pipeline = True, False, False, False
        self.block, self._in_loop, self._in_while = 1, False, False

    def may_race(self) -> bool:
        """Updating elements in place is safe. With any other address, one thread may read what another writes."""
        return any(self.loads[tensor] != self.stores[tensor] for tensor in self.loads.keys() & self.stores.keys())

    def call(self, name: str, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        everything = joined([*args, *keywords.values()], name)
        if name in _LOADING:
            return self._load(args, keywords, everything)
        if name in STORING or name.startswith("atomic_"):
            return self._store(name, args, keywords, everything)
        if name == "arange" and type(end := _argument(args, keywords, 1, "end").known) is int:
            self.block = max(self.block, end)
        if name in ("program_id", "num_programs", "arange"):
            return replace(everything, sources=frozenset([_INDEX, _BLOCK] if name == "arange" else [_INDEX]))
        if name in _RANDOM:
            return Value(form=everything.form)
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            self.bounds |= _argument(args, keywords, 1, "shape").sources
            self.bounds |= _argument(args, keywords, 3, "offsets").sources
            self.aligning |= everything.sources
        elif name in ("dot", "dot_scaled"):
            self.has_pipeline |= self._in_loop
        elif name == "advance":
            self.bounds |= _argument(args, keywords, 1, "offsets").sources
        elif name == "inline_asm_elementwise":
            self.is_portable = False
            self.may_wait |= self._in_while or _argument(args, keywords, 4, "is_pure").known is not True
            self.bounds |= {source for source in everything.sources if isinstance(source, str)}
        elif name in ("num_warps", "num_threads", "smid", "globaltimer", "extern_elementwise"):
            self.is_portable = False
        elif name not in _KNOWN:
            return self.unknown([everything])
        if keywords.get("warp_specialize", Value(known=False)).known is not False:
            self.is_portable = False
        return everything

    def unknown(self, values: Sequence[Value]) -> Value:
        everything = joined(values)
        self.is_lost = True
        self.bounds |= {source for source in everything.sources if isinstance(source, str)}
        return everything

    def compared(self, left: Value, right: Value) -> Value:
        both = joined([left, right], "compared")
        self.steering |= both.sources
        return replace(both, sources=frozenset(s for s in both.sources if not isinstance(s, _Pointer)))

    def branch(self, test: Value) -> None:
        """One that every program takes alike, as on a step counter, bounds nothing."""
        self.steering |= test.sources
        if test.sources & {_INDEX, _MEMORY}:
            self.bounds |= test.sources

    @contextmanager
    def loop(self, is_counted: bool) -> Iterator[None]:
        outside = self._in_loop, self._in_while
        self._in_loop, self._in_while = True, self._in_while or not is_counted
        yield
        self._in_loop, self._in_while = outside

    def turns(self, bound: Value) -> Value:
        self.bounds |= bound.sources
        return replace(bound, sources=bound.sources | {_INDEX}, known=..., parts={})

    def _load(self, args: Sequence[Value], keywords: Mapping[str, Value], everything: Value) -> Value:
        """A descriptor's offsets stand where a pointer's mask does."""
        address = _argument(args, keywords, 0, "pointer")
        self.bounds |= _argument(args, keywords, 1, "mask").sources | keywords.get("offsets", Value()).sources
        for tensor in self._tensors_at(address):
            if address.form in self.stores.get(tensor, ()) and address.form not in self.loads[tensor]:
                self.is_portable = False  # it reads back what it wrote, perhaps in another thread
            self.loads[tensor].add(address.form)
            if self._in_while:
                self.polled.add(tensor)
        is_fresh = (
            keywords.get("volatile", Value(known=False)).known or keywords.get("cache_modifier", Value()).known == ".cv"
        )
        self.may_wait |= self._in_while and bool(is_fresh)
        return Value(_argument(args, keywords, 2, "other").sources | {_MEMORY}, form=everything.form)

    def _store(self, name: str, args: Sequence[Value], keywords: Mapping[str, Value], everything: Value) -> Value:
        address = _argument(args, keywords, 0, "pointer")
        self.bounds |= keywords.get("offsets", Value()).sources
        if args[1:] and args[1].parts:  # a descriptor's offsets
            self.bounds |= args[1].sources
        elif name != "atomic_cas":
            self.bounds |= _argument(args, keywords, 2, "mask").sources
        for tensor in self._tensors_at(address):
            self.stores[tensor].add(address.form)
        self.may_wait |= self._in_while and name.startswith("atomic_")
        return Value(frozenset([_MEMORY]), form=everything.form)

    def _tensors_at(self, address: Value) -> list[_Pointer]:
        """An address that comes from no argument was loaded from a table, and may be in any tensor."""
        self.steering |= address.sources
        if _BLOCK in address.sources:
            self.aligning |= address.sources
        return [source for source in address.sources if isinstance(source, _Pointer)] or [_Pointer("*")]
