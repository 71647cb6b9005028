"""Timing. Every timed launch reads inputs that are not in the cache, as weights are not in a real model."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from math import ceil, inf
from typing import Any, NamedTuple

import torch

from ...runtime import devices
from ...runtime.codegen import Bound

Sampler = Callable[[int], list[float]]  # so many samples of the time of one launch, in microseconds

CACHE_MULTIPLE = 3  # reading so many times the cache empties it, though its eviction is not strictly oldest first
ROTATION = 4  # on a GPU, inputs rotate through so many times that: a kernel's hints can keep part of them in the cache
FEW_SETS = 8  # but only as far as so many sets of arguments, since each takes time to make
MAX_LAUNCHES = 128  # in one sample
IDLE_BYTES = 4 << 30  # that may stay reserved between problems
CYCLES_PER_US = 2000
HOLD_US, MAX_HOLD_US = 50, 20_000  # for each queued launch at first, and in all at most
BURSTS, BURST_US, BURST_LAUNCHES = 6, 500, 16  # to look for work on other streams: how many, and each one's most
BURST_MARGIN, BURST_LATENCY_US = 1.25, 100  # what a burst with no such work may take, beyond the times of its parts


def bytes_to_evict(device: torch.device) -> int:
    return CACHE_MULTIPLE * devices.cache_bytes(device)


def sets_to_rotate(device: torch.device, set_bytes: int) -> int:
    evicting = bytes_to_evict(device) / max(set_bytes, 1)
    if device.type == "cpu":
        return ceil(evicting)
    return ceil(max(evicting, min(ROTATION * evicting, FEW_SETS)))


class Clock(ABC):
    """Launches take the `sets` of arguments in turn.

    Where they write into them, `restore` renews so many sets before each sample, and no set is used twice in one.
    """

    method: str

    def __init__(
        self, device: torch.device, sets: Sequence[Sequence[Any]], restore: Callable[[int], None] | None = None
    ) -> None:
        self._device, self._sets, self._restore = device, sets, restore or (lambda count: None)
        self.most_launches = len(sets) if restore else MAX_LAUNCHES

    @abstractmethod
    def sampler(self, run: Bound, launches: int) -> Sampler: ...

    def launch_us(self, run: Bound) -> float | None:
        """Host time of one launch, where that is apart from its run time."""
        return None

    def on_every_stream(self, sampler: Sampler, run: Bound, launches: int) -> Sampler:
        """`sampler`, if it sees all that `run` has the device do. Otherwise one that does."""
        return sampler


class WallClock(Clock):
    method = "wall clock, rotating inputs"
    _turn = 0

    def sampler(self, run: Bound, launches: int) -> Sampler:
        def sample() -> float:
            self._restore(len(self._sets))
            start = time.perf_counter()
            for _ in range(launches):
                self._turn += 1
                run(*self._sets[self._turn % len(self._sets)])
            return (time.perf_counter() - start) * 1e6 / launches

        return lambda count: [sample() for _ in range(count)]


class _Burst(NamedTuple):
    """Launches on an idle GPU, by the wall clock."""

    queued_us: float  # until the host had made the last
    finished_us: float  # until every stream was idle again


class StreamClock(Clock):
    """Times a GPU by events on the current stream."""

    def launch_us(self, run: Bound) -> float:
        def once() -> float:
            self._restore(1)
            start = time.perf_counter()
            run(*self._sets[0])
            return (time.perf_counter() - start) * 1e6

        quickest = min(once() for _ in range(12))
        torch.accelerator.synchronize()
        return quickest

    def on_every_stream(self, sampler: Sampler, run: Bound, launches: int) -> Sampler:
        def by_the_wall_clock(count: int) -> list[float]:
            return [self._burst(run, launches).finished_us / launches for _ in range(count)]

        return by_the_wall_clock if self._misses_work(run, min(sampler(1))) else sampler

    def _misses_work(self, run: Bound, seen_us: float) -> bool:
        """Whether the GPU stays busy after the host's last launch for longer than the events account for.

        Another process may keep the GPU busy too. So each burst must also outlast a spin that is known to be that long.
        """
        launches = max(1, min(self.most_launches, BURST_LAUNCHES, int(BURST_US / max(seen_us, 1))))
        expected_us = launches * seen_us

        def spin(*_: Any) -> None:
            devices.spin(int(expected_us * CYCLES_PER_US))

        shortest_us, allowed_us = inf, expected_us
        for _ in range(BURSTS):
            burst = self._burst(run, launches)
            shortest_us = min(shortest_us, burst.finished_us - burst.queued_us)
            if shortest_us <= BURST_MARGIN * allowed_us + BURST_LATENCY_US:
                return False
            allowed_us = max(allowed_us, self._burst(spin, 1).finished_us)
        return True

    def _burst(self, run: Bound, launches: int) -> _Burst:
        self._restore(launches)
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for turn in range(launches):
            run(*self._sets[turn % len(self._sets)])
        queued = time.perf_counter()
        torch.accelerator.synchronize()
        return _Burst((queued - start) * 1e6, (time.perf_counter() - start) * 1e6)


class GraphClock(StreamClock):
    """Replays a graph between events, so that nothing the host does is timed."""

    def __init__(self, device: torch.device, *args: Any) -> None:
        super().__init__(device, *args)
        self.method = f"{device.type.upper()} graph replay between events, cold L2"

    def sampler(self, run: Bound, launches: int) -> Sampler:
        def launch_all() -> None:
            for turn in range(launches):
                run(*self._sets[turn % len(self._sets)])

        flush, _, events = _graph_tools(self._device)
        graph = captured(launch_all, self._device)
        is_uploaded = False

        def replay_after(lead: Any, count: int) -> bool:
            """`lead` is not timed: it lets the host get ahead of the GPU. Gives whether the host then stayed ahead."""
            self._restore(launches)
            lead.replay()
            is_ahead = True
            for start, end in events[:count]:
                self._restore(launches)
                flush.replay()  # by reading; after a write, the timed launches would pay to write it back
                start.record()
                graph.replay()
                end.record()
                is_ahead = is_ahead and not start.query()
            end.synchronize()
            return is_ahead

        def sample(count: int) -> list[float]:
            nonlocal is_uploaded
            # The graph's first replay also uploads it. After that a flush is lead enough, unless the host is slow.
            if not replay_after(flush if is_uploaded else graph, count):
                replay_after(graph, count)
            is_uploaded = True
            return [start.elapsed_time(end) * 1e3 / launches for start, end in events[:count]]

        return sample


@cache
def _graph_tools(device: torch.device) -> tuple[Any, torch.Tensor, list[Any]]:
    """A graph that empties the L2, what it reads, and events. All graphs share its pool, to save a cudaMalloc each."""
    (filler := torch.zeros(bytes_to_evict(device) // 4, device=device)).sum()
    events = [[devices.new_event() for _ in range(2)] for _ in range(4)]
    return _captured_in(devices.new_graph_pool(), filler.sum), filler, events


def free_graph_memory(device: torch.device) -> None:
    """The graphs' pool keeps a block of every size that it was asked for, and lends none to other tensors."""
    if device.type != "cpu" and _graph_tools.cache_info().currsize:
        idle = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        if idle > IDLE_BYTES:
            _graph_tools.cache_clear()
            torch.accelerator.empty_cache()


