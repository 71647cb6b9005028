"""What is left to do for one problem, given what the database already holds."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import log

from ...core.records import Candidate, Config, Final, Measurement, Problem, Run, Target
from ...core.winner import latest, rank_finalists, rivals, searches, standing
from ...store.reader import History
from ..measure.case import Case
from ..measure.chain import Chain
from ..measure.outcome import may_pass_next_time
from ..measure.rounds import FINALISTS
from .bottom import Bottom, bottom_for

QUICK_CANDIDATES = 24  # for each back end


@dataclass(frozen=True)
class Task:
    case: Case
    target: Target
    legal: list[Candidate]  # the default first
    missing: list[Candidate]  # to be screened
    screened: dict[Candidate, Measurement]  # stored screens that still hold, less the candidates that failed later
    finalists: list[Candidate]  # those of the stored tuning, the winner first
    exhaustive: bool = False  # once the missing ones are in
    done: bool = False  # whatever is left to do at the bottom
    sources: Mapping[str, str] = field(default_factory=dict)  # the fingerprint that each back end's stored rows have
    suggested: Sequence[Candidate] = ()  # what imported files of another op speak for
    voters: Sequence[Candidate] = ()  # if results should disagree, and not only the screened and the missing ones
    bottom: Bottom | None = None
    rivals: Sequence[Candidate] = ()  # earlier winners, which its final must time if it is to displace them
    tried: Collection[Candidate] = ()  # by the earlier runs that it builds on
    latest: str = ""  # the stamp of the last earlier search in any layer, which its run must sort after
    chain: Chain | None = None  # then all that is left is to time this, in which its case is a call

    @property
    def has_work(self) -> bool:
        return not self.done or bool(self.bottom and self.bottom.entrants(self.finalists, self.screened))

    @property
    def default(self) -> Candidate:
        return self.legal[0]

    def source(self, candidate: Candidate) -> str:
        """The fingerprint for its new rows."""
        return self.sources.get(candidate.backend) or self.case.op.source(candidate.backend) or ""

    def cost(self, screens: int, *, final: bool) -> float:
        """Rough seconds, for estimates. A final costs about as much as 150 screens, and one at the bottom as 25."""
        launch_s = self.case.work / (2e10 if self.target.device == "cpu" else 2e14)
        finalist_s = 0.0
        if final and not self.done:
            finalist_s += 0.02 + 100 * launch_s
        if final and self.bottom:
            finalist_s += 0.005 + 15 * launch_s
        return screens * (0.002 + 5 * launch_s) + min(len(self.legal), FINALISTS) * finalist_s


def task_for(
    case: Case,
    target: Target,
    rows: Sequence[Measurement],
    tunings: Sequence[Final],
    *,
    quick: bool,
    suggested: Sequence[Config] = (),
    since: str = "",
    elsewhere: Sequence[History] = (),
) -> Task:
    """Only the runs from `since` on count; and if the check is overruled, only those where it was in the same way.

    What other layers hold `elsewhere` spares no work, but the new final must stand once it is merged with them.
    """

    def counts(run: Run) -> bool:
        return run.is_since(since) and run.method.endswith(str(case.overrule or ""))

    def is_gone(winner: Measurement) -> bool:
        return winner.candidate not in allowed or not case.op.is_current(winner)

    earlier = searches(tunings, rows)
    everywhere = [*earlier, *(search for other in elsewhere for search in searches(other.finals, other.rows))]
    everywhere.sort(key=lambda search: search.final.run.age)
    rows, tunings = [m for m in rows if counts(m.run)], [t for t in tunings if counts(t.run)]
    legal, stored = case.candidates(target), {m.candidate for m in rows}
    for candidate in legal:  # and what an earlier descent reached from them
        legal += [c for c in case.neighbours(candidate, target) if c in stored and c not in legal]
    allowed = set(legal)
    to_beat = [*dict.fromkeys([*rivals(earlier, is_gone), *rivals(everywhere, is_gone)])]
    current = [m for m in rows if m.candidate in allowed and case.op.is_current(m)]
    # Rows with different fingerprints are not ranked together, so only those like the newest count.
    sources = {m.candidate.backend: m.source for m in sorted(current, key=lambda m: m.run.age)}
    current = [m for m in current if m.source == sources[m.candidate.backend]]
    known = {c: m for c, m in latest(current).items() if not may_pass_next_time(m)}
    screens = latest(m for m in current if m.stage == "screen")
    last = standing(tunings, lambda: rows)
    finals = [m for m in rows if last and m.run.uid == last.run.uid and m.stage == "final" and not m.failure]
    ranked = [m.candidate for m in rank_finalists(finals, next(iter(legal), None)) if m.candidate in allowed]
    hinted = [*case.picks(target), *closest(legal, suggested), *(c for c in to_beat if c in allowed)]
    if last and last.is_bottom:
        hinted += ranked  # they have no screens yet
    wanted = dict.fromkeys([*legal[:1], *hinted, *(_sample(legal) if quick else legal)])
    missing = [c for c in wanted if c not in known or (c not in screens and not known[c].failure)]
    screened = {c: m for c, m in screens.items() if c in known and not known[c].failure}
    exhaustive = allowed <= {*known, *missing}

    settled = (
        last is not None
        and not last.is_bottom
        and last.exhaustive >= exhaustive
        and all(m.run.age <= last.run.age for m in current)
        and all(m in current for m in finals)
    )
    finalists = [candidate for candidate in ranked if candidate in screened]
    done = not missing and (settled or not screened)
    found = Task(case, target, legal, missing, screened, finalists, exhaustive, done, sources, hinted)
    stamps = [search.final.run.stamp for search in everywhere if not search.final.run.origin]
    return replace(found, rivals=to_beat, tried=frozenset(known), latest=max(stamps, default=""))


def with_bottoms(tasks: Sequence[Task], history: Callable[[Problem, Target], History], since: str) -> list[Task]:
    """Of a job's problems in one bucket, the smallest gets the bottom, unless it is the bottom itself."""
    taken = {task.case.problem for task in tasks}
    bottoms = {}
    for task in sorted(tasks, key=lambda task: task.case.work):
        if (case := task.case.bottom()) and case.problem not in taken:
            taken.add(case.problem)
            bottoms[task.case] = bottom_for(case, task.target, history(case.problem, task.target), since)
    return [replace(task, bottom=bottoms.get(task.case)) for task in tasks]


def closest(candidates: list[Candidate], suggested: Sequence[Config]) -> list[Candidate]:
    """For each suggested config, the most similar candidate of each back end whose knobs it has."""
    found: list[Candidate] = []
    for wanted in suggested:
        knobs = {name: value for name, value in wanted.items() if type(value) is int and value > 0}
        gaps = [
            (sum(abs(log(value) - log(knobs[name])) for name, value in config.items()), candidate)
            for candidate in candidates
            if (config := candidate.config)
            and config.keys() <= knobs.keys()
            and all(type(v) is int and v > 0 for v in config.values())
        ]
        found += {candidate.backend: candidate for _, candidate in sorted(gaps, reverse=True)}.values()
    return found


def _sample(candidates: list[Candidate]) -> list[Candidate]:
    """A spread of each back end's configs. Picking by hash picks alike for every shape, so binaries are shared."""
    by_backend = defaultdict(list)
    for candidate in sorted(candidates, key=lambda c: zlib.crc32(c.config_json.encode())):
        by_backend[candidate.backend].append(candidate)
    return [candidate for group in by_backend.values() for candidate in group[:QUICK_CANDIDATES]]
