"""`tunedb.tune`. This file imports no torch, so that the workers can start importing it at the same moment."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .. import registry, settings
from .. import workload as workloads
from ..errors import UsageError
from ..records import Problem
from ..report.results import JobReport
from ..shapes import Shape
from ..store.reader import Reader
from .processes import IN_CHILD, Nursery

Progress = Callable[[float, str], None]


def tune(
    ops: str | Iterable[str] = (),
    shapes: Shape | Iterable[Shape] = (),
    *,
    workload: workloads.Workload | None = None,
    command: Sequence[str] | None = None,
    patch_triton: bool = False,
    db: settings.PathLike | None = None,
    device: str | None = None,
    quick: bool = False,
    retune: bool = False,
    dry_run: bool = False,
    timeout: float = 60.0,
    label: str | None = None,
    progress: Progress | None = None,
) -> JobReport:
    """Check and time every legal candidate of `ops` on `shapes`, and store the results. Stored work is not repeated.

    ops: by default, every installed op that the shapes fit.
    shapes: mappings, or text such as `"M=16,N=4096,K=4096,dtype=bfloat16"`. By default, each op's examples.
    workload: a file or a list of entries. Its problems are tuned costliest first; `ops` narrows it.
    command: a program and its arguments, in place of the three above. All that it calls is tuned.
    patch_triton: run `command` as if it began with `tunedb.patch_triton()`.
    db: by default, the first writable database that is not shipped.
    device: `"cpu"`, `"cuda"` or `"cuda:1"`. By default the current GPU, or else the CPU.
    quick: try a sample of each back end's configs. A later full run adds the rest.
    retune: measure again what is already stored.
    dry_run: only count and estimate.
    timeout: seconds after which a candidate counts as hung.
    progress: called with the fraction done and the problem in hand.
    """
    if IN_CHILD in os.environ:
        raise UsageError("tune() was called inside one of its own workers")
    require_timeout(timeout)
    names = [ops] if isinstance(ops, str) else list(ops)
    listed = [shapes] if isinstance(shapes, str | Mapping) else list(shapes)
    if command is not None:
        if names or listed or workload is not None or device or dry_run:
            raise UsageError("a command decides what is tuned: give it no op, shape, workload, device or dry run")
        from .supervisor import tune_program

        return tune_program(command, patch_triton, _database(db), quick, retune, timeout, label, progress)
    if patch_triton:
        raise UsageError("--patch-triton is for a program: tunedb tune --patch-triton -- python train.py")
    lines = [] if workload is None else workloads.of_ops(workload, names)
    if workload is not None and not lines:
        raise UsageError(f"the workload has no problem{' of ' + ', '.join(names) if names else ''} to tune")
    for name in names:
        registry.require(name)
    for line in lines:
        with workloads.located(line):
            registry.require(line.op)
    path = _database(db)

    with Nursery() as nursery:
        from .session import Options, run_job

        problems: list[Problem] = []
        if listed and not names:
            problems += [problem for shape in listed for problem in _problems_of_any(registry.names(), shape)]
        elif listed or not lines:
            for op in map(registry.load, names or registry.names()):
                if not listed and not op.examples:
                    raise UsageError(f"{op.name} has no example shapes: give a shape")
                problems += [problem for shape in listed or op.examples for problem in _problems(op.name, shape)]
        problems += workloads.to_tune(workloads.entry_of(line, registry.spec) for line in lines)
        options = Options(path, device, quick, retune, dry_run, timeout, label, progress or (lambda *_: None))
        return run_job(nursery, list(dict.fromkeys(problems)), options)


def _problems(op: str, shape: Shape) -> Iterator[Problem]:
    return workloads.entry_of(workloads.Line("", op, shape), registry.spec).one_per_bucket()


def _problems_of_any(ops: Sequence[str], shape: Shape) -> list[Problem]:
    """A shape that names no op is for each op that can read it."""
    problems: list[Problem] = []
    refusals = []
    for op in ops:
        try:
            problems += _problems(op, shape)
        except UsageError as error:
            refusals.append(str(error))
    if not problems:
        raise UsageError("; ".join(dict.fromkeys(refusals)) or "no op is installed")
    return problems


def require_timeout(timeout: float) -> None:
    if not 0 < timeout <= 86400:
        raise UsageError(f"timeout={timeout} must be more than 0 seconds, and at most a day")


def _database(db: settings.PathLike | None) -> Path:
    path = settings.writable_database() if db is None else settings.as_paths(db)[0]
    if os.access(path, os.F_OK):
        Reader(path).close()  # refuse a wrong file before anything slow
    return path