def captured(work: Callable[[], object], device: torch.device) -> Any:
    flush, _, _ = _graph_tools(device)
    return _captured_in(flush.pool(), work)


def _captured_in(pool: Any, work: Callable[[], object]) -> Any:
    # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than all the rest.
    graph = devices.new_graph()
    graph.capture_begin(pool)
    try:
        work()
        graph.capture_end()  # which refuses work that went to another stream and was not waited for
    except Exception as error:
        raise BrokenCapture(f"cannot be captured in a CUDA graph: {error}") from error
    return graph


class BrokenCapture(Exception):
    """The stream is left in capture, and the process is of no further use."""


class QueueClock(StreamClock):
    """For a kernel, whose hooks and grid may do what no graph can capture.

    The GPU is held back until a whole sample is in its queue, so that nothing the host does is timed.
    """

    method = "queued launches between events, cold L2"

    @cached_property
    def _filler(self) -> torch.Tensor:
        return torch.zeros(bytes_to_evict(self._device) // 4, device=self._device)

    def sampler(self, run: Bound, launches: int) -> Sampler:
        hold_us = HOLD_US * (launches + 1)
        start, end = (devices.new_event() for _ in range(2))

        def sample() -> float:
            nonlocal hold_us
            while True:
                self._restore(launches)
                self._filler.sum()
                devices.spin(hold_us * CYCLES_PER_US)
                start.record()
                for arguments in self._sets[:launches]:
                    run(*arguments)
                end.record()
                host_was_late = start.query()
                end.synchronize()
                if not host_was_late or hold_us >= MAX_HOLD_US:
                    return float(start.elapsed_time(end) * 1e3 / launches)
                hold_us *= 2

        return lambda count: [sample() for _ in range(count)]


class OwnClock(Clock):
    method = "the kernel's own do_bench"

    def __init__(self, do_bench: Callable[..., Any], *args: Any) -> None:
        super().__init__(*args)
        self._do_bench = do_bench

    def sampler(self, run: Bound, launches: int) -> Sampler:
        def sample(count: int) -> list[float]:
            self._restore(1)
            ms = self._do_bench(lambda: run(*self._sets[0]), quantiles=(0.5, 0.2, 0.8))
            return [max(float(ms[0] if isinstance(ms, list | tuple) else ms) * 1e3, 1e-6)]

        return sample


class NoClock(Clock):
    """For the interpreter. Every candidate ties, so the default wins if it is right."""

    method = "checked under Triton's interpreter, not timed"

    def sampler(self, run: Bound, launches: int) -> Sampler:
        return lambda count: [1.0] * count
