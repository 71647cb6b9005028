"""The file that `BENCHMARK_RECORD` names. Any number of processes append each table to it as they print it."""

import inspect
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tunedb.runtime import devices

from .data import COMMAND, DATA, Table

FILE, COMMIT = "BENCHMARK_RECORD", "BENCHMARK_COMMIT"
PACKAGE = "tools.benchmarks."
REPLAYED = "borrowing", "sweeps", "vllm-kernels"  # these only read GPUs' rows, so any machine gives the same figures
Sections = Mapping[str, Callable[[Path], None]]


def machine() -> tuple[str, str]:
    """The GPU, or else the processor; and the software on it."""
    target = devices.target_of(devices.pick(None))
    stack = "" if target.device == "cpu" else f"driver {target.driver}, {target.runtime}, Triton {target.triton}, "
    return target.gpu, f"{stack}torch {target.torch}"


def head() -> str:
    """The commit of this checkout, if it is one."""
    if not (DATA.parents[1] / ".git").exists():
        return ""
    return subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=DATA.parent, text=True).strip()


def append(path: Path, columns: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int) -> None:
    """A script may call any part of a section, so the functions that led here say which section it is."""
    frames = [caller.frame for caller in reversed(inspect.stack(0))]
    callers = [f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}" for frame in frames]
    name, software = machine()
    record = {
        "callers": [caller for caller in callers if caller.startswith(PACKAGE)],
        "machine": name,
        "software": software,
        "commit": os.environ.get(COMMIT, ""),
        "columns": [*columns],
        "text_columns": text_columns,
        "rows": [[*map(str, row)] for row in rows],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    # One write, so that two processes' lines do not mix. The first newline ends a line that a kill cut short.
    with path.open("ab", buffering=0) as file:
        file.write(f"\n{json.dumps(record)}\n".encode())


def tables_in(path: Path, sections: Sections, unnamed: str | None = None) -> Iterator[Table]:
    """A table that no section's code printed belongs to the section `unnamed`, and without one is left out."""
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if not line:
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError:
            print(f"{path}:{number}: left out, since it is cut short", file=sys.stderr)
            continue
        section = _section_of(record.pop("callers"), sections) or unnamed
        if section in REPLAYED:
            record["machine"] = "stored timings"
        if section:
            yield Table(f"{COMMAND} {section}", **record)
        else:
            print(f"{path}:{number}: left out, since no section printed it. Name one to take it.", file=sys.stderr)


def _section_of(callers: Sequence[str], sections: Sections) -> str | None:
    """The outermost section that was called, or else the first section of the outermost file that has one."""
    by_function = {f"{run.__module__}:{run.__name__}": name for name, run in sections.items()}
    by_module = {run.__module__: name for name, run in reversed([*sections.items()])}
    found = [by_function.get(caller) for caller in callers]
    found += [by_module.get(caller.partition(":")[0]) for caller in callers]
    return next(filter(None, found), None)
