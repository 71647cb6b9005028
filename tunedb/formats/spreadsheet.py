"""A CSV file with one row for each measurement, to read in a spreadsheet. It is not meant to be imported again."""

import csv
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..core.records import Batch, Candidate, Item, Measurement, to_text

HEADER = (
    *("op", "gpu", "shape", "backend", "config"),
    *Measurement._fields[3:-1],
    *("driver", "triton", "torch", "run", "started_at", "method", "label"),
)


def write(items: Iterable[Item], path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        table = csv.writer(file)
        table.writerow(HEADER)
        for batch in (item for item in items if isinstance(item, Batch)):
            target, run = batch.target, batch.run
            before = [*map(_text, (batch.problem.op, target.gpu, to_text(batch.problem.shape)))]
            provenance = target.driver, target.triton, target.torch, run.uid, run.started_at, run.method, run.label
            after = [*map(_text, provenance)]
            table.writerows(
                (*before, *_candidate(m.candidate), *m[3:-3], _text(m.failure), _text(m.reason), *after)
                for m in batch.rows
            )


@lru_cache(maxsize=65536)
def _candidate(candidate: Candidate) -> tuple[Any, Any]:
    return _text(candidate.backend), _text(to_text(candidate.config))


def _text(cell: str | None) -> str | None:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell and (cell[0] in "\t\r\n" or cell.lstrip().startswith(("=", "+", "-", "@"))) else cell
