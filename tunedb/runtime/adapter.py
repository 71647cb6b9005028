"""Every use of a private name of Triton or torch. When either changes, this is the file to update."""

import hashlib
import inspect
import json
import os
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch.autograd import forward_ad
from triton import knobs
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.compiler.errors import CompilationError
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import DependenciesFinder, JITCallable, JITFunction, create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

__all__ = ["OutOfResources"]

DESCRIPTORS = (TensorDescriptor, GluonDescriptor)

UNFIT = (OutOfResources, CompilationError, PTXASError)  # what a config that cannot run raises, before any launch

# The C launcher's arguments change between releases, so it is called only where that has run on a GPU.
# Everywhere else plans go through `CompiledKernel.run`.
DIRECT_LAUNCH = {("cuda", "3.6")}
MAX_ADDRESSES = 256  # remembered for each tensor descriptor of a plan: a weight in every layer of a deep model

# torch: the dispatcher

_Key = torch._C.DispatchKey
_guards: Any = torch._C._dynamo.guards
_highest: dict[tuple[int, ...], tuple[Any, Any]] = {}

below_autograd = torch._C._AutoDispatchBelowAutograd
dispatch_modes = torch._C._len_torch_dispatch_stack
# Each is true while something that shows in no dispatch key wants to see calls, before they reach autograd.
ONLOOKERS = (dispatch_modes, torch._C._is_torch_function_mode_enabled, torch._C._autograd._profiler_enabled)

# Forward-mode tangents show in no dispatch key. The hot path reads this expression itself, which saves a call.
FORWARD_LEVEL, FORWARD_SCOPE = "forward_ad._current_level", {"forward_ad": forward_ad}


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _highest_keys(tensors: Sequence[torch.Tensor]) -> tuple[Any, Any]:
    """Where the dispatcher would go first, and where after autograd."""
    sets = [torch._C._dispatch_tls_local_exclude_set(), torch._C._dispatch_tls_local_include_set()]
    sets += map(torch._C._dispatch_keys, tensors)
    bits = tuple([keys.raw_repr() for keys in sets])
    if bits not in _highest:
        keys = (reduce(or_, sets[1:]) - sets[0]).remove(_Key.ADInplaceOrView).remove(_Key.BackendSelect)
        _highest[bits] = keys.highestPriorityTypeId(), (keys & torch._C._after_autograd_keyset).highestPriorityTypeId()
    return _highest[bits]


def only_the_device_is_left(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the device's kernel comes right after autograd: no tracing, functionalisation or lazy negation."""
    return _highest_keys(tensors)[1] in (_Key.CPU, _Key.CUDA)


def nothing_precedes_autograd(tensors: Sequence[torch.Tensor]) -> bool:
    """No subclass, autocast, `vmap` or tracer would see a call on these tensors."""
    ordinary = all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)
    return ordinary and _highest_keys(tensors)[0] in (_Key.AutogradCPU, _Key.AutogradCUDA, _Key.CPU, _Key.CUDA)


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that tensors have these ones' type, dtype, device, shape, strides, `requires_grad` and dispatch keys."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


# torch: the compiler


def is_compiling() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """What `torch.compiler.disable` does after a graph break, with no wrapper and without importing the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# torch: the device


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty(shape, strides, dtype)` on the current device, without the dispatcher."""
    return getattr(_guards, f"_empty_strided_{device.type}")  # type: ignore[no-any-return]


def restrider() -> Callable[..., torch.Tensor]:
    """`view(tensor, shape, strides, offset)`, without the dispatcher. The offset adds to the tensor's own."""
    return _guards._reinterpret_tensor  # type: ignore[no-any-return]


def current_gpu() -> Callable[[], int]:
    return torch._C._cuda_getDevice


def raw_stream() -> Callable[[int], int]:
    return torch._C._cuda_getCurrentRawStream


def spin(cycles: int) -> None:
    """Keep the current stream busy."""
    torch.cuda._sleep(cycles)


def gpu_properties(index: int) -> dict[str, Any]:
    found = torch.cuda.get_device_properties(index)
    return {
        "gpu": found.name,
        "arch": found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}",
        "sm_count": found.multi_processor_count,
        "shared_memory": getattr(found, "shared_memory_per_block_optin", None) or found.shared_memory_per_block,
    }


# Triton: compiling


@dataclass(slots=True)
class Pointer:
    """Stands for a tensor in a plan. It has all that Triton's specialisation reads from one."""

    slot: int
    offset: int
    dtype: torch.dtype
    misalignment: int
    tensor: torch.Tensor

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return self.tensor.untyped_storage().nbytes()


