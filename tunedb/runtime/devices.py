"""The target behind a torch device."""

from functools import cache

import torch
import triton

from ..core import hardware
from ..core.errors import UsageError
from ..core.records import Target
from . import torch_adapter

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
    gpu = torch_adapter.gpu_properties(device.index)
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
