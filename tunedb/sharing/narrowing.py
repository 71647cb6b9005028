"""Keeping only a few configs of each op, so that a warm-up has few binaries to compile."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import exp, log
from statistics import fmean
from typing import Any

from ..core.records import NARROWED, Batch, Candidate, Problem, Target, Tuning
from ..lookup.ranking import slowdowns, standings
from .thinning import only, wrong_results

UNCOVERED = log(2)  # a problem on which no kept config was measured counts as at least this much slower

Slowdowns = Mapping[Candidate, float]  # logs


@dataclass(frozen=True)
class Loss:
    """The time of the best kept config over the winner's, on the problems that keep one. The others are `dropped`."""

    op: str
    gpu: str
    traits: dict[str, Any]
    problems: int
    winners: int
    configs: int
    geomean: float
    worst: float
    dropped: int


class Narrowing:
    """For each GPU and set of traits of one op, the `most` configs that together lose least."""

    def __init__(self, tunings: Iterable[Tuning], most: int) -> None:
        self._most, self.losses = most, list[Loss]()
        self._newest = {(t.problem, t.target): t for t in sorted(tunings, key=lambda t: t.run.age)}
        self._kept: dict[object, set[Candidate]] = {}
        groups: dict[tuple[str, str, Any], dict[Problem, Slowdowns]] = defaultdict(dict)
        for tuning in sorted(self._newest.values(), key=lambda t: (t.run.age, repr(t.target))):
            if table := _slowdowns(tuning):
                groups[tuning.problem.op, tuning.target.gpu, tuning.origin.traits][tuning.problem] = table
        for (op, gpu, traits), problems in sorted(groups.items(), key=lambda item: str(item[0])):
            tables = [problems[problem] for problem in sorted(problems, key=str)]
            kept = self._kept[gpu, traits] = choose(tables, most)
            lost = [min(table[c] for c in kept & table.keys()) for table in tables if kept & table.keys()]
            counts = len(tables), len({next(iter(table)) for table in tables}), len(kept)
            ratios = exp(fmean(lost)), exp(max(lost))
            self.losses.append(Loss(op, gpu, dict(traits), *counts, *ratios, len(tables) - len(lost)))

    def thin(self, batches: Sequence[Batch]) -> list[Batch]:
        """One final for each target, among the kept configs, in a run that is older than the one that it came from."""
        problem, result = batches[0].problem, []
        targets: dict[Target, None] = dict.fromkeys(batch.target for batch in batches)
        for tuning in filter(None, (self._newest.get((problem, target)) for target in targets)):
            kept, table = self._kept.get((tuning.target.gpu, problem.traits), set()), standings(tuning)
            run = replace(tuning.run, uid=f"{NARROWED}{self._most}:{tuning.run.original}")
            rows = [
                m._replace(run=run, stage="final", time_us=table.times.get(c, m.time_us))
                for c, m in sorted(table.rows.items())
                if c in kept
            ]
            if any(not m.failure for m in rows):
                default = tuning.default if tuning.default in kept else None
                result.append(Batch(problem, tuning.target, run, rows, True, default, is_bottom=tuning.is_bottom))
        # The kept configs' own are in the finals, where they have one.
        written = {(batch.target, m.candidate) for batch in result for m in batch.rows}
        return result + only(wrong_results(batches), lambda batch, m: (batch.target, m.candidate) not in written)


def _slowdowns(tuning: Tuning) -> Slowdowns:
    """The winner comes first."""
    table = standings(tuning)
    return {m.candidate: 0.0 for m in table.ranked[:1]} | slowdowns(table)


def choose(tables: Sequence[Slowdowns], most: int) -> set[Candidate]:
    """Add whichever config gains most; then swap one for another for as long as that gains."""
    columns: dict[Candidate, list[tuple[int, float]]] = defaultdict(list)
    for place, table in enumerate(tables):
        for candidate, slowdown in table.items():
            columns[candidate].append((place, slowdown))
    without_any = [UNCOVERED + max(table.values()) for table in tables]

    def gains(others: Iterable[Candidate]) -> dict[Candidate, float]:
        held = without_any.copy()
        for place, slowdown in (entry for other in others for entry in columns[other]):
            held[place] = min(held[place], slowdown)
        return {c: sum(held[p] - s for p, s in columns[c] if s < held[p]) for c in sorted(columns)}

    if len(kept := {next(iter(table)) for table in tables}) <= most:
        return kept
    kept, improved = set(), True
    while len(kept) < most:
        gain = gains(kept)
        kept.add(max(sorted(columns.keys() - kept), key=gain.__getitem__))
    while improved:
        improved = False
        for leaving in sorted(kept):
            gain = gains(kept - {leaving})
            if gain[joining := max(gain, key=gain.__getitem__)] > gain[leaving] + 1e-6:
                kept, improved = kept - {leaving} | {joining}, True
    return kept
