"""Timing inside a program. Nothing is captured in a CUDA graph: a kernel's hooks and grid may do anything."""

from collections.abc import Callable
from typing import Any

import torch

from ...runtime import torch_adapter
from ...runtime.binding import Bound
from ..clock import CACHE_MULTIPLE, Clock, Sampler
from .arena import Arena

CYCLES_PER_US = 2000
HOLD_US, MAX_HOLD_US = 50, 20_000  # for each launch at first, and in all at most


class QueueClock(Clock):
    """The GPU is held back until a whole sample is in its queue, so that nothing the host does is timed.

    Each launch has a freshly restored set of arguments, which matters to a kernel that counts or accumulates.
    """

    method = "queued launches between events, cold L2"

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        size = torch.cuda.get_device_properties(arena.device).L2_cache_size
        self._filler = torch.zeros(CACHE_MULTIPLE * size // 4, device=arena.device)
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sampler(self, run: Bound, launches: int) -> Sampler:
        sets = self._arena.sets[:launches]
        hold_us = HOLD_US * (len(sets) + 1)

        def sample() -> float:
            nonlocal hold_us
            while True:
                self._arena.restore(len(sets))
                self._filler.sum()
                torch_adapter.spin(hold_us * CYCLES_PER_US)
                self._start.record()
                for arguments in sets:
                    run(*arguments)
                self._end.record()
                host_was_late = self._start.query()
                self._end.synchronize()
                if not host_was_late or hold_us >= MAX_HOLD_US:
                    return float(self._start.elapsed_time(self._end) * 1e3 / len(sets))
                hold_us *= 2

        return lambda count: [sample() for _ in range(count)]


class OwnClock(Clock):
    method = "the kernel's own do_bench"

    def __init__(self, arena: Arena, do_bench: Callable[..., Any]) -> None:
        self._arena, self._do_bench = arena, do_bench

    def sampler(self, run: Bound, launches: int) -> Sampler:
        def sample(count: int) -> list[float]:
            self._arena.restore()
            ms = self._do_bench(lambda: run(*self._arena.sets[0]), quantiles=(0.5, 0.2, 0.8))
            return [max(float(ms[0] if isinstance(ms, list | tuple) else ms) * 1e3, 1e-6)]

        return sample


class NoClock(Clock):
    """For the interpreter. Every candidate ties, so the default wins if it is right."""

    method = "checked under Triton's interpreter, not timed"

    def sampler(self, run: Bound, launches: int) -> Sampler:
        return lambda count: [1.0] * count
