"""Processes that compile side by side, and take turns at the GPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tunedb.core.files import exclusively
from tunedb.runtime.devices import spin

INDUCTORS = "torch._inductor.runtime.benchmarking:benchmarker"
CYCLES_PER_LAUNCH = 250_000


class Turns:
    """Counts the benchmarks that this process runs by itself, and the time that it has waited for its turns."""

    def __init__(self, path: Path, *, tunes: bool) -> None:
        self._path, self._held, self._is_held = path, ExitStack(), False
        self.benchmarks, self.waited_s = 0, 0.0
        _wrap(INDUCTORS, "benchmark_gpu", self._benchmark)
        _wrap(INDUCTORS, "get_event_pairs", _with_a_head_start)
        if tunes:  # or else a first call would find these imported
            _wrap("tunedb.tuner.session", "_tune", self._benchmark)
            _wrap("tunedb.tuner.on_demand", "_tune_case", self._benchmark)
            _wrap("tunedb.integrations.inductor.case:InductorCase", "specialise", self._compile_aside)

    @contextmanager
    def holding(self, wanted: bool = True) -> Iterator[None]:
        before = self._is_held
        self._hold(wanted)
        try:
            yield
        finally:
            self._hold(before)

    def _hold(self, wanted: bool) -> None:
        if wanted and not self._is_held:
            start = time.perf_counter()
            with exclusively(self._path.with_suffix(".next")):  # or whoever had the last turn would take the next too
                self._held.enter_context(exclusively(self._path))
            self.waited_s += time.perf_counter() - start
        elif not wanted:
            self._held.close()
        self._is_held = wanted

    def _benchmark(self, stock: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        self.benchmarks += 1
        with self.holding():
            return stock(*args, **keywords)

    def _compile_aside(self, stock: Callable[..., Any], case: Any, target: Any, candidates: Sequence[Any]) -> Any:
        """Others may have the GPU while a descent waits for its next configs."""
        if not self._is_held or all(_is_ready(case._started.get(c)) for c in candidates):
            return stock(case, target, candidates)
        with self.holding(False):
            binaries = stock(case, target, candidates)
            for candidate in candidates:
                case.compiled(candidate)
        return binaries


def _with_a_head_start(stock: Callable[..., Any], launches: int) -> Any:
    """The GPU waits until Inductor has queued them. Otherwise it times the busy host, and makes poor choices."""
    events = stock(launches)
    spin(CYCLES_PER_LAUNCH * launches)
    return events


def _is_ready(started: Any) -> bool:
    return isinstance(started, Exception) or bool(started and started.cache_info().currsize)


def _wrap(path: str, name: str, hook: Callable[..., Any]) -> None:
    stock = getattr(owner := resolve_name(path), name)
    setattr(owner, name, lambda *args, **keywords: hook(stock, *args, **keywords))
