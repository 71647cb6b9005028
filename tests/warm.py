"""Starting Python processes as forks of one that has imported torch, which takes longer than most tests' own work.

Each is otherwise new: it has its own arguments, environment and folder, and has imported nothing of tunedb.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

ADDRESS = "WARM_PYTHON"
# Not Triton, which reads its settings as it is imported.
PRELOADED = "torch.fx.experimental.symbolic_shapes", "rich.progress", "rich.table", "sqlite_utils", "typer"


class Process:
    """`files` maps each of its descriptors to one of ours."""

    def __init__(self, words, env, cwd, files):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(os.environ[ADDRESS])
            request = json.dumps([words, env, str(cwd or Path.cwd()), [*files]]).encode()
            socket.send_fds(link, [request], [*files.values()])
            link.shutdown(socket.SHUT_WR)
            self._replies = link.makefile()
        self.pid = int(self._replies.readline())

    def wait(self):
        with self._replies:
            return int(self._replies.readline())


class Popen(subprocess.Popen):
    """In place of the real one, for the tuner's fork server alone."""

    def __new__(cls, args, *more, **options):
        if "serve_forks(" not in str(args):
            return super().__new__(cls)
        return Process(args[2:], options["env"], None, {2: 2} | {fd: fd for fd in options["pass_fds"]})


def run(words, env, cwd=None):
    """Like `subprocess.run` on `python WORDS`, with the output captured as text."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        status = Process(words, env, cwd, {1: out.fileno(), 2: err.fileno()}).wait()
        return subprocess.CompletedProcess(words, status, *(file.seek(0) or file.read() for file in (out, err)))


@contextmanager
def serving():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/python")
        listener.listen()
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[listener.fileno()]),
            patch.dict(os.environ, {ADDRESS: address}),
            patch.object(subprocess, "Popen", Popen),
        ):
            yield


def _serve(listener):
    gc.disable()
    for name in PRELOADED:
        __import__(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as link:
            if os.fork():
                continue
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            start, fds, *_ = socket.recv_fds(link, 1, 8)
            request = json.loads(start + link.makefile("rb").read())
            if (pid := os.fork()) == 0:
                listener.close()
                os.close(link.detach())
                os._exit(_main(*request, fds))
            for fd in fds:
                os.close(fd)
            link.sendall(b"%d\n" % pid)
            link.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)


def _main(words, env, cwd, numbers, fds):
    os.setsid()
    spare = [os.dup2(fd, max(*numbers, *fds) + 1 + place) for place, fd in enumerate(fds)]
    for fd in fds:
        os.close(fd)
    for number, fd in zip([0, *numbers], [os.open(os.devnull, os.O_RDONLY), *spare], strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    tempfile.tempdir, subprocess.Popen = None, Popen
    sys.path[:0] = [cwd if words[0] in ("-c", "-m") else str(Path(words[0]).parent), *env["PYTHONPATH"].split(":")]
    sys.argv = words[words[0] in ("-c", "-m") :]
    try:
        if words[0] == "-c":
            exec(words[1], {"__name__": "__main__"})
        elif words[0] == "-m":
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as exit:
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
