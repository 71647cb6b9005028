"""Compiling one CUDA C++ kernel with NVRTC, which needs no GPU and no installed toolkit."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import TunedbError

# The types of C++ that a kernel may take by value, as `struct` spells them.
TYPES = {
    "bool": "?",
    "char": "b",
    "signed char": "b",
    "unsigned char": "B",
    "short": "h",
    "unsigned short": "H",
    "int": "i",
    "unsigned int": "I",
    "long": "q",
    "unsigned long": "Q",
    "long long": "q",
    "unsigned long long": "Q",
    "float": "f",
    "double": "d",
}
OTHER, POINTER = "x", "*"

_CODES = "\n".join(
    f"template <> struct _Code<{name}> {{ enum {{ _value = {ord(code)} }}; }};" for name, code in TYPES.items()
)
# A cubin has the sizes of a kernel's parameters, but not their types. So the compiler is made to spell those in the
# mangled name of a variable, as a number for each. Reserved names keep clear of the kernel's macros.
_PROBE = f"""
namespace __tunedb {{
template <class _Tp> struct _Code {{ enum {{ _value = {ord(OTHER)} }}; }};
{_CODES}
template <class _Tp> struct _Code<const _Tp> : _Code<_Tp> {{}};
template <class _Tp> struct _Code<_Tp*> {{
  enum {{ _value = 256 + (_Code<_Tp>::_value < 256 ? _Code<_Tp>::_value : {ord(OTHER)}) }};
}};
template <class _Tp> struct _Code<_Tp* __restrict__> : _Code<_Tp*> {{}};
template <int... _Ns> struct _List {{}};
template <class... _Args> __device__ _List<_Code<_Args>::_value...> _codes_of(void (*)(_Args...));
template <class _Tp> __device__ char _signature;
}}
"""


class CudaCompileError(Exception):
    """With the compiler's errors."""


class Cubin(NamedTuple):
    """`parameters` has each one's code from `TYPES`, or `OTHER`, and before that `POINTER` if it is one."""

    image: bytes
    symbol: str
    parameters: Sequence[str]


@cache
def version() -> tuple[int, int]:
    error, major, minor = _nvrtc().nvrtcVersion()
    _require(error)
    return major, minor


def compile_kernel(file: Path, name: str, options: Sequence[str]) -> Cubin:
    """`name` is the kernel as C++ spells it, with any template arguments."""
    nvrtc = _nvrtc()
    error, program = nvrtc.nvrtcCreateProgram(file.read_bytes() + _PROBE.encode(), file.name.encode(), 0, [], [])
    _require(error)
    try:
        expressions = [name.encode(), f"&__tunedb::_signature<decltype(__tunedb::_codes_of({name}))>".encode()]
        for expression in expressions:
            _require(*nvrtc.nvrtcAddNameExpression(program, expression))
        flags = [
            flag.encode() for flag in (*options, *(f"-I{folder}" for folder in (file.parent, *_toolkit_headers())))
        ]
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CudaCompileError(_first_error(log.decode(errors="replace")))
        symbol, signature = (nvrtc.nvrtcGetLoweredName(program, expression)[1].decode() for expression in expressions)
        image = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    numbers = map(int, re.findall(r"Li(\d+)E", signature))
    return Cubin(image, symbol, [chr(number) if number < 256 else POINTER + chr(number - 256) for number in numbers])


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise TunedbError(
            f"a CUDA C++ kernel needs NVIDIA's bindings ({error}), which torch's builds for CUDA bring. "
            "With another build: pip install cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-runtime"
        ) from error
    return nvrtc


def _toolkit_headers() -> list[str]:
    """Such as `cuda_bf16.h` and CUB's, from NVIDIA's wheels or a toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    return [*filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))]


def _require(error: Any) -> None:
    if error:
        raise CudaCompileError(error.name)


def _read(program: Any, size_of: Any, fill: Any) -> bytes:
    error, size = size_of(program)
    _require(error)
    content = bytearray(size)
    _require(*fill(program, content))
    return bytes(content)


def _first_error(log: str) -> str:
    """The later ones mostly follow from it."""
    lines = log.rstrip("\0").splitlines()
    return next((line for line in lines if "error" in line), " ".join(lines))
