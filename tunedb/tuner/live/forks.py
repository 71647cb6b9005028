"""Compiling on every core from inside a program, where no other process could import the kernel."""

import os
import signal
import tempfile
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from ...runtime import adapter
from ...runtime.adapter import Binary
from ..compiler import TIMEOUT_S, cores
from ..handoff import Outcome, failed
from ..processes import ending


def compile_all(binaries: Iterable[Binary]) -> dict[Binary, Outcome | None]:
    """For each that was not in the cache: None, or why it failed."""
    missing = [binary for binary in dict.fromkeys(binaries) if not binary.is_compiled()]
    if not missing:
        return {}
    adapter.prepare_to_compile(binary_only=False)
    threads = ThreadPoolExecutor(cores())
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
            return dict(zip(missing, threads.map(_compile, missing), strict=True))
    finally:
        threads.shutdown(cancel_futures=True)


def _compile(binary: Binary) -> Outcome | None:
    """In a fork, which never touches the GPU. An abort then costs one candidate."""
    with tempfile.TemporaryFile() as output:
        if (pid := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(int(TIMEOUT_S))
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                binary.compile()
                os._exit(0)
            except Exception as error:
                os.write(2, f"\n{' '.join(f'{type(error).__name__}: {error}'.split())}".encode())
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        return failed("compile", ending(status, output.read())) if status else None
