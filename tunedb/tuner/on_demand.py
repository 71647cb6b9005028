"""Tuning in the middle of a call: for `on_miss="tune"`, a patched kernel with no rows, or `tunedb tune -- COMMAND`."""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..core import settings
from ..core.errors import DatabaseError, TunedbError
from ..core.kernel_names import plain_name
from ..core.locks import exclusively
from ..core.records import Problem, Target, now
from ..dropin.call import KernelCall
from ..dropin.widening.call import WidenedCall
from ..lookup import versions
from ..lookup.buckets import bucket_of
from ..lookup.catalog import Catalog
from ..lookup.rejections import WRONG
from ..runtime import devices, serving, triton_adapter, vetting
from ..store.reader import Reader
from ..store.writer import Writer
from .execute.compile_pool import CompilePool
from .execute.gpu_runner import TaskRun
from .execute.in_program import InProgramClient, LiveCase
from .execute.journal import Journal, Reached
from .execute.processes import ForkServer
from .execute.write_buffer import WriteBuffer
from .job import tune
from .measure.case import Case
from .measure.monitor import Monitor
from .measure.worker import Worker
from .notices import warn_once
from .provenance import new_run
from .search.order import Descent
from .search.task import Task, task_for

log = logging.getLogger("tunedb")


def tune_now(what: list[Problem] | KernelCall | Case, device: torch.device) -> int:
    """Problems of declared ops, or work that cannot leave this process. Gives the number of candidates tried."""
    work, job = LiveCase(what) if isinstance(what, KernelCall) else what, settings.policy().job
    problem = work.problem if isinstance(work, Case) else " and ".join(map(str, work))
    if job and not Path(job.folder).is_dir():  # a process may outlive its job
        job = None
    if job and not _is_for(job, work):
        return 0
    if isinstance(work, Case) and device.type != "cpu" and devices.is_capturing():
        log.warning("%s stays untuned: its first call is inside a CUDA graph capture", problem)
        return 0
    if job:
        with Journal(job).turn():
            return _tune(work, device, job)
    if settings.policy().tunes:
        log.warning("tuning %s now, since on_miss is 'tune'", problem)
    try:
        with exclusively(settings.writable_database()):  # so ranks take turns, and the later ones find it tuned
            return _tune(work, device, None)
    except (DatabaseError, OSError) as error:
        if settings.policy().tunes:
            raise
        log.warning("%s cannot be stored: %s", problem, error)
        return 0


def _is_for(job: settings.ProgramJob, work: list[Problem] | Case) -> bool:
    if job.deadline and time.time() > job.deadline:
        return False
    return job.only is None or (isinstance(work, Case) and plain_name(work.problem.op) in job.only)


def _tune(work: list[Problem] | Case, device: torch.device, job: settings.ProgramJob | None) -> int:
    with triton_adapter.own_launches:
        return _tune_case(work, device, job) if isinstance(work, Case) else _tune_ops(work, device, job)


def _tune_ops(problems: list[Problem], device: torch.device, job: settings.ProgramJob | None) -> int:
    how: dict[str, Any] = {}
    if job:
        how = {
            "db": job.db,
            "quick": job.quick,
            "retune": bool(job.since),
            "timeout": job.timeout_s,
            "label": job.label,
        }
    try:
        report = tune(workload=[{"op": p.op, "shape": p.shape} for p in problems], device=str(device), **how)
    except TunedbError as error:
        log.warning("%s stays untuned: %s", " and ".join(map(str, problems)), error)
        return 0
    if job:
        for problem in problems:
            counts = (report.candidates, report.timed) if problem is problems[0] else (0, 0)
            Journal(job).note(Reached(problem, devices.target_of(device), *counts))
    if report.interrupted:
        raise KeyboardInterrupt
    return report.timed


