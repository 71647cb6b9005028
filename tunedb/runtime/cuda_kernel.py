"""A CUDA C++ kernel in a plan. Its binaries are compiled, cached and loaded when and where Triton's are."""

import ctypes
import hashlib
import json
import os
import re
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch

from ..core.errors import TunedbError, UsageError
from ..core.files import write_whole
from ..core.records import Target
from . import nvrtc
from .devices import target_at, with_context
from .source_files import with_headers
from .triton_adapter import Binary, Loaded, OutOfResources, Pointer

SLOT = 8  # bytes that are kept for each argument, which the largest needs
FIRST_WITH_OWN_FEATURES = 90  # from this architecture on, the suffix `a` allows its own instructions

_FOLDER_OPTION = re.compile(r"(?:-I=?|--include-path=)\s*(.+)")

Argument = torch.dtype | type | None  # what a parameter is given: a tensor's dtype, a number's type, or None


class CudaKernel:
    """A `__global__` function in a CUDA C++ file, for `Plan.launch`. NVRTC compiles it for each set of macros.

    path: the file. Headers are sought beside it, and then in CUDA's own folders.
    name: the function as C++ spells it. Template arguments may be macros, as in `"softmax<THREADS>"`.
    options: further options of NVRTC, such as `"--use_fast_math"` or `"-I/some/folder"`.
    """

    def __init__(self, path: str | os.PathLike[str], name: str, options: Sequence[str] = ()) -> None:
        self.path, self.name = Path(path).absolute(), name
        self.options = (options,) if isinstance(options, str) else tuple(options)
        if not self.path.is_file():
            raise UsageError(f"there is no file {self.path}; name it from the module, as Path(__file__).parent / ...")

    @cached_property
    def digest(self) -> str:
        """A hash of the name, the options, the file and its headers, as they first were. No folder counts."""
        return _digest_now(self)


