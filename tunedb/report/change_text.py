"""A difference between two databases, for the terminal, for a pull request and as JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from ..core.records import to_text
from .changes import Change, Difference
from .markdown import literal, table_lines
from .tables import candidate, micros, print_table, say, times

COLUMNS = ["change", "op", "gpu", "shape", "A µs", "B µs", "B / A", "default's B / A", "served"]
TEXT_COLUMNS = 4
MOST_BYTES = 30_000  # of the list, and of the table. GitHub refuses a comment of over 65,536 characters

_URGENCY = ["slower", "removed", "winner", "faster", "added"]


def as_json(found: Difference) -> list[dict[str, Any]]:
    """The problems, each with its causes; and then each pin, ban or revert that changed none of them."""
    causes = {cause for change in found.changes for cause in change.causes}
    others = [decision for decision in found.decisions if not causes.issuperset(decision.causes)]
    return [asdict(change) | {"regression": change.is_regression} for change in (*found.changes, *others)]


def print_terminal(found: Difference) -> None:
    for decision in found.decisions:
        say(decision.causes[0])
    if found.changes:
        print_table(COLUMNS, map(_row, found.changes), TEXT_COLUMNS, tail=True)
    say(_counts(found))


def markdown(found: Difference, before: str, after: str) -> str:
    """Regressions come first, so that they are never what is cut."""
    lines = [
        f"## What is served, from {literal(before)} (A) to {literal(after)} (B)",
        "",
        f"Problems: {_counts(found)}.",
    ]
    if found.decisions:
        lines += ["", *_cut([f"- {literal(decision.causes[0])}" for decision in found.decisions])]
    if found.changes:
        urgent_first = sorted(found.changes, key=lambda change: (_URGENCY.index(change.change), -(change.ratio or 1)))
        lines += ["", *_cut(table_lines(COLUMNS, map(_row, urgent_first), TEXT_COLUMNS))]
    return "\n".join(lines)


def _cut(lines: Sequence[str]) -> list[str]:
    kept = sum(size <= MOST_BYTES for size in accumulate(len(line.encode()) + 1 for line in lines))
    if kept == len(lines):
        return [*lines]
    return [*lines[:kept], "", f"And {len(lines) - kept:,} more, which `tunedb diff` lists without `--markdown`."]


def _counts(found: Difference) -> str:
    counts = {**Counter(change.change for change in found.changes), "unchanged": found.unchanged}
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())


def _row(change: Change) -> list[str]:
    sides = change.before, change.after
    served = " -> ".join(dict.fromkeys(candidate(side.backend, side.config) if side else "none" for side in sides))
    if verbs := dict.fromkeys(cause.partition(" ")[0] for cause in change.causes):
        served += f" ({', '.join(verbs)})"
    numbers = [
        *(micros(side.time_us if side else None) for side in sides),
        times(change.ratio),
        times(change.default_ratio),
    ]
    return [change.change, change.op or "", change.gpu or "", to_text(change.shape), *numbers, served]
