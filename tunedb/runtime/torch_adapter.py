"""Every use of a private name of torch, each with the public way that serves where the name is gone."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from .private import private

# The dispatcher

below_autograd = private("torch._C:_AutoDispatchBelowAutograd")

# Skipping the dispatcher is safe only if all of its state can be read, so these serve together or not at all.
_STATE = (
    _Key := private("torch._C:DispatchKey"),
    _keys_of := private("torch._C:_dispatch_keys"),
    _excluded := private("torch._C:_dispatch_tls_local_exclude_set"),
    _included := private("torch._C:_dispatch_tls_local_include_set"),
    _after_autograd := private("torch._C:_after_autograd_keyset"),
    _TensorGuards := private("torch._C:_dynamo.guards.TensorGuards"),
    _dispatch_modes := private("torch._C:_len_torch_dispatch_stack"),
    _function_modes := private("torch._C:_is_torch_function_mode_enabled"),
    _profiling := private("torch._C:_autograd._profiler_enabled"),
    _bits_of := private("torch._C:DispatchKeySet.raw_repr"),
    private("torch.autograd.forward_ad:_current_level"),
)
SEES_DISPATCHER = all(found is not None for found in _STATE)

dispatch_modes: Callable[[], object] = _dispatch_modes if SEES_DISPATCHER else lambda: True
# Each is true while something that shows in no dispatch key wants to see calls, before they reach autograd.
INTERCEPTORS = (dispatch_modes, _function_modes, _profiling) if SEES_DISPATCHER else (dispatch_modes,)

# Forward-mode tangents show in no dispatch key. The hot path reads this expression itself, which saves a call.
FORWARD_LEVEL, FORWARD_SCOPE = "forward_ad._current_level", {"forward_ad": forward_ad}


def may_have_tangents(tensors: Sequence[torch.Tensor]) -> bool:
    if SEES_DISPATCHER:
        return forward_ad._current_level >= 0
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


class Route(NamedTuple):
    """The way that the dispatcher would take."""

    starts_at_autograd: bool  # no autocast, `vmap` or tracer comes first
    ends_at_the_device: bool  # no tracing, functionalisation or lazy negation comes after


_routes: dict[tuple[int, ...], Route] = {}


def route(tensors: Sequence[torch.Tensor]) -> Route:
    if not SEES_DISPATCHER:
        return Route(False, False)
    sets = [_excluded(), _included(), *map(_keys_of, tensors)]
    if (bits := tuple(map(_bits_of, sets))) not in _routes:
        keys = (reduce(or_, sets[1:]) - sets[0]).remove(_Key.ADInplaceOrView).remove(_Key.BackendSelect)
        _routes[bits] = Route(
            keys.highestPriorityTypeId() in (_Key.AutogradCPU, _Key.AutogradCUDA, _Key.CPU, _Key.CUDA),
            (keys & _after_autograd).highestPriorityTypeId() in (_Key.CPU, _Key.CUDA),
        )
    return _routes[bits]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less the steps in Python, which serve only `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


_MODE_STACK = (
    _DeviceContext := private("torch.utils._device:DeviceContext"),
    _mode_at := private("torch._C:_get_function_stack_at"),
    _mode_count := private("torch._C:_len_torch_function_stack"),
    _pop_mode := private("torch._C:_pop_torch_function_stack"),
    _push_mode := private("torch._C:_push_on_torch_function_stack"),
)
_SEES_MODES = SEES_DISPATCHER and all(found is not None for found in _MODE_STACK)


def has_default_device() -> bool:
    """Whether the only function mode is that of `torch.set_default_device`, which passes an op's call on as it is."""
    return _SEES_MODES and _mode_count() == 1 and type(_mode_at(0)) is _DeviceContext


