"""Every use of a private name of Triton. Where one is gone, kernels are compiled and launched by `kernel[grid]`."""

import copy
import hashlib
import inspect
import json
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton import CompilationError, JITFunction, OutOfResources, knobs
from triton.tools.tensor_descriptor import TensorDescriptor

from ..core.files import write_whole
from . import spare_cache
from .devices import triton_target, with_context
from .private import private

__all__ = ["OutOfResources"]

_COMPILER = (
    _libtriton := private("triton._C.libtriton:__file__"),
    _settings := private("triton._C.libtriton:get_cache_invalidating_env_vars"),
    _GPUTarget := private("triton.backends.compiler:GPUTarget"),
    _ASTSource := private("triton.compiler:ASTSource"),
    _CompiledKernel := private("triton.compiler:CompiledKernel"),
    _make_backend := private("triton.compiler:make_backend"),
    _GluonASTSource := private("triton.experimental.gluon._runtime:GluonASTSource"),
    _triton_key := private("triton.runtime.cache:triton_key"),
    _Finder := private("triton.runtime.jit:DependenciesFinder"),
    _JITCallable := private("triton.runtime.jit:JITCallable"),
    _make_binder := private("triton.runtime.jit:create_function_from_signature"),
    private("triton.runtime.jit:DependenciesFinder._update_hash"),
    private("triton.runtime.jit:JITFunction._pack_args"),
)
COMPILES_AHEAD = all(found is not None for found in _COMPILER)

DESCRIPTORS = TensorDescriptor, private("triton.experimental.gluon.nvidia.hopper:TensorDescriptor", TensorDescriptor)

# What a config that cannot run raises, before any launch.
UNFIT = OutOfResources, CompilationError, private("triton.runtime.errors:PTXASError", CompilationError)

# The C launcher's arguments change between releases, so it is called only where that has run on a GPU.
# Everywhere else plans go through `CompiledKernel.run`.
DIRECT_LAUNCH = {("cuda", "3.6")}
MAX_ADDRESSES = 256  # remembered for each tensor descriptor of a plan: a weight in every layer of a deep model

_runtime, _compilation = knobs.runtime, knobs.compilation

# Compiling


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


def prepare_to_compile() -> None:
    """Do once, before forking, what each compiling process would do again: hash Triton's own installation."""
    if COMPILES_AHEAD:
        _triton_key()


@cache
def _backend(arch: str) -> Any:
    return _make_backend(_GPUTarget(*triton_target(arch)))


_hashing = threading.Lock()


def _settle_hash(function: Any) -> None:
    """Give it the same hash in every process, or one process could not find what another has compiled.

    Before 3.8, Triton counts a helper's global constants only if something else had the helper hashed first.
    """

    def helper_first(finder: Any, helper: Any) -> None:
        hash(helper)
        merge(finder, helper)

    with _hashing:
        merge, _Finder._update_hash = _Finder._update_hash, helper_first
        try:
            hash(function)
        finally:
            _Finder._update_hash = merge


_binders: dict[tuple[int, str], tuple[Any, Callable[..., Any]]] = {}
_binaries: dict[object, "Binary"] = {}


def binder(kernel: Any, arch: str) -> Callable[..., tuple[dict[str, Any], list[Any], dict[str, Any]]]:
    """From a launch's arguments to: all of them in the kernel's order, what Triton specialises on, and the options."""
    if (id(kernel), arch) not in _binders:
        bind = _make_binder(kernel.signature, kernel.params, _backend(arch))
        _binders[id(kernel), arch] = kernel, bind  # holding the kernel keeps its id its own
    return _binders[id(kernel), arch][1]


