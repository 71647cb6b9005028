"""Timing. Every timed launch reads inputs that are not in the cache, as weights are not in a real model."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

import torch

from ..runtime.binding import Bound
from .check import tensors

Sampler = Callable[[int], list[float]]  # so many samples of the time of one launch, in microseconds

CACHE_MULTIPLE = 3  # inputs rotate through this many times the cache, whose eviction is not strictly oldest first
MAX_LAUNCHES = 128  # in one sample


class Clock(ABC):
    method: str
    cache_bytes: int

    def use(self, make_inputs: Callable[[], Sequence[Any]]) -> None:
        """Make as many sets of a problem's inputs as it takes to fill the cache."""
        self._inputs = [make_inputs()]
        size = sum(tensor.nbytes for tensor in tensors(self._inputs[0]))
        sets = min(ceil(CACHE_MULTIPLE * self.cache_bytes / max(size, 1)), MAX_LAUNCHES)
        self._inputs += [make_inputs() for _ in range(sets - 1)]

    @abstractmethod
    def sampler(self, run: Bound, launches: int) -> Sampler: ...

    def launch_us(self, run: Bound) -> float | None:
        """Host time of one launch, where that is apart from its run time."""
        return None


class CpuClock(Clock):
    method = "wall clock, rotating inputs"
    cache_bytes = 32 << 20

    def __init__(self) -> None:
        self._turn = 0

    def sampler(self, run: Bound, launches: int) -> Sampler:
        def sample() -> float:
            start = time.perf_counter()
            for _ in range(launches):
                self._turn += 1
                run(*self._inputs[self._turn % len(self._inputs)])
            return (time.perf_counter() - start) * 1e6 / launches

        return lambda count: [sample() for _ in range(count)]


class GpuClock(Clock):
    """Replays a CUDA graph between events, so that nothing the host does is timed."""

    method = "CUDA graph replay between events, cold L2"

    def __init__(self, device: torch.device) -> None:
        self.cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._filler = torch.zeros(CACHE_MULTIPLE * self.cache_bytes // 4, device=device)
        self._events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(4)]
        # All graphs share one memory pool, kept alive by this one. A pool each would mean a cudaMalloc each.
        self._pool = torch.cuda.graph_pool_handle()
        self._filler.sum()
        self._flush = self._capture(self._filler.sum)

    def sampler(self, run: Bound, launches: int) -> Sampler:
        def launch_all() -> None:
            for turn in range(launches):
                run(*self._inputs[turn % len(self._inputs)])

        graph = self._capture(launch_all)

        def sample(count: int) -> list[float]:
            # The first replay is not timed: it uploads the graph, and lets the host get ahead of the GPU.
            self._flush.replay()
            graph.replay()
            for start, end in self._events[:count]:
                self._flush.replay()  # by reading; after a write, the timed launches would pay to write it back
                start.record()
                graph.replay()
                end.record()
            end.synchronize()
            return [start.elapsed_time(end) * 1e3 / launches for start, end in self._events[:count]]

        return sample

    def launch_us(self, run: Bound) -> float:
        def once() -> float:
            start = time.perf_counter()
            run(*self._inputs[0])
            return (time.perf_counter() - start) * 1e6

        quickest = min(once() for _ in range(12))
        torch.accelerator.synchronize()
        return quickest

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than all the rest.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool)
        try:
            work()
        except Exception as error:
            raise BrokenCapture(f"cannot be captured in a CUDA graph: {error}") from error
        graph.capture_end()
        return graph


class BrokenCapture(Exception):
    """The stream is left in capture, and the process is of no further use."""
