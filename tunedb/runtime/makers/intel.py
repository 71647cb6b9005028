"""Intel's GPUs, which torch calls `xpu`."""

from typing import Any

import torch
import triton

from ...core import hardware
from ...core.errors import UsageError
from ...core.records import Target

ASSUMED_CACHE_BYTES = 256 << 20  # what Intel's Triton clears between launches; torch 2.11 does not give the size


def describe(properties: Any) -> Target:
    return Target(
        hardware.canonical(properties.name),
        _arch(properties.architecture),
        properties.gpu_subslice_count,
        properties.local_mem_size,
        driver=properties.driver_version,
        runtime=f"SYCL {torch.version.xpu}",
    )


def _arch(architecture: int) -> str:
    """SYCL's number holds the graphics version above its lowest byte. Ponte Vecchio's is 12.60, so it is `xe_12_60`."""
    return f"xe_{(architecture >> 30) & 0x3FF}_{(architecture >> 22) & 0xFF}"


def cache_bytes(properties: Any) -> int:
    return getattr(properties, "last_level_cache_size", ASSUMED_CACHE_BYTES)


def new_graph() -> Any:
    return torch.xpu.XPUGraph()


def triton_target(arch: str) -> tuple[str, Any, int]:
    """Intel's compiler takes a GPU's whole list of properties, which only its driver can give."""
    for index in range(torch.xpu.device_count()):
        if _arch(torch.xpu.get_device_properties(index).architecture) == arch:
            with torch.accelerator.device_index(index):
                target = triton.runtime.driver.active.get_current_target()
            return target.backend, target.arch, target.warp_size
    raise UsageError(f"kernels for Intel's {arch} compile only where torch sees such a GPU; run this on that machine")
