"""Compiling on every core from inside a program, where no other process could import the kernel."""

import gc
import os
import signal
import warnings
from collections import defaultdict
from collections.abc import Iterable
from multiprocessing.connection import wait
from typing import NoReturn

from ...runtime import triton_adapter
from ...runtime.triton_adapter import Binary
from ..compiler import TIMEOUT_S, cores
from ..handoff import Outcome, failed
from ..processes import ending


def compile_all(binaries: Iterable[Binary]) -> dict[Binary, Outcome | None]:
    """For each that was not in the cache: None, or why it failed.

    Each compiles in a fork, which never touches the GPU, so an abort costs one candidate. Only this thread forks:
    libraries' fork handlers do not expect two forks at once.
    """
    waiting = [binary for binary in dict.fromkeys(binaries) if not binary.is_compiled()]
    if waiting:
        triton_adapter.prepare_to_compile(binary_only=False)
    running: dict[int, tuple[int, Binary]] = {}  # by the pipe that carries its output
    output: dict[Binary, bytes] = defaultdict(bytes)
    outcomes: dict[Binary, Outcome | None] = {}
    try:
        while waiting or running:
            while waiting and len(running) < cores():
                binary, (ours, theirs) = waiting.pop(), os.pipe()
                running[ours] = _start(binary, theirs), binary
                os.close(theirs)
            for pipe in {*running}.intersection(wait([*running])):
                pid, binary = running[pipe]
                output[binary] += (more := os.read(pipe, 1 << 16))
                if not more:
                    del running[pipe]
                    status = _reap(pid, pipe)
                    outcomes[binary] = failed("compile", ending(status, output[binary])) if status else None
    finally:
        for pipe, (pid, _) in running.items():
            os.kill(pid, signal.SIGKILL)
            _reap(pid, pipe)
    return outcomes


def _start(binary: Binary, pipe: int) -> int:
    # The child must not collect the parent's garbage: freeing its GPU memory, or a compiler's threads, aborts there.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of the program's threads
            return os.fork() or _compile(binary, pipe)
    finally:
        if collecting:
            gc.enable()


def _reap(pid: int, pipe: int) -> int:
    os.close(pipe)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _compile(binary: Binary, pipe: int) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(TIMEOUT_S))
        os.dup2(pipe, 1)
        os.dup2(pipe, 2)
        binary.prepare()
        os._exit(0)
    except Exception as error:
        os.write(2, f"\n{' '.join(f'{type(error).__name__}: {error}'.split())}".encode())
    finally:
        os._exit(1)
