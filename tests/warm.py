"""Starting Python processes as forks of one that has imported torch, which takes longer than most tests' own work.

Each is otherwise new: it has its own arguments, environment and folder. A program has imported nothing of tunedb.
The `tunedb` command and the tuner's fork server may have: where several tests start them in the same environment and
folder, they are forks of a further server, which has imported their modules just there.
"""

import atexit
import gc
import hashlib
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

ADDRESS = "WARM_PYTHON"
# Not Triton, which reads its settings as it is imported.
LIBRARIES = "torch.fx.experimental.symbolic_shapes", "rich.progress", "rich.table", "sqlite_utils", "typer"
LIBRARIES += ("typer._adapters",)  # last, since an older Typer lacks it
PRODUCT = "tunedb.cli", "tunedb.tuner.session", "tunedb.tuner.job", "tunedb.tuner.supervisor"
PER_TEST = "PYTEST_CURRENT_TEST", "XDG_DATA_HOME"  # no import reads these
LIFELINE = 1000  # the descriptor, in every server, of a pipe that closes when the tests end
OWN_PATH = [*sys.path]


class Process:
    """Like `subprocess.Popen` on `python WORDS`. `files` maps each of its descriptors to one of ours."""

    def __init__(self, words, env, cwd, files):
        request = [words, env, str(cwd or Path.cwd())]
        self._link = socket.socket(socket.AF_UNIX)
        self._link.connect(_server_for(*request))
        socket.send_fds(self._link, [json.dumps([*request, [*files]]).encode()], [*files.values()])
        self._link.shutdown(socket.SHUT_WR)
        self.pid, self.returncode = self._number(), None

    def wait(self, timeout=None):
        if self.returncode is None:
            self._link.settimeout(timeout)
            try:
                self.returncode = self._number()
            except TimeoutError:
                raise subprocess.TimeoutExpired("python", timeout) from None
            self.detach()
        return self.returncode

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def detach(self):
        self._link.close()

    def _number(self):
        return int(self._link.recv(16))


class Popen(subprocess.Popen):
    """In place of the real one, for the tuner's fork server and for the Python programs that tunedb runs."""

    def __new__(cls, args, *more, **options):
        if "serve_forks(" in str(args):
            return Process(args[2:], options["env"], None, {2: 2} | {fd: fd for fd in options["pass_fds"]})
        if sys._getframe(1).f_globals["__name__"] == "tunedb.workloads.programs" and _is_plain_python(args):
            return Process([*map(str, args[1:])], options["env"], None, {1: options["stdout"] or 1, 2: 2})
        return super().__new__(cls)


def run(words, env, cwd=None):
    """Like `subprocess.run` on `python WORDS`, with the output captured as text."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        status = Process(words, env, cwd, {1: out.fileno(), 2: err.fileno()}).wait()
        return subprocess.CompletedProcess(words, status, *(file.seek(0) or file.read() for file in (out, err)))


@contextmanager
def serving():
    with tempfile.TemporaryDirectory() as folder, _listening(address := f"{folder}/python") as listener:
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[listener.fileno()]),
            patch.dict(os.environ, {ADDRESS: address}),
            patch.object(subprocess, "Popen", Popen),
        ):
            yield


def _is_plain_python(args):
    return args[0] == sys.executable and len(args) > 1 and (args[1] in ("-c", "-m") or str(args[1]).endswith(".py"))


def _listening(address):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    return listener


def _server_for(words, env, cwd):
    """Its address. The second test to run the product in the same surroundings starts a server for them."""
    first = os.environ[ADDRESS]
    if words[:2] != ["-m", "tunedb"] and "serve_forks(" not in words[-1]:
        return first
    shared = {name: value for name, value in env.items() if name not in PER_TEST}
    key = hashlib.sha256(json.dumps([shared, cwd], sort_keys=True).encode()).hexdigest()[:16]
    address, met_by, test = Path(f"{first}-{key}"), Path(f"{first}-{key}.test"), env.get("XDG_DATA_HOME", "")
    if not met_by.exists():
        met_by.write_text(test)
    if met_by.read_text() == test:
        return first
    if not address.exists():
        with _listening(unready := f"{first}-{os.getpid()}-{threading.get_native_id()}") as listener:
            Process(["--serve"], shared, cwd, {3: listener.fileno()}).detach()
        Path(unready).rename(address)
    return str(address)


def _serve(listener, modules):
    gc.disable()
    with suppress(Exception):  # each process then meets the error itself, and shows it
        for name in modules:
            importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, LIFELINE], [], [])[0]:
        with listener.accept()[0] as link:
            if os.fork() == 0:
                listener.close()
                try:
                    _attend(link)
                finally:
                    os._exit(0)


def _attend(link):
    """Start the process, and reply with its id and later with its status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    start, fds, *_ = socket.recv_fds(link, 1, 8)
    words, env, cwd, numbers = json.loads(start + link.makefile("rb").read())
    if (pid := os.fork()) == 0:
        os.close(link.detach())
        _take_files(numbers, fds)
        os._exit(_main(words, env, cwd))
    for fd in fds:
        os.close(fd)
    link.sendall(b"%16d" % pid)
    link.sendall(b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _take_files(numbers, fds):
    spare = [os.dup2(fd, max(*numbers, *fds) + 1 + place) for place, fd in enumerate(fds)]
    for fd in fds:
        os.close(fd)
    for number, fd in zip([0, *numbers], [os.open(os.devnull, os.O_RDONLY), *spare], strict=True):
        os.dup2(fd, number)
        os.close(fd)


def _main(words, env, cwd):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    tempfile.tempdir, subprocess.Popen = None, Popen
    try:
        _execute(words)
    except SystemExit as exit:
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    return 0


def _execute(words):
    """What Python does with its arguments."""
    given = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.path[:] = [*given, *OWN_PATH]
    if PathFinder.find_spec("sitecustomize", given):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    is_script = not words[0].startswith("-")
    sys.path.insert(0, str(Path(words[0]).absolute().parent if is_script else Path.cwd()))
    sys.argv = words if is_script else [words[0], *words[2:]]
    sys.modules["__main__"] = main = ModuleType("__main__")
    if words[0] == "--serve":
        _serve(socket.socket(fileno=3), PRODUCT)
    elif words[0] == "-m":
        runpy._run_module_as_main(words[1])
    elif words[0] == "-c":
        exec(words[1], vars(main))
    else:
        main.__file__ = str(Path(words[0]).absolute())
        exec(compile(Path(words[0]).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    os.dup2(0, LIFELINE, inheritable=False)
    _serve(socket.socket(fileno=int(sys.argv[1])), LIBRARIES)
