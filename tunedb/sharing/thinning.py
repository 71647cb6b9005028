"""Which of a problem's rows can go without changing what is served, or hardly."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import chain

from ..core.records import Batch, Candidate, Measurement, OpSpec, Target, Tuning
from ..core.winner import searches, unreplaced
from ..lookup.buckets import sizes_of
from ..lookup.ranking import passed, standings
from ..lookup.rejections import WRONG
from ..predict.neighbours import Neighbourhood
from ..predict.timings import Sizes
from .contents import Thin

SHORTLIST = 8  # a problem's best candidates, among which are those that it puts forward for its neighbours
RIVALS = 16  # a runner-up stays if it is on the shortlist of one of this many nearest problems
FEW = 2 * SHORTLIST  # so few rows of a problem, over all its runs, are not worth thinning
REGION = 512  # they are sought among at most this many, so that the time grows in step with the database


def only(batches: Iterable[Batch], keep: Callable[[Batch, Measurement], bool]) -> list[Batch]:
    """A batch goes with its last row, and stops being a tuning with its last finalist."""
    kept = []
    for batch in batches:
        if rows := [m for m in batch.rows if keep(batch, m)]:
            finals = {m.candidate for m in rows if m.stage == "final"} if batch.finished else set()
            if finals:
                default = batch.default if batch.default in finals else None
                kept.append(batch._replace(rows=rows, default=default, tried=batch.final.tried))
            else:
                kept.append(_unfinished(batch, rows))
    return kept


def _unfinished(batch: Batch, rows: Sequence[Measurement]) -> Batch:
    return Batch(batch.problem, batch.target, batch.run, rows, finished=False)


def apart(reverted: Collection[str], thin: Thin, thin_reverted: Thin) -> Thin:
    """A reverted run replaces nothing. Each is thinned by itself, since any one of them may come back."""

    def thin_apart(batches: Sequence[Batch]) -> Sequence[Batch]:
        counting = [batch for batch in batches if batch.run.original not in reverted]
        if len(counting) == len(batches):
            return thin(batches)
        kept = [*thin(counting)] if counting else []
        kept += [rest for batch in batches if batch.run.original in reverted for rest in thin_reverted([batch])]
        return sorted(kept, key=lambda batch: (repr(batch.target), batch.run.uid))

    return thin_apart


def current(batches: Sequence[Batch]) -> Sequence[Batch]:
    """Less what a later run on the same target has replaced. No choice changes, now or after a merge."""
    if len({batch.target for batch in batches}) == len(batches):
        return batches
    by_age = sorted(batches, key=lambda batch: batch.run.age)
    needed = _needed_finals(batches)
    last_word, last_screen, failed = {}, {}, set()
    for batch in by_age:
        for m in sorted(batch.rows, key=lambda m: m.stage == "final"):
            last_word[batch.target, m.candidate, m.source] = m
            if m.stage == "screen" and passed(m):
                last_screen[batch.target, m.candidate, m.source] = m
            elif not passed(m) and (batch.target, batch.run.uid) in needed:
                failed.add((batch.target, m.candidate, m.source))

    def keep(batch: Batch, m: Measurement) -> bool:
        key = batch.target, m.candidate, m.source
        if (batch.target, batch.run.uid) in needed and (m.stage == "final" or not passed(m)):
            return True
        if m is last_word[key] and (key in failed or not passed(m)):  # a failure, or what lifts one that stays
            return True
        return m is last_screen.get(key)

    return [
        batch if (batch.target, batch.run.uid) in needed else _unfinished(batch, batch.rows)
        for batch in only(batches, keep)
    ]


def _needed_finals(batches: Sequence[Batch]) -> set[tuple[Target, str]]:
    """The target and the run's uid of each."""
    by_target = defaultdict(list)
    for batch in batches:
        if batch.finished:
            by_target[batch.target].append(batch)
    return {
        (target, search.final.run.uid)
        for target, group in by_target.items()
        for search in unreplaced(searches([b.final for b in group], chain.from_iterable(b.rows for b in group)))
    }


def wrong_results(batches: Sequence[Batch]) -> list[Batch]:
    """The rejections that still stand, as no tuning. They outlast any thinning, since serving must know of them."""
    return [_unfinished(batch, batch.rows) for batch in only(current(batches), _is_wrong)]


def _is_wrong(batch: Batch, row: Measurement) -> bool:
    return row.failure in WRONG


class Contenders:
    """For each tuned problem of one op, the candidates whose times there interpolation may consult."""

    def __init__(self, spec: OpSpec, tunings: Iterable[Tuning]) -> None:
        groups: dict[object, dict[Sizes, Tuning]] = defaultdict(dict)
        for tuning in sorted(tunings, key=lambda tuning: tuning.run.age):
            groups[tuning.target, tuning.origin.traits][tuning.sizes] = tuning
        self._leaders = cache(_leaders)
        self._places: dict[object, tuple[Tuning, Neighbourhood]] = {}
        for key, points in groups.items():
            for region in Neighbourhood(spec, [*points.values()]).regions(REGION):
                around = Neighbourhood(spec, [tuning for tuning in region if not tuning.is_bottom])
                self._places |= {(key, tuning.sizes): (tuning, around) for tuning in region}

    def thin(self, batches: Sequence[Batch]) -> list[Batch]:
        """The finalists, the failures and the contenders of the finished tunings; the wrong results of the others."""
        problem, kept, batches = batches[0].problem, [], current(batches)
        rows = Counter[Target]()
        for batch in batches:
            rows[batch.target] += len(batch.rows)
        for batch in batches:
            if place := self._places.get(((batch.target, problem.traits), sizes_of(problem))):
                kept += [batch] if rows[batch.target] <= FEW else self._thinned(batch, *place)
            else:
                kept += wrong_results([batch])
        return kept

    def _thinned(self, batch: Batch, tuning: Tuning, around: Neighbourhood) -> list[Batch]:
        wanted = {tuning.default, *chain(*self._leaders(tuning))}
        wanted.update(*(self._leaders(rival)[0] for rival in around.nearest(tuning.sizes, RIVALS)))
        if not batch.run.origin:  # an imported table has every row in its final
            wanted.update(m.candidate for m in batch.rows if m.stage == "final")
        return only([batch], lambda _, m: m.candidate in wanted or not passed(m))


def _leaders(tuning: Tuning) -> tuple[list[Candidate], list[Candidate]]:
    """Its shortlist, and the best of each back end, to which a ban of another falls."""
    ranked = [m.candidate for m in standings(tuning).ranked]
    return ranked[:SHORTLIST], [*{c.backend: c for c in reversed(ranked)}.values()]
