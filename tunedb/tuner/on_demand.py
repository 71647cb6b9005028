"""Tuning in the middle of a program's call: for `on_miss="tune"`, and under `tunedb tune -- COMMAND`."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import settings
from ..errors import TunedbError
from ..records import Problem
from ..runtime import devices
from .job import tune
from .journal import Journal, Reached
from .live.session import tune_call

if TYPE_CHECKING:
    from ..runtime.dropin.call import Call

log = logging.getLogger("tunedb")


def tune_op(problem: Problem, device: torch.device) -> int:
    """Gives the number of candidates tried."""
    job = _job()
    try:
        if job is None:
            log.warning("tuning %s now, since on_miss is 'tune'", problem)
            report = tune(problem.op, problem.shape, device=str(device))
        else:
            with Journal(job).turn():
                report = tune(
                    problem.op,
                    problem.shape,
                    device=str(device),
                    db=job.db,
                    quick=job.quick,
                    retune=bool(job.since),
                    timeout=job.timeout_s,
                    label=job.label,
                )
            Journal(job).note(Reached(problem, devices.target_of(device), report.candidates, report.timed))
    except TunedbError as error:
        log.warning("%s stays untuned: %s", problem, error)
        return 0
    if report.interrupted:
        raise KeyboardInterrupt
    return report.timed


def tune_kernel(call: "Call") -> int:
    """Gives the number of candidates tried."""
    if call.index >= 0 and torch.cuda.is_current_stream_capturing():
        log.warning("%s stays untuned: its first call is inside a CUDA graph capture", call.problem)
        return 0
    if (job := _job()) is None:
        log.warning("tuning %s now, since on_miss is 'tune'", call.problem)
    try:
        with Journal(job).turn() if job else nullcontext(), torch.no_grad():
            return tune_call(call, job)
    except torch.OutOfMemoryError:
        log.warning("%s stays untuned: there is no memory for two more copies of its arguments", call.problem)
        return 0


def _job() -> settings.Job | None:
    """A process may outlive its job."""
    job = settings.policy().job
    return job if job and Path(job.folder).is_dir() else None
