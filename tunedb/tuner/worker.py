"""The worker: the one process that runs candidates. It holds one problem at a time, and decides nothing."""

import re
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from .. import registry
from ..errors import TunedbError, UsageError
from ..records import Candidate, Problem, Target
from ..runtime import devices, triton_adapter
from ..runtime.binding import Bound, bind
from . import handoff
from .check import Checker
from .clock import MAX_LAUNCHES, BrokenCapture, Clock, CpuClock, GpuClock, Sampler
from .handoff import Modules, Outcome, failed

T = TypeVar("T")

SCREEN_US, SCREEN_LAUNCHES = 200, 24  # one look lasts about this long, with at most this many launches
FINAL_US = 500  # and one of a finalist's samples
FAR_BEHIND = 4  # a finalist that is so many times slower than the first candidate gets shorter samples
REPEATS, MIN_REPEATS, REPEATS_S = 64, 8, 2.0  # a finalist is checked this often; a slow one less


class Machine(NamedTuple):
    target: Target
    method: str
    free_bytes: int
    uuid: str | None


class Worker:
    def __init__(self, modules: Modules, device: str | None) -> None:
        handoff.import_modules(modules)
        self._device = devices.pick(device)
        self._target = devices.target_of(self._device)
        self._finalists: dict[Candidate, Sampler] = {}
        self._clock: Clock = CpuClock()
        torch.set_grad_enabled(False)
        if self._device.type != "cpu":
            if triton_adapter.interpreting():
                raise UsageError("TRITON_INTERPRET is set, and the interpreter's times mean nothing: unset it to tune")
            torch.accelerator.set_device_index(self._device.index)
            torch.accelerator.set_stream(torch.Stream(self._device))  # the default stream cannot be captured
            self._clock = GpuClock(self._device)

    def machine(self) -> Machine:
        if self._device.type == "cpu":
            available = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
            return Machine(self._target, self._clock.method, int(available[0]) * 1024, None)
        return Machine(self._target, self._clock.method, torch.cuda.mem_get_info()[0], devices.uuid_of(self._device))

    def other_devices(self) -> list[str]:
        return [name for name in devices.gpus() if name != str(self._device)]

    def reserved_bytes(self) -> int:
        return torch.accelerator.memory_reserved()

    def open(self, problem: Problem) -> None:
        self._op, self._problem = registry.declared[problem.op], problem
        self._finalists = {}
        self._typical_us: float | None = None
        self.__dict__.pop("_checker", None)
        torch.manual_seed(0)
        try:
            self._clock.use(lambda: self._op.inputs(problem, self._device))
            self._checker = Checker(self._op, problem, self._device)
            made = self._op.problem(self._checker.args)
        except Exception as error:
            raise TunedbError(f"cannot prepare {problem}: {failed('error', error).reason}") from error
        if made != problem:
            raise TunedbError(f"the `inputs` function was asked for {problem}, but made {made}; it would never match")

    def screen(self, candidate: Candidate) -> Outcome:
        """Check the candidate once, and take one short look at its time."""

        def look() -> Outcome:
            outcome, run = self._checked(candidate, repeats=1)
            if outcome.failure:
                return outcome
            launches = self._launches(run, SCREEN_US, SCREEN_LAUNCHES)
            samples = self._clock.sampler(run, launches)(2 if launches > 1 or self._device.type == "cpu" else 1)
            return outcome._replace(time_us=min(samples), spread_us=max(samples) - min(samples), samples=len(samples))

        return self._contained(look)

    def admit(self, candidate: Candidate, screened_us: float, stressed: bool) -> Outcome:
        """Check a finalist many times over, which exposes races, and get it ready to be sampled."""

        def stress() -> Outcome:
            repeats = max(MIN_REPEATS, min(REPEATS, int(REPEATS_S * 1e6 / screened_us)))
            outcome, run = self._checked(candidate, repeats if stressed else 1)
            if outcome.failure:
                return outcome
            most = min(MAX_LAUNCHES, ceil(FAR_BEHIND * FINAL_US / screened_us))
            self._finalists[candidate] = self._clock.sampler(run, self._launches(run, FINAL_US, most))
            return outcome._replace(launch_us=self._clock.launch_us(run))

        return self._contained(stress)

    def sample(self, candidate: Candidate) -> list[float] | Outcome:
        return self._contained(lambda: self._finalists[candidate](2))

    def _checked(self, candidate: Candidate, repeats: int) -> tuple[Outcome, Bound]:
        plan = self._op.plan(candidate, self._problem, self._target, self._checker.args)
        if plan._interpreted:
            raise UsageError("ran under Triton's interpreter, whose times mean nothing")
        outcome = self._checker.check(bind(plan, self._device, self._checker.empty), repeats)
        shared = max((binary.load(self._device.index).shared_bytes for binary in plan._binaries()), default=None)
        return outcome._replace(shared_bytes=shared), bind(plan, self._device)

    def _restore(self) -> None:
        self._checker.restore()

    def _launches(self, run: Bound, duration_us: float, most: int) -> int:
        """How many launches make one sample. All candidates get the same, so a sample's fixed cost favours none."""
        if self._typical_us is None:
            self._typical_us = min(self._clock.sampler(run, 1 if self._device.type == "cpu" else 4)(2))
        return max(1, min(most, round(duration_us / self._typical_us)))

    def _contained(self, work: Callable[[], T]) -> T | Outcome:
        """Turn a candidate's exception into its failure. One that spoilt the GPU context ends the process instead."""
        try:
            result: T | Outcome = work()
        except BrokenCapture:
            raise
        except triton_adapter.OutOfResources as error:
            result = failed("resources", error)
        except (torch.OutOfMemoryError, MemoryError) as error:
            result = failed("memory", error)
        except Exception as error:
            result = failed("error", error)
        if isinstance(result, Outcome) and result.failure:
            self._restore()
            if self._device.type != "cpu":
                torch.accelerator.synchronize()
        return result
