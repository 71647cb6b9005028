"""Which problems a job is for. Importing this file imports no torch."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..core import registry, settings
from ..core.checks import Overrules, overrule_for, unmatched
from ..core.errors import UsageError
from ..core.kernel_names import plain_name
from ..core.records import Problem
from ..core.shapes import Shape
from ..workloads import models, replay_folder
from ..workloads import workload as workloads

log = logging.getLogger("tunedb")


class Scope(NamedTuple):
    """What a job is for, as its caller named it. Nothing has been read yet."""

    ops: Sequence[str] = ()
    shapes: Sequence[Shape] = ()
    workload: workloads.Workload | None = None
    replay: settings.PathLike | None = None
    model: settings.PathLike | None = None
    serving: models.Serving = models.Serving()

    @property
    def has_files(self) -> bool:
        return (self.workload, self.replay, self.model) != (None, None, None)

    def lines(self) -> list[workloads.Line]:
        """The workload's, and then the model's."""
        lines = [] if self.workload is None else workloads.of_ops(self.workload, self.ops)
        if replay_folder.is_folder(self.workload):
            lines = _of_known_ops(lines)
        if self.model is not None:
            lines += models.lines_of(self.model, self.serving, self.ops)
        return lines


class Selection(NamedTuple):
    """A scope whose files have been read."""

    names: Sequence[str] = ()
    shapes: Sequence[Shape] = ()
    lines: Sequence[workloads.Line] = ()
    calls: Sequence[replay_folder.Recorded] = ()
    is_counted: bool = False  # whether the lines are all of it, and say how much each problem is used

    def overruled(self, overrules: Overrules) -> "Selection":
        if complaint := unmatched(overrules, {call.entry["op"] for call in self.calls}):
            if not self.calls:
                raise UsageError("only a kernel's check can be overruled: give --replay, or a command")
            raise UsageError(complaint)
        calls = []
        for call in self.calls:
            if overrule := overrule_for(call.entry["op"], overrules):
                call = call._replace(entry=call.entry | {"overrule": overrule})
            calls.append(call)
        return self._replace(calls=calls)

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
        return [*dict.fromkeys([*problems, *self.counts()])]

    def counts(self) -> dict[Problem, float]:
        """The lines' problems, costliest first, with their calls."""
        return workloads.calls_to_tune(workloads.entry_of(line, registry.spec) for line in self.lines)

    def chains(self) -> list[tuple[Problem, ...]]:
        return workloads.chains_of(self.lines, registry.spec)


def select(scope: Scope) -> Selection:
    """Reads the files, and refuses an unknown op. Only a folder of workloads makes it import any."""
    lines = scope.lines()
    calls: list[replay_folder.Recorded] = []
    if scope.replay is not None:
        recorded, calls = replay_folder.read(scope.replay, scope.ops)
        for op in sorted({line.op for line in recorded} - {*registry.names()}):
            log.warning("skipping %s, an op of the program's own; name the file that declares it with --import", op)
        lines += [line for line in recorded if line.op in registry.names()]
    if scope.has_files and not (lines or calls):
        source = "workload" if scope.replay is None else "replay folder"
        of_ops = f" of {', '.join(scope.ops)}" if scope.ops else ""
        raise UsageError(f"the {source} has no problem{of_ops} to tune")
    kernels = {name for call in calls for name in (call.entry["op"], plain_name(call.entry["op"]))}
    names = [name for name in scope.ops if name not in kernels]
    for name in names:
        registry.require(name)
    for line in lines:
        with workloads.located(line):
            registry.require(line.op)
    is_workload = not scope.shapes and (scope.replay, scope.model) == (None, None)
    has_counts = replay_folder.is_folder(scope.workload) or any(line.count != 1 and not line.chain for line in lines)
    return Selection(names, scope.shapes, lines, calls, is_workload and has_counts)


def _of_known_ops(lines: Sequence[workloads.Line]) -> list[workloads.Line]:
    """Many programs record into one folder, and some have ops, or versions of them, that are not installed here."""
    kept = []
    refusals: dict[str, list[UsageError]] = defaultdict(list)
    for line in lines:
        try:
            workloads.entry_of(line, registry.spec)
        except UsageError as error:
            refusals[line.op].append(error)
        else:
            kept.append(line)
    for op, errors in refusals.items():
        which = "a line" if len(errors) == 1 else f"{len(errors):,} lines"
        log.warning("skipping %s of %s: %s", which, op, errors[0])
    return kept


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
