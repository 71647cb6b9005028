"""Starting a job. The fork server imports torch while this process does."""

from functools import partial

from ..report.results import JobReport
from ..workloads.replay_folder import WIDENED
from .execute.processes import ForkServer
from .options import Options
from .selection import Selection


def tune_selection(selection: Selection, options: Options) -> JobReport:
    assert options.path
    with ForkServer() as forks:
        from .session import run_job
        from .widening import tune_in_stages, with_every_call_widened

        if options.widen:
            selection = selection._replace(calls=with_every_call_widened(selection.calls))
        if any(WIDENED in call.entry for call in selection.calls):
            return tune_in_stages(partial(run_job, forks), selection, options)
        return run_job(forks, selection, options)
