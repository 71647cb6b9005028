"""The tuner's end of the worker: a candidate that kills or hangs it costs that candidate and one restart."""

from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from ..errors import TunedbError
from ..records import Problem
from .handoff import Modules, Outcome, failed
from .processes import Child, Lost, Nursery
from .worker import Worker

P = ParamSpec("P")
R = TypeVar("R")

START_S = 600.0  # to start, or to make a problem's inputs and reference


class Attempts(Protocol):
    """Runs one step of one candidate, and turns whatever goes wrong into that candidate's failure."""

    restarts: int

    def attempt(
        self, problem: Problem, method: Callable[Concatenate[Worker, P], R], *args: P.args, **keywords: P.kwargs
    ) -> R | Outcome: ...


class Bench:
    def __init__(self, nursery: Nursery, modules: Modules, device: str | None, timeout_s: float) -> None:
        self._start = partial(Child, nursery, partial(Worker, modules, device))
        self._timeout_s = timeout_s
        self._child: Child[Worker] | None = self._start()
        self._problem: Problem | None = None
        self.restarts = 0

    def ask(self, method: Callable[Concatenate[Worker, P], R], *args: P.args, **keywords: P.kwargs) -> R:
        """Something that involves no candidate, so that losing the worker over it ends the job."""
        self._child = self._child or self._start()
        try:
            return self._child.call(START_S, method, *args, **keywords)
        except Lost as lost:
            self._lose()
            raise TunedbError(f"the worker failed before it ran a candidate: {lost}") from None

    def attempt(
        self, problem: Problem, method: Callable[Concatenate[Worker, P], R], *args: P.args, **keywords: P.kwargs
    ) -> R | Outcome:
        if self._problem != problem:
            self._problem = None
            self.ask(Worker.open, problem)
            self._problem = problem
        assert self._child is not None
        try:
            return self._child.call(self._timeout_s, method, *args, **keywords)
        except Lost as lost:
            self._lose()
            return failed(lost.failure, str(lost))

    def _lose(self) -> None:
        self._child, self._problem = None, None
        self.restarts += 1
