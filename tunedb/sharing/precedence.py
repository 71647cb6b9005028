"""Which imported rows serve. Those of one command compete on their times, and outrank those of earlier commands."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from statistics import median

from ..core.records import Batch, Item, Measurement, Problem, Run, Target, Tuning
from ..core.stamps import ahead_of
from ..formats import vllm
from ..store.reader import key_of

log = logging.getLogger("tunedb")


class EarlierImports:
    """A stored run keeps its date, so that merging ignores order. To serve again, its rows need a new run."""

    def __init__(self, tunings: Iterable[Tuning]) -> None:
        self._uids: set[str] = set()
        self._latest = ""
        self._newest_first: dict[object, dict[str, None]] = defaultdict(dict)  # the runs' ids at each place
        for tuning in sorted((t for t in tunings if t.run.origin), key=lambda t: t.run.age, reverse=True):
            self._uids.add(tuning.run.uid)
            self._latest = max(self._latest, tuning.run.stamp)
            for subject in (key_of(tuning.problem), tuning.problem.op):
                self._newest_first[subject, tuning.target.gpu][tuning.run.uid] = None

    def outranked_by(self, items: Iterable[Item], several_files: bool) -> Iterator[Item]:
        """One command's items. Those of a single file are not held in memory."""
        together: dict[object, set[str]] = defaultdict(set)
        if several_files:
            items = [*_pooled(items)]
            for batch in (item for item in items if isinstance(item, Batch)):
                together[_place(batch)].add(batch.run.uid)
        for item in items:
            if isinstance(item, Batch):
                uid = self._uid(item, together.get(_place(item), ()))
                follows = ahead_of(item.run.started_at, [self._latest])
                item = item._replace(run=replace(item.run, uid=uid, follows=follows or None))
            yield item

    def _uid(self, batch: Batch, together: Collection[str]) -> str:
        """That of its last import, if no other command has come after it; or else a new one."""
        first = batch.run.uid
        for uid in self._newest_first.get(_place(batch), ()):
            if uid.partition(".")[0] == first:
                return uid
            if uid.partition(".")[0] not in together:
                break
        uids = (f"{first}.{number}" if number else first for number in count())
        return next(uid for uid in uids if uid not in self._uids)


def _place(batch: Batch) -> object:
    """An engine's file is written back whole, so it is never renewed in part."""
    return batch.problem.op if batch.run.origin in vllm.ORIGINS else key_of(batch.problem), batch.target.gpu


def _pooled(items: Iterable[Item]) -> Iterator[Item]:
    """Only one run's rows compete, so a problem that is in several files gets a run of them all."""
    problems: dict[tuple[Problem, Target], list[Batch]] = defaultdict(list)
    for item in items:
        if isinstance(item, Batch) and item.run.origin not in vllm.ORIGINS:
            problems[item.problem, item.target].append(item)
        else:
            yield item
    for (problem, _), batches in problems.items():
        runs = sorted({batch.run.uid: batch.run for batch in batches}.values(), key=lambda run: run.uid)
        if len(runs) == 1:
            yield from batches
            continue
        repeats = defaultdict(list)
        for row in (row for batch in batches for row in batch.rows):
            repeats[row.candidate].append(row)
        run, rows = _joint(runs), [*map(_median, repeats.values())]
        if len(rows) > 1 and all(row.samples == 0 for row in rows):
            log.warning(
                "%s name different winners of %s, with no times. Import the right one again", run.label, problem
            )
        yield batches[0]._replace(run=run, rows=rows)


def _joint(runs: Sequence[Run]) -> Run:
    uid = hashlib.sha256(" ".join(run.uid for run in runs).encode()).hexdigest()[:32]
    return replace(runs[0], uid=uid, label=", ".join(sorted(run.label or "" for run in runs))[:1000])


def _median(rows: Sequence[Measurement]) -> Measurement:
    """Of one candidate's rows, unless one of them failed."""
    failed, times = [row for row in rows if row.failure], [row.time_us for row in rows if row.time_us]
    if failed or not times or len(rows) == 1:
        return (failed or rows)[0]
    return rows[0]._replace(time_us=median(times), spread_us=None, samples=len(times))
