"""Where a kernel has no reference and its configs disagree: whose result counts as right, and what cannot be said."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ...core.records import Candidate
from .case import Consensus, Reason
from .footprint import Finding
from .kernel_check import MAX_CAMPS
from .outcome import Outcome
from .worker import Client, Worker


def vote(client: Client, voters: Sequence[Candidate]) -> tuple[Consensus | None, dict[Candidate, Outcome]]:
    """Also gives the failures of those that could not vote. Each tensor that is left out means a new count."""
    left_out: dict[str, Reason] = {}
    failures: dict[Candidate, Outcome] = {}
    while True:
        count = _Count()
        for voter in (voter for voter in voters if voter not in failures):
            found = client.attempt(Worker.compare, voter, [voter, *count.rivals], [*left_out])
            if isinstance(found, Outcome):
                failures[voter] = found
            else:
                count.add(voter, found[0], dict(zip(count.rivals, found[1:], strict=True)))
        if not (undecided := count.undecided()):
            break
        left_out |= undecided
    if not (camps := count.standing()):
        return None, failures
    sizes = " to ".join(str(count.sizes[camp]) for camp in camps)
    split = f"the vote on {', '.join(count.disputed('different'))} was split, {sizes}" if camps[1:] else ""
    return Consensus(camps[0], tuple(left_out.items()), split), failures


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
        self.sizes[home := next((camp for camp in others if not kinds[camp]), voter)] += 1
        for camp in others if home == voter else ():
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
        if following := self.disputed("layout"):
            return dict.fromkeys(following, "layout")
        largest, *others = [self.sizes[camp] for camp in self.standing()] or [0]
        is_clear = largest > sum(others) or largest > max(others, default=0) == 1
        return {} if is_clear else dict.fromkeys(self.disputed("different", "shorter", "longer"), "tie")
