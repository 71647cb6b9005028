"""Starting a job. The fork server imports torch while this process does."""

from ..report.results import JobReport
from .execute.processes import ForkServer
from .options import Options
from .selection import Selection


def tune_selection(selection: Selection, options: Options) -> JobReport:
    assert options.path
    with ForkServer() as forks:
        from .session import run_job

        return run_job(forks, selection, options)
