"""Widening a replay folder in stages: the authors' lists, a search of each bucket, and its other sizes.

Each stage is an ordinary job. It needs the one before: a list's winner is the launch to beat, and the other sizes
check what the search found.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..core.errors import TunedbError
from ..core.records import Problem
from ..dropin.widening.call import WidenedCall
from ..report.results import JobReport, Result
from ..store.writer import Writer
from ..workloads.replay_folder import WIDENED, Recorded
from .measure.replay_case import ReplayCase, cases_of
from .options import Options
from .reports import add_to
from .selection import Selection

log = logging.getLogger("tunedb")

FOR_OTHER_SIZES = 0.15  # of what is left of a budget after the lists
PLAIN_FIRST = 1 / 3  # where the lists' share is less, the program spends most of its time in plain kernels
SHORTEST_S = 1e-3  # a budget that is spent still gets one result

Job = Callable[[Selection, Options], JobReport]


def with_every_call_widened(calls: Sequence[Recorded]) -> list[Recorded]:
    """A recording that was not made for it has only the kernels with lists, and only their listed configs."""
    chosen = [call.entry[WIDENED]["chosen_by"] for call in calls if WIDENED in call.entry]
    lacking = [call for call in calls if WIDENED not in call.entry and call.name not in chosen]
    if lacking and not chosen:
        log.warning("the folder was recorded without --widen, so it has no plain kernel and no new combination")
    return [*calls, *(call.widened(has_list=True, listed=None, chosen_by=call.name) for call in lacking)]


def tune_in_stages(job: Job, selection: Selection, options: Options) -> JobReport:
    started, report = time.monotonic(), JobReport(options.path, "", 0, 0)
    widened = [call for call in selection.calls if WIDENED in call.entry]
    first = selection._replace(calls=[call for call in selection.calls if WIDENED not in call.entry])

    def stage(selection: Selection, share: float, shard: tuple[int, int] = (0, 1)) -> list[Result]:
        if report.interrupted or not (selection.calls or selection.lines):
            return []
        budget_s = None
        if options.budget_s:
            left = options.budget_s - (time.monotonic() - started)
            if left <= 0 and report.results:
                return []
            budget_s = max(share * left, SHORTEST_S)
        done = job(selection, replace(options, shard=shard, budget_s=budget_s))
        done.candidates = max(done.candidates, done.timed)  # a descent finds more as it goes
        add_to(report, done)
        return done.results

    if not options.dry_run:
        with Writer(options.path):  # an empty shard still leaves a file to merge
            pass
    for_lists = _share_of_the_lists(first, widened)
    if options.budget_s and (first.calls or first.lines) and for_lists < PLAIN_FIRST:
        plain = _groups([*_with_winners(widened, [], options)])
        stage(Selection(calls=[group[0].recorded for group in plain]), 1 - 2 * for_lists)
        for_lists = 0.5
    listed = stage(first, for_lists, options.shard)
    groups = _groups([*_with_winners(widened, listed, options)])
    if not groups and not report.results and options.shard == (0, 1):
        raise TunedbError("none of the folder's calls can be replayed here")
    for_searches = 1 - FOR_OTHER_SIZES if any(group[1:] for group in groups) else 1.0
    found = stage(Selection(calls=[group[0].recorded for group in groups]), for_searches)
    stage(Selection(calls=[call for group in groups for call in _other_sizes(group, found)]), 1.0)
    return report


def _share_of_the_lists(first: Selection, widened: Sequence[Recorded]) -> float:
    """A kernel's list gets as much time as its widening. Declared ops get as much as all the kernels."""
    total = sum(call.spent_us for call in widened) or 1.0
    lists = sum(call.spent_us for call in widened if call.entry[WIDENED]["chosen_by"])
    weight = lists + (total if first.lines else 0)
    return max(weight / (weight + total), 0.1)


def _with_winners(calls: Sequence[Recorded], listed: Sequence[Result], options: Options) -> Iterator[Recorded]:
    """This shard's. A call goes where its list was tuned, once for each config that won there."""
    part, parts = options.shard
    kernels = [*dict.fromkeys(call.entry["op"] for call in calls)]
    for call in calls:
        chosen_by = call.entry[WIDENED]["chosen_by"]
        if chosen_by is None or options.dry_run:
            if kernels.index(call.entry["op"]) % parts == part:
                yield call
            continue
        winners = [result.config for result in listed if {"op": result.op, "shape": result.shape} == chosen_by]
        for place, config in enumerate(winners):
            if config is not None and config not in winners[:place]:
                yield call.widened(own=config)


def _groups(calls: Sequence[Recorded]) -> list[list[ReplayCase]]:
    """By bucket, with the longest launch first. The buckets keep their order."""
    groups: dict[object, dict[Problem, ReplayCase]] = defaultdict(dict)
    for case in cases_of(calls):
        assert isinstance(case.call, WidenedCall)
        groups[case.call.bucket(0)].setdefault(case.problem, case)
    return [sorted(group.values(), key=lambda case: -case.recorded.time_us) for group in groups.values()]


def _other_sizes(group: Sequence[ReplayCase], found: Sequence[Result]) -> list[Recorded]:
    lead, *others = group
    own = next(iter(lead.call.configs)).config
    winners = [r.config for r in found if (r.op, r.shape) == (lead.problem.op, lead.problem.shape)]
    gains = [config for config in winners if config not in (None, own)]
    return [case.recorded.widened(only=gains) for case in others] if gains else []
