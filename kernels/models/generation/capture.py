"""Capturing functions as CUDA graphs that share one pool of memory, and recovering when that fails."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ...adapter import end_allocation_to_pool, release_pool

_failed: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocator of pinned memory keeps a pointer to each


class Uncapturable(Exception):
    """Why a function cannot be replayed."""


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    result: Tensor

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


class Pool:
    """Its graphs run one at a time, and each may overwrite the results of the others."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._handle = torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], Tensor]) -> Replay:
        """The function must have run before, so that it has nothing to compile or to choose."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                return Replay(graph, function())
            except RuntimeError as error:
                raise Uncapturable(str(error).partition("\n")[0]) from None
            finally:
                self._end(graph)

    def nbytes(self) -> int:
        segments = torch.cuda.memory_snapshot()
        return sum(segment["total_size"] for segment in segments if tuple(segment["segment_pool_id"]) == self._handle)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _failed.append(graph)
            with suppress(RuntimeError):  # where PyTorch has done so itself
                end_allocation_to_pool(self._device.index, self._handle)
                release_pool(self._device.index, self._handle)
            # The random generator believes itself in a capture until one has ended well.
            empty = torch.cuda.CUDAGraph()
            with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
                empty.capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
            raise Uncapturable("it waits for the GPU, or another thread did so during the capture") from None
