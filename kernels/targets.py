"""What a GPU can do."""

from functools import cache
from typing import Any

import triton

from tunedb import Target

from .makers import amd, intel


def is_sm80(target: Target) -> bool:
    return _sm(target.arch) >= 80


def is_sm90(target: Target) -> bool:
    """Hopper or later, where a kernel may start while the one before it drains, and there is bf16 arithmetic."""
    return _sm(target.arch) >= 90


def has_tma(target: Target) -> bool:
    """After Hopper, drivers up to CUDA 13.1 encode small tensors' descriptors wrongly. Triton 3.7 mends that."""
    return _sm(target.arch) == 90 or (is_sm90(target) and not (target.triton or triton.__version__).startswith("3.6."))


def has_matrix_unit(target: Target) -> bool:
    """One that Triton's products use. It leaves out those of the V100 and the T4."""
    if target.maker == "amd":
        return amd.has_matrix_unit(target.arch or "")
    if target.maker == "intel":
        return intel.has_matrix_unit(target.arch or "")
    return is_sm80(target)


def has_little_shared_memory(target: Target) -> bool:
    return target.shared_memory is not None and target.shared_memory <= 64 << 10


def has_fp8(target: Target) -> bool:
    return _sm(target.arch) >= 89


@cache
def _sm(arch: str | None) -> int:
    return int(arch[3:]) if arch and arch.startswith("sm_") else 0


def overlapped(sm90: bool) -> dict[str, Any]:
    """For a kernel that calls `gdc_wait`, under `SM90`, before it touches memory."""
    return {"SM90": True, "launch_pdl": True} if sm90 else {"SM90": False}
