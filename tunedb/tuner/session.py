"""One tuning job from start to end: find the GPUs, size the work up, have it done, and report."""

import logging
import os
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from functools import cache
from math import inf
from pathlib import Path
from queue import Empty
from typing import TypeVar

from ..core.errors import TunedbError, UsageError
from ..core.records import Problem, Target, Tuning, now
from ..lookup.catalog import Catalog
from ..report.results import JobReport, Saving, summarise
from ..runtime import serving
from ..store.reader import History, Reader
from ..store.writer import Writer
from .execute.compile_pool import CompilePool, cores
from .execute.gpu_pool import GpuPool, LocalGpus, Update
from .execute.modules import modules_of
from .execute.processes import ForkServer
from .execute.scheduler import schedule
from .execute.worker_client import Machine
from .execute.write_buffer import WriteBuffer
from .measure.case import Case
from .measure.chain import Chain, Choices
from .measure.op_case import OpCase
from .measure.replay_case import cases_of
from .options import Options, no_progress
from .provenance import new_run
from .search.budget import Budget
from .search.chains import Calls, kept_s, open_final, served_in
from .search.priors import Priors, suggestions
from .search.prospects import Prospect, in_order, prospects_of
from .search.survey import survey
from .search.task import Task, task_for, with_bottoms
from .selection import Selection

log = logging.getLogger("tunedb")

COMPILE_S = 0.7  # for estimates: one binary on one core
WORTH_A_ROUND = 0.05  # the share of a budget that must be left to go over the problems again
ESTIMATE_ALL, ESTIMATE_SAMPLE = 1000, 250  # a dry run of more problems than the first looks at so many

T = TypeVar("T")
Todo = Mapping[Target, Sequence[Task]]
Prospects = Mapping[Target, Mapping[Problem, Prospect]]


def run_job(forks: ForkServer, selection: Selection, options: Options) -> JobReport:
    cases, started, started_at = _cases(selection, options), time.monotonic(), now()
    scale = 1.0
    if options.dry_run and len(cases) > ESTIMATE_ALL:
        scale, cases = len(cases) / ESTIMATE_SAMPLE, random.Random(0).sample(cases, ESTIMATE_SAMPLE)
        log.warning("the counts come from a sample of %d problems, and there may be more binaries", ESTIMATE_SAMPLE)
    with _gpus(forks, cases, options) as gpus:
        since = started_at if options.retune else ""
        is_survey = options.budget_s and not any(selection) and options.shard == (0, 1)
        tasks = {
            target: _tasks(_surveyed(cases, machines, options) if is_survey else cases, target, options, since)
            for target, machines in gpus.machines.items()
        }
        todo, prospects = _unfinished(tasks), _prospects(tasks, selection, options)
        for target, machines in gpus.machines.items():
            todo[target], machines[:] = _with_room(todo[target], machines, may_skip=bool(prospects))
        names = ", ".join(dict.fromkeys(target.gpu for target in tasks))
        legal = sum(len(task.legal) for group in tasks.values() for task in group)
        report = JobReport(options.path, names, sum(map(len, tasks.values())), legal)
        if options.dry_run:
            report.gains = _savings(prospects, [])
            return _estimate(gpus, todo, options, report, scale)
        chains = selection.chains()
        if any(todo.values()) or chains or not cases:  # an empty shard still leaves a file to merge
            with Writer(options.path) as writer:
                for op in {case.problem.op: case.op for case in cases}.values():
                    writer.declare(op.spec)
                _tune(gpus, todo, prospects, chains, writer, options, since, report)
        lost = [target.gpu for target, machines in gpus.machines.items() if not machines]
    if lost:
        raise TunedbError(f"every {lost[0]} has left the cluster; what was finished is saved")
    with Catalog(options.path) as catalog:
        ops = {problem.op for found in prospects.values() for problem in found}
        report.gains = _savings(prospects, [t for op in ops for t in catalog.tunings(op) if t.run.is_since(started_at)])
        for target, group in tasks.items():
            results = summarise(catalog, [(task.case.problem, task.target) for task in group])
            if options.budget_s:  # a problem that was not reached has no result, and is no failure
                after = _tasks([task.case for task in group], target, options)
                results = [result for result, task in zip(results, after, strict=True) if result.backend or task.done]
            report.results += results
    report.seconds = time.monotonic() - started
    return report


def _cases(selection: Selection, options: Options) -> list[Case]:
    """Shards are dealt from the costliest, back and forth, so that they take alike times. No database has a say."""
    part, parts = options.shard

    def dealt(items: Sequence[T]) -> list[T]:
        return [item for place, item in enumerate(items) if place % (2 * parts) in (part, 2 * parts - 1 - part)]

    problems, calls = dealt(selection.problems(bool(options.budget_s) or parts > 1)), dealt(selection.calls)
    if not (cases := [*cases_of(calls), *map(OpCase, problems)]) and calls:
        raise TunedbError("none of the folder's calls can be replayed here")
    return cases


