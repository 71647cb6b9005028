"""Compiling on every core, ahead of the GPU and with no need of one."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from typing import Self

from ...core.records import Candidate, Target
from ...runtime.triton_adapter import Binary
from ..measure.case import Case
from ..measure.outcome import Outcome, failed
from .modules import Modules, import_modules, modules_of
from .processes import Child, ForkServer, Lost

TIMEOUT_S = 300.0

Pending = Future[Outcome | None]


def cores() -> int:
    return len(os.sched_getaffinity(0))


class Compiler:
    """Lives in a child, since a compiler can abort."""

    def __init__(self, modules: Modules) -> None:
        os.nice(10)  # the process that feeds the GPU comes first
        import_modules(modules)

    def compile(self, case: Case, candidate: Candidate, target: Target, place: int) -> Outcome | None:
        try:  # a kernel's launch gives its caller the compiler's stages to read, so those are kept
            case.binaries(candidate, target)[place].prepare(binary_only=not case.is_kernel)
        except Exception as error:
            return failed("compile", error)
        return None


class CompilePool:
    """Compiles each binary once into Triton's cache, however many candidates and cases share it."""

    def __init__(self, forks: ForkServer | None, modules: Modules, target: Target, *, sharers: int = 1) -> None:
        """With no `forks` it only counts. `sharers` is how many pools there are on this machine."""
        self._forks, self._modules, self._target = forks, modules, target
        self._cores = max(1, cores() // sharers)
        self._threads, self._local = ThreadPoolExecutor(self._cores), threading.local()
        self._lock = threading.Lock()  # several GPUs' threads share a pool
        self._jobs: dict[Binary, Pending | None] = {}
        self._waits: dict[Case, dict[Candidate, list[Pending]]] = defaultdict(dict)
        self._unfinished: set[Pending] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    @property
    def needed(self) -> int:
        """How many binaries were not in the cache."""
        return sum(job is not None for job in [*self._jobs.values()])

    def submit(self, case: Case, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            self._pending(case, candidate)

    def failure(self, case: Case, candidate: Candidate) -> Outcome | None:
        """Waits until it is compiled."""
        return next(filter(None, (job.result() for job in self._pending(case, candidate))), None)

    def first_compiled(self, case: Case, wanted: Iterable[Candidate]) -> Candidate | None:
        """Or None after a short wait. Meanwhile the cores compile for those that are wanted more."""
        started, busy = self._waits[case], set[Pending]()
        if case.is_kernel and len(self._unfinished) >= self._cores:
            # Its binaries serve no other case, so a guess would only hold up the cases after it.
            listed = [*wanted]
            wanted = [c for c in listed if c in started] or listed[:1]
        for candidate in wanted:
            if len(busy) >= self._cores and candidate not in started:
                break
            if not (unfinished := {job for job in self._pending(case, candidate) if not job.done()}):
                return candidate
            busy |= unfinished
        wait(busy, 1, FIRST_COMPLETED)
        return None

    def forget(self, case: Case) -> None:
        self._waits.pop(case, None)

    def _pending(self, case: Case, candidate: Candidate) -> list[Pending]:
        with self._lock:
            if candidate not in (waits := self._waits[case]):
                try:
                    binaries = case.binaries(candidate, self._target)
                    for place, binary in enumerate(binaries):
                        if binary not in self._jobs:
                            self._jobs[binary] = None if binary.is_compiled() else self._start(case, candidate, place)
                except Exception:
                    binaries = []  # whoever launches it meets the same error, and reports it
                waits[candidate] = [job for binary in binaries if (job := self._jobs[binary])]
            return waits[candidate]

    def _start(self, case: Case, candidate: Candidate, place: int) -> Pending:
        if self._forks is None:
            return Future()
        job = self._threads.submit(self._compile, self._forks, case, candidate, place)
        self._unfinished.add(job)
        job.add_done_callback(self._unfinished.discard)
        return job

    def _compile(self, forks: ForkServer, case: Case, candidate: Candidate, place: int) -> Outcome | None:
        child = getattr(self._local, "child", None) or Child(forks, partial(Compiler, self._modules), compiles=True)
        self._local.child = child
        try:
            return child.call(TIMEOUT_S, Compiler.compile, case, candidate, self._target, place)
        except Lost as lost:
            self._local.child = None
            return failed("compile", str(lost))


def compile_all(wanted: Sequence[tuple[Case, Candidate]], target: Target, started: ForkServer | None = None) -> None:
    """On every core, into Triton's cache. Whoever launches one that does not compile meets its error."""
    with (
        nullcontext(started) if started else ForkServer() as forks,
        CompilePool(forks, modules_of(case for case, _ in wanted), target) as pool,
    ):
        for case, candidate in wanted:
            pool.submit(case, [candidate])
        for case, candidate in wanted:
            pool.failure(case, candidate)