def _digest_now(kernel: CudaKernel) -> str:
    folders = [Path(found[1]) for found in map(_FOLDER_OPTION.fullmatch, kernel.options) if found]
    files = with_headers({kernel.path}, [folders])
    contents = sorted((file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files)
    options = [option for option in kernel.options if not _FOLDER_OPTION.fullmatch(option)]
    return hashlib.sha256(repr((kernel.name, options, contents)).encode()).hexdigest()


def specialise(
    kernel: CudaKernel, target: Target, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Binary, list[Any]]:
    """The binary for a launch, and the arguments that its launcher takes."""
    if target.maker != "nvidia" or target.arch is None:
        raise UsageError(f"{kernel.name} is CUDA C++, which {target.gpu} cannot run; see to that in a constraint")
    macros = dict(keywords)
    threads, shared_bytes = macros.pop("threads", None), macros.pop("shared_bytes", 0)
    block = (*threads, 1, 1)[:3] if isinstance(threads, tuple | list) else (threads, 1, 1)
    if not all(type(size) is int and size > 0 for size in block):
        raise UsageError(f"{kernel.name} has threads={threads!r}; give a block's threads, as in 256 or (32, 8)")
    suffix = "a" if int(target.arch.removeprefix("sm_")) >= FIRST_WITH_OWN_FEATURES else ""
    defines = [f"-D{name}={_as_macro(kernel, name, value)}" for name, value in sorted(macros.items())]
    options = f"-arch={target.arch}{suffix}", *defines
    binary = _binary(kernel, options, block, shared_bytes, tuple(map(_kind, args)))
    return binary, [0 if arg is None else arg for arg in args]


def _kind(argument: Any) -> Argument:
    if type(argument) is Pointer:
        return argument.dtype
    return None if argument is None else type(argument)


def _as_macro(kernel: CudaKernel, name: str, value: Any) -> str:
    if not isinstance(value, bool | int | float | str):
        raise UsageError(f"the macro {name} of {kernel.name} is {value!r:.60}; give a number, a bool or text")
    return str(int(value) if isinstance(value, bool) else value)


class _CudaBinary(Binary):
    def __init__(
        self,
        kernel: CudaKernel,
        options: Sequence[str],
        block: tuple[int, ...],
        shared_bytes: int,
        given: Sequence[Argument],
    ) -> None:
        super().__init__()
        self._kernel, self._options, self._given = kernel, options, given
        self._block, self._shared_bytes = block, shared_bytes

    @cached_property
    def _key(self) -> str:
        identity = "nvrtc", nvrtc.version(), self._kernel.digest, self._options
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def _cached_files(self) -> dict[str, str] | None:
        files = {"about": self._index(), "image": self._index().with_suffix(".cubin")}
        return {name: str(file) for name, file in files.items()} if all(map(Path.exists, files.values())) else None

    def _compile(self) -> nvrtc.Cubin:
        kernel, index, image = self._kernel, self._index(), self._index().with_suffix(".cubin")
        if self._cached_files():
            cubin = nvrtc.Cubin(image.read_bytes(), *json.loads(index.read_text()))
        else:
            Binary.compiles += 1
            cubin = nvrtc.compile_kernel(kernel.path, kernel.name, [*kernel.options, *self._options])
            if _digest_now(kernel) != kernel.digest:  # the cache would hold the new code under the old one's key
                raise TunedbError(f"{kernel.path.name} or a header was edited while this process ran; start it again")
            index.parent.mkdir(parents=True, exist_ok=True)
            write_whole(image, cubin.image, index.parent)
            write_whole(index, json.dumps([cubin.symbol, cubin.parameters]).encode(), index.parent)
        _require_fit(kernel.name, cubin.parameters, self._given)
        return cubin

    def _load(self, index: int) -> Loaded:
        from cuda.bindings import driver

        cubin, attributes = self.compile(), driver.CUfunction_attribute
        function = with_context(_function)(cubin.image, cubin.symbol, index)

        def read(name: str) -> int:
            return int(_value(driver.cuFuncGetAttribute(getattr(attributes, f"CU_FUNC_ATTRIBUTE_{name}"), function)))

        threads, static = prod(self._block), read("SHARED_SIZE_BYTES")
        shared, limit = static + self._shared_bytes, target_at(index).shared_memory or 0
        if threads > read("MAX_THREADS_PER_BLOCK"):
            raise OutOfResources(threads, read("MAX_THREADS_PER_BLOCK"), "threads")
        if shared > limit:
            raise OutOfResources(shared, limit, "shared memory")
        if self._shared_bytes > read("MAX_DYNAMIC_SHARED_SIZE_BYTES"):
            most = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _value(driver.cuFuncSetAttribute(function, most, limit - static))
        launch = with_context(_launcher(self._kernel.name, function, self._block, self._shared_bytes, cubin.parameters))
        return Loaded(launch, (), shared, function, False, read("NUM_REGS"), read("LOCAL_SIZE_BYTES") // 4)


_binary: Callable[..., Binary] = cache(_CudaBinary)


def _require_fit(name: str, parameters: Sequence[str], given: Sequence[Argument]) -> None:
    """The driver takes bytes, so a float for an int would be no error there."""
    if len(parameters) != len(given):
        raise UsageError(f"{name} takes {len(parameters)} arguments, and was given {len(given)}")
    for place, (parameter, argument) in enumerate(zip(parameters, given, strict=True), 1):
        if parameter == nvrtc.OTHER:
            raise UsageError(f"parameter {place} of {name} is neither a pointer nor a built-in number; make it one")
        if not _fits(parameter, argument):
            code = parameter.removeprefix(nvrtc.POINTER)
            spelt = next((spelt for spelt, known in nvrtc.TYPES.items() if known == code), "void")
            wanted = f"{spelt}*" if parameter.startswith(nvrtc.POINTER) else spelt
            got = (
                f"a tensor of {argument}" if isinstance(argument, torch.dtype) else getattr(argument, "__name__", None)
            )
            raise UsageError(f"parameter {place} of {name} is {wanted}, and was given {got}; convert it, or view it")


def _fits(parameter: str, argument: Argument) -> bool:
    """A pointer to bytes, or to a type that is not built in, takes any tensor."""
    code = parameter.removeprefix(nvrtc.POINTER)
    is_float = code in "fd"
    if not parameter.startswith(nvrtc.POINTER):
        return argument in (bool, int) or (argument is float and is_float)
    if not isinstance(argument, torch.dtype):
        return argument is None
    if code == nvrtc.OTHER or struct.calcsize(code) == 1:
        return True
    return (argument.itemsize, argument.is_floating_point) == (struct.calcsize(code), is_float)


@cache
def _function(image: bytes, symbol: str, index: int) -> Any:
    """On the current GPU, which has this number. Its module stays loaded."""
    from cuda.bindings import driver

    return _value(driver.cuModuleGetFunction(_value(driver.cuModuleLoadData(image)), symbol.encode()))


def _value(result: Sequence[Any]) -> Any:
    """Of a call of the driver, which gives its status first."""
    if result[0]:
        raise TunedbError(f"CUDA's driver gave {result[0].name}")
    return result[-1]


class _Arguments(threading.local):
    """A thread's room for the arguments of one kernel, and the table of their addresses that the driver reads."""

    def __init__(self, count: int) -> None:
        self.room = ctypes.create_string_buffer(SLOT * count)
        self._table = (ctypes.c_void_p * count)(*(ctypes.addressof(self.room) + SLOT * n for n in range(count)))
        self.table = ctypes.addressof(self._table)


def _launcher(
    name: str, function: Any, block: Sequence[int], shared_bytes: int, parameters: Sequence[str]
) -> Callable[..., None]:
    from cuda.bindings.driver import CUstream, cuLaunchKernel

    codes = ["Q" if parameter.startswith(nvrtc.POINTER) else parameter for parameter in parameters]
    pack = struct.Struct("<" + "".join(f"{code}{SLOT - struct.calcsize(code)}x" for code in codes)).pack_into
    ours, handle = _Arguments(len(codes)), cache(CUstream)
    width, height, depth = block

    def launch(x: int, y: int, z: int, stream: int, *args: Any) -> None:
        try:
            pack(ours.room, 0, *args)
        except (struct.error, OverflowError) as error:
            raise UsageError(f"an argument of {name} does not fit its type ({error}); declare a wider one") from None
        (status,) = cuLaunchKernel(function, x, y, z, width, height, depth, shared_bytes, handle(stream), ours.table, 0)
        if status:
            raise TunedbError(f"{name} cannot be launched on the grid {x, y, z}: CUDA's driver gave {status.name}")

    return launch