def specialise(
    kernel: Any, arch: str, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple["Binary", dict[str, Any]]:
    """The binary that Triton would pick for these arguments, and all the arguments in the kernel's order."""
    for value in (kernel, *args, *keywords.values()):
        if isinstance(value, _JITCallable) and value.hash is None:
            _settle_hash(value)
    bound, specialisation, options = binder(kernel, arch)(*args, **keywords)
    # A parameter that is called `num_warps`, say, sets that option too.
    options |= {name: keywords[name] for name in sorted(_option_names(arch).intersection(keywords))}
    options["debug"] = options.get("debug", kernel.debug) or _runtime.debug
    if _compilation.instrumentation_mode:
        options |= {name: getattr(_compilation, name) for name in _option_names(arch) if hasattr(_compilation, name)}
    key = (id(kernel), arch, *specialisation, repr(options))  # some options are dicts
    binary = _binaries.get(key) or _binaries.setdefault(
        key, _TritonBinary(kernel, arch, bound, specialisation, options)
    )
    return binary, bound


@cache
def _option_names(arch: str) -> frozenset[str]:
    return frozenset(vars(_backend(arch).parse_options({"enable_fp_fusion": True})))


def fp_fusion() -> bool:
    """For an op's kernels. Triton is to turn it off by default; here it stays on, unless the user has set it."""
    return bool(knobs.language.default_fp_fusion) if "TRITON_DEFAULT_FP_FUSION" in os.environ else True


def _wants_every_compile() -> bool:
    """Whether Triton is set to watch, change or repeat what it compiles, which our index would keep from it."""
    forced = _compilation.always_compile or _compilation.dump_ir or _compilation.override
    return bool(forced or _compilation.listener or _runtime.add_stages_inspection_hook)


class Binary(ABC):
    """One kernel, specialised for one architecture. It compiles with no GPU, into Triton's cache folder."""

    compiles = 0  # how many were not in the index, in this process

    def __init__(self) -> None:
        self._loaded: dict[int, Loaded] = {}

    def is_compiled(self) -> bool:
        return self._cached_files() is not None

    def compile(self) -> Any:
        if knobs.cache.dir.startswith("~"):  # a user with no home, for whom Triton would make a folder of that name
            spare_cache.use()
        try:
            return self._compile()
        except OSError:
            if os.access(knobs.cache.dir, os.W_OK):
                raise
        spare_cache.use()
        return self._compile()

    def prepare(self, binary_only: bool) -> None:
        """In a process that only compiles."""
        self.compile()

    def load(self, index: int) -> "Loaded":
        if index not in self._loaded:
            with torch.accelerator.device_index(index):
                self._loaded.setdefault(index, self._load(index))
        return self._loaded[index]

    def _index(self) -> Path:
        return Path(knobs.cache.dir, "tunedb", self._key)

    @cached_property
    @abstractmethod
    def _key(self) -> str: ...

    @abstractmethod
    def _cached_files(self) -> dict[str, str] | None: ...

    @abstractmethod
    def _compile(self) -> Any: ...

    @abstractmethod
    def _load(self, index: int) -> "Loaded": ...


class _TritonBinary(Binary):
    """Triton finds its cache entries by hashing its whole installation, which takes most of a second, and lists them by
    absolute path. A small index beside them avoids the wait, and lets the cache folder be moved.
    """

    def __init__(
        self, kernel: Any, arch: str, bound: dict[str, Any], specialisation: list[Any], options: dict[str, Any]
    ) -> None:
        super().__init__()
        # Only the constants among the arguments are kept: the others may be a program's real tensors.
        self._options, *parts = kernel._pack_args(_backend(arch), options, bound, specialisation, None)
        self._arch, self._source = arch, (_GluonASTSource if kernel.is_gluon() else _ASTSource)(kernel, *parts)

    @cached_property
    def _key(self) -> str:
        """Triton's own key, with quicker stand-ins for its installation and for the assembler that comes with it."""
        other_ptxas = any(os.environ.get(name) for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"))
        # Intel's binaries depend on the GPU's properties too, which the back end's hash covers.
        needs_hash = other_ptxas or _backend(self._arch).target.backend == "xpu"
        # The library's size tells apart builds of Triton that carry one version number.
        compiler = triton.__version__, Path(_libtriton).stat().st_size, needs_hash and _backend(self._arch).hash()
        identity = compiler, self._arch, self._source.hash(), self._options.hash(), sorted(_settings().items())
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def _cached_files(self) -> dict[str, str] | None:
        with suppress(OSError, ValueError):
            files = [Path(knobs.cache.dir, name) for name in json.loads(self._index().read_text())]
            if all(file.exists() for file in files) and not _wants_every_compile():
                return {file.name: str(file) for file in files}
        return None

    def _compile(self) -> Any:
        source, index = self._source, self._index()
        if files := self._cached_files():
            return _CompiledKernel(source, files, index.name)
        Binary.compiles += 1
        compiled = triton.compile(source, target=_backend(self._arch).target, options=vars(self._options))
        if not _wants_every_compile():
            files = {name: os.path.relpath(path, knobs.cache.dir) for name, path in compiled.metadata_group.items()}
            with suppress(OSError):  # a cache that is read-only still serves, through Triton's own key
                index.parent.mkdir(parents=True, exist_ok=True)
                write_whole(index, json.dumps([*files.values()]).encode(), index.parent)
        return compiled

    def prepare(self, binary_only: bool) -> None:
        """Also builds the C launcher, as Triton 3.6 would at the first launch."""
        knobs.compilation.store_binary_only = binary_only
        compiled = self.compile()
        if _verified(compiled):
            with suppress(Exception):  # that takes the driver's library, which a machine with no GPU lacks
                private("triton.backends.nvidia.driver:CudaLauncher")(compiled.src, compiled.metadata)

    def _load(self, index: int) -> "Loaded":
        return loaded(self.compile())


# Launching


class _OwnLaunches(threading.local):
    """Inside a `with` on it, this thread's launches are tunedb's, and are not taken for the program's."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


own_launches = _OwnLaunches()


def has_binder(kernel: Any) -> bool:
    """Not a Gluon or an interpreted kernel."""
    return COMPILES_AHEAD and type(kernel) is JITFunction


def is_plain(kernel: Any) -> bool:
    """Whether it is what `triton.jit` makes, and of no subclass."""
    return type(kernel) is JITFunction or type(kernel) is _interpreted_kind()


def _interpreted_kind() -> Any:
    return getattr(sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", None)


def built_apart(kernel: Any, purpose: str) -> Any:
    """A copy that shares no binary with it, in memory or on disk."""
    if is_interpreted(kernel):
        return kernel
    twin = copy.copy(kernel)
    vars(twin).pop("run", None)
    twin.hash = hashlib.sha256(f"{kernel.cache_key} {purpose}".encode()).hexdigest()
    twin.device_caches = defaultdict(twin.create_binder)
    return twin


def unspecialised(kernel: Any) -> tuple[set[str], set[str]]:
    """The parameters for whose values Triton compiles no binary of their own, and those for whose alignment."""
    options = kernel.kwargs if is_interpreted(kernel) else vars(kernel)

    def named(option: str) -> set[str]:
        listed = options.get(option) or ()
        return {name for place, name in enumerate(kernel.arg_names) if name in listed or place in listed}

    return named("do_not_specialize"), named("do_not_specialize_on_alignment")


def can_launch_directly(kernel: Any) -> bool:
    """Not while a hook waits to hear of Triton's compiles."""
    hooked = _runtime.jit_cache_hook or _runtime.jit_post_compile_hook or _runtime.add_stages_inspection_hook
    return has_binder(kernel) and not hooked


def is_watched(kernel: Any) -> bool:
    """Whether a launch must go through Triton itself: to debug, for a hook, or to report a global that has changed."""
    enter, leave = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    if getattr(enter, "calls", enter) or getattr(leave, "calls", leave) or kernel.pre_run_hooks:
        return True
    if _runtime.debug or _compilation.instrumentation_mode:
        return True
    for (name, _), (value, scope) in kernel.used_global_vals.items():
        if scope.get(name, ...) is not value and scope.get(name, ...) != value:
            return True
    return False


def launch_through_triton(kernel: Any, grid: Sequence[int], /, *args: Any, **keywords: Any) -> None:
    tensors = (getattr(arg, "base", arg) for arg in (*args, *keywords.values()))
    index = next((tensor.device.index for tensor in tensors if isinstance(tensor, torch.Tensor)), None)
    with torch.accelerator.device_index(index), own_launches:
        with_context(lambda: kernel[grid](*args, **keywords))()


_closure = cache(inspect.getclosurevars)


class Loaded(NamedTuple):
    """A kernel on a GPU. Launch it with `launch(x, y, z, stream, *fixed, *arguments)`."""

    launch: Callable[..., None]
    fixed: tuple[Any, ...]
    shared_bytes: int
    compiled: Any  # keeps the module loaded
    direct: bool
    registers: int | None = None
    spills: int | None = None  # words of local memory for each thread

    def with_descriptors(self, descriptors: Sequence[Any]) -> tuple[Callable[..., None], list[Callable[[int], Any]]]:
        """A launcher, and for each tensor descriptor a function from its address to the arguments that stand for it.

        Encoding a descriptor costs about as much as a launch, and a model's tensors keep returning to one address.
        """
        if not descriptors:
            return self.launch, []
        layouts = self.compiled.metadata.tensordesc_meta if self.direct else ()
        wrapped = _closure(self.compiled.run.launch) if layouts else None
        launch = wrapped.nonlocals["launcher"] if wrapped else self.launch
        encode = with_context(wrapped.globals["make_tensordesc_arg"]) if wrapped else None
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


def loaded(compiled: Any) -> Loaded:
    run, meta = compiled.run, compiled.metadata
    launch, fixed = run, (compiled.packed_metadata, None, None, None)  # and no launch metadata or hooks
    if direct := _verified(compiled) and not (run.global_scratch_size or run.profile_scratch_size):
        launch, fixed = run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None, *fixed)  # type: ignore[assignment]
    # Triton makes sure of a context before it launches, but not before it encodes descriptors.
    if getattr(meta, "tensordesc_meta", None):
        launch = with_context(launch)
    return Loaded(launch, (compiled.function, *fixed), meta.shared, compiled, direct, *registers_and_spills(compiled))


def registers_and_spills(compiled: Any) -> tuple[int | None, int | None]:
    """Triton asks the driver for them when it loads the kernel."""
    return getattr(compiled, "n_regs", None), getattr(compiled, "n_spills", None)
