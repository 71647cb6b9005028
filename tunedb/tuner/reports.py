"""One report for a job of several parts."""

from ..core.kernel_names import is_kernel
from ..report.kernel_times import of_a_job
from ..report.results import JobReport
from ..workloads.workload import Workload


def add_to(report: JobReport, part: JobReport) -> None:
    """A problem that both have is listed once, as the part has it."""
    for total in ("problems", "candidates", "timed", "compiled", "seconds", "gpu_seconds"):
        setattr(report, total, getattr(report, total) + getattr(part, total))
    again = [(result.op, result.gpu, result.shape) for result in part.results]
    kept = [result for result in report.results if (result.op, result.gpu, result.shape) not in again]
    report.problems -= len(report.results) - len(kept)
    report.results = kept + part.results
    report.gpu = part.gpu or report.gpu
    report.interrupted |= part.interrupted


def with_kernel_times(report: JobReport, calls: Workload) -> JobReport:
    """`calls` are those of one run of the program."""
    if tuned := {(result.op, result.gpu) for result in report.results if is_kernel(result.op) and result.time_us}:
        report.kernels = of_a_job(report.db, tuned, calls)
    return report
