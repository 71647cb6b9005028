"""Which of a program's launches are tuned or recorded beyond their author's choice, and how long they last.

A bucket's first launch is searched. Later ones at new sizes check what won. Where a kernel loads its bounds, the first
may be a warm-up on dummy lengths, so a launch that lasts far longer has its bucket searched again.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..core import callbacks, settings
from ..lookup.buckets import sizes_of
from ..lookup.widened import adds_to, has_spans
from ..predict.timings import Sizes
from ..runtime import devices, serving
from ..workloads import tally
from .call import Checking, KernelCall
from .launcher import Keywords
from .replay import recorder
from .tensors import map_tensors
from .widening.call import Listing, WidenedCall

log = logging.getLogger("tunedb")

OUTGROWN, OUTGROWN_US = 2, 20  # a launch that lasts so many times longer, and so much more, has other work to do
MOST_SEARCHES = 5  # of one bucket
SPARSER = 8  # a launch is timed once their count has grown by one part in so many
HOLD_CYCLES = 4_000_000  # for which the GPU waits before a timed launch, so that the host is not timed


class Author(NamedTuple):
    """What lies above a kernel. The functions of a launch take its arguments, keywords and grid."""

    owner: Any  # whose `best_config` follows the choice
    checking: Callable[[str], Checking]  # by the op's name
    is_asked: bool  # by `widen=True`
    has_list: bool = False
    listing: Callable[[Sequence[Any], Keywords, Any], Listing] = lambda args, keywords, grid: Listing()
    listed_call: Callable[[Sequence[Any], Keywords, Any], KernelCall | None] = lambda args, keywords, grid: None


def is_wanted(is_asked: bool) -> bool:
    """Whether this process tunes or records such a kernel beyond its author's choice."""
    policy = settings.policy()
    return (is_asked or policy.widens) and bool(policy.tunes or policy.recording)


def is_capturing(index: int) -> bool:
    return index >= 0 and devices.is_capturing()


@dataclass
class _Bucket:
    points: list[Sizes] = field(default_factory=list)
    launches: int = 0
    next_timed: int = 0
    time_us: float | None = None  # of the launch that stands for it
    searches: int = 0
    is_outgrown: bool = False
    untimed: Path | None = None  # the file of a recorded launch that has no time yet


class Tuner:
    """For one kernel. `forget` drops its choices, and `recall` brings its next launches here again."""

    def __init__(self, name: str, author: Author, forget: Callable[[], None], recall: Callable[[], None]) -> None:
        self._name, self._author, self._forget, self._recall = name, author, forget, recall
        self._buckets: dict[object, _Bucket] = {}
        self._said: set[str] = set()

    @property
    def is_active(self) -> bool:
        return is_wanted(self._author.is_asked)

    def clear(self) -> None:
        self._buckets.clear()

    def leave(self, reason: str) -> None:
        message = f"the kernel {self._name} is left as its author launches it, since {reason}"
        if self.is_active and message not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    def before(self, call: WidenedCall, index: int, launch: tuple[Sequence[Any], Keywords, Any]) -> None:
        """`launch` is as the program gave it."""
        if not self.is_active:
            return
        if call.refusal:
            self.leave(call.refusal)
            return
        state, sizes = self._buckets.setdefault(call.bucket(index), _Bucket()), sizes_of(call.problem)
        may_span = has_spans(call.op.spec) and not self._author.has_list
        if not call.has_work or not (state.is_outgrown or adds_to(state.points, sizes, may_span)):
            return
        if is_capturing(index):
            if not state.points:
                self.leave("nothing can be tuned inside a CUDA graph capture")
            return
        policy, is_search = settings.policy(), state.is_outgrown or not state.points
        if policy.replay:
            args, keywords, grid = _with_descriptors_copied(*launch)
            listed = self._author.listed_call(args, keywords, grid)
            listing = self._author.listing(args, keywords, grid) if self._author.has_list else None
            state.untimed = recorder.record_widened(call, listed, listing, policy.replay, state.is_outgrown)
        elif policy.tunes:
            self._tune(replace(call, is_outgrown=state.is_outgrown), index, state, is_search)
        state.points.append(sizes)
        if is_search:
            state.searches += 1
        state.is_outgrown = False

    def _tune(self, call: WidenedCall, index: int, state: _Bucket, is_search: bool) -> None:
        target = devices.target_at(index)
        if not settings.policy().job and next(call.offers(target, serving.databases())).match != "default":
            return
        tally.add_work(call.problem.op, "benchmarks", callbacks.tune_now(call, devices.device_at(index)))
        serving.reread()
        self._forget()
        if is_search:
            state.time_us = call.stored_for(index).longest_us()

    def timed(self, call: WidenedCall, index: int, launch: Callable[[], Any]) -> Any:
        """Launches it, with a stopwatch if that is due."""
        if not self.wants_next(call, index) or is_capturing(index):
            return launch()
        state = self._buckets[call.bucket(index)]
        if state.untimed and index >= 0:
            call.own_binary(devices.target_at(index)).load(index)
        compiled, time_us = _stopwatch(launch, index)
        state.next_timed = state.launches + 1 + state.launches // SPARSER
        file, state.untimed = state.untimed, None
        if time_us is None:
            return compiled
        if file:
            recorder.note_time(file, time_us)
            state.time_us = max(time_us, state.time_us or 0)
        elif state.time_us and time_us > OUTGROWN * state.time_us + OUTGROWN_US:
            state.is_outgrown = True
            self._recall()
        return compiled

    def wants_next(self, call: WidenedCall, index: int) -> bool:
        """Whether the next launch of this bucket must come here."""
        if (state := self._buckets.get(call.bucket(index))) is None:
            return False
        is_due = _is_watched(call, state) and state.launches >= state.next_timed
        return bool(state.untimed) or state.is_outgrown or is_due

    def counting(self, call: WidenedCall, index: int, count: Callable[[], None]) -> Callable[[], None]:
        """What to call after each launch."""
        state, recall = self._buckets.get(call.bucket(index)), self._recall
        if state is None or not _is_watched(call, state):
            return count

        def count_and_watch() -> None:
            count()
            state.launches += 1
            if state.launches == state.next_timed:
                recall()

        return count_and_watch


def _with_descriptors_copied(args: Sequence[Any], keywords: Keywords, grid: Any) -> tuple[list[Any], Keywords, Any]:
    """The hooks of a list's other configs shape them, and the program's launch is yet to come."""

    def copied(value: Any) -> Any:
        return map_tensors("", value, lambda name, tensor: tensor)

    return [*map(copied, args)], {name: copied(value) for name, value in keywords.items()}, grid


def _is_watched(call: WidenedCall, state: _Bucket) -> bool:
    policy = settings.policy()
    return bool(policy.job or policy.replay) and call.usage.loads_bounds and state.searches < MOST_SEARCHES


def _stopwatch(launch: Callable[[], Any], index: int) -> tuple[Any, float | None]:
    """Its result, and its time in microseconds unless the GPU had to wait for the host."""
    if index < 0:
        started = time.perf_counter()
        return launch(), (time.perf_counter() - started) * 1e6
    start, end = devices.new_event(), devices.new_event()
    devices.spin(HOLD_CYCLES)
    start.record()
    compiled = launch()
    end.record()
    was_late = start.query()
    end.synchronize()
    return compiled, None if was_late else start.elapsed_time(end) * 1e3
