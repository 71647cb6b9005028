"""A Helion kernel in a plan.

Helion writes Triton kernels, and a function that allocates their outputs and launches them. That function runs once, on
the plan's stand-ins, and what it does becomes the plan's steps. So a call runs nothing of Helion's.
"""

import hashlib
import linecache
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..core.errors import UsageError
from ..core.records import Config, Target, to_json

aten = torch.ops.aten

_UNFILLED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FILLED = {aten.zeros: 0, aten.zeros_like: 0, aten.new_zeros: 0, aten.ones: 1, aten.ones_like: 1, aten.new_ones: 1}
_FILLED_AS_GIVEN = {aten.full, aten.full_like, aten.new_full}  # with their last positional argument
_COPYING = {aten.clone, aten._to_copy}
_WRITING = {aten.zero_, aten.fill_, aten.copy_}
_VIEWING = {aten._unsafe_view}  # besides those whose schema says so

_generating = threading.Lock()  # Helion patches Inductor's tables while it works


class Steps(Protocol):
    """The part of a plan that this uses."""

    target: Target

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...

    def launch(self, kernel: Any, grid: Sequence[int], /, *args: Any, **keywords: Any) -> None: ...

    def call(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> torch.Tensor: ...


def describe(plan: Steps, kernel: Any, config: Config, args: Sequence[Any]) -> Any:
    """Add the kernel's work to the plan, and give what it returns."""
    from helion import Kernel, runtime

    if not isinstance(kernel, Kernel):
        raise UsageError(f"plan.helion takes a function under @helion.kernel, not {kernel!r:.80}")
    args = kernel.normalize_args(*args)
    with _generating, _with_the_sms_of(plan.target, runtime):
        bound = _for_sizes(kernel, _size_classes(args)).bind(tree_map_only(torch.Tensor, _on_the_cpu, args))
        host = _host_function(bound, to_json(config))
        if "set_triton_allocator" in host.__code__.co_names:  # for tensor descriptors; each thread has its own
            plan.call(runtime.set_triton_allocator)
        with _Recorder(plan, kernel.name) as recorder:
            return host(*args, _launcher=recorder.launch)


@contextmanager
def _with_the_sms_of(target: Target, runtime: Any) -> Iterator[None]:
    """Helion asks a tensor's device for its SMs: for a persistent kernel, and for any in a distributed job."""
    of_a_device = runtime.get_num_sm

    def count(device: torch.device, *, reserved_sms: int = 0) -> Any:
        if device.type not in ("meta", "cpu"):
            return of_a_device(device, reserved_sms=reserved_sms)
        return max((target.sm_count or 1) - max(reserved_sms, 0), 1)

    runtime.get_num_sm = count
    try:
        yield
    finally:
        runtime.get_num_sm = of_a_device


def _on_the_cpu(stand_in: torch.Tensor) -> torch.Tensor:
    """With no data. Inductor, through which Helion lowers, knows no meta device; a fake tensor's sizes are static."""
    tensor = torch.empty_strided(stand_in.shape, stand_in.stride(), dtype=stand_in.dtype, device="cpu")
    tensor.untyped_storage().resize_(0)
    return tensor


def _size_classes(args: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    tensors = (arg for arg in args if isinstance(arg, torch.Tensor))
    return tuple(tuple((size - 1).bit_length() for size in tensor.shape) for tensor in tensors)


@cache
def _for_sizes(kernel: Any, size_classes: object) -> Any:
    """A copy of the kernel for each power of 2 of its sizes.

    Helion fits a config to the sizes that it saw first. With one kernel for all, a config would mean other code in
    another process, which was neither checked nor compiled.
    """
    return type(kernel)(kernel.fn, settings=kernel.settings, key=kernel._key_fn)


@lru_cache(maxsize=1024)
def _host_function(bound: Any, config_json: str) -> Callable[..., Any]:
    """Helion's own `compile_config` would also move Triton's cache, for the whole process."""
    from helion import Config as HelionConfig

    text = bound.to_triton_code(HelionConfig.from_json(config_json), output_origin_lines=False)
    return getattr(_module(text), bound.kernel.name)  # type: ignore[no-any-return]


@cache
def _module(text: str) -> ModuleType:
    """Equal texts share their kernels, and so their binaries. Triton reads a kernel's source through `linecache`."""
    name = f"helion_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    module, file = ModuleType(name), f"<{name}>.py"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), vars(module))
    return module


class _Recorder(TorchDispatchMode):
    """Turns what the function around the kernels does with tensors into steps. It refuses what it does not know."""

    def __init__(self, plan: Steps, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._plan, self._name, self._is_launching = plan, name, False

    def launch(self, kernel: Any, grid: Sequence[int], *args: Any, **keywords: Any) -> None:
        self._is_launching = True
        try:
            self._plan.launch(kernel, grid, *args, **keywords)
        finally:
            self._is_launching = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        op, kwargs = func.overloadpacket, kwargs or {}
        if self._is_launching or func.is_view or op in _VIEWING:
            return func(*args, **kwargs)
        if op in _WRITING:
            self._plan.call(func, *args, **kwargs)
            return args[0]
        if op not in {*_UNFILLED, *_FILLED, *_FILLED_AS_GIVEN, *_COPYING}:
            raise UsageError(
                f"{self._name} runs {op} outside its loops, where a plan can only allocate, fill, copy and view. "
                "Move that into the back end, as a plan.call"
            )
        made = self._allocated_like(func(*args, **kwargs))
        if op in _COPYING:
            self._plan.call(torch.Tensor.copy_, made, args[0])
        elif op not in _UNFILLED:
            self._plan.call(torch.Tensor.fill_, made, _FILLED.get(op, args[-1]))
        return made

    def _allocated_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            raise UsageError(f"{self._name} makes a tensor on {tensor.device}; give it the device of an argument")
        if tensor.is_contiguous():
            return self._plan.empty(tensor.shape, tensor.dtype)
        reach = tensor.untyped_storage().nbytes() // tensor.element_size()
        return self._plan.empty((reach,), tensor.dtype).as_strided(tensor.shape, tensor.stride())
