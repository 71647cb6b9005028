"""Commands that find a bad run, and take it back."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.records import IMPORTED
from .common import NOTHING, Db, Gpu, Json, OnlyOps, print_json

if TYPE_CHECKING:
    from ..report.runs import RunSummary

NAMED_OPS = 3  # in a line of the table


def runs(ops: OnlyOps = None, gpu: Gpu = None, db: Db = None, as_json: Json = False) -> None:
    """List the runs, the latest first: what each measured, and how many winners it decides."""
    from ..report.runs import runs
    from ..report.tables import print_table

    found = runs(db, ops=ops or (), gpu=gpu)
    if as_json:
        print_json([asdict(run) for run in found])
    elif found:
        columns = ["uid", "started (UTC)", "label", "gpu", "ops", "problems", "decides", "failures", "notes"]
        print_table(columns, map(_row, found), 5, tail=True)
    else:
        print("No run measured that." if ops or gpu else NOTHING, file=sys.stderr)


def _row(run: "RunSummary") -> list[object]:
    if run.started_at is None:
        return [run.uid, *["-"] * 7, "reverted; its rows are elsewhere"]
    ops = ", ".join(run.ops[:NAMED_OPS])
    if others := run.ops[NAMED_OPS:]:
        ops += f" and {len(others)} more"
    notes = ["reverted"] if run.reverted else []
    notes += run.warnings
    if run.method and run.method.startswith(IMPORTED):
        notes.append(run.method)
    if run.revision:
        notes.append(f"revision {run.revision}")
    started, counts = run.started_at[:19].replace("T", " "), (run.problems, run.decides, run.failures)
    return [run.uid, started, run.label or "-", ", ".join(run.gpus), ops, *counts, "; ".join(notes)]


def revert(
    uids: Annotated[list[str], typer.Argument(metavar="UID...", help="As `runs` lists them, or the start of each.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let reverted runs count again.")] = False,
    db: Annotated[Path | None, typer.Option("--db", metavar="FILE", help="Store the revert in this database.")] = None,
    as_json: Json = False,
) -> None:
    """Take a run back, so that its rows count nowhere. The revert travels with the rows."""
    from ..lookup.reverts import home_of, revert
    from ..report.tables import say

    done = revert(uids, db, undo=undo)
    if as_json:
        print_json([{"uid": uid, "reverted": not undo} for uid in done])
    else:
        for uid in done:
            home = home_of(uid, db)
            run = f"{uid} of {home}" if home else uid
            say(f"The run {run} counts again." if undo else f"Reverted the run {run}.")
