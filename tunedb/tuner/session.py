"""One tuning job from start to end: find the GPUs, size the work up, have it done, and report."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty

from .. import registry
from ..database import Database
from ..errors import TunedbError, UsageError
from ..formats import vllm
from ..records import Problem, Target, Tuning, now
from ..report.results import JobReport, summarise
from ..runtime import serving
from ..store.reader import Reader
from ..store.writer import Writer
from . import handoff
from .atlas import Atlas
from .check import bytes_needed
from .compiler import CompilePool, cores
from .crew import Crew, LocalCrew, News
from .dispatch import Budget, dispatch
from .ledger import Ledger
from .processes import Nursery
from .provenance import new_run
from .schedule import Task, cost, task_for
from .worker import Machine

log = logging.getLogger("tunedb")

COMPILE_S = 0.7  # for estimates: one binary on one core
WORTH_A_ROUND = 0.05  # the share of a budget that must be left to go over the problems again

Todo = Mapping[Target, Sequence[Task]]


@dataclass(frozen=True)
class Options:
    path: Path
    device: str | None
    quick: bool
    retune: bool
    dry_run: bool
    timeout_s: float
    label: str | None
    progress: Callable[[float, str], None]
    budget_s: float | None = None
    ray: str | None = None
    layered: bool = False  # whether a search may learn from every layer, or only from `path`


def run_job(nursery: Nursery, problems: Sequence[Problem], options: Options) -> JobReport:
    started = time.monotonic()
    with _crew(nursery, problems, options) as crew:
        since = now() if options.retune else ""
        tasks = {target: _tasks(problems, target, options, since) for target in crew.machines}
        todo = _unfinished(tasks)
        for target, machines in crew.machines.items():
            machines[:] = _with_room(todo[target], machines)
        report = JobReport(
            options.path,
            ", ".join(dict.fromkeys(target.gpu for target in tasks)),
            len(problems) * len(tasks),
            sum(task.legal for group in tasks.values() for task in group),
        )
        if options.dry_run:
            return _estimate(nursery, crew, todo, options, report)
        if any(todo.values()) or not problems:  # an empty shard still leaves a file to merge
            with Writer(options.path) as writer:
                for op in dict.fromkeys(problem.op for problem in problems):
                    writer.declare(registry.spec(op))
                _tune(crew, todo, writer, options, since, report)
        lost = [target.gpu for target, machines in crew.machines.items() if not machines]
    if lost:
        raise TunedbError(f"every {lost[0]} has left the cluster; what was finished is saved")
    with Database(options.path) as database:
        for target in tasks:
            results = summarise(database, problems, target)
            if options.budget_s:  # a problem that was not reached has no result, and is no failure
                after = _tasks(problems, target, options)
                results = [result for result, task in zip(results, after, strict=True) if result.backend or task.done]
            report.results += results
    report.seconds = time.monotonic() - started
    return report


def _crew(nursery: Nursery, problems: Sequence[Problem], options: Options) -> Crew:
    ops = [registry.declared[name] for name in dict.fromkeys(problem.op for problem in problems)]
    if options.ray is None:
        return LocalCrew(nursery, handoff.modules_of(ops), options.device, options.timeout_s)
    try:
        from .cluster import RayCrew
    except ModuleNotFoundError as error:
        raise UsageError(f'--ray needs Ray ({error}): pip install "tunedb[ray]"') from error
    return RayCrew(options.ray, ops, options.device, options.timeout_s)


def _unfinished(tasks: Todo) -> Todo:
    return {target: [task for task in group if not task.done] for target, group in tasks.items()}


def _estimate(nursery: Nursery, crew: Crew, todo: Todo, options: Options, report: JobReport) -> JobReport:
    for target, tasks in todo.items():
        with CompilePool(nursery, (), target, dry_run=True) as pool:
            for task in tasks:
                pool.submit(task.problem, task.missing)
        timing_s = sum(cost(task, target, len(task.missing), final=True) for task in tasks) / len(crew.machines[target])
        report.timed += sum(len(task.missing) for task in tasks)
        report.compiled += pool.needed
        report.seconds = max(report.seconds, timing_s + pool.needed * COMPILE_S / cores())
    report.seconds = min(report.seconds, options.budget_s or report.seconds)
    return report


def _tune(crew: Crew, todo: Todo, writer: Writer, options: Options, since: str, report: JobReport) -> None:
    """With a budget, each round is a run of its own, and takes up the problems where the last one left them."""
    ops = {task.problem.op: registry.declared[task.problem.op] for tasks in todo.values() for task in tasks}
    if options.budget_s:  # or else a run after one that was too short would not get any further
        todo = {target: sorted(tasks, key=lambda task: bool(task.finalists)) for target, tasks in todo.items()}
    with Database(None if options.layered and options.budget_s else options.path) as known, Ledger(writer) as ledger:
        specs = {name: op.spec for name, op in ops.items()}
        budget = Budget(options.budget_s, Atlas(known, specs)) if options.budget_s else None
        started, gpus = time.monotonic(), sum(map(len, crew.machines.values()))
        try:
            while any(todo.values()):
                run, before = new_run([op.reference for op in ops.values()], "", options.label), ledger.screens
                dispatch(crew, todo, run, ledger, budget, options.progress)
                ledger.save()
                if not budget or budget.left < WORTH_A_ROUND * budget.seconds or ledger.screens == before:
                    break
                todo = _unfinished({t: _tasks([task.problem for task in todo[t]], t, options, since) for t in todo})
        except KeyboardInterrupt:
            report.interrupted = True
            with suppress(Empty):
                while isinstance(news := crew.news.get_nowait(), News):
                    if news.batch:
                        ledger.add(news.batch)
        finally:
            serving.forget()
    report.timed, report.compiled = ledger.screens, crew.compiled()
    report.gpu_seconds = (time.monotonic() - started) * gpus


def _with_room(tasks: Sequence[Task], machines: list[Machine]) -> list[Machine]:
    """Those of one target's GPUs that every task fits on. If there is none, the job is refused."""
    roomiest = max(machines, key=lambda machine: machine.free_bytes)
    needed = max((refuse_if_too_large(task, roomiest) for task in tasks), default=0)
    if len(kept := [machine for machine in machines if machine.free_bytes >= needed]) < len(machines):
        log.warning("leaving out %d of the GPUs, which have too little memory free", len(machines) - len(kept))
    return kept


