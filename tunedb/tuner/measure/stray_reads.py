"""Reads outside a kernel's arguments whose values it throws away. Its results do not show them, yet they may fault.

A copy of the kernel is built in which each load that finds a guard band's poison changes it where it lies.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton.language as tl
from torch import Tensor

from ...core.records import Candidate
from ...dropin.call import KernelCall
from ...runtime import triton_adapter
from .arena import Arena

_INTEGERS = {8: tl.int8, 16: tl.int16, 32: tl.int32, 64: tl.int64}
_load, _store = tl.load, tl.store


def guards_touched(call: KernelCall, candidate: Candidate, arena: Arena) -> Tensor:
    """Which bytes of the guard bands it reads or writes."""
    arena.restore()
    (args, keywords), config, grid = call.split(arena.sets[0]), call.configs[candidate], call.grids[candidate]
    keywords = call.launcher.completed(args, keywords | config.all_kwargs(), grid, False, config.pre_hook)
    if call.checking.pre_hook:
        call.checking.pre_hook(call.launcher.named(args, keywords, grid))
    kernel = triton_adapter.built_apart(call.launcher.kernel, "marking its reads")
    with _marking(), triton_adapter.own_launches:
        kernel.run(*args, grid=grid, warmup=False, **keywords)
    return arena.changed_guards()


@contextmanager
def _marking() -> Iterator[None]:
    """What other threads compile meanwhile stays as it is."""
    thread = threading.get_ident()

    @tl.core.builtin  # type: ignore[untyped-decorator]
    def load(pointer: Any, mask: Any = None, *args: Any, _semantic: Any = None, **keywords: Any) -> Any:
        value = _load(pointer, mask, *args, _semantic=_semantic, **keywords)
        if threading.get_ident() == thread and not value.dtype.is_ptr() and value.dtype.primitive_bitwidth in _INTEGERS:
            edges = args[1] if args[1:] else keywords.get("boundary_check")
            _store(pointer, _marked(value, _semantic), mask, *([edges] if edges else []), _semantic=_semantic)
        return value

    tl.load = load
    try:
        yield
    finally:
        tl.load = _load


def _marked(value: Any, semantic: Any) -> Any:
    """Poison has every bit set. Without its last it is still NaN, or still negative."""
    bits = semantic.bitcast(value, _INTEGERS[value.dtype.primitive_bitwidth])
    poison, mark = (semantic.cast(semantic.to_tensor(number), bits.dtype) for number in (-1, -2))
    return semantic.bitcast(semantic.where(semantic.equal(bits, poison), mark, bits), value.dtype)