def rebased(descriptor: Any, base: Any) -> Any:
    """A tensor descriptor like this one, over another tensor or a stand-in for one."""
    moved = object.__new__(type(descriptor))
    moved.__dict__.update(descriptor.__dict__, base=base)
    return moved


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, JITFunction)


def interpreting() -> bool:
    return bool(knobs.runtime.interpret)


def python_function(value: Any) -> Any:
    """The function under a Triton decorator, the value under a `tl.constexpr`, or else `value` itself."""
    if type(value).__module__.startswith("triton."):
        return python_function(value.fn) if hasattr(value, "fn") else getattr(value, "value", value)
    return value


def own_benchmark(autotuner: Any) -> Any:
    """The `do_bench` that was given to it. The deprecated `warmup`, `rep` and `use_cuda_graph` make one too."""
    deprecated = autotuner.num_warmups is not None or autotuner.num_reps is not None or autotuner.use_cuda_graph
    return None if deprecated else autotuner._do_bench


def prepare_to_compile(*, binary_only: bool) -> None:
    """Do once, before forking, what each compiling process would do again: hash Triton's own installation."""
    triton_key()
    if binary_only:
        knobs.compilation.store_binary_only = True


@cache
def _backend(arch: str) -> Any:
    if arch.startswith("gfx"):
        return make_backend(GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32))
    return make_backend(GPUTarget("cuda", int(arch.removeprefix("sm_")), 32))


_hashing = threading.Lock()


def _settle_hash(function: Any) -> None:
    """Give it the same hash in every process, or one process could not find what another has compiled.

    Before 3.8, Triton counts a helper's global constants only if something else had the helper hashed first.
    """

    def helper_first(finder: Any, helper: Any) -> None:
        hash(helper)
        merge(finder, helper)

    with _hashing:
        merge, DependenciesFinder._update_hash = DependenciesFinder._update_hash, helper_first
        try:
            hash(function)
        finally:
            DependenciesFinder._update_hash = merge


_binders: dict[tuple[int, str], tuple[Any, Callable[..., Any]]] = {}
_binaries: dict[object, "Binary"] = {}


def binder(kernel: Any, arch: str) -> Callable[..., tuple[dict[str, Any], list[Any], dict[str, Any]]]:
    """From a launch's arguments to: all of them in the kernel's order, what Triton specialises on, and the options."""
    if (id(kernel), arch) not in _binders:
        bind = create_function_from_signature(kernel.signature, kernel.params, _backend(arch))
        _binders[id(kernel), arch] = kernel, bind  # holding the kernel keeps its id its own
    return _binders[id(kernel), arch][1]


def specialise(
    kernel: Any, arch: str, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple["Binary", dict[str, Any]]:
    """The binary that Triton would pick for these arguments, and all the arguments in the kernel's order."""
    for value in (kernel, *args, *keywords.values()):
        if isinstance(value, JITCallable) and value.hash is None:
            _settle_hash(value)
    bound, specialisation, options = binder(kernel, arch)(*args, **keywords)
    key = (id(kernel), arch, *specialisation, *options.items())
    binary = _binaries.get(key) or _binaries.setdefault(key, Binary(kernel, arch, bound, specialisation, options))
    return binary, bound


class Binary:
    """One kernel, specialised for one architecture. It compiles with no GPU.

    Triton finds its cache entries by hashing its whole installation, which takes most of a second, and lists them by
    absolute path. A small index beside them avoids the wait, and lets the cache folder be moved.
    """

    compiles = 0  # how many were not in the index, in this process

    def __init__(
        self, kernel: Any, arch: str, bound: dict[str, Any], specialisation: list[Any], options: dict[str, Any]
    ) -> None:
        self._arch, self._options = arch, {"enable_fp_fusion": True, **options}
        # Only the constants among the arguments are kept: the others may be a program's real tensors.
        _, *parts = kernel._pack_args(_backend(arch), self._options, bound, specialisation, None)
        self._source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *parts)
        self._loaded: dict[int, Loaded] = {}

    @cached_property
    def _key(self) -> str:
        identity = (_compiler_identity(), self._arch, self._source.hash(), sorted(self._options.items()))
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def _index(self) -> Path:
        return Path(knobs.cache.dir, "tunedb", self._key)

    def _cached_files(self) -> dict[str, str] | None:
        with suppress(OSError, ValueError):
            files = [Path(knobs.cache.dir, name) for name in json.loads(self._index().read_text())]
            if all(file.exists() for file in files):
                return {file.name: str(file) for file in files}
        return None

    def is_compiled(self) -> bool:
        return self._cached_files() is not None

    def compile(self) -> Any:
        source, index = self._source, self._index()
        if files := self._cached_files():
            return CompiledKernel(source, files, index.name)
        Binary.compiles += 1
        compiled = triton.compile(source, target=_backend(self._arch).target, options=self._options)
        index.parent.mkdir(exist_ok=True)
        draft = index.with_name(uuid.uuid4().hex)
        draft.write_text(
            json.dumps([os.path.relpath(path, knobs.cache.dir) for path in compiled.metadata_group.values()])
        )
        draft.replace(index)
        return compiled

    def prepare(self) -> None:
        """Compile it, and the C launcher that Triton 3.6 would otherwise build at its first launch."""
        compiled = self.compile()
        if _verified(compiled):
            with suppress(Exception):  # that takes the driver's library, which a machine with no GPU lacks
                CudaLauncher(compiled.src, compiled.metadata)

    def load(self, index: int) -> "Loaded":
        if index not in self._loaded:
            with torch.accelerator.device_index(index):
                self._loaded.setdefault(index, _loaded(self.compile()))
        return self._loaded[index]