def without_default_device(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """As the mode itself would call it. Left on, the mode would run in Python for every look at a tensor."""
    mode = _pop_mode()
    try:
        return function(*args)
    finally:
        _push_mode(mode)


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that tensors have these ones' type, dtype, device, shape, strides, `requires_grad` and dispatch keys."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


_fp32_precision = private("torch._C:_get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision)


def uses_tf32() -> bool:
    """Whether cuBLAS may multiply float32 in TF32. Reading the public name takes a microsecond."""
    return bool(_fp32_precision("cuda", "matmul") == "tf32")


# The compiler

_compile_context = private("torch._guards:CompileContext.try_get", torch.compiler.is_compiling)


def is_compiling() -> bool:
    return bool(_compile_context())


def example(value: Any) -> Any:
    """The value that a symbolic number had when it was traced. Unlike `int`, this does not tie the graph to it."""
    symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return getattr(getattr(value, "node", None), "hint", None) or 1 if symbolic else value


def unwrapped(value: Any) -> Any:
    """Dynamo wraps each argument of a traced launch, and gives the sizes of its grid as proxies."""
    if not isinstance(value, torch.fx.Proxy) and hasattr(value, "as_python_constant"):
        value = value.as_python_constant() if value.is_python_constant() else value.as_proxy()
    return value.node.meta["example_value"] if isinstance(value, torch.fx.Proxy) else value


def stand_in(value: Any) -> Any:
    """A traced value as a meta tensor or a plain number, with the sizes that it had when it was traced."""
    if not isinstance(value, torch.Tensor):
        return example(value)
    sizes, strides = ([*map(example, part)] for part in (value.shape, value.stride()))
    with no_modes():
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")


no_modes = private("torch.utils._python_dispatch:_disable_current_modes", nullcontext)
_TRACER = "torch._higher_order_ops.triton_kernel_wrap"


def narrow_traced_launches(kind: type) -> None:
    """For kernels of this kind, `narrow(args, keywords, configs, grids)` then says which configs a graph gets."""
    if _TRACER in sys.modules:  # it is slow to import, and until then nothing traces
        _hook_tracer(kind)


@cache
def _hook_tracer(kind: type) -> None:
    if not (stock := private(f"{_TRACER}:TritonHOPifier.call_triton_kernel")):
        return
    table = private(f"{_TRACER}:kernel_side_table")

    def call_triton_kernel(tracer: Any, variable: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
        kernel: Any = variable.kernel
        if not isinstance(kernel, kind) or "call_HOP" in vars(tracer):  # it calls itself, once pruning is done
            return stock(tracer, variable, args, kwargs, *rest)
        keywords = dict(kwargs)  # the tracer takes the launch options out

        def call_hop(variable: Any, grids: Any, *rest: Any) -> Any:
            configs = variable.kernel.configs
            places = kernel.narrow(args, keywords, configs, grids)  # type: ignore[attr-defined]
            if len(places) < len(configs):
                variable, fewer, grids = copy(variable), copy(variable.kernel), [grids[place] for place in places]
                fewer.configs = [configs[place] for place in places]
                variable.kernel, variable.kernel_idx = fewer, table.add_kernel(fewer)
            return type(tracer).call_HOP(tracer, variable, grids, *rest)

        tracer.call_HOP = call_hop
        try:
            return stock(tracer, variable, args, kwargs, *rest)
        finally:
            del tracer.call_HOP

    private(f"{_TRACER}:TritonHOPifier").call_triton_kernel = call_triton_kernel


def was_written(value: Any) -> bool:
    """Whether it is a tensor that some operation has changed in place."""
    return bool(getattr(value, "_version", 0))


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.compiler.disable` does after a graph break, with no wrapper and without importing the compiler."""
    names = "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP"
    set_strategy, strategy, skip = found = [private(f"torch._C:_dynamo.eval_frame.{name}") for name in names]
    if any(part is None for part in found):
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    set_strategy(function.__code__, strategy(skip, skip))
    return function


# The device. A build without CUDA lacks some of these names, so each is sought when it is first needed.


@cache
def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty(shape, strides, dtype)` on the current device, without the dispatcher."""

    def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return private(f"torch._C:_dynamo.guards._empty_strided_{device.type}", empty)  # type: ignore[no-any-return]


@cache
def restrider() -> Callable[..., torch.Tensor]:
    """`view(tensor, shape, strides, offset)`, without the dispatcher. The offset adds to the tensor's own."""

    def view(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
        return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)

    return private("torch._C:_dynamo.guards._reinterpret_tensor", view)  # type: ignore[no-any-return]


@cache
def current_gpu() -> Callable[[], int]:
    return private("torch._C:_cuda_getDevice", torch.cuda.current_device)  # type: ignore[no-any-return]


@cache
def raw_stream() -> Callable[[int], int]:
    return private("torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)  # type: ignore[no-any-return]


def spin(cycles: int) -> None:
    """Keep the current stream busy."""

    def by_writing(cycles: int) -> None:
        block = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        for _ in range(cycles // 20_000 + 1):  # no GPU fills it in fewer cycles
            block.zero_()

    private("torch.cuda:_sleep", by_writing)(cycles)


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def with_context(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that calls CUDA's driver. A new thread has no context there until it has called CUDA's runtime."""

    def call(*args: Any) -> Any:
        if not _thread.has_context:
            torch.cuda.set_device(torch.cuda.current_device())
            _thread.has_context = True
        return function(*args)

    return call


def gpu_properties(index: int) -> dict[str, Any]:
    found = torch.cuda.get_device_properties(index)
    return {
        "gpu": found.name,
        "arch": found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}",
        "sm_count": found.multi_processor_count,
        "shared_memory": getattr(found, "shared_memory_per_block_optin", None) or found.shared_memory_per_block,
    }
