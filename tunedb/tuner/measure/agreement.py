"""Where a kernel has no reference and its configs disagree: whose result counts as right, and what cannot be said."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ...core.checks import NO_MAJORITY, UNLIKE_THE_DEFAULT, Check
from ...core.records import Candidate, Measurement
from ...core.winner import time_of
from .case import Case, Consensus, Reason
from .footprint import Finding
from .kernel_check import MAX_CAMPS
from .outcome import Outcome
from .worker import Client, Worker

Row = TypeVar("Row", Measurement, Outcome)
Compare = Callable[[Candidate, Sequence[Candidate], Sequence[str]], list[dict[str, Finding]] | Outcome]
Result = tuple[Consensus | None, dict[Candidate, Outcome]]


def vote(client: Client, voters: Sequence[Candidate]) -> Result:
    return count_votes(lambda voter, rivals, left_out: client.attempt(Worker.compare, voter, rivals, left_out), voters)


def count_votes(compare: Compare, voters: Sequence[Candidate]) -> Result:
    """Also gives the failures of those that could not vote. Each tensor that is left out means a new count.

    With no majority, the first of the voters that is not plainly wrong leads.
    """
    left_out: dict[str, Reason] = {}
    failures: dict[Candidate, Outcome] = {}
    while True:
        count = _Count()
        for voter in (voter for voter in voters if voter not in failures):
            found = compare(voter, [voter, *count.rivals], [*left_out])
            if isinstance(found, Outcome):
                failures[voter] = found
            else:
                count.add(voter, found[0], dict(zip(count.rivals, found[1:], strict=True)))
        if not (undecided := count.undecided()):
            break
        left_out |= undecided
    if not (camps := count.standing()):
        return None, failures
    leader, split = camps[0], ""
    if camps[1:]:
        sizes = " to ".join(str(count.sizes[camp]) for camp in camps)
        split = f"the vote on {', '.join(count.disputed('different', 'shorter', 'longer'))} was split, {sizes}"
    if not count.is_clear():
        leader, split = min(camps, key=voters.index), f"{split}, and {NO_MAJORITY}"
    return Consensus(leader, tuple(left_out.items()), split), failures


class _Count:
    """A camp is the configs that give one result, and is named after the first."""

    def __init__(self) -> None:
        self.sizes, self._unsteady, self._voters = Counter[Candidate](), Counter[str](), 0
        self._short: set[Candidate] = set()  # camps that drop a tail of what another writes
        self._disputes: list[tuple[set[Candidate], Mapping[str, Finding]]] = []

    @property
    def rivals(self) -> list[Candidate]:
        return [camp for camp, _ in self.sizes.most_common(MAX_CAMPS)]

    def add(self, voter: Candidate, own: Mapping[str, Finding], others: dict[Candidate, Mapping[str, Finding]]) -> None:
        self._voters += 1
        if unsteady := [name for name, finding in own.items() if not finding.agrees]:
            self._unsteady.update(unsteady)
            return
        kinds = {camp: {f.kind for f in found.values() if not f.agrees} for camp, found in others.items()}
        home = next((camp for camp in others if not kinds[camp]), voter)
        self.sizes[home] += 1
        if home != voter:
            return
        for camp in others:
            if kinds[camp] in ({"shorter"}, {"longer"}):
                self._short.add(voter if "shorter" in kinds[camp] else camp)
            elif "unsteady" in kinds[camp]:
                self._short.add(voter)
            else:
                self._disputes.append(({voter, camp}, others[camp]))

    def standing(self) -> list[Candidate]:
        """The largest first."""
        return [camp for camp, _ in self.sizes.most_common() if camp not in self._short]

    def disputed(self, *kinds: str) -> list[str]:
        live = (found for pair, found in self._disputes if not pair & self._short)
        return sorted({name for found in live for name, finding in found.items() if finding.kind in kinds})

    def undecided(self) -> dict[str, Reason]:
        if noisy := [name for name, count in self._unsteady.items() if 2 * count > self._voters or not self.sizes]:
            return dict.fromkeys(noisy, "unsteady")
        return dict.fromkeys(self.disputed("layout"), "layout")

    def is_clear(self) -> bool:
        """A majority decides, and so do the only configs that agree with any other."""
        largest, *others = [self.sizes[camp] for camp in self.standing()]
        return largest > sum(others) or largest > max(others) == 1


def entrants(
    case: Case, order: Sequence[Candidate], screened: Mapping[Candidate, Measurement], check: Check | None
) -> Mapping[Candidate, Measurement]:
    """Those that may enter the final. Where the check could not decide, that is the author's first that passed."""
    if check is None:
        return screened
    if check.basis == "unchecked" and not case.overrule:
        first = next(candidate for candidate in order if candidate in screened)
        return {first: screened[first]}
    gaining = gains(case, order[0], screened)
    return {candidate: row for candidate, row in gaining.items() if UNLIKE_THE_DEFAULT not in (row.reason or "")}


def gains(case: Case, default: Candidate, rows: Mapping[Candidate, Row]) -> dict[Candidate, Row]:
    """All of them; but of a widened case only the program's own launch, those that clearly beat it, and failures."""
    if not case.is_widened or (own := rows.get(default)) is None:
        return dict(rows)
    return {
        c: row for c, row in rows.items() if c == default or row.failure or case.is_gain(time_of(row), time_of(own))
    }
