"""A worker inside the user's program, for a kernel's call that cannot leave it."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import torch

from ...core.errors import TunedbError
from ...core.records import Candidate, Measurement, Run, Target
from ...dropin.call import KernelCall
from ...runtime.triton_adapter import Binary
from ...store.writer import Writer
from ..measure.case import Harness
from ..measure.kernel_case import KernelCase, KernelHarness
from ..measure.outcome import Outcome, failed
from ..measure.worker import Worker
from ..search.task import Task
from .journal import InHand, Journal

P = ParamSpec("P")
R = TypeVar("R")

_cases: WeakValueDictionary[int, "LiveCase"] = WeakValueDictionary()


class LiveCase(KernelCase):
    """No other process could import it, so its compilers are forks of this one. It is pickled as its number."""

    def __init__(self, call: KernelCall) -> None:
        super().__init__(call, 0)
        self._binaries: dict[Candidate, list[Binary]] = {}
        self.barred: Collection[Candidate] = ()
        _cases[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (id(self),)

    def open(self, device: torch.device) -> Harness:
        harness = KernelHarness(self.call, device)
        args, keywords = self.call.split(harness.arena.sets[0])
        self.call = replace(self.call, args=args, keywords=keywords)  # from now on, hooks see only the copies
        return harness

    def specialise(self, target: Target, candidates: Sequence[Candidate]) -> list[Binary]:
        """Before any fork, since hooks and heuristics may use the GPU. So a descent gets ready for all its steps."""
        if not self._binaries:
            for candidate in self.call.reachable(target) if self.is_widened else candidates:
                with suppress(Exception):  # its screen will meet the same error
                    self._binaries[candidate] = super().binaries(candidate, target)
        return [binary for binaries in self._binaries.values() for binary in binaries]

    def candidates(self, target: Target) -> list[Candidate]:
        default, *others = super().candidates(target)
        return [default, *(candidate for candidate in others if candidate not in self.barred)]

    def neighbours(self, candidate: Candidate, target: Target) -> list[Candidate]:
        return [other for other in super().neighbours(candidate, target) if other not in self.barred]

    def binaries(self, candidate: Candidate, target: Target) -> list[Binary]:
        return self._binaries.get(candidate, [])


def _inherited(number: int) -> LiveCase:
    return _cases[number]


class InProgramClient:
    """The process to lose is the program's. Its supervisor, if it has one, finds the culprit in the journal."""

    restarts = 0

    def __init__(self, worker: Worker, task: Task, run: Run, writer: Writer, journal: Journal | None) -> None:
        self._worker, self._task, self._run, self._writer, self._journal = worker, task, run, writer, journal

    def attempt(
        self, step: Callable[Concatenate[Worker, Candidate, P], R], candidate: Candidate, *args: P.args, **_: P.kwargs
    ) -> R | Outcome:
        problem, target, source = self._task.case.problem, self._task.target, self._task.source(candidate)
        row = Measurement(candidate, source, self._run, "screen", failure="crash", reason="the process ended")
        if self._journal:
            self._journal.take(InHand(os.getpid(), problem, target, row))
        try:
            return self._worker.contained(step, candidate, *args)
        except TunedbError:
            raise
        except Exception as error:  # the worker lets through only what has spoilt the GPU context
            reason = failed("crash", str(error).partition("\n")[0]).reason or ""
            if self._journal:
                self._journal.blame("crash", reason)
                os._exit(1)
            self._writer.add(problem, target, self._run, [row._replace(reason=reason)])
            raise TunedbError(
                f"{problem}: {candidate} spoilt this process's GPU context ({reason}). That is stored: run again"
            ) from error
        finally:
            if self._journal:
                self._journal.release()
