"""The target behind a torch device."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton

from ..core import hardware
from ..core.errors import UsageError
from ..core.records import Target
from .private import private

INTERPRETER = Target("CPU interpreter")  # candidates are checked on it, and no time is stored


def gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]


def pick(name: str | None) -> torch.device:
    """The named device, or the current GPU, or else the CPU."""
    choices = gpus()
    if name == "cpu" or (name is None and not choices):
        return torch.device("cpu")
    if name not in (None, "cuda", *choices) or not choices:
        raise UsageError(f"there is no device {name!r}; this machine has: {', '.join(['cpu', *choices])}")
    return torch.device(name if name in choices else f"cuda:{torch.accelerator.current_device_index()}")


@cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return hardware.cpu_target()
    gpu = gpu_properties(device.index)
    return Target(
        hardware.canonical(gpu.pop("gpu")),
        **gpu,
        driver=None if torch.version.hip else hardware.driver_version(),
        runtime=f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
        triton=hardware.release(triton.__version__),
        torch=hardware.release(torch.__version__),
    )


def device_at(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


def target_at(index: int) -> Target:
    """A kernel's: that of the GPU with this number, or for -1 the interpreter."""
    return INTERPRETER if index < 0 else target_of(device_at(index))


def uuid_of(device: torch.device) -> str:
    """The GPU's name in NVML, whose numbering may differ from torch's."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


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
