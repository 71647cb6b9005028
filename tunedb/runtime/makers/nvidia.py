"""NVIDIA's GPUs."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...core import hardware
from ...core.records import Target

_RELAXED = 2  # of CUDA's modes of capture


def describe(properties: Any) -> Target:
    return Target(
        hardware.canonical(properties.name),
        f"sm_{properties.major}{properties.minor}",
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,
        driver=hardware.driver_version(),
        runtime=f"CUDA {torch.version.cuda}",
    )


def cache_bytes(properties: Any) -> int:
    return int(properties.L2_cache_size)


def new_graph() -> Any:
    return torch.cuda.CUDAGraph()


@contextmanager
def beside_captures() -> Iterator[None]:
    """PyTorch has no call for this."""
    exchange, mode = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def triton_target(arch: str) -> tuple[str, Any, int]:
    return "cuda", int(arch.removeprefix("sm_")), 32
