"""Compiling on every core, ahead of the GPU and with no need of one."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Self

from .. import registry
from ..records import Candidate, Problem, Target
from ..runtime.plan import META
from ..runtime.triton_adapter import Binary
from . import handoff
from .handoff import Modules, Outcome, failed
from .processes import Child, Lost, Nursery

TIMEOUT_S = 300.0


def cores() -> int:
    return len(os.sched_getaffinity(0))


class Compiler:
    """Lives in a child, since a compiler can abort."""

    def __init__(self, modules: Modules) -> None:
        os.nice(10)  # the process that feeds the GPU comes first
        handoff.import_modules(modules)

    def compile(self, problem: Problem, candidate: Candidate, target: Target, place: int) -> Outcome | None:
        op = registry.declared[problem.op]
        try:
            op.plan(candidate, problem, target, op.inputs(problem, META))._binaries()[place].prepare()
        except Exception as error:
            return failed("compile", error)
        return None


Pending = Future[Outcome | None]


class CompilePool:
    """Compiles each binary once into Triton's cache, however many candidates and problems share it."""

    def __init__(
        self, nursery: Nursery, modules: Modules, target: Target, *, dry_run: bool = False, sharers: int = 1
    ) -> None:
        """`sharers` is how many pools there are on this machine."""
        self._nursery, self._modules, self._target, self._dry_run = nursery, modules, target, dry_run
        self.cores = max(1, cores() // sharers)
        self._threads, self._lock = ThreadPoolExecutor(self.cores), threading.Lock()
        self._expected: dict[Problem, dict[Candidate, list[Pending]]] = {}
        self._local = threading.local()
        self._jobs: dict[Binary, Pending | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    @property
    def needed(self) -> int:
        """How many binaries were not in the cache."""
        return sum(job is not None for job in [*self._jobs.values()])

    def expect(self, problem: Problem, candidates: list[Candidate]) -> None:
        """`submit`, ahead of the call that wants its result."""
        self._expected[problem] = self.submit(problem, candidates)

    def submit(self, problem: Problem, candidates: list[Candidate]) -> dict[Candidate, list[Pending]]:
        """Start on what these candidates need. Each pending result is None, or the failure."""
        if expected := self._expected.pop(problem, None):
            return expected
        op = registry.declared[problem.op]
        args = op.inputs(problem, META)
        waits: dict[Candidate, list[Pending]] = {}
        for candidate in candidates:
            try:
                with self._lock:  # several GPUs' threads share a pool
                    binaries = op.plan(candidate, problem, self._target, args)._binaries()
                    for place, binary in enumerate(binaries):
                        if binary not in self._jobs:
                            self._jobs[binary] = (
                                None if binary.is_compiled() else self._start(problem, candidate, place)
                            )
            except Exception:
                binaries = []  # whoever binds this plan meets the same error, and reports it
            waits[candidate] = [job for binary in binaries if (job := self._jobs[binary])]
        return waits

    def _start(self, problem: Problem, candidate: Candidate, place: int) -> Pending:
        return Future() if self._dry_run else self._threads.submit(self._compile, problem, candidate, place)

    def _compile(self, problem: Problem, candidate: Candidate, place: int) -> Outcome | None:
        child: Child[Compiler] = getattr(self._local, "child", None) or Child(
            self._nursery, partial(Compiler, self._modules), compiles=True
        )
        self._local.child = child
        try:
            return child.call(TIMEOUT_S, Compiler.compile, problem, candidate, self._target, place)
        except Lost as lost:
            self._local.child = None
            return failed("compile", str(lost))
