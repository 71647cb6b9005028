"""AMD's GPUs, which a ROCm build of torch calls `cuda`."""

from typing import Any

import torch

from ...core import hardware
from ...core.records import Target


def describe(properties: Any) -> Target:
    return Target(
        hardware.canonical(properties.name),
        properties.gcnArchName.partition(":")[0],
        properties.multi_processor_count,
        properties.shared_memory_per_block,
        runtime=f"ROCm {torch.version.hip}",
    )


def cache_bytes(properties: Any) -> int:
    return int(properties.L2_cache_size)


def new_graph() -> Any:
    return torch.cuda.CUDAGraph()


def triton_target(arch: str) -> tuple[str, Any, int]:
    return "hip", arch, 64 if arch.startswith("gfx9") else 32
