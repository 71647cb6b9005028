"""Where a kernel has no reference and its configs disagree, the majority's result counts as right."""

import logging
from collections.abc import Sequence

from ...core.records import Candidate, Problem
from .case import Consensus
from .kernel_case import MAX_CAMPS
from .outcome import Outcome
from .worker import Client, Worker

log = logging.getLogger("tunedb")


def vote(
    client: Client, problem: Problem, voters: Sequence[Candidate], ignored: tuple[str, ...] = ()
) -> tuple[Consensus | None, dict[Candidate, Outcome]]:
    """Also gives the failures of those that could not vote. A tie goes to the earlier voter."""
    camps: dict[Consensus, int] = {}
    failures: dict[Candidate, Outcome] = {}
    for voter in voters:
        if isinstance(camp := client.attempt(Worker.agrees, voter, [*camps]), Outcome):
            failures[voter] = camp
            continue
        if camp is None and len(camps) == MAX_CAMPS:
            del camps[min(reversed(camps), key=camps.__getitem__)]
        camp = camp or Consensus(voter, ignored)
        camps[camp] = camps.get(camp, 0) + 1
    if not camps:
        return None, failures
    largest, *others = sorted(camps, key=lambda camp: -camps[camp])
    if camps[largest] == 1 and not ignored:
        # No two agree. If one does not even agree with itself, the order of its atomics may show in the result.
        noisy = client.attempt(Worker.unsteady, largest.leader)
        if noisy and not isinstance(noisy, Outcome):
            log.warning("%s: %s differs from launch to launch, so it is not checked", problem, ", ".join(noisy))
            consensus, more = vote(client, problem, [c for c in voters if c not in failures], tuple(noisy))
            return consensus, failures | more
    if others and camps[others[0]] == camps[largest]:
        log.warning(
            "%s: its configs give different results, and none has a majority. Only those that agree with %s are kept; "
            "give the kernel a `reference` to say which is right",
            problem,
            largest.leader,
        )
    return largest, failures
