"""Which of a problem's rows can go without changing what is served, or hardly."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ..records import Batch, Candidate, Measurement, OpSpec, Target, Tuning
from .interpolation import SHORTLIST, Interpolator, Sizes, sizes_of
from .ranking import passed, standings

RIVALS = 12  # a runner-up stays if it is on the shortlist of one of this many nearest problems
REGION = 512  # they are sought among at most this many, so that the time grows in step with the database


def only(batches: Iterable[Batch], keep: Callable[[Batch, Measurement], bool]) -> list[Batch]:
    """A batch goes with its last row, and stops being a tuning with its last finalist."""
    kept = []
    for batch in batches:
        if rows := [m for m in batch.rows if keep(batch, m)]:
            finals = {m.candidate for m in rows if m.stage == "final"} if batch.finished else set()
            default = batch.default if batch.default in finals else None
            kept.append(Batch(*batch[:3], rows, bool(finals), default, bool(finals) and batch.exhaustive))
    return kept


def current(batches: Sequence[Batch]) -> Sequence[Batch]:
    """Less what a later run on the same target has replaced. No choice changes."""
    if len({batch.target for batch in batches}) == len(batches):
        return batches
    by_age = sorted(batches, key=lambda batch: batch.run.age)
    last_final = {batch.target: batch for batch in by_age if batch.finished}
    last_word, last_screen = {}, {}
    for batch in by_age:
        for m in sorted(batch.rows, key=lambda m: m.stage == "final"):
            last_word[batch.target, m.candidate, m.source] = m
            if m.stage == "screen" and passed(m):
                last_screen[batch.target, m.candidate, m.source] = m

    def keep(batch: Batch, m: Measurement) -> bool:
        key = batch.target, m.candidate, m.source
        if m.stage == "final" and batch is last_final.get(batch.target):
            return True
        return m is (last_screen.get(key) if passed(m) else last_word[key])

    return only(batches, keep)


class Contenders:
    """For each tuned problem of one op, the candidates whose times there interpolation may consult."""

    def __init__(self, spec: OpSpec, tunings: Iterable[Tuning]) -> None:
        groups: dict[object, dict[Sizes, Tuning]] = defaultdict(dict)
        for tuning in sorted(tunings, key=lambda tuning: tuning.run.age):
            groups[tuning.target, tuning.origin.traits][tuning.sizes] = tuning
        self._wanted: dict[object, Collection[Candidate]] = {}
        for key, points in groups.items():
            for sizes, wanted in _wanted(spec, [*points.values()]):
                self._wanted[key, sizes] = wanted

    def thin(self, batches: Sequence[Batch]) -> list[Batch]:
        """The finalists, the failures and the contenders of the finished tunings."""
        problem = batches[0].problem
        wanted: dict[Target, Collection[Candidate] | None] = {
            batch.target: self._wanted.get(((batch.target, problem.traits), sizes_of(problem))) for batch in batches
        }
        kept = []
        for batch in current(batches):
            if (found := wanted[batch.target]) is not None:
                # An imported table has every row in its final.
                whole = {m.candidate for m in batch.rows if m.stage == "final" and not batch.run.origin}.union(found)
                kept += only([batch], lambda _, m, whole=whole: m.candidate in whole or not passed(m))  # type: ignore[misc]
        return kept


def _wanted(spec: OpSpec, points: Sequence[Tuning]) -> Iterator[tuple[Sizes, Collection[Candidate]]]:
    for region in Interpolator(spec, None, points, standings).regions(REGION):
        shortlists, own, everything = {}, {}, {}
        for tuning in region:
            ranked = [m.candidate for m in standings(tuning).ranked]
            shortlists[tuning], everything[tuning] = ranked[:SHORTLIST], len(ranked) <= SHORTLIST
            # A ban of one back end falls to the best of the next.
            own[tuning] = {*{c.backend: c for c in reversed(ranked)}.values(), *filter(None, [tuning.default])}
        around = Interpolator(spec, None, region, standings)
        for tuning in region:
            rivals = [] if everything[tuning] else [rival for _, rival in around.nearest(tuning.sizes, RIVALS)]
            yield tuning.sizes, tuple(own[tuning].union(shortlists[tuning], *(shortlists[rival] for rival in rivals)))
