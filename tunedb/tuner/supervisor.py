"""`tunedb tune -- COMMAND`. Kernels are tuned inside the program, which is started again if a candidate kills it."""

import json
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..core import registry, settings
from ..core.checks import unmatched
from ..core.errors import TunedbError
from ..core.files import scratch
from ..core.kernel_names import plain_name
from ..core.records import now
from ..lookup.catalog import Catalog
from ..report.results import JobReport, summarise
from ..store.writer import Writer
from ..workloads import call_counts, programs, replay_folder
from ..workloads.workload import counted
from .execute.journal import Journal, Reached
from .options import Options, Progress
from .reports import add_to, with_kernel_times
from .selection import Scope, select
from .start import tune_selection

log = logging.getLogger("tunedb")


class Program(NamedTuple):
    command: Sequence[str]
    patches: Sequence[str]  # from `programs.patches_of`

    @property
    def name(self) -> str:
        return self.command[0]


def tune_recorded(program: Program, options: Options) -> JobReport:
    """Within a budget, which goes where the program spent its time. So it is recorded first, and that does not count.

    Kernels that cannot be replayed get half of the budget, in a second run.
    """
    assert options.budget_s and options.path
    report, started = JobReport(options.path, "", 0, 0), time.monotonic()
    with scratch() as folder:
        status, calls, loss, _ = call_counts.record(program.command, None, folder / "calls", program.patches)
        program_s = time.monotonic() - started
        if loss or not calls:
            raise TunedbError(f"cannot record {program.name}: {loss}" if loss else _called_nothing(program, status))
        left, has_others = replay_folder.not_saved(folder / "calls"), "inductor" in program.patches
        if any(plain_name(json.loads(line)["op"]) not in left for line in calls):
            share = options.budget_s / 2 if left or has_others else options.budget_s
            selection = select(Scope(replay=folder / "calls")).overruled(options.overrules)
            add_to(report, tune_selection(selection, replace(options, budget_s=share)))
    if (left or has_others) and not report.interrupted:
        deadline = time.time() + program_s + max(options.budget_s - report.seconds, options.budget_s / 2)
        add_to(report, tune_program(program, options, deadline, None if has_others else sorted(left)))
    report.status = status
    return with_kernel_times(report, counted(calls.items()))


def tune_program(
    program: Program, options: Options, deadline: float | None = None, only: Sequence[str] | None = None
) -> JobReport:
    started, since = time.monotonic(), now() if options.retune else None
    with Writer(options.path):
        pass  # the program reads it from its first call on
    with scratch() as folder:
        how = options.quick, since, options.timeout_s, options.label, options.overrules, deadline, only
        job = settings.ProgramJob(str(folder), str(options.path), *how)
        status, of_one_run = _run_to_the_end(program, job, options.progress, {})
        if job.traced.exists() and (status == 0 or (status and job.traced.read_text())):  # which says what stopped it
            log.warning("running %s again without torch.compile, to tune the kernels that it traced", program.name)
            status, of_one_run = _run_to_the_end(program, job, options.progress, {"TORCHDYNAMO_DISABLE": "1"})
        reached, calls = Journal(job).reached(), call_counts.collected(folder)

    report = _report(options.path, reached)
    # Any other op was tuned on the spot, by the program that declares it.
    tuned = [(entry.problem.op, entry.problem.shape) for entry in reached]
    lines = (line for line in counted(calls.items()) if (line["op"], line["shape"]) not in tuned)
    installed = [line for line in lines if line["op"] in registry.announced()]
    if installed and deadline is None:
        add_to(report, tune_selection(select(Scope(workload=installed)), options))
    if not report.problems and deadline is None:
        raise TunedbError(_called_nothing(program, status))
    if complaint := unmatched(options.overrules, {result.op for result in report.results}):
        log.warning("%s", complaint)
    report.interrupted |= status is None and any(result.backend is None for result in report.results)
    report.status, report.seconds = status or 0, time.monotonic() - started
    return with_kernel_times(report, counted(of_one_run.items()))


def _called_nothing(program: Program, status: int | None) -> str:
    """A program that failed needs mending, not an option."""
    ended = f"{program.name} ended with status {status or 0} and called nothing to tune"
    return ended if status else ended + programs.hint(program.patches)


def _run_to_the_end(
    program: Program, job: settings.ProgramJob, progress: Progress, more: dict[str, str]
) -> tuple[int | None, Counter[str]]:
    """Gives its status, and the calls of its last start."""
    journal, known = Journal(job), set[object]()

    def watch() -> None:
        journal.end_if_hung(job.timeout_s)
        for reached in journal.reached():
            progress(0.0, str(reached.problem))

    variables = {settings.JOB: json.dumps(job), settings.RECORD: job.folder, **more}
    while True:
        earlier = call_counts.collected(Path(job.folder))
        status = programs.run(program.command, variables, patches=program.patches, watch=watch)
        calls = call_counts.collected(Path(job.folder)) - earlier
        if status is None:  # a person stopped it, which is no candidate's fault
            return None, calls
        with journal.turn():
            deaths = {(d.problem, d.target, d.failure.candidate): d.failure for d in journal.deaths()}
        if deaths.keys() <= known:
            return status, calls
        for (problem, target, candidate), row in deaths.items():
            if (problem, target, candidate) not in known:
                log.warning("%s: %s failed (%s): %s", problem, candidate, row.failure, row.reason)
        log.warning("starting %s again, to carry on past that", program.name)
        known |= deaths.keys()


def _report(path: Path, reached: Sequence[Reached]) -> JobReport:
    distinct = sorted({(r.problem, r.target): r for r in reached}.values(), key=lambda r: (r.target.gpu, r.problem.op))
    report = JobReport(path, distinct[0].target.gpu if distinct else "", len(distinct), sum(r.legal for r in distinct))
    report.timed, report.compiled = sum(r.timed for r in reached), sum(r.compiled for r in reached)
    report.candidates = max(report.candidates, report.timed)  # a bucket may be searched again
    with Catalog(path) as catalog:
        report.results = summarise(catalog, [(r.problem, r.target) for r in distinct])
    return report
