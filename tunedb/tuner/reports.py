"""One report for a job of several parts."""

from ..report.results import JobReport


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
