"""Keeping the derived columns of `tunings` true. The view `winners` shows them, and lookup has the same rule."""

import sqlite3
from collections.abc import Iterable

from ..core.winner import standing, verdict
from .decoder import WITHOUT_SCREENS, Decoder

_TUNINGS = """SELECT run_id, default_id, exhaustive, is_bottom, max(tried, (
        SELECT count(DISTINCT candidate_id) FROM measurements m
        WHERE m.problem_id = u.problem_id AND m.target_id = u.target_id AND m.run_id = u.run_id
    )), excused FROM tunings u WHERE problem_id = :problem AND target_id = :target"""
_RENEW = """UPDATE tunings SET winner_id = :winner, tried = :tried
    WHERE problem_id = :problem AND target_id = :target AND run_id = :run"""


def renew_winners(connection: sqlite3.Connection, changed: Iterable[tuple[int, int]]) -> None:
    """`changed` has the ids of each problem and target whose rows have changed. Only a standing final has a winner."""
    decoder = Decoder(connection)
    reverted = {uid for (uid,) in connection.execute("SELECT uid FROM reverts WHERE NOT lifted")}
    for problem, target in changed:
        place = {"problem": problem, "target": target}
        finals = {row[0]: decoder.final(*row) for row in connection.execute(_TUNINGS, place).fetchall()}
        if not finals:
            continue
        rows = connection.execute(WITHOUT_SCREENS, place).fetchall()
        if reverted:
            rows = [row for row in rows if decoder.run(row[1]).original not in reverted]
        measurements = decoder.measurements(rows)
        counting = [final for final in finals.values() if final.run.original not in reverted]
        decisive = standing(counting, measurements.copy)
        ranked = verdict(measurements, decisive.run, decisive.default).ranked if decisive else []
        winner = rows[measurements.index(ranked[0])][0] if ranked else None
        for run, final in finals.items():
            derived = {"winner": winner if final is decisive else None, "tried": final.tried}
            connection.execute(_RENEW, {**place, "run": run, **derived})
