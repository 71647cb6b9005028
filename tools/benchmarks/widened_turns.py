"""Processes that take turns at the GPU, so that a drift of its speed reaches all of them alike."""

import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

SIDES = "stock", "served"
WAITING = "waiting for a turn\n"


class Side:
    """Its process calls `wait_for_a_turn` before each turn and after the last, and then prints a line of JSON."""

    def __init__(self, command: Sequence[str]) -> None:
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def wait(self) -> None:
        """Until it has left the GPU."""
        if WAITING not in self._process.stdout:
            raise SystemExit(f"{shlex.join(self._process.args)} has failed")

    def take_a_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.wait()

    def finish(self) -> Any:
        return json.loads(self._process.communicate()[0].splitlines()[-1])


def warmed(command: Sequence[str]) -> Side:
    side = Side(command)
    side.wait()
    return side


def alternate(sides: Sequence[Side], turns: int) -> None:
    for turn in range(turns):
        for side in reversed(sides) if turn % 2 else sides:
            side.take_a_turn()


def wait_for_a_turn() -> None:
    print(f"\n{WAITING}", end="", flush=True)
    sys.stdin.readline()
