"""Tuning one call of a kernel: compile its configs, settle what is right, then hold the usual contest."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ... import settings
from ...lookup.buckets import bucket_of
from ...records import Candidate, Problem
from ...runtime import devices
from ...store.reader import Reader
from ...store.writer import Writer
from .. import contest
from ..compiler import Pending
from ..journal import Journal, Reached
from ..ledger import Ledger
from ..monitor import Monitor
from ..provenance import new_run
from ..schedule import Task, task_for
from ..station import Rounds
from . import verdict
from .forks import compile_all
from .worker import LiveBench, LiveWorker

if TYPE_CHECKING:
    from ...runtime.dropin.call import Call


def tune_call(call: "Call", job: settings.Job | None) -> int:
    """Gives the number of candidates tried."""
    path, journal = Path(job.db) if job else settings.writable_database(), job and Journal(job)
    with Writer(path) as writer:
        writer.declare(call.spec)
        with closing(Reader(path)) as reader:
            task = _task(call, call.problem, reader, job)
            if task.missing and (settled := _bucket_mate(call, reader, job)):
                task = settled
        if journal:
            journal.note(Reached(task.problem, call.target, task.legal))
        if task.done:
            return 0
        worker = LiveWorker(call)
        monitor = _monitor(call.kernel.base_fn, worker.method, call.index, job and job.label)
        bench = LiveBench(call, worker, monitor.run, writer, journal)

        entrants = [*task.screened, *task.missing]
        binaries = {candidate: worker.binary(candidate) for candidate in entrants}
        compiled = compile_all(filter(None, binaries.values()))
        broken = {c: outcome for c, binary in binaries.items() if binary and (outcome := compiled.get(binary))}
        voters = [c for c in call.candidates(task.problem, call.target) if c in binaries and c not in broken]
        if (right := _verdict(call, worker, bench, voters)) is None:
            return 0  # the fault is the call's, not a config's, and the real launch is about to raise it
        worker.verdict = right
        compiling: dict[Candidate, list[Pending]] = {candidate: [Future()] for candidate in task.missing}
        for candidate, [finished] in compiling.items():
            finished.set_result(broken.get(candidate))
        rounds = Rounds(bench, monitor, call.target, task)
        with Ledger(writer) as ledger:
            for batch in rounds.screens(contest.screen(bench, task, compiling)):
                ledger.add(batch)
            ledger.save()  # a finalist may take the program with it
            ledger.add(rounds.final())
        worker.close()
    if journal:
        journal.note(Reached(task.problem, call.target, task.legal, ledger.screens, len(compiled)))
    return ledger.screens


def _task(call: "Call", problem: Problem, reader: Reader, job: settings.Job | None) -> Task:
    history = reader.history(problem, call.target)
    return task_for(
        call, problem, call.target, *history, quick=bool(job and job.quick), since=(job and job.since) or ""
    )


def _bucket_mate(call: "Call", reader: Reader, job: settings.Job | None) -> Task | None:
    """Another problem of the call's bucket, if one is tuned and up to date."""
    bucket = bucket_of(call.spec, call.problem)
    tuned = {t.problem: None for t in reader.tunings(call.spec, call.problem.traits) if t.target == call.target}
    tasks = (_task(call, problem, reader, job) for problem in tuned if bucket_of(call.spec, problem) == bucket)
    return next((task for task in tasks if task.done), None)


def _verdict(call: "Call", worker: LiveWorker, bench: LiveBench, voters: list[Candidate]) -> verdict.Verdict | None:
    """None if no config runs at all."""

    def trial(candidate: Candidate, look: Callable[[], object]) -> bool:
        return bench.attempt(call.problem, LiveWorker.trial, candidate, look) is True

    arena, kernel = worker.arena, call.kernel
    if not verdict.rehearse(arena, voters, trial):
        return None
    if not kernel._reference:
        return verdict.by_majority(arena, voters, trial, kernel._tolerance, call.problem)
    arena.restore()
    given = kernel._reference(dict(zip(call.names, arena.sets[0][0], strict=False)) | arena.sets[0][1])
    return verdict.by_reference(arena, given, kernel._tolerance, call.problem)


@cache
def _monitor(function: Any, method: str, index: int, label: str | None) -> Monitor:
    """A kernel's tunings in one process are one run."""
    uuid = devices.uuid_of(torch.device("cuda", index)) if index >= 0 else None
    return Monitor(new_run([function], method, label), uuid, workers=0)
