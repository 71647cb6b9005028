"""Moving many rows. The times in them are made up; only their number matters. Needs no GPU."""

import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from .results import print_table

CANDIDATES = 250  # for each problem
COSTS = "s", "CPU s", "peak MB"

# The peak that the kernel reports for a child would include that of the process it was forked from.
_COMMAND = """
import atexit, re, sys
from tunedb.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def sharing(folder: Path) -> None:
    """A million measurements through each command, in a process of its own."""
    _run(folder / "million", 1_000_000)


def ten_times(folder: Path) -> None:
    """The same with ten million."""
    _run(folder / "ten-million", 10_000_000)


def _run(folder: Path, count: int) -> None:
    folder.mkdir()
    rng = random.Random(0)
    knobs = itertools.product((16, 32, 64, 128, 256), (16, 32, 64, 128, 256), (32, 64), range(2, 7))
    configs = [",".join(map(str, values)) for values in knobs]
    with (folder / "sweep.csv").open("w") as file:
        print("M,N,K,BLOCK_M,BLOCK_N,BLOCK_K,num_stages,us", file=file)
        for number in range(count // CANDIDATES):
            sizes = f"{2 ** (number % 10)},{512 * (1 + number // 10 % 20)},{512 * (1 + number // 200)}"
            file.writelines(f"{sizes},{config},{rng.uniform(10, 20):.3f}\n" for config in configs)
    commands = {
        "import a CSV table": "import sweep.csv --op gemm --sizes M,N,K --gpu H100 --db a.db",
        "merge into a new file": "merge b.db a.db",
        "merge the same again": "merge b.db a.db",
        "export a serving database": "export serving.db --db a.db",
        "export every row as a database": "export all.db --all --db a.db",
        "export JSON Lines": "export a.jsonl --db a.db",
        "import JSON Lines": "import a.jsonl --db c.db",
        "export CSV": "export a.csv --db a.db",
    }
    rows = [[name, count, *cost_of(words, folder)] for name, words in commands.items()]
    print_table(["command", "measurements", *COSTS], rows, 1)


def cost_of(words: str, folder: Path) -> list[str]:
    """The `COSTS` of one command, from the start of its process."""
    start, before = time.perf_counter(), os.times()
    command = [sys.executable, "-c", _COMMAND, *words.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    seconds, after = time.perf_counter() - start, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return [f"{seconds:.2f}", f"{cpu:.2f}", f"{int(done.stdout.split()[-1]) / 1024:.0f}"]
