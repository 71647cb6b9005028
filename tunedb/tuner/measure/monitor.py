"""Watching the GPU for what would spoil its times: other processes, and throttling."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import median_low
from typing import Any

import pynvml
import torch

from ...core.records import Run
from ..notices import warn_once

INTERVAL_S = 0.5
# NVML's clock event reasons, less the harmless ones: idle, and clocks that were set on purpose.
_CAUSES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Monitor:
    """Keeps `run` up to date with what was seen. With no NVIDIA GPU, it sees nothing."""

    def __init__(self, run: Run, uuid: str | None, workers: int = 1) -> None:
        self.run, self._workers = run, workers
        self._gpu: Any = None
        self._due = 0.0
        self._clocks: list[int] = []
        self._causes: set[str] = set()
        if uuid:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                limit = self._read(pynvml.nvmlDeviceGetEnforcedPowerLimit)
                memory = self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM)
                self.run = replace(run, power_limit_w=limit and limit / 1000, memory_clock_mhz=memory)

    def look(self) -> None:
        """Call this just after the GPU has worked."""
        if self._gpu is None or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + INTERVAL_S
        if clock := self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM):
            self._clocks.append(clock)
            self.run = replace(self.run, sm_clock_mhz=median_low(self._clocks))

        reasons = self._read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        if causes := {cause for bit, cause in _CAUSES.items() if reasons & bit} - self._causes:
            warn_once(f"the GPU is throttling ({', '.join(sorted(causes))}); close results may change")
            self._causes |= causes
            self.run = replace(self.run, throttling=", ".join(sorted(self._causes)))

        # They are counted, not identified: inside a container, NVML reports the host's process ids.
        if (running := self._read(pynvml.nvmlDeviceGetComputeRunningProcesses)) is not None:
            others = max(0, len(running) - self._workers - torch.cuda.is_initialized())
            if others:
                warn_once(
                    "another process is using the GPU, which disturbs the times. Stop it and measure again; "
                    "`tunedb tune --retune` replaces times that are stored"
                )
            self.run = replace(self.run, other_processes=max(others, self.run.other_processes or 0))

    def _read(self, query: Callable[..., Any], *args: int) -> Any:
        with suppress(pynvml.NVMLError):  # not every GPU answers every question
            return query(self._gpu, *args)
        return None
