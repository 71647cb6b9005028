"""Child processes that may die or hang without harming the tuner.

A fork server imports torch and Triton once and forks each child, so a restart takes milliseconds. It never touches a
GPU, which keeps forking safe. Unlike `multiprocessing`, it does not run the user's main script again, and it has its
own session, so Ctrl-C reaches only the tuner. When the tuner dies, however it dies, the server kills every child.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, Self, TypeVar

from ...core import settings
from ...core.errors import TunedbError
from ...core.records import Failure

P = ParamSpec("P")
R = TypeVar("R")
Server = TypeVar("Server")

IN_CHILD = "_TUNEDB_CHILD"
PRELOADED = "tunedb.tuner.session"  # so that no child has to import it


class Lost(Exception):
    """A child died or stopped answering."""

    def __init__(self, failure: Failure, reason: str) -> None:
        super().__init__(reason)
        self.failure = failure


def _ending(status: int, output: bytes) -> str:
    """How a process ended, and its last words."""
    how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return ": ".join([f"the process ended with {how}", *output.decode(errors="replace").strip().splitlines()[-1:]])


class ForkServer:
    """With `inherit`, it is a fork of this process: its children have all that is in memory now, but no GPU."""

    def __init__(self, *, inherit: bool = False) -> None:
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = None if inherit else _spawn(theirs.fileno())
            self._pid = self._process.pid if self._process else _fork(self._socket, theirs.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for kill in (os.kill, os.killpg):  # it may not lead a group yet
            with suppress(ProcessLookupError):
                kill(self._pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            self._process.wait() if self._process else os.waitpid(self._pid, 0)
        with self._lock:
            self._socket.close()

    def ask(self, request: int, fds: list[int]) -> int:
        """With descriptors: fork a child on them, ready to compile if `request` is 1, and give its pid.

        Without: end the child whose pid is `request`, and give its status.
        """
        with self._lock, suppress(OSError, ValueError):
            socket.send_fds(self._socket, [b"%d" % request], fds)
            return int(self._socket.recv(64))
        raise TunedbError("the process that starts the workers has ended; the machine may be out of memory")


def _spawn(fd: int) -> subprocess.Popen[bytes]:
    # A reference may call a tuned op. That call is not the program's, and must not start another job.
    cleared = dict.fromkeys(["TUNEDB_ON_MISS", "TUNEDB_RECORD", settings.RECORD, settings.REPLAY, settings.JOB], "")
    program = f"import gc; gc.disable(); import {PRELOADED}; from {__name__} import serve_forks; serve_forks({fd})"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", program],
        pass_fds=[fd],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        env=os.environ | cleared | {IN_CHILD: "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )


def _fork(ours: socket.socket, fd: int) -> int:
    # The child must not collect the parent's garbage: freeing its GPU memory, or a compiler's threads, aborts there.
    collecting = gc.isenabled()
    gc.disable()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of the program's threads
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                ours.close()
                serve_forks(fd)
            finally:
                os._exit(1)
    if collecting:
        gc.enable()
    return pid


class Child(Generic[Server]):
    """An object that lives in a process of its own. `make` builds it there."""

    def __init__(self, forks: ForkServer, make: Callable[[], Server], *, compiles: bool = False) -> None:
        self._forks = forks
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        weakref.finalize(self, self._output.close)  # a pool leaves its children to end with the server
        ours, theirs = socket.socketpair()
        with theirs:
            self._pid = forks.ask(compiles, [theirs.fileno(), self._output.fileno()])
        self._pipe = Connection(ours.detach())
        self._pipe.send(make)

    def call(self, timeout_s: float, method: Callable[Concatenate[Server, P], R], *args: P.args, **_: P.kwargs) -> R:
        """Run a method there. A `TunedbError` is raised again here; anything worse is `Lost`, and ends the child."""
        try:
            self._pipe.send((method, args))
            if not self._pipe.poll(timeout_s):
                self.close()
                raise Lost("timeout", f"no result within {timeout_s:g} s")
            result: R = self._pipe.recv()
        except (EOFError, OSError):
            self._output.seek(0)
            output = self._output.read()
            raise Lost("crash", _ending(self.close(), output)) from None
        if isinstance(result, TunedbError):
            raise result
        return result

    def close(self) -> int:
        self._pipe.close()
        self._output.close()
        return self._forks.ask(self._pid, [])


def serve_forks(fd: int) -> NoReturn:
    from ...runtime import triton_adapter

    gc.freeze()  # a collection would touch, and so copy, every page of what the children share
    gc.enable()
    control = socket.socket(fileno=fd)
    try:
        while True:
            request, fds, *_ = socket.recv_fds(control, 64, 2)
            if fds:
                if int(request):
                    triton_adapter.prepare_to_compile()
                if (reply := os.fork()) == 0:
                    control.close()
                    _serve(*fds)
                for descriptor in fds:
                    os.close(descriptor)
            else:
                os.kill(int(request), signal.SIGKILL)
                reply = os.waitstatus_to_exitcode(os.waitpid(int(request), 0)[1])
            control.send(b"%d" % reply)
    finally:  # an empty request: the tuner is gone
        os.killpg(0, signal.SIGKILL)


def _serve(fd: int, output: int) -> NoReturn:
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        pipe = Connection(fd)
        server: Any = None
        try:
            server = pipe.recv()()
        except Exception as error:
            pipe.recv()
            pipe.send(error if isinstance(error, TunedbError) else TunedbError(f"a worker cannot start: {error!r}"))
            raise
        while True:
            method, args = pipe.recv()
            try:
                result = method(server, *args)
            except TunedbError as error:
                result = error
            pipe.send(result)
    except BaseException as error:
        print(f"{type(error).__name__}: {error}".splitlines()[0], file=sys.stderr, flush=True)
    finally:
        os._exit(1)
