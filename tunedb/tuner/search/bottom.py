"""The bottom of a bucket: its smallest problem, on which the finalists of a larger one are timed again."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...core.records import Candidate, Measurement, Problem, Target
from ...core.winner import fastest_first, latest
from ...store.reader import History
from ..measure.case import Case
from ..measure.outcome import may_pass_next_time


class Bottom(NamedTuple):
    problem: Problem
    legal: Sequence[Candidate]  # the default first
    timed: Collection[Candidate]
    failed: Collection[Candidate]

    def entrants(self, finalists: Sequence[Candidate], screened: Mapping[Candidate, Measurement]) -> list[Candidate]:
        """Given the larger problem's results: who is to be timed here, or nobody if all of them have been.

        A finalist that is illegal here gives its place to the next best.
        """
        legal = {*self.legal}
        by_merit = dict.fromkeys([*finalists, *(m.candidate for m in fastest_first(screened.values()))])
        chosen = [candidate for candidate in by_merit if candidate in legal][: len(finalists)]
        entrants = [c for c in dict.fromkeys([*chosen, *self.legal[:1]]) if c not in self.failed]
        if len(entrants) < 2 or all(candidate in self.timed for candidate in entrants):
            return []
        return entrants


def bottom_for(case: Case, target: Target, history: History, since: str = "") -> Bottom | None:
    """None if it was tuned in its own right, since a final among a few must not replace that."""
    if not all(final.is_bottom for final in history.finals):
        return None
    legal = case.candidates(target)
    rows = [m for m in history.rows if m.run.is_since(since) and m.candidate in legal and case.op.is_current(m)]
    known = [m for m in latest(rows).values() if not may_pass_next_time(m)]
    timed = {m.candidate for m in known if m.stage == "final"}
    last = max((final.run for final in history.finals), key=lambda run: run.age, default=None)
    if any(m.run == last and m not in rows for m in history.rows):
        timed = set()  # its winner may be of code that has changed
    return Bottom(case.problem, legal, timed, {m.candidate for m in known if m.failure})
