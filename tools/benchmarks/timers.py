"""Timers for the benchmarks. They share no code with the tuner's clock, so they can contradict it."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import ceil
from statistics import median
from typing import Any

import torch

from tunedb.core.shapes import problem_of
from tunedb.runtime.op import load

Operands = Sequence[tuple[Any, ...]]
LONG_US = 2000  # one launch that takes this long is a sample by itself


def arguments(op: str, shape: Mapping[str, Any], most: int = 512) -> Operands:
    """Random arguments of an op, in enough copies to fill the L2 four times. What they share does not count."""
    declared = load(op)
    make = partial(declared.inputs, problem_of(declared.spec, shape), torch.device("cuda"))
    first, second = tuple(make()), tuple(make())
    own = (a for a, b in zip(first, second, strict=True) if isinstance(a, torch.Tensor) and a is not b)
    size = sum(argument.nbytes for argument in own)
    copies = min(most, ceil(4 * torch.cuda.get_device_properties().L2_cache_size / size))
    return [first, second, *(tuple(make()) for _ in range(copies - 2))][:copies]


def operands(shape: Mapping[str, Any]) -> Operands:
    """The same for `linear`: x and w alone."""
    return [args[:2] for args in arguments("linear", {name: shape[name] for name in ("M", "N", "K", "dtype")})]


class Replay:
    """A CUDA graph of `function` over all the operands in turn."""

    def __init__(self, function: Callable[..., object], sets: Operands) -> None:
        function(*sets[0])
        torch.cuda.synchronize()
        start = time.perf_counter()
        function(*sets[0])
        torch.cuda.synchronize()
        self._launches = len(sets) * (1 if time.perf_counter() - start > LONG_US / 1e6 else ceil(4 / len(sets)))
        self._graph, self._sets = torch.cuda.CUDAGraph(), sets  # a graph does not keep its tensors alive
        with torch.cuda.graph(self._graph):
            for turn in range(self._launches):
                function(*sets[turn % len(sets)])

    def time_us(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()
        start.record()
        self._graph.replay()
        self._graph.replay()
        end.record()
        end.synchronize()
        # Rest, to stay under the power limit: at the limit the clock hunts, and equal graphs differ by 10%.
        time.sleep(2 * start.elapsed_time(end) / 1e3)
        return float(start.elapsed_time(end) * 1e3 / (2 * self._launches))


def interleaved(timers: Mapping[str, Callable[[], float]], rounds: int = 15) -> dict[str, float]:
    """Each timer's median, over rounds in which the order rotates."""
    names = list(timers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(timers[name]())
    return {name: median(times) for name, times in samples.items()}


def host_us(function: Callable[..., object], *args: object) -> float:
    """Host time of one call, in a burst too short to fill the launch queue."""
    for _ in range(20):
        function(*args)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(200):
        function(*args)
    return (time.perf_counter() - start) * 1e6 / 200
