"""Which candidates were seen to be wrong or to do harm, in any layer, whether or not their tuning reached a final."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ..core.checks import Overrule
from ..core.records import Candidate, Measurement, Problem, Target
from ..store.reader import ProblemKey, Reader, key_of
from . import staleness
from .ranking import passed

WRONG = ("wrong", "unstable", "overrun")
HARMFUL = ("crash", "timeout")
UNSAFE = (*WRONG, *HARMFUL)


class Viewpoint(NamedTuple):
    """Who asks. `is_current` tells whether a row is of today's code, where the op's code is at hand."""

    target: Target
    is_current: Callable[[Measurement], bool] | None = None
    overrule: Overrule | None = None

    def is_of_this_code(self, row: Measurement) -> bool:
        return self.is_current is None or self.is_current(row)


class Rejection(NamedTuple):
    """One that `holds` is of a wrong result, on this GPU, from this code and by this check. Any other is a warning."""

    row: Measurement
    holds: bool

    @property
    def reason(self) -> str:
        return self.row.reason or str(self.row.failure)


class Rejections:
    """Only a pass on the same problem lifts a rejection, and an imported or reverted row never does.

    What a reverted run saw is a warning. Its machine may have been at fault, and so may the candidate.
    """

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = readers
        self._failed: dict[Reader, dict[str, dict[Candidate, list[ProblemKey]]]] = defaultdict(dict)
        self._rows: dict[Reader, dict[ProblemKey, list[tuple[Target, Measurement]]]] = defaultdict(dict)
        self._reverted: frozenset[str] | None = None

    def forget(self, reader: Reader) -> None:
        self._reverted = None
        self._failed.pop(reader, None)
        self._rows.pop(reader, None)

    def at(self, problem: Problem, viewpoint: Viewpoint) -> dict[Candidate, Rejection]:
        """This reads only the problem's own rows, unless `anywhere` has read its op's already."""
        key, candidates = key_of(problem), set[Candidate]()
        for reader in self._readers:
            if problem.op in self._failed[reader]:
                candidates.update(c for c, keys in self._failed[reader][problem.op].items() if key in keys)
            else:
                candidates.update(candidate for _, candidate in reader.failed(problem.op, UNSAFE, key))
        found = {candidate: self._last_word(key, candidate, viewpoint) for candidate in sorted(candidates)}
        return {candidate: rejection for candidate, rejection in found.items() if rejection}

    def anywhere(self, op: str, viewpoint: Viewpoint, failures: Collection[str]) -> dict[Candidate, Rejection]:
        """Each candidate that has one of these failures on any problem."""
        found: dict[Candidate, Rejection] = {}
        for reader in self._readers:
            for candidate, keys in self._failed_in(reader, op).items():
                words = (self._last_word(key, candidate, viewpoint) for key in keys)
                if rejection := next((word for word in words if word and word.row.failure in failures), None):
                    found.setdefault(candidate, rejection)
        return found

    def _failed_in(self, reader: Reader, op: str) -> dict[Candidate, list[ProblemKey]]:
        if op not in self._failed[reader]:
            keys: dict[Candidate, list[ProblemKey]] = {}
            for key, candidate in reader.failed(op, UNSAFE):
                keys.setdefault(candidate, []).append(key)
            self._failed[reader][op] = keys
        return self._failed[reader][op]

    def _last_word(self, key: ProblemKey, candidate: Candidate, viewpoint: Viewpoint) -> Rejection | None:
        words = []
        for reader in self._readers:
            if key not in self._rows[reader]:
                self._rows[reader][key], self._reverted = reader.on_every_target(key), None
            words += [(target, row) for target, row in self._rows[reader][key] if row.candidate == candidate]
        if (reverted := self._reverted) is None:
            reverted = self._reverted = self._readers[0].reverted()
        counting = [(target, row) for target, row in words if row.run.original not in reverted]
        if rejection := _judged(counting, viewpoint):
            return rejection
        doubts = [(target, row) for target, row in words if row.run.original in reverted and row.failure]
        warning = _judged(counting + doubts, viewpoint) if doubts else None
        return warning._replace(holds=False) if warning else None


def _judged(rows: Sequence[tuple[Target, Measurement]], viewpoint: Viewpoint) -> Rejection | None:
    """Today's code counts most, then the closest target, and then the latest run."""
    words = [(target, row) for target, row in rows if row.failure in UNSAFE or _vouches(row)]
    if not words:
        return None
    words.sort(key=lambda word: (word[1].run.age, repr(word[0]), word[1].stage == "final"), reverse=True)
    target, row = min(
        words,
        key=lambda word: (not viewpoint.is_of_this_code(word[1]), staleness.distance(word[0], viewpoint.target)),
    )
    overrule = viewpoint.overrule
    if not row.failure or (overrule and overrule.off and row.failure in WRONG):
        return None
    is_alike = staleness.same_gpu(target, viewpoint.target) and row.run.method.endswith(str(overrule or ""))
    is_todays = bool(row.run.origin) or viewpoint.is_of_this_code(row)
    return Rejection(row, row.failure in WRONG and is_alike and is_todays)


def _vouches(row: Measurement) -> bool:
    return passed(row) and not row.run.origin


def listed(reasons: Mapping[Candidate, str]) -> str:
    """Those with one reason are named together."""
    by_reason = defaultdict(list)
    for candidate, reason in reasons.items():
        by_reason[reason].append(str(candidate))
    text = "; ".join(f"{' and '.join(names)}: {reason}" for reason, names in by_reason.items())
    return "".join(filter(str.isprintable, text))  # the file may be a stranger's