def refuse_if_too_large(task: Task, machine: Machine) -> int:
    """Gives the bytes that it needs."""
    problem = task.problem
    try:
        needed = bytes_needed(registry.declared[problem.op], problem, machine.target, [*task.screened, *task.missing])
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        needed = 2**63
    if needed > machine.free_bytes:
        raise UsageError(
            f"{problem} does not fit in memory: checking and timing it takes about {needed / 2**30:,.1f} GiB, "
            f"and {machine.target.gpu} has {machine.free_bytes / 2**30:,.1f} GiB free. Tune a smaller shape"
        )
    return needed


def _tasks(problems: Sequence[Problem], target: Target, options: Options, since: str = "") -> list[Task]:
    """Only the runs from `since` on count."""

    def task(problem: Problem, reader: Reader | None) -> Task:
        history = reader.history(problem, target) if reader else ([], [])
        op, suggested = registry.declared[problem.op], vllm.suggestions(problem, imported)
        found = task_for(op, problem, target, *history, quick=options.quick, suggested=suggested, since=since)
        if not found.legal:
            raise UsageError(
                f"{problem} has no legal candidate on {target.gpu}: no back end takes this device and shape"
            )
        return found

    imported: list[Tuning] = []
    if not os.access(options.path, os.F_OK):
        return [task(problem, None) for problem in problems]
    with closing(Reader(options.path)) as reader:
        if (options.quick or options.budget_s) and (spec := reader.spec(vllm.MOE)):
            imported = reader.tunings(spec)
        return [task(problem, reader) for problem in problems]
