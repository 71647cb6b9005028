"""The one place that knows devices: which there are, their targets, streams, events, graphs and memory.

What `torch.accelerator` lacks comes from the device's own module, such as `torch.cuda`, or from Triton's active driver.
What differs even there is in `makers/`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

import torch
import triton

from ..core import hardware
from ..core.errors import UsageError
from ..core.records import MAKERS, Target
from .makers import amd, intel, nvidia
from .private import private

TYPES = ("cpu", "cuda", "xpu")  # on which ops run
VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR")  # which GPUs a process sees
INTERPRETER = Target("CPU interpreter")  # candidates are checked on it, and no time is stored
CPU_CACHE_BYTES = 32 << 20


class Maker(Protocol):
    """A file in `makers/`. `properties` are torch's, of one GPU."""

    def describe(self, properties: Any) -> Target: ...

    def cache_bytes(self, properties: Any) -> int: ...

    def new_graph(self) -> Any: ...

    def triton_target(self, arch: str) -> tuple[str, Any, int]:
        """The fields of Triton's `GPUTarget`: its back end, the architecture as that takes it, and a warp's size."""


_BY_NAME: dict[str, Maker] = {"nvidia": nvidia, "amd": amd, "intel": intel}


def _gpu_type() -> str:
    """A build of torch has at most one. Without one of ours, `torch.cuda` answers that there is no GPU."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator and accelerator.type in TYPES else "cuda"


def _module() -> Any:
    return torch.get_device_module(_gpu_type())


def _maker() -> Maker:
    if _gpu_type() == "xpu":
        return intel
    return amd if torch.version.hip else nvidia


# Which devices there are


def gpus() -> list[str]:
    count = _module().device_count() if _module().is_available() else 0
    return [f"{_gpu_type()}:{index}" for index in range(count)]


def pick(name: str | None) -> torch.device:
    """The named device, or the current GPU, or else the CPU. As in a back end's `devices`, `cuda` is any GPU."""
    choices = gpus()
    if name == "cpu" or (name is None and not choices):
        return torch.device("cpu")
    if name not in (None, "cuda", _gpu_type(), *choices) or not choices:
        raise UsageError(f"there is no device {name!r}; this machine has: {', '.join(['cpu', *choices])}")
    return torch.device(name) if name in choices else device_at(torch.accelerator.current_device_index())


def device_at(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device(_gpu_type(), index)


# What each is


@cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return hardware.cpu_target()
    gpu = _maker().describe(_module().get_device_properties(device))
    return replace(gpu, triton=hardware.release(triton.__version__), torch=hardware.release(torch.__version__))


def target_at(index: int) -> Target:
    """A kernel's: that of the GPU with this number, or for -1 the interpreter."""
    return INTERPRETER if index < 0 else target_of(device_at(index))


def triton_target(arch: str) -> tuple[str, Any, int]:
    return _BY_NAME[MAKERS[arch[:3]]].triton_target(arch)


def uuid_of(device: torch.device) -> str | None:
    """An NVIDIA GPU's name in NVML, whose numbering may differ from torch's."""
    if device.type == "cpu" or _maker() is not nvidia:
        return None
    return f"GPU-{_module().get_device_properties(device).uuid}"


def cache_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return CPU_CACHE_BYTES
    return _maker().cache_bytes(_module().get_device_properties(device))


# Launching


def start() -> None:
    """Raises unless there is a GPU. A process that has started one cannot fork and use it."""
    if not _module().is_available():
        raise UsageError("a Triton kernel needs a GPU; on the CPU, TRITON_INTERPRET=1 runs it slowly for tests")
    _module().init()


@cache
def current_gpu() -> Callable[[], int]:
    """Of a GPU that has been started. The public name would check that in every call."""
    return private(f"torch._C:_{_gpu_type()}_getDevice", torch.accelerator.current_device_index)  # type: ignore[no-any-return]


def raw_stream() -> Callable[[int], int]:
    """From a GPU's number to its current stream, as Triton's launcher takes that."""
    return triton.runtime.driver.active.get_current_stream  # type: ignore[no-any-return]


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def with_context(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that calls CUDA's driver. A new thread has no context there until it has called CUDA's runtime."""

    def call(*args: Any) -> Any:
        if not _thread.has_context:
            _module().set_device(_module().current_device())
            _thread.has_context = True
        return function(*args)

    return call


@contextmanager
def random_state_kept() -> Iterator[None]:
    """An op's `inputs` may draw numbers or set the seed, which the user's program must not notice."""
    generators = [torch.default_generator]
    if _module().is_initialized() and not is_capturing():
        generators += _module().default_generators
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


# Timing


def new_event() -> Any:
    return _module().Event(enable_timing=True)


def new_graph() -> Any:
    """`torch.accelerator.Graph` is not in torch 2.11."""
    return _maker().new_graph()


def new_graph_pool() -> Any:
    return _module().graph_pool_handle()


def is_capturing() -> bool:
    return bool(_module().is_initialized() and _module().is_current_stream_capturing())


def beside_captures() -> AbstractContextManager[None]:
    """Inside it, this thread may allocate and wait for its own stream without spoiling a capture in another."""
    return nvidia.beside_captures() if _module().is_initialized() and _maker() is nvidia else nullcontext()


def spin(cycles: int) -> None:
    """Keep the current stream busy."""
    if _gpu_type() == "cuda":
        private("torch.cuda:_sleep", _spin_by_writing)(cycles)
    else:
        _spin_by_writing(cycles)


def _spin_by_writing(cycles: int) -> None:
    block = torch.empty(64 << 20, dtype=torch.uint8, device=_gpu_type())
    for _ in range(cycles // 20_000 + 1):  # no GPU fills it in fewer cycles
        block.zero_()