def _surveyed(examples: Sequence[Case], machines: Sequence[Machine], options: Options) -> Sequence[Case]:
    """What teaches most about these GPUs. A CPU, or a GPU with nothing left to learn, gets the examples."""
    if (target := machines[0].target).device == "cpu":
        return examples

    def can_run(problem: Problem) -> bool:
        legal = (case := OpCase(problem)).candidates(target)
        return bool(legal) and case.bytes_needed(target, legal) <= min(machine.free_bytes for machine in machines)

    with _known(options) as known:
        problems = survey(target, known, (options.budget_s or 0) * len(machines), can_run)
    return [*map(OpCase, problems)] or examples


def _known(options: Options) -> Catalog:
    """What a search may learn from: every layer, unless a file is named."""
    return Catalog(None if options.budget_s and options.db is None else [*filter(Path.exists, [options.path])])


def _served(options: Options) -> Catalog:
    """What would serve if the job's database came before every other layer."""
    with Catalog() as layers:
        paths = [reader.path for reader in layers.readers]
    return Catalog([*dict.fromkeys([*filter(Path.exists, [options.path]), *paths])])


def _prospects(tasks: Todo, selection: Selection, options: Options) -> Prospects:
    if not (options.budget_s and selection.is_counted):
        return {}
    counts, specs = selection.counts(), {t.case.problem.op: t.case.op.spec for group in tasks.values() for t in group}
    chained = {problem for calls in selection.chains() for problem in calls}
    with _served(options) as served:
        priors = Priors(served, specs)
        return {target: prospects_of(group, counts, chained, served, priors) for target, group in tasks.items()}


def _savings(prospects: Prospects, tunings: Sequence[Tuning]) -> list[Saving]:
    """`tunings` are the job's own."""
    tuned = {(t.problem, t.target): t for t in sorted(tunings, key=lambda t: t.run.age) if not t.is_bottom}
    return [
        prospect.reported(problem, target, tuned.get((problem, target)))
        for target, found in prospects.items()
        for problem, prospect in found.items()
    ]


def _gpus(forks: ForkServer, cases: Sequence[Case], options: Options) -> GpuPool:
    if options.ray is None:
        has_kernels = any(case.is_kernel for case in cases)
        return LocalGpus(forks, modules_of(cases), options.device, options.timeout_s, has_kernels)
    try:
        from .execute.cluster import RayGpus
    except ModuleNotFoundError as error:
        raise UsageError(f'--ray needs Ray ({error}): pip install "ray>=2.50"') from error
    return RayGpus(options.ray, cases, options.device, options.timeout_s)


def _unfinished(tasks: Todo) -> dict[Target, list[Task]]:
    return {target: [task for task in group if task.has_work] for target, group in tasks.items()}


def _estimate(gpus: GpuPool, todo: Todo, options: Options, report: JobReport, scale: float) -> JobReport:
    """Each task stands for `scale` problems. Most binaries serve many, so their count stays as it is."""
    for target, tasks in todo.items():
        with CompilePool(None, (), target) as pool:
            for task in tasks:
                pool.submit(task.case, task.missing)
                pool.forget(task.case)
        timing_s = sum(task.cost(len(task.missing), final=True) for task in tasks) / len(gpus.machines[target])
        report.timed += sum(len(task.missing) for task in tasks)
        report.compiled += pool.needed
        report.seconds = max(report.seconds, scale * timing_s + pool.needed * COMPILE_S / cores())
    report.problems = round(scale * report.problems)
    report.candidates = round(scale * report.candidates)
    report.timed = round(scale * report.timed)
    report.seconds = min(report.seconds, options.budget_s or report.seconds)
    return report


def _tune(
    gpus: GpuPool,
    todo: Todo,
    prospects: Prospects,
    chains: Sequence[Calls],
    writer: Writer,
    options: Options,
    since: str,
    report: JobReport,
) -> None:
    """With a budget, each round is a run of its own, and takes up the problems where the last one left them."""
    by_op = {task.case.problem.op: task.case for tasks in todo.values() for task in tasks}
    if options.budget_s and not prospects:  # or else a run after one that was too short would not get any further
        todo = {target: sorted(tasks, key=lambda task: bool(task.finalists)) for target, tasks in todo.items()}
    before_the_job = {target: _served_in(chains, target, options) for target in gpus.machines}
    with _served(options) if prospects else _known(options) as known, WriteBuffer(writer) as buffer:
        specs = {name: case.op.spec for name, case in by_op.items()}
        budget, deadline = None, inf
        if options.budget_s:
            budget = Budget(options.budget_s - kept_s(chains, options.budget_s), Priors(known, specs))
            deadline = time.monotonic() + options.budget_s
        started, count = time.monotonic(), sum(map(len, gpus.machines.values()))
        try:
            while any(todo.values()):
                if budget:
                    todo = _planned(todo, prospects, budget, gpus)
                seen = [task.latest for tasks in todo.values() for task in tasks]
                run = new_run([case.function for case in by_op.values()], "", options.label, seen)
                before = buffer.screens
                schedule(gpus, todo, run, buffer, budget, options.progress)
                buffer.save()
                if not budget or budget.left < WORTH_A_ROUND * budget.seconds or buffer.screens == before:
                    break
                todo = _unfinished({t: _tasks([task.case for task in todo[t]], t, options, since) for t in todo})
            for target, served in before_the_job.items():
                _time_chains(gpus, target, chains, served, buffer, options, deadline)
        except KeyboardInterrupt:
            report.interrupted = True
            with suppress(Empty):
                while isinstance(update := gpus.updates.get_nowait(), Update):
                    if update.batch:
                        buffer.add(update.batch)
        finally:
            serving.forget()
    report.timed, report.compiled = buffer.screens, gpus.compiled()
    report.gpu_seconds = (time.monotonic() - started) * count


