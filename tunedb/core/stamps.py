"""Putting runs, pins, bans and reverts in order, though they come from machines whose clocks disagree.

A stamp is the moment of writing by the writer's clock. Before it stand any moments of the latest stamp that the writer
could see which that clock had not reached yet. So as text, a stamp sorts after all that its writer saw, and those
written after one wrong date still sort among themselves by their own dates.
"""

from collections.abc import Iterable
from itertools import takewhile
from typing import TypeVar

from .records import Override, Revert, now

Decision = TypeVar("Decision", Override, Revert)


def ahead_of(moment: str, stamps: Iterable[str]) -> str:
    """What must stand before `moment` for it to sort after these. That is nothing, unless a clock is wrong."""
    latest = max(stamps, default="")
    return " ".join(takewhile(lambda part: part >= moment, latest.split(" ")))


def stamp_after(stamps: Iterable[str]) -> str:
    moment = now()
    return f"{ahead_of(moment, stamps)} {moment}".lstrip()


def in_force(decisions: Iterable[Decision]) -> list[Decision]:
    """The last word on each subject, unless that lifts it. They keep their order."""
    distinct = dict.fromkeys(decisions)
    last = {d.subject: d for d in sorted(distinct, key=lambda d: (d.stamp, not d.lifted))}
    return [d for d in distinct if last[d.subject] == d and not d.lifted]


def reverted_by(reverts: Iterable[Revert]) -> frozenset[str]:
    """The uids of the runs that do not count."""
    return frozenset(revert.uid for revert in in_force(reverts))
