"""Keeping `tunings.winner_id` true, which the view `winners` shows. Lookup does not read it, but has the same rule."""

import sqlite3
from collections.abc import Iterable

from ..core.winner import verdict
from .decoder import WITHOUT_SCREENS, Decoder

_TUNINGS = "SELECT run_id, default_id FROM tunings WHERE problem_id = ? AND target_id = ?"
_SET_WINNER = "UPDATE tunings SET winner_id = ? WHERE problem_id = ? AND target_id = ? AND run_id = ?"


def renew_winners(connection: sqlite3.Connection, changed: Iterable[tuple[int, int]]) -> None:
    """`changed` has the ids of each problem and target whose rows have changed."""
    decoder = Decoder(connection)
    for problem, target in changed:
        for run, default_id in connection.execute(_TUNINGS, (problem, target)).fetchall():
            rows = connection.execute(WITHOUT_SCREENS, {"problem": problem, "target": target}).fetchall()
            measurements = decoder.measurements(rows)
            default = None if default_id is None else decoder.candidate(default_id)[0]
            ranked = verdict(measurements, decoder.run(run), default).ranked
            winner_id = rows[measurements.index(ranked[0])][0] if ranked else None
            connection.execute(_SET_WINNER, (winner_id, problem, target, run))
