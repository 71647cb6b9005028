"""`tunedb tune -- COMMAND`. Kernels are tuned inside the program, which is started again if a candidate kills it."""

import json
import logging
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from .. import programs, recording, registry, settings
from ..database import Database
from ..errors import TunedbError
from ..files import scratch
from ..records import now
from ..report.results import JobReport, summarise
from ..store.writer import Writer
from ..workload import counted
from .job import Progress, tune
from .journal import Journal, Reached

log = logging.getLogger("tunedb")


def tune_program(
    command: Sequence[str],
    patch_triton: bool,
    path: Path,
    quick: bool,
    retune: bool,
    timeout_s: float,
    label: str | None,
    progress: Progress | None,
) -> JobReport:
    started = time.monotonic()
    with Writer(path):
        pass  # the program reads it from its first call on
    with scratch() as folder:
        job = settings.Job(str(folder), str(path), quick, now() if retune else None, timeout_s, label)
        status = _run_to_the_end(command, patch_triton, job, progress or (lambda *_: None))
        reached, calls = Journal(job).reached(), recording.collected(folder)

    report = _report(path, reached)
    # Any other op was tuned on the spot, by the program that declares it.
    if installed := [line for line in counted(calls.items()) if line["op"] in registry.announced()]:
        ops = tune(
            workload=installed, db=path, quick=quick, retune=retune, timeout=timeout_s, label=label, progress=progress
        )
        for total in ("problems", "candidates", "timed", "compiled", "results"):
            setattr(report, total, getattr(report, total) + getattr(ops, total))
        report.gpu, report.interrupted = ops.gpu, ops.interrupted
    if not report.problems:
        hint = "" if patch_triton else ". For kernels under @triton.autotune, add --patch-triton"
        raise TunedbError(f"{command[0]} ended with status {status or 0} and called nothing to tune{hint}")
    report.status, report.seconds = status or 0, time.monotonic() - started
    return report


def _run_to_the_end(command: Sequence[str], patch_triton: bool, job: settings.Job, progress: Progress) -> int | None:
    journal, known = Journal(job), set[object]()

    def watch() -> None:
        journal.end_if_hung(job.timeout_s)
        for reached in journal.reached():
            progress(0.0, str(reached.problem))

    variables = {settings.JOB: json.dumps(job), settings.RECORD: job.folder}
    while True:
        status = programs.run(command, variables, patch_triton=patch_triton, watch=watch)
        if status is None:  # a person stopped it, which is no candidate's fault
            return None
        with journal.turn():
            deaths = {(d.problem, d.target, d.failure.candidate): d.failure for d in journal.deaths()}
        if deaths.keys() <= known:
            return status
        for (problem, _, candidate), row in (item for item in deaths.items() if item[0] not in known):
            log.warning("%s: %s failed (%s): %s", problem, candidate, row.failure, row.reason)
        log.warning("starting %s again, to carry on past that", command[0])
        known |= deaths.keys()


def _report(path: Path, reached: Sequence[Reached]) -> JobReport:
    distinct = sorted({(r.problem, r.target): r for r in reached}.values(), key=lambda r: (r.target.gpu, r.problem.op))
    report = JobReport(path, distinct[0].target.gpu if distinct else "", len(distinct), sum(r.legal for r in distinct))
    report.timed, report.compiled = sum(r.timed for r in reached), sum(r.compiled for r in reached)
    with Database(path) as database:
        for target, group in groupby(distinct, key=lambda r: r.target):
            report.results += summarise(database, [r.problem for r in group], target)
    return report
