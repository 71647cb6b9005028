"""`tunedb.tune`. This file imports no torch, so that the workers can start importing it at the same moment."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from .. import models, registry, settings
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
    budget: float | str | None = None,
    ray: str | None = None,
    shard: str | tuple[int, int] | None = None,
    model: settings.PathLike | None = None,
    tensor_parallel: int | None = None,
    quantize: str | None = None,
    dtype: str | None = None,
    max_batch: int | None = None,
    max_context: int | None = None,
) -> JobReport:
    """Check and time every legal candidate of `ops` on `shapes`, and store the results. Stored work is not repeated.

    ops: by default, every installed op that the shapes fit.
    shapes: mappings, or text such as `"M=16,N=4096,K=4096,dtype=bfloat16"`. By default, each op's examples.
    workload: a file or a list of entries. Its problems are tuned costliest first; `ops` narrows it.
    command: a program and its arguments, in place of the three above. All that it calls is tuned.
    patch_triton: run `command` as if it began with `tunedb.patch_triton()`.
    db: by default, the first writable database that is not shipped.
    device: `"cpu"`, `"cuda"` or `"cuda:1"`. By default every GPU, or else the CPU.
    quick: try a sample of each back end's configs. A later full run adds the rest.
    retune: measure again what is already stored.
    dry_run: only count and estimate.
    timeout: seconds after which a candidate counts as hung.
    progress: called with the fraction done and the problem in hand.
    budget: seconds, or text such as `"10m"`. Search for the best candidates in that time. A later run adds the rest.
    ray: the address of a Ray cluster to tune on, `"auto"`, or `"local"` to start one here.
    shard: `"I/N"` or `(I, N)`, with I from 0. Tune only that share of the problems.
    model: a `config.json`, its folder, or a Hugging Face id. What that model calls is added to the workload.
    tensor_parallel, quantize, dtype, max_batch, max_context: how the model will be run.
    """
    if IN_CHILD in os.environ:
        raise UsageError("tune() was called inside one of its own workers")
    require_timeout(timeout)
    budget_s, (part, parts) = None if budget is None else _seconds(budget), _shard(shard)
    names = [ops] if isinstance(ops, str) else list(ops)
    listed = [shapes] if isinstance(shapes, str | Mapping) else list(shapes)
    how = models.Serving(tensor_parallel, quantize, dtype, max_batch, max_context)
    if model is None and how != models.Serving():
        raise UsageError("--tensor-parallel, --quantize, --dtype, --max-batch and --max-context go only with --model")
    if command is not None:
        if names or listed or workload is not None or model is not None or device or dry_run:
            raise UsageError(
                "a command decides what is tuned: give it no op, shape, workload, model, device or dry run"
            )
        if budget_s or ray is not None or shard is not None:
            raise UsageError(
                "--budget, --ray and --shard need the problems in advance: run `tunedb record -o FILE -- COMMAND`, "
                "and tune with --workload FILE"
            )
        from .supervisor import tune_program

        return tune_program(command, patch_triton, _database(db), quick, retune, timeout, label, progress)
    if patch_triton:
        raise UsageError("--patch-triton is for a program: tunedb tune --patch-triton -- python train.py")
    lines = [] if workload is None else workloads.of_ops(workload, names)
    if model is not None:
        derived = workloads.read(models.workload_of(models.read_config(model), how, registry.spec), names)
        lines += [replace(line, place=f"the model's {line.op}") for line in derived]
    if (workload is not None or model is not None) and not lines:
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
        if budget_s or parts > 1:
            problems.sort(key=lambda problem: (-problem.work, str(problem)))
        problems += workloads.to_tune(workloads.entry_of(line, registry.spec) for line in lines)
        shown = progress or (lambda *_: None)
        options = Options(path, device, quick, retune, dry_run, timeout, label, shown, budget_s, ray, db is None)
        return run_job(nursery, _dealt([*dict.fromkeys(problems)], part, parts), options)


def _seconds(budget: float | str) -> float:
    """Read `90`, `45s`, `10m` or `1h30m`."""
    text, number = str(budget).lower().replace(" ", ""), r"(\d{1,9}(?:\.\d*)?|\.\d+)"
    found = re.fullmatch(rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text)
    parts = zip(found.groups(), (3600, 60, 1), strict=True) if found else ()
    seconds = sum(float(part or 0) * unit for part, unit in parts)
    if seconds and not re.search(r"[hmn][\d.]+$", text):  # 1h30 could mean minutes or seconds
        return seconds
    raise UsageError(f"budget={budget!r} is not a length of time above zero; write it as 45s, 10m or 1h30m")


def _shard(shard: str | tuple[int, int] | None) -> tuple[int, int]:
    text = "0/1" if shard is None else "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    if (found := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)) and int(found[1]) < int(found[2]):
        return int(found[1]), int(found[2])
    raise UsageError(f"shard={shard!r} must be I/N, with I from 0 to N - 1: the first of four is 0/4")


def _dealt(problems: Sequence[Problem], part: int, parts: int) -> list[Problem]:
    """Dealt from the costliest, back and forth, so that the shards take alike times. No database has a say."""
    return [problem for place, problem in enumerate(problems) if place % (2 * parts) in (part, 2 * parts - 1 - part)]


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
