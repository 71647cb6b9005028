"""Which problems a job is for. Importing this file imports no torch."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from ..core import registry, settings
from ..core.checks import Overrules, overrule_for, unmatched
from ..core.errors import UsageError
from ..core.kernel_names import plain_name
from ..core.records import Problem
from ..core.shapes import Shape, parse_pairs
from ..formats import vllm
from ..workloads import engine_models, models, replay_folder
from ..workloads import workload as workloads

log = logging.getLogger("tunedb")


class Selection(NamedTuple):
    names: Sequence[str] = ()
    shapes: Sequence[Shape] = ()
    lines: Sequence[workloads.Line] = ()
    calls: Sequence[replay_folder.Recorded] = ()

    def overruled(self, overrules: Overrules) -> "Selection":
        if complaint := unmatched(overrules, {call.entry["op"] for call in self.calls}):
            raise UsageError(
                complaint if self.calls else "only a kernel's check can be overruled: give --replay, or a command"
            )
        found = [(call, overrule_for(call.entry["op"], overrules)) for call in self.calls]
        return self._replace(calls=[c._replace(entry=c.entry | {"overrule": o}) if o else c for c, o in found])

    def problems(self, costliest_first: bool) -> list[Problem]:
        """Those of declared ops, which are now imported."""
        entries: list[workloads.Entry] = []
        if self.shapes and not self.names:
            entries += [entry for shape in self.shapes for entry in _entries_of_any(registry.names(), shape)]
        elif self.shapes or not (self.lines or self.calls):
            for op in map(registry.load, self.names or registry.names()):
                if not (shapes := self.shapes or op.examples):
                    raise UsageError(f"{op.spec.name} has no example shapes: give a shape")
                entries += [_entry(op.spec.name, shape) for shape in shapes]
        problems = [problem for entry in workloads.within_a_job(entries) for problem in entry.one_per_bucket()]
        if costliest_first:
            problems.sort(key=lambda problem: (-problem.work, str(problem)))
        problems += workloads.to_tune(workloads.entry_of(line, registry.spec) for line in self.lines)
        return [*dict.fromkeys(problems)]


def select(
    names: Sequence[str],
    shapes: Sequence[Shape] = (),
    workload: workloads.Workload | None = None,
    replay: settings.PathLike | None = None,
    model: settings.PathLike | None = None,
    how: models.Serving = models.Serving(),  # noqa: B008 (it is frozen)
) -> Selection:
    """Reads the files, and refuses an unknown op without importing any."""
    lines = read_lines(names, workload, model, how)
    calls: list[replay_folder.Recorded] = []
    if replay is not None:
        recorded, calls = replay_folder.read(replay, names)
        for op in sorted({line.op for line in recorded} - {*registry.names()}):
            log.warning("skipping %s, an op of the program's own; name the file that declares it with --import", op)
        lines += [line for line in recorded if line.op in registry.names()]
    if (workload, model, replay) != (None, None, None) and not (lines or calls):
        source = "workload" if replay is None else "replay folder"
        raise UsageError(f"the {source} has no problem{' of ' + ', '.join(names) if names else ''} to tune")
    kernels = {name for call in calls for name in (call.entry["op"], plain_name(call.entry["op"]))}
    for name in (names := [name for name in names if name not in kernels]):
        registry.require(name)
    for line in lines:
        with workloads.located(line):
            registry.require(line.op)
    return Selection(names, shapes, lines, calls)


def select_of_engine(
    engine: str, names: Sequence[str], shapes: Sequence[Shape], model: settings.PathLike | None, how: models.Serving
) -> Selection:
    """Every batch of a config file, for the model's layers and for the shapes. This imports the engine's two ops."""
    if (engine := engine.lower()) not in vllm.ENGINES:
        raise UsageError(f"--engine takes {' or '.join(vllm.ENGINES)}, and not {engine!r}")
    moe, block_fp8 = ops = vllm.kernel_ops(engine)
    if (model is None and not shapes) or not {*names} <= {*ops}:
        raise UsageError(f"--engine {engine} needs --model or --shape, and its only ops are {moe} and {block_fp8}")
    derived = [] if model is None else engine_models.shapes_of(models.read_config(model), how, engine)
    lines = []
    for shape in (*derived, *(parse_pairs(shape) if isinstance(shape, str) else shape for shape in shapes)):
        given = {str(name).upper() for name in shape}
        batches = {} if "M" in given else {"M": vllm.BATCHES}
        lines.append(workloads.Line("", moe if "E" in given else block_fp8, {**shape, **batches}))
    if not (lines := [line for line in lines if line.op in (names or ops)]):
        raise UsageError(f"there is no problem of {names[0]} to tune")
    registry.import_ops(f"tunedb.integrations.engines.{engine}")
    return Selection(lines=lines)


def read_lines(
    names: Sequence[str], workload: workloads.Workload | None, model: settings.PathLike | None, how: models.Serving
) -> list[workloads.Line]:
    """The workload's, and then the model's. Either may be absent."""
    lines = [] if workload is None else workloads.of_ops(workload, names)
    return lines if model is None else lines + models.lines_of(model, how, names)


def _entry(op: str, shape: Shape) -> workloads.Entry:
    return workloads.entry_of(workloads.Line("", op, shape), registry.spec)


def _entries_of_any(ops: Sequence[str], shape: Shape) -> list[workloads.Entry]:
    """A shape that names no op is for each op that can read it."""
    entries, refusals = [], []
    for op in ops:
        try:
            entries.append(_entry(op, shape))
        except UsageError as error:
            refusals.append(str(error))
    if not entries:
        raise UsageError("; ".join(dict.fromkeys(refusals)) or "no op is installed")
    return entries
