"""What counting costs a warm call."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import torch
from prometheus_client import generate_latest

import tunedb
import tunedb_kernels
from tunedb.runtime import serving
from tunedb.runtime.codegen import Code
from tunedb.workloads import record_folder

from .calls import TINY
from .dropin import doubling
from .results import print_table
from .timers import host_us, operands

WINDOW_S, WINDOWS = 1.1, 4  # each is longer than the time between two saves


@contextmanager
def recording(folder: Path) -> Iterator[None]:
    with patch.dict(os.environ, TUNEDB_RECORD=str(folder)):
        tunedb.configure()
        yield
        record_folder.keepers.pop(folder).close()  # as at exit
    tunedb.configure()


class _NoCounter:
    def __call__(self) -> None:
        pass

    def __bool__(self) -> bool:
        return False


@contextmanager
def _uncounted() -> Iterator[None]:
    """Calls as they would be if nothing counted them."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(Code, "counted", lambda code, tally: code))
        stack.enter_context(patch.object(serving, "counter", lambda *_: _NoCounter()))
        stack.enter_context(patch.object(torch.cuda.CUDAGraph, "replay", torch.cuda.CUDAGraph.replay.__wrapped__))  # type: ignore[attr-defined]
        tunedb.configure(db=[])
        yield


@contextmanager
def _monitored(folder: Path) -> Iterator[None]:
    scrape = threading.Timer(WINDOW_S / 2, generate_latest, [tunedb.metrics()])
    with recording(folder):
        scrape.start()
        yield
        scrape.join()


def counting(folder: Path) -> None:
    """Host time of a warm call with TUNEDB_RECORD set and a scrape every second, against one that is not counted."""
    generate_latest(tunedb.metrics())
    x, w = operands(TINY)[0]
    kernel, y = tunedb.autotune(tunedb.space(BLOCK=[256, 512]), ["n"])(doubling), torch.empty_like(x)
    tunedb_kernels.linear(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tunedb_kernels.linear(x, w)
    routes: dict[str, tuple[Any, ...]] = {
        "tunedb_kernels.linear": (tunedb_kernels.linear, x, w),
        "torch.ops.tunedb.linear": (torch.ops.tunedb.linear, x, w),
        "tunedb_kernels.rms_norm": (tunedb_kernels.rms_norm, x, w[0], 1e-6),
        "a kernel under tunedb.autotune": (lambda: kernel[(1,)](x, y, 256),),
        "a graph's replay": (lambda: graph.replay(),),
    }
    bursts: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for is_on in [False, True, True, False] * (WINDOWS // 2):
        with _monitored(folder / "counting") if is_on else _uncounted():
            for route in routes.values():
                host_us(*route)
            end = time.monotonic() + WINDOW_S
            while time.monotonic() < end:
                for name, route in routes.items():
                    bursts[name, is_on].append(host_us(*route))
    rows = []
    for name in routes:
        off, on = bursts[name, False], bursts[name, True]
        ratios = median(on) / median(off), fmean(on) / fmean(off)
        rows.append([name, f"{median(off):.2f}", f"{median(on):.2f}", *(f"{ratio:.3f}x" for ratio in ratios)])
    print_table(["call", "uncounted µs", "monitored µs", "median", "mean, with saves and scrapes"], rows, 1)