@cache
def _compiler_identity() -> tuple[object, ...]:
    # The library's size tells apart builds of Triton that carry one version number.
    environment = sorted(libtriton.get_cache_invalidating_env_vars().items())
    return triton.__version__, Path(libtriton.__file__).stat().st_size, environment


# Triton: launching


_runtime = knobs.runtime


def can_launch_directly(kernel: Any) -> bool:
    """Not a Gluon or an interpreted kernel, and not while Triton is set to debug, dump or override what it compiles."""
    build = knobs.compilation
    special = (
        knobs.runtime.debug or build.instrumentation_mode or build.always_compile or build.dump_ir or build.override
    )
    return type(kernel) is JITFunction and not special and not kernel.debug


def is_watched(kernel: Any) -> bool:
    """Whether a launch must go through Triton itself: for a hook, or to report a global that has changed."""
    enter, leave = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    if getattr(enter, "calls", enter) or getattr(leave, "calls", leave) or kernel.pre_run_hooks:
        return True
    for (name, _), (value, scope) in kernel.used_global_vals.items():
        if scope.get(name, ...) is not value and scope.get(name, ...) != value:
            return True
    return False


_closure = cache(inspect.getclosurevars)


class Loaded(NamedTuple):
    """A kernel on a GPU. Launch it with `launch(x, y, z, stream, *fixed, *arguments)`."""

    launch: Callable[..., None]
    fixed: tuple[Any, ...]
    shared_bytes: int
    compiled: Any  # keeps the module loaded
    direct: bool

    def with_descriptors(self, descriptors: Sequence[Any]) -> tuple[Callable[..., None], list[Callable[[int], Any]]]:
        """A launcher, and for each tensor descriptor a function from its address to the arguments that stand for it.

        Encoding a descriptor costs about as much as a launch, and a model's tensors keep returning to one address.
        """
        if not descriptors:
            return self.launch, []
        layouts = self.compiled.metadata.tensordesc_meta if self.direct else ()
        wrapped = _closure(self.launch) if layouts else None
        launch = wrapped.nonlocals["launcher"] if wrapped else self.launch
        encode = wrapped.globals["make_tensordesc_arg"] if wrapped else None
        return launch, [_Encodings(d, encode, layouts and layouts[i]).__getitem__ for i, d in enumerate(descriptors)]


class _Encodings(dict[int, Any]):
    def __init__(self, descriptor: Any, encode: Callable[..., Any] | None, layout: Any) -> None:
        self._descriptor, self._encode, self._layout = descriptor, encode, layout

    def __missing__(self, address: int) -> Any:
        if len(self) >= MAX_ADDRESSES:
            self.clear()
        base = self._descriptor.base
        moved = rebased(self._descriptor, Pointer(base.slot, base.offset, base.dtype, address, base.tensor))
        self[address] = arguments = self._encode(moved, self._layout) if self._encode else [moved]
        return arguments


def _verified(compiled: Any) -> bool:
    return (compiled.metadata.target.backend, ".".join(triton.__version__.split(".")[:2])) in DIRECT_LAUNCH


def _loaded(compiled: Any) -> Loaded:
    run, meta = compiled.run, compiled.metadata
    described = (compiled.packed_metadata, None, None, None)  # and no launch metadata or hooks
    if _verified(compiled) and not (run.global_scratch_size or run.profile_scratch_size):
        fixed = (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *described)
        return Loaded(run.launch, fixed, meta.shared, compiled, direct=True)
    return Loaded(run, (compiled.function, *described), meta.shared, compiled, direct=False)
