"""Keeping the derived columns of `tunings` true. The view `winners` shows them, and lookup has the same rule."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..core.records import Measurement
from ..core.winner import latest, standing, verdict
from .decoder import WITHOUT_SCREENS, Decoder

_TUNINGS = """SELECT run_id, default_id, exhaustive, is_bottom, max(tried, (
        SELECT count(DISTINCT candidate_id) FROM measurements m
        WHERE m.problem_id = u.problem_id AND m.target_id = u.target_id AND m.run_id = u.run_id
    )), excused FROM tunings u WHERE problem_id = :problem AND target_id = :target"""
_RENEW = """UPDATE tunings SET winner_id = :winner, stands = :stands, tried = :tried
    WHERE problem_id = :problem AND target_id = :target AND run_id = :run"""


def renew_winners(connection: sqlite3.Connection, changed: Iterable[tuple[int, int]]) -> None:
    """`changed` has the ids of each problem and target whose rows have changed."""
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
        ids = {(m.candidate, m.source): row[0] for m, row in zip(measurements, rows, strict=True)}
        bearing = _bearing_on_each_run(measurements) if len(finals) > 1 else None
        for run, final in finals.items():
            relevant = measurements if bearing is None else bearing[final.run.uid]
            ranked = verdict(relevant, final.run, final.default).ranked
            winner = ids[ranked[0].candidate, ranked[0].source] if ranked else None
            derived = {"winner": winner, "stands": final is decisive, "tried": final.tried}
            connection.execute(_RENEW, {**place, "run": run, **derived})


def _bearing_on_each_run(measurements: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    """Its finalists, and the last word on each. With these alone, a problem that is tuned nightly takes linear time."""
    by_source, finalists = defaultdict(list), defaultdict(list)
    for m in measurements:
        by_source[m.source].append(m)
        if m.stage == "final":
            finalists[m.run.uid].append(m)
    last_words = {source: latest(rows) for source, rows in by_source.items()}
    for uid, rows in finalists.items():
        words = [last_words[m.source][m.candidate] for m in rows]
        rows += [word for word in words if word.run.uid != uid]
    return finalists