def _served_in(chains: Sequence[Calls], target: Target, options: Options) -> Choices:
    if not chains:
        return {}
    with _served(options) as catalog:
        return served_in(chains, target, catalog)


def _time_chains(
    gpus: GpuPool,
    target: Target,
    chains: Sequence[Calls],
    before: Choices,
    buffer: WriteBuffer,
    options: Options,
    deadline: float,
) -> None:
    """Each problem is decided in the first chain that has it, and the later ones take that as given."""
    served, decided = dict(_served_in(chains, target, options)), set[Problem]()
    for calls in chains:
        if decided and time.monotonic() > deadline:
            return
        with closing(Reader(options.path)) as reader:
            histories = {problem: reader.history(problem, target) for problem in calls if problem not in decided}
        finals = {p: final for p, past in histories.items() if (final := open_final(p, target, past, served[p]))}
        if not finals:
            continue
        case, chain = OpCase(calls[0]), Chain(calls, {problem: served[problem] for problem in calls}, before, finals)
        task = Task(case, target, [], [], {}, [], chain=chain)
        run = new_run([case.function], "", options.label, [final.run.stamp for final in finals.values()])
        schedule(gpus, {target: [task]}, run, buffer, None, no_progress)
        buffer.save()
        served |= _served_in([[*finals]], target, options)
        decided.update(finals)


def _planned(todo: Todo, prospects: Prospects, budget: Budget, gpus: GpuPool) -> Todo:
    """In the order of their prospects, with the budget shared out by those."""
    ordered = {}
    for target, tasks in todo.items():
        found = prospects.get(target, {})
        ordered[target] = in_order(tasks, found)
        savings = {problem: prospect.worth_s for problem, prospect in found.items()}
        budget.plan(ordered[target], target, len(gpus.machines[target]), savings)
    return ordered


def _with_room(tasks: Sequence[Task], machines: list[Machine], may_skip: bool) -> tuple[list[Task], list[Machine]]:
    """The tasks, and those of one target's GPUs that all of them fit on. One that fits on none ends the job.

    With `may_skip` it is only left out, since nobody chose the problems that production calls.
    """
    roomiest = max(machines, key=lambda machine: machine.free_bytes)
    fitting, needed = [], 0
    for task in tasks:
        try:
            needed = max(needed, refuse_if_too_large(task, roomiest))
            fitting.append(task)
        except UsageError as error:
            if not may_skip:
                raise
            log.warning("skipping a problem: %s", error)
    if len(kept := [machine for machine in machines if machine.free_bytes >= needed]) < len(machines):
        log.warning("leaving out %d of the GPUs, which have too little memory free", len(machines) - len(kept))
    return fitting, kept


def refuse_if_too_large(task: Task, machine: Machine) -> int:
    """Gives the bytes that it needs."""
    try:
        needed = task.case.bytes_needed(task.target, [*task.screened, *task.missing])
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        needed = 2**63
    if needed > machine.free_bytes:
        raise UsageError(
            f"{task.case.problem} does not fit in memory: checking and timing it takes about "
            f"{needed / 2**30:,.1f} GiB, and {machine.target.gpu} has {machine.free_bytes / 2**30:,.1f} GiB free. "
            "Tune a smaller shape"
        )
    return needed


def _tasks(cases: Sequence[Case], machine: Target, options: Options, since: str = "") -> list[Task]:
    """Only the runs from `since` on count."""

    @cache
    def tunings_of(op: str) -> list[Tuning]:
        return reader.tunings(spec) if reader and (spec := reader.spec(op)) else []

    def history(problem: Problem, target: Target) -> History:
        return reader.history(problem, target) if reader else History()

    def task(case: Case) -> Task:
        problem, target = case.problem, case.target_on(machine)
        suggested = suggestions(problem, tunings_of) if options.quick or options.budget_s else ()
        own = history(problem, target)
        others = [layer.history(problem, target) for layer in layers.readers if layer.path != options.path]
        found = task_for(case, target, *own, quick=options.quick, suggested=suggested, since=since, elsewhere=others)
        if not found.legal:
            raise UsageError(
                f"{problem} has no legal candidate on {target.gpu}: no back end takes this device and shape"
            )
        return found

    with (
        closing(Reader(options.path)) if os.access(options.path, os.F_OK) else nullcontext() as reader,
        Catalog(None if options.db is None else [], quiet=True) as layers,
    ):
        if reader:
            reader.other_reverts = layers.reverts
        return with_bottoms([*map(task, cases)], history, since)
