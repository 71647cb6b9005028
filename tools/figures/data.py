"""The data file. Each line is a table that a section printed, less the rows that were measured again since."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tunedb.core.files import drafting

DATA = Path(__file__).parents[2] / "docs/benchmarks.jsonl"
COMMAND = "python -m tools.benchmark"
Cells = Sequence[str]


@dataclass(frozen=True)
class Table:
    command: str
    machine: str
    software: str
    commit: str
    columns: Cells
    text_columns: int
    rows: Sequence[Cells]

    @property
    def section(self) -> str:
        return self.command.removeprefix(COMMAND).strip()

    @property
    def place(self) -> tuple[str, str, str]:
        """Tables with one place are parts of one table."""
        return self.command, self.columns[0], self.machine

    def case(self, row: Cells) -> tuple[str, ...]:
        """What a row is about. Which back end won is a result, though it is text."""
        named = zip(self.columns[: max(1, self.text_columns)], row, strict=False)
        return tuple(cell for column, cell in named if column != "winner")


def read(path: Path = DATA) -> list[Table]:
    return [Table(**json.loads(line)) for line in path.read_text(encoding="utf-8").splitlines()]


def merge(newer: Iterable[Table], path: Path = DATA) -> None:
    """Each newer row replaces those of the same table, machine and case."""
    tables = read(path) if path.exists() else []
    for new in newer:
        tables = [_without(old, new) for old in tables]
        tables.append(new)
    kept = sorted((table for table in tables if table.rows), key=lambda table: table.place)
    with drafting(path) as draft:
        draft.write_text("".join(json.dumps(asdict(table), ensure_ascii=False) + "\n" for table in kept), "utf-8")


def _without(old: Table, new: Table) -> Table:
    if old.place != new.place:
        return old
    measured = {new.case(row) for row in new.rows}
    return replace(old, rows=[row for row in old.rows if old.case(row) not in measured])