def _tune_case(case: Case, device: torch.device, job: settings.ProgramJob | None) -> int:
    target, journal = case.target_on(devices.target_of(device)), job and Journal(job)
    with Writer(Path(job.db) if job else settings.writable_database()) as writer, ExitStack() as stack, torch.no_grad():
        writer.declare(case.op.spec)
        with closing(Reader(writer.path)) as reader:
            reader.other_reverts = serving.databases().reverts
            problem, task = _task(case, target, reader, job)
            kin = [op for op in reader.op_names() if plain_name(op) == plain_name(problem.op)]
            if task.screened and problem.op in versions.successors([reader], kin):
                task = replace(task, done=False)  # an edit was undone: a new final makes this the last version again
        if journal and (task.done or not case.is_widened):  # or else it is no failure if it cannot be opened
            journal.note(Reached(problem, target, len(task.legal)))
        if task.done:
            if not task.screened and problem == case.problem:
                log.warning("%s stays untuned: each config has failed. `tunedb tune --retune` tries again", problem)
            return 0
        if not settings.policy().tunes:
            warn_once(f"patched kernels that have no rows are tuned at their first call, and stored in {writer.path}")
        worker = stack.enter_context(closing(Worker(device)))
        try:
            monitor = _monitor(case.function, worker.open(case), device, job and job.label)
        except TunedbError as error:  # as when there is no memory for two more copies of its arguments
            log.warning("%s stays untuned: %s", problem, error)
            return 0
        forks = None
        if not all(binary.is_compiled() for binary in case.specialise(target, task.missing)):
            triton_adapter.prepare_to_compile()
            forks = stack.enter_context(ForkServer(inherit=True))
        (pool := stack.enter_context(CompilePool(forks, (), target))).submit(case, task.missing)
        client = InProgramClient(worker, task, monitor.run, writer, journal)
        tuning = TaskRun(client, pool, monitor, task, Descent(task, job and job.deadline))
        buffer = stack.enter_context(WriteBuffer(writer))
        for step in (tuning.screens, tuning.final):
            for batch in step():
                wrong = {row.candidate: row.reason or "" for row in batch.rows if row.failure in WRONG}
                vetting.seen_wrong[problem.op].update(wrong)  # even if it cannot be stored
                buffer.add(batch)
            buffer.save()  # a finalist may take the program with it
    if journal:
        journal.note(Reached(problem, target, max(len(task.legal), buffer.screens), buffer.screens, pool.needed))
    return buffer.screens


def _task(case: Case, target: Target, reader: Reader, job: settings.ProgramJob | None) -> tuple[Problem, Task]:
    """The call's own; or that of another problem of its bucket, if one is tuned and up to date.

    No other key stands for one of a kernel that has a wrong config.
    """

    def task(problem: Problem, since: str = (job and job.since) or "") -> tuple[Problem, Task]:
        history = reader.history(problem, target)
        return problem, task_for(case, target, *history, quick=bool(job and job.quick), since=since)

    if isinstance(case, LiveCase) and isinstance(case.call, WidenedCall):
        since = (job and job.since) or ""
        with Catalog(reader.path) as catalog:
            case.barred = () if since else case.call.harmful(target, catalog)
            part = case.call.part_in(case.call.checked(target, catalog), since)
        if isinstance(part, Problem):
            problem, stored = task(part)
            return problem, replace(stored, done=True)
        case.call = part
        if part.is_outgrown:  # the times on less work must not share a run with these
            _monitor.cache_clear()
        return task(case.problem, now() if part.is_outgrown else since)
    spec, own = case.op.spec, task(case.problem)
    if isinstance(case, LiveCase) and reader.failed(case.problem.op, WRONG):
        return own
    tuned = {t.problem: None for t in reader.tunings(spec, case.problem.traits) if t.target == target}
    mates = (task(problem) for problem in tuned if bucket_of(spec, problem) == bucket_of(spec, case.problem))
    return next((mate for mate in mates if mate[1].done), own) if own[1].missing else own


@cache
def _monitor(function: Any, method: str, device: torch.device, label: str | None) -> Monitor:
    """A kernel's tunings in one process are one run."""
    return Monitor(new_run([function], method, label), devices.uuid_of(device), workers=0)
