"""Choosing for a problem that was not measured.

The rows of the nearest tuned problems predict each candidate's time relative to the vendor's, and how far off that may
be. Candidates are ranked by a cautious estimate, and lead the vendor only if a pessimistic one still shows a gain.

A prediction is made for the top of a bucket, and holds for all of it. Serving a new sequence length is then cheap, and
a range of lengths reaches few binaries.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain, islice, zip_longest
from math import exp, inf, log
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from ..core.records import Candidate, Gain, OpSpec, Target, Tuning
from .borrowing import Consulted, Difference
from .features import Features, Fit
from .neighbours import SHORTLIST, Neighbourhood, Sizes
from .ranking import TIE, Standings, slowdowns
from .regression import Evidence, Weights, fitted, likeliest

CONSULTED, PROPOSING = 18, 10  # the nearest problems whose rows count; and those of them that put candidates forward
LEADERS, MAX_ROWS = 4, 14  # of one neighbour: the rows that always count, and the most that do
CAUTIOUS, PESSIMISTIC = 1.0, 1.5  # standard deviations: for the order, and for leaving the vendor
WITNESSES, COVER = 5, 0.5  # to lead the vendor, a gain must cover this share of any loss on so many nearest problems
NEXT_DOOR, VETO = 2, 1.5  # and no gain covers so large a loss on one of the very nearest
OUTCLASSED = 2  # a vendor that is typically so many times slower nearby is no refuge on a bad day
STRETCHES = 1, 8  # of the weights of a lender's differences
SLOW, BEYOND = 0.35, 0.1  # a log slowdown past the first says little more than "slow", and counts by this share


class Prediction(NamedTuple):
    ranked: list[Candidate]
    gains: Mapping[Candidate, Gain]  # empty where there is no vendor to compare with
    neighbours: list[Tuning]  # nearest first


class Row(NamedTuple):
    problem: int  # its place among the neighbours; the one that is asked about comes last
    key: tuple[Candidate, int | None]  # with its shared memory
    fit: Fit


class Question(NamedTuple):
    entrants: list[Candidate]
    evidence: Evidence
    neighbours: list[tuple[float, Tuning]]
    against_vendor: bool


@cache
def _stretched(factor: float) -> Weights:
    return {role: weights * factor if role in Difference._fields else weights for role, weights in fitted().items()}


class Interpolator:
    def __init__(
        self, spec: OpSpec, target: Target, consulted: Consulted, standings: Callable[[Tuning], Standings]
    ) -> None:
        self._spec, self._target, self._consulted, self._standings = spec, target, consulted, standings
        self._features = Features(spec, [tuning.sizes for tuning in consulted.differences])
        self._is_vendor, self._default = spec.is_vendor, spec.defaults.get(target.device)
        self._slowdowns = cache(lambda tuning: slowdowns(standings(tuning)))
        self.log_ratios, self._fit, self._around = cache(self._log_ratios), cache(self._fit_of), cache(self._around_of)

    def predict(self, sizes: Sizes, without: Sizes | None = None) -> Prediction:
        entrants, evidence, found, against_vendor = self.question(sizes, without)
        vendors, neighbours = self._vendors_among(found) if against_vendor else [], [tuning for _, tuning in found]
        if not entrants:
            return Prediction(vendors, {}, neighbours)
        # Where its own rows show that a lender is less alike than most, that one counts for less.
        is_mixed = {Difference()} < {self._consulted.differences[tuning] for tuning in neighbours}
        mean, covariance, *_ = likeliest(evidence, [*map(_stretched, STRETCHES if is_mixed else STRETCHES[:1])])
        # The doubt that all the candidates share has no bearing on their order.
        variances = covariance.diagonal()
        cautious = mean + CAUTIOUS * abs(variances - covariance.min()) ** 0.5
        # Of candidates that tie, the one that wins more nearby leads, since its binary is likely to be needed anyway.
        wins = Counter(self._standings(tuning).ranked[0].candidate for tuning in neighbours)
        cautious -= log(TIE) * np.array([wins[c] / (wins[c] + 1) for c in entrants])
        # Rounded, so that the last bits, which follow the BLAS, decide no tie.
        columns = (values.round(6).tolist() for values in (cautious, mean, abs(variances) ** 0.5))
        rows = sorted(zip(*columns, entrants, strict=True))
        if not against_vendor:
            return Prediction([candidate for *_, candidate in rows], {}, neighbours)
        gains = {c: Gain(*(exp(min(-m + z * s, 50)) for z in (0, -PESSIMISTIC, PESSIMISTIC))) for _, m, s, c in rows}
        needed = self._needed_gains(neighbours)
        is_outclassed = median(map(self._vendors_slowdown, neighbours)) > log(OUTCLASSED)
        safe = [c for c, gain in gains.items() if (gain.expected if is_outclassed else gain.low) > needed.get(c, 1)]
        return Prediction([*dict.fromkeys([*safe, *vendors, *gains])], gains, neighbours)

    def question(self, sizes: Sizes, without: Sizes | None = None) -> Question:
        found = self._neighbours(sizes, without)
        compared = [(far, t) for far, t in found if self._of_vendors(t)]
        against_vendor = 2 * len(compared) >= len(found)
        found = compared if against_vendor else found
        tables = [self.log_ratios(tuning, against_vendor) for _, tuning in found]
        entrants: dict[Candidate, int | None] = {}
        for (_, tuning), table in zip(found[:PROPOSING], tables, strict=False):
            entrants |= {c: self._standings(tuning).rows[c].shared_bytes for c in islice(table, SHORTLIST)}

        rows, y = [], []
        for number, ((_, tuning), table) in enumerate(zip(found, tables, strict=True)):
            telling = (c for place, c in enumerate(table) if place < LEADERS or c in entrants)
            for candidate in islice(telling, MAX_ROWS):
                rows.append(Row(number, *self._fit(tuning, candidate)))
                y.append(table[candidate])
        rows += [Row(len(found), key, self._features.fit(*key, sizes, self._target)) for key in entrants.items()]
        problems = [*((t.sizes, self._consulted.differences[t]) for _, t in found), (sizes, Difference())]
        leaders = np.array([min(table.values()) for table in tables if table])
        evidence = Evidence(*self._matrix(problems, rows), np.array(y), leaders)
        return Question([*entrants], evidence, found, against_vendor)

    def _neighbours(self, sizes: Sizes, without: Sizes | None) -> list[tuple[float, Tuning]]:
        """By turns, the nearest that differ least from this problem, and the nearest of the rest."""
        # With a default to fall back on, only problems whose loads are as wide have a say.
        groups = self._around(self._features.loads(sizes) if self._default else None)
        turns = chain(*zip_longest(*(around.nearest(sizes, CONSULTED, without) for around in groups)))
        return [(far, tuning) for far, tuning in islice(filter(None, turns), CONSULTED) if self._slowdowns(tuning)]

    def _around_of(self, loads: tuple[int, ...] | None) -> list[Neighbourhood]:
        return [
            Neighbourhood(self._spec, [t for t in points if loads is None or self._features.loads(t.sizes) == loads])
            for points in (self._consulted.closest, self._consulted.wider)
        ]

    def _matrix(self, problems: Sequence[tuple[Sizes, Difference]], rows: Sequence[Row]) -> tuple[list[str], object]:
        places = [self._features.of_problem(*problem) for problem in problems]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(row.key for row in rows))}
        configs = [self._features.of_candidate(*key) for key in numbers]
        axes = sorted(set().union(*configs))
        parts = [
            np.array([[*place.values()] for place in places])[[row.problem for row in rows]],
            np.array([[config.get(axis, 0.0) for axis in axes] for config in configs])[[numbers[r.key] for r in rows]],
            np.array([row.fit for row in rows]),
        ]
        return [role for role, _ in (*places[0], *axes)] + [*Fit._fields], np.hstack(parts) if rows else None

    def _fit_of(self, tuning: Tuning, candidate: Candidate) -> tuple[tuple[Candidate, int | None], Fit]:
        key = candidate, self._standings(tuning).rows[candidate].shared_bytes
        return key, self._features.fit(*key, tuning.sizes, tuning.target)

    def _log_ratios(self, tuning: Tuning, against_vendor: bool) -> dict[Candidate, float]:
        """Best first: each time over the best vendor's, whose own are left out; or else over the best of all."""
        table = self._slowdowns(tuning)
        theirs = self._of_vendors(tuning) if against_vendor else {}
        # A screen that claims to match the finalists which it lost to had luck.
        lucky = {c for c, m in self._standings(tuning).rows.items() if m.stage == "screen" and table.get(c, 1) < 1e-6}
        ours = sorted((slowdown, c) for c, slowdown in table.items() if c not in theirs and c not in lucky)
        baseline, slow = min(theirs.values(), default=0.0), SLOW + (ours[0][0] if ours else 0.0)
        return {c: min(slowdown, slow + BEYOND * (slowdown - slow)) - baseline for slowdown, c in ours}

    def _needed_gains(self, neighbours: Sequence[Tuning]) -> dict[Candidate, float]:
        """The regression smooths a loss away, and sees no row as much slower than `SLOW`, which may still be a gain."""
        needed: dict[Candidate, float] = {}
        for place, tuning in enumerate(neighbours[:WITNESSES]):
            vendor = self._vendors_slowdown(tuning)
            for candidate, slowdown in self._slowdowns(tuning).items():
                is_vetoed = place < NEXT_DOOR and slowdown - vendor > log(VETO)
                gain = inf if is_vetoed else exp(min(COVER * (slowdown - vendor), 50))
                needed[candidate] = max(needed.get(candidate, 1), gain)
        return needed

    def _of_vendors(self, tuning: Tuning) -> dict[Candidate, float]:
        return {c: slowdown for c, slowdown in self._slowdowns(tuning).items() if self._is_vendor(c)}

    def _vendors_slowdown(self, tuning: Tuning) -> float:
        return min(self._of_vendors(tuning).values())

    def _vendors_among(self, found: Sequence[tuple[float, Tuning]]) -> list[Candidate]:
        """The vendor's back ends by their slowdown nearby, where they had a rival. The default leads a tie."""
        votes, known = defaultdict(list), set[Candidate]()
        for distance, tuning in found:
            table = self._of_vendors(tuning)
            known.update(table)
            for candidate, slowdown in table.items() if len(table) > 1 else ():
                votes[candidate].append((slowdown - min(table.values()), (distance + 0.2) ** -3))

        def score(c: Candidate) -> tuple[float, Candidate]:
            return (fmean(*zip(*votes[c], strict=True)) if c in votes else 0.0) - log(TIE) * (c == self._default), c

        return sorted(known, key=score)
