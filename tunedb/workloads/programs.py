"""Running a user's program, for `record` and `tune`."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..core import settings
from ..core.errors import UsageError
from ..core.signals import STOPS, handling

WATCH_EVERY_S = 0.1
_PATCHES = {  # what each takes over, and its option
    "triton": ("kernels under @triton.autotune", "--patch-triton"),
    "widen": ("plain @triton.jit kernels", "--widen"),
    "inductor": ("torch.compile", "--patch-inductor"),
}


def patches_of(triton: bool, inductor: bool = False, widen: bool = False) -> list[str]:
    """Widening needs Triton patched."""
    wanted = {"triton": triton or widen, "widen": widen, "inductor": inductor}
    return [name for name, is_wanted in wanted.items() if is_wanted]


def hint(patches: Sequence[str], offered: Sequence[str] = (*_PATCHES,)) -> str:
    """For a program that called nothing: the options that it was not given."""
    return "".join(". For {}, add {}".format(*_PATCHES[name]) for name in offered if name not in patches)


def run(
    command: Sequence[str],
    variables: Mapping[str, str],
    *,
    patches: Sequence[str],
    watch: Callable[[], None] = lambda: None,
) -> int | None:
    """Its exit status, or None if it was stopped through us. `patches` come from `patches_of`.

    Stopping a server with a signal is the usual way to end it, so a signal ends only the program.
    """
    if isinstance(command, str) or not command:
        raise UsageError("give a program and its arguments, as in: -- python train.py")
    environment = os.environ | dict(variables)
    if patches:
        environment[settings.PATCHES] = " ".join(patches)
        paths = [str(Path(__file__).parents[1] / "startup"), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    try:
        program = subprocess.Popen(command, env=environment, stdout=2 if sys.stdout is sys.stderr else None)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error
    stopped: list[int] = []

    def relay(number: int, _: object) -> None:
        # A terminal sends Ctrl-C to the program as well, and a second one would cut its shutdown short.
        if number != signal.SIGINT or stopped or not os.isatty(0):
            program.send_signal(number)
        stopped.append(number)

    with handling(STOPS, relay):
        while program.returncode is None:
            watch()
            with suppress(subprocess.TimeoutExpired):
                program.wait(WATCH_EVERY_S)
    return None if stopped else program.returncode
