"""A worker in a process of its own: a candidate that kills or hangs it costs that candidate and one restart."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from ...core.errors import TunedbError, UsageError
from ...core.records import Candidate, Target
from ...runtime import devices, triton_adapter
from ..measure.case import Case
from ..measure.outcome import Outcome, failed
from ..measure.worker import Worker
from .modules import Modules, import_modules
from .processes import Child, ForkServer, Lost

P = ParamSpec("P")
R = TypeVar("R")

START_S = 600.0  # to start, or to make a problem's inputs and reference


class Machine(NamedTuple):
    target: Target
    free_bytes: int
    uuid: str | None


class WorkerClient:
    def __init__(self, forks: ForkServer, modules: Modules, device: str | None, timeout_s: float) -> None:
        self._start = partial(Child, forks, partial(_new_worker, modules, device))
        self._timeout_s, self.restarts = timeout_s, 0
        self._child: Child[Worker] | None = self._start()

    def ask(self, function: Callable[Concatenate[Worker, P], R], *args: P.args, **keywords: P.kwargs) -> R:
        """Something that involves no candidate, so that losing the worker over it ends the job."""
        self._child = self._child or self._start()
        try:
            return self._child.call(START_S, function, *args, **keywords)
        except Lost as lost:
            self._child = None
            raise TunedbError(f"the worker failed before it ran a candidate: {lost}") from None

    def open(self, case: Case) -> str:
        self._case = case
        return self.ask(Worker.open, case)

    def attempt(
        self, step: Callable[Concatenate[Worker, Candidate, P], R], candidate: Candidate, *args: P.args, **_: P.kwargs
    ) -> R | Outcome:
        if self._child is None:
            self.open(self._case)
        return self.risk(Worker.contained, step, candidate, *args)

    def risk(self, function: Callable[Concatenate[Worker, P], R], *args: P.args, **keywords: P.kwargs) -> R | Outcome:
        """Something that runs candidates. If it takes the worker with it, that is its failure."""
        self._child = self._child or self._start()
        try:
            return self._child.call(self._timeout_s, function, *args, **keywords)
        except Lost as lost:
            self._child, self.restarts = None, self.restarts + 1
            return failed(lost.failure, str(lost))


# What follows runs in the worker's process.


def _new_worker(modules: Modules, name: str | None) -> Worker:
    import_modules(modules)
    torch.set_grad_enabled(False)
    if (device := devices.pick(name)).type != "cpu":
        if triton_adapter.interpreting():
            raise UsageError("TRITON_INTERPRET is set, and the interpreter's times mean nothing: unset it to tune")
        torch.accelerator.set_device_index(device.index)
        torch.accelerator.set_stream(torch.Stream(device))  # the default stream cannot be captured
    return Worker(device)


def machine_of(worker: Worker) -> Machine:
    if (device := worker.device).type == "cpu":
        available = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
        return Machine(devices.target_of(device), int(available[0]) * 1024, None)
    return Machine(devices.target_of(device), torch.accelerator.get_memory_info()[0], devices.uuid_of(device))


def other_devices(worker: Worker) -> list[str]:
    return [name for name in devices.gpus() if name != str(worker.device)]
