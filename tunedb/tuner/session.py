"""One tuning job from start to end: size it up, run each problem's contest, and save as it goes."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from .. import registry
from ..database import Database
from ..errors import UsageError
from ..formats import vllm
from ..lookup.ranking import passed, rank_finalists
from ..records import Candidate, Measurement, Problem, Stage, Target, Tuning
from ..report.results import JobReport, summarise
from ..runtime import serving
from ..runtime.devices import INTERPRETER
from ..store.reader import Reader
from ..store.writer import Writer
from . import contest, handoff
from .bench import Attempts, Bench
from .check import bytes_needed
from .compiler import CompilePool, Pending, cores
from .handoff import Outcome
from .monitor import Monitor
from .processes import Nursery
from .provenance import new_run
from .schedule import Task, task_for
from .worker import Machine, Worker

log = logging.getLogger("tunedb")

SAVE_EVERY_S = 0.5  # the most work that a kill can cost, besides the candidate in hand
LOOKAHEAD, GAINED = 8, 3  # problems compiled ahead of the one being timed, at first; and how many more start after each
COMPILE_S = 0.7  # for estimates: one binary on one core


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


def run_job(nursery: Nursery, problems: Sequence[Problem], options: Options) -> JobReport:
    started = time.monotonic()
    ops = [registry.declared[name] for name in dict.fromkeys(problem.op for problem in problems)]
    modules = handoff.modules_of(ops)
    bench = Bench(nursery, modules, options.device, options.timeout_s)
    machine = bench.ask(Worker.machine)
    tasks = _tasks(problems, machine.target, options)
    todo = [task for task in tasks if not task.done]
    for task in todo:
        refuse_if_too_large(task, machine)
    report = JobReport(options.path, machine.target.gpu, len(tasks), sum(task.legal for task in tasks))

    with CompilePool(nursery, modules, machine.target, dry_run=options.dry_run) as pool:
        if options.dry_run:
            for task in todo:
                pool.submit(task.problem, task.missing)
            timing_s = sum(_cost(task, machine.target, len(task.missing), final=True) for task in todo)
            report.timed, report.compiled = sum(len(task.missing) for task in todo), pool.needed
            report.seconds = timing_s + pool.needed * COMPILE_S / cores()
            return report
        if todo:
            monitor = Monitor(new_run([op.reference for op in ops], machine.method, options.label), machine.uuid)
            with Writer(options.path) as writer:
                for op in ops:
                    writer.declare(op.spec)
                try:
                    _tune_all(Session(bench, writer, monitor, machine.target, report), todo, pool, options.progress)
                except KeyboardInterrupt:
                    report.interrupted = True
                finally:
                    serving.forget()
        report.compiled = pool.needed
    with Database(options.path) as database:
        report.results = summarise(database, problems=problems, target=machine.target)
    report.seconds = time.monotonic() - started
    return report


def refuse_if_too_large(task: Task, machine: Machine) -> None:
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


def _tasks(problems: Sequence[Problem], target: Target, options: Options) -> list[Task]:
    def task(problem: Problem, reader: Reader | None) -> Task:
        history = reader.history(problem, target) if reader else ([], [])
        op, suggested = registry.declared[problem.op], vllm.suggestions(problem, imported)
        found = task_for(op, problem, target, *history, quick=options.quick, suggested=suggested)
        if not found.legal:
            raise UsageError(
                f"{problem} has no legal candidate on {target.gpu}: no back end takes this device and shape"
            )
        return found

    imported: list[Tuning] = []
    if not os.access(options.path, os.F_OK):
        return [task(problem, None) for problem in problems]
    with closing(Reader(options.path)) as reader:
        if options.quick and (spec := reader.spec(vllm.MOE)):
            imported = reader.tunings(spec)
        return [task(problem, None if options.retune else reader) for problem in problems]


def _cost(task: Task, target: Target, screens: int, *, final: bool) -> float:
    """Rough seconds, for the estimate and the progress bar. A final costs about as much as 150 screens."""
    launch_s = task.problem.work / (2e10 if target.device == "cpu" else 2e14)
    entrants = min(task.legal, contest.FINALISTS)
    return screens * (0.002 + 5 * launch_s) + final * entrants * (0.02 + 100 * launch_s)


def _tune_all(
    session: "Session", tasks: Sequence[Task], pool: CompilePool, progress: Callable[[float, str], None]
) -> None:
    spent, total = 0.0, sum(_cost(task, session.target, len(task.missing), final=True) for task in tasks)
    compiling = deque(pool.submit(task.problem, task.missing) for task in tasks[:LOOKAHEAD])
    for place, task in enumerate(tasks):

        def advance(stage: Stage, task: Task = task) -> None:
            nonlocal spent
            spent += _cost(task, session.target, stage == "screen", final=stage == "final")
            progress(min(1.0, spent / total), str(task.problem))

        session.tune(task, compiling.popleft(), advance)
        compiling += [pool.submit(t.problem, t.missing) for t in tasks[LOOKAHEAD + GAINED * place :][:GAINED]]


class Session:
    """Holds contests on one bench, and saves as they go."""

    def __init__(self, bench: Attempts, writer: Writer, monitor: Monitor, target: Target, report: JobReport) -> None:
        self._bench, self._writer, self._monitor = bench, writer, monitor
        self.target, self._report = target, report

    def tune(self, task: Task, compiling: Mapping[Candidate, list[Pending]], advance: Callable[[Stage], None]) -> None:
        screened = dict(task.screened)
        unsaved: list[Measurement] = []
        saved_at = time.monotonic()
        try:
            for candidate, outcome in contest.screen(self._bench, task, compiling):
                unsaved.append(self._measurement(task, candidate, "screen", outcome))
                if not outcome.failure:
                    screened[candidate] = unsaved[-1]
                    self._monitor.look()
                self._report.timed += 1
                advance("screen")
                if time.monotonic() > saved_at + SAVE_EVERY_S or outcome.failure in ("crash", "timeout"):
                    self._save(task, unsaved)
                    unsaved, saved_at = [], time.monotonic()
        finally:
            if unsaved:
                self._save(task, unsaved)

        finals = [self._measurement(task, c, "final", o) for c, o in contest.final(self._bench, task, screened).items()]
        self._monitor.look()
        self._save(task, finals, finished=any(not m.failure for m in finals))
        advance("final")

    def _save(self, task: Task, rows: list[Measurement], finished: bool = False) -> None:
        if self.target == INTERPRETER:  # its times mean nothing: keep only which passed, and which won
            winner = rank_finalists(filter(passed, rows), task.default)[:1]
            rows = [m for m in rows if m.stage == "screen" or m.failure or m in winner]
            rows = [m._replace(time_us=None, spread_us=None, samples=0) for m in rows]
        self._writer.add(
            task.problem,
            self.target,
            self._monitor.run,
            rows,
            finished=finished,
            default=task.default,
            exhaustive=task.exhaustive,
        )

    def _measurement(self, task: Task, candidate: Candidate, stage: Stage, outcome: Outcome) -> Measurement:
        if outcome.failure in ("crash", "timeout", "unstable") or (outcome.failure and candidate == task.default):
            log.warning("%s: %s failed (%s): %s", task.problem, candidate, outcome.failure, outcome.reason)
        source = task.op.source(candidate.backend) or ""
        return Measurement(candidate, source, self._monitor.run, stage, *outcome)
