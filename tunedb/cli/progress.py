"""How far a job has come, and how long it should still take, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..report.amounts import duration

# A job's first steps are unlike the rest, so its pace is judged only after this share of it, or these seconds.
TELLING_SHARE, TELLING_S = 0.15, 60.0


class Pace:
    def __init__(self) -> None:
        self._since, self._before = 0.0, 0.0  # when a share was first done, and which; a program may run long before

    def time_left(self, done: float) -> str:
        """Empty until enough has been seen."""
        now = time.monotonic()
        if not 0 < self._before <= done:
            self._since, self._before = now, done
        seconds, share = now - self._since, done - self._before
        if share < (TELLING_SHARE if seconds < TELLING_S else 0.01):
            return ""
        left = seconds / share * (1 - done)
        return f"about {duration(left)} left" if left >= 1 else ""


@contextmanager
def show_progress(lines: bool = False) -> Iterator[Callable[[float, str], None]]:
    """A bar on a terminal; in a log, a line for each problem."""
    if lines or not sys.stderr.isatty():
        yield _line_printer()
        return
    from rich import progress
    from rich.console import Console

    texts = [progress.TextColumn(text, markup=False) for text in ("{task.fields[left]}", "{task.description}")]
    columns = [progress.BarColumn(), progress.TaskProgressColumn(), *texts]
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task, pace = bar.add_task("starting", total=1, left=""), Pace()
        yield lambda done, problem: bar.update(task, completed=done, description=problem, left=pace.time_left(done))


def _line_printer() -> Callable[[float, str], None]:
    shown: set[str] = set()
    pace = Pace()

    def show(done: float, problem: str) -> None:
        if problem in shown:
            return
        shown.add(problem)
        state = ", ".join(filter(None, [f"{done:.0%}", pace.time_left(done)]))
        print(f"[{state}] {problem}" if done else f"tuning {problem}", file=sys.stderr, flush=True)

    return show
