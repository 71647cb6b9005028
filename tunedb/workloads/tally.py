"""Counting calls. `stats`, `metrics`, `tunedb record` and `TUNEDB_RECORD` all get their counts from here.

A warm call only ticks its tally, which takes no lock and is exact under threads. Whoever wants the counts settles the
tallies that have ticked since. The others are known only to their plans, so they go when those do.
"""

import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle, repeat
from operator import length_hint
from typing import NamedTuple

from ..core import settings
from ..core.records import Match, Problem
from ..lookup.offers import MISSES, Offer
from . import call_counts, record_folder
from .workload import chain_of, line_of

MATCHES = ("pinned", "exact", "bucket", *MISSES)
COUNTERS = (*MATCHES, "stale", "compiles", "benchmarks")
SETTLE_EVERY = 64  # new tallies, so that those of dropped plans do not pile up


class Call(NamedTuple):
    """A problem, and how it is served."""

    problem: Problem
    match: Match
    stale: tuple[str, ...] = ()

    @classmethod
    def of(cls, problem: Problem, offer: Offer) -> "Call":
        return cls(problem, offer.match, tuple(offer.stale))


class Totals:
    """One op's."""

    def __init__(self) -> None:
        self.signatures: Counter[str] = Counter()  # by match, and `stale`
        self.calls: Counter[str] = Counter()  # the same, and `misses`
        self.stale_calls: Counter[str] = Counter()  # by cause
        self.work: Counter[str] = Counter()  # `compiles` and `benchmarks`

    def copy(self) -> "Totals":
        copy = Totals()
        vars(copy).update({name: counts.copy() for name, counts in vars(self).items()})
        return copy


class Tally(Iterator[None]):
    """Counts the runs of something that makes these calls each time: a plan, a kernel's launch, or a graph.

    `next(tally.ticks)` counts one. After a settling, `ticks` is the tally itself, which has a run's bookkeeping in
    `__next__`. From then on it is an iterator in C, which costs a warm call a quarter of what any function would.
    """

    __slots__ = "_counter", "_left", "calls", "chain", "ticks"

    def __init__(self, calls: Mapping[Call, int], chain: str | None = None) -> None:
        self.calls, self.chain, self._left = calls, chain, sys.maxsize
        self._counter = repeat(None, self._left)
        self.ticks: Iterator[None] = self
        if next(_turns) == 0:
            settle()

    def count(self) -> None:
        """For a caller that keeps a function, and not the tally."""
        next(self.ticks)

    def take(self) -> int:
        """Its runs since this was last asked."""
        self.ticks = self
        before, self._left = self._left, length_hint(self._counter)
        return before - self._left

    def __next__(self) -> None:
        policy = settings.policy()
        with _lock:
            if _captures and _is_captured(self.calls):
                return
            next(self._counter)
            if not _captures:
                self.ticks = self._counter
            _unsettled.add(self)  # at once, since a signal's handler may settle, and another thread may fork
            if policy.record_folder:
                record_folder.keeper(policy.record_folder, settle)
            if policy.recording:
                settle()


class Capture:
    """A graph that is being captured. `is_capturing()` tells whether a call made just now is captured, and not run."""

    def __init__(self, is_capturing: Callable[[], bool]) -> None:
        self.is_capturing, self.thread = is_capturing, threading.get_ident()
        self.calls: Counter[Call] = Counter()
        self.order: list[Problem] = []
        with _lock:
            _captures.append(self)
            settle()  # so that every tick asks where it belongs

    def end(self) -> Tally | None:
        """What counts the graph's replays, if it holds any call."""
        with _lock:
            _captures.remove(self)
        return Tally(self.calls, chain_of(self.order)) if self.calls else None


_lock = threading.RLock()
_totals: dict[str, Totals] = defaultdict(Totals)
_unsettled: set[Tally] = set()
_captures: list[Capture] = []
_turns = cycle(range(SETTLE_EVERY))


def stats(*, calls: bool = False) -> dict[str, dict[str, int]]:
    """For each op that was called: its signatures by match, how many were stale, and its compiles and benchmarks.

    calls: count every call, replays of CUDA graphs included, in place of each signature once.
    """
    found = {}
    for op, own in totals().items():
        if calls or own.work:  # a compiled graph may count an op's calls, and yet never run it
            counts = own.work + (own.calls if calls else own.signatures)
            found[op] = {name: counts[name] for name in COUNTERS}
    return found


def totals() -> dict[str, Totals]:
    """As of now, in the order in which the ops were first called."""
    with _lock:
        settle()
        return {op: own.copy() for op, own in _totals.items()}


def add_signature(call: Call) -> None:
    with _lock:
        signatures = _totals[call.problem.op].signatures
        signatures[call.match] += 1
        signatures["stale"] += bool(call.stale)


def add_work(op: str, name: str, count: int) -> None:
    with _lock:
        _totals[op].work[name] += count


def settle() -> None:
    with _lock:
        for tally in [*_unsettled]:
            runs = tally.take()
            _unsettled.discard(tally)
            for call, count in tally.calls.items():
                _add(call, runs * count)
            if tally.chain and (folder := settings.policy().record_folder):
                record_folder.keeper(folder, settle).add(tally.chain, runs)


def reset() -> None:
    """Forget all that was counted."""
    with _lock:
        while _unsettled:
            _unsettled.pop().take()
        _totals.clear()


def _add(call: Call, count: int) -> None:
    problem, own, policy = call.problem, _totals[call.problem.op], settings.policy()
    own.calls[call.match] += count
    if call.stale:
        own.calls["stale"] += count
        own.stale_calls.update(dict.fromkeys(call.stale, count))
    if not problem.work:  # there is nothing to tune in an empty problem
        return
    if call.match in MISSES:
        own.calls["misses"] += count
    if policy.recording:
        call_counts.add(policy.recording, problem, count)
    if policy.record_folder:
        record_folder.keeper(policy.record_folder, settle).add(line_of(problem), count)


def _is_captured(calls: Mapping[Call, int]) -> bool:
    """If so, they count when the graph is replayed. Even if it never is, a workload lists their problems.

    Other threads may be running calls meanwhile, or capturing too. A backward pass is captured on autograd's thread.
    """
    own = [capture for capture in _captures if capture.thread == threading.get_ident()]
    capture = (own or _captures)[-1]
    if not capture.is_capturing():
        return False
    for call in calls.keys() - capture.calls.keys():
        _add(call, 0)
    capture.calls.update(calls)
    capture.order += [call.problem for call in calls if call.problem.work]
    return True


def _after_fork() -> None:
    """A child counts its own calls alone, or sums over processes would hold the parent's twice."""
    global _lock
    _lock, ops = threading.RLock(), [op for op, own in _totals.items() if own.work]
    reset()
    for op in ops:
        add_work(op, "compiles", 0)


os.register_at_fork(after_in_child=_after_fork)
