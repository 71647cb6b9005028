"""The model's belief about one problem's candidates, as each one that is timed sharpens it."""

from collections.abc import Sequence
from math import exp, inf, log

from ...core.records import Candidate, OpSpec, Problem, Target
from ...lookup.buckets import sizes_of
from ...predict.decision import by_improvement, improvement_over
from ...predict.evidence import evidence_for
from ...predict.features import Features
from ...predict.regression import Belief, fitted, observed, posterior
from ...predict.timings import Neighbour

FAILED = log(2)  # the slowdown that a failure counts as
ANY_SCALE = 100  # the variance of a log time, since the neighbours tell only of ratios


class Surrogate:
    def __init__(
        self,
        spec: OpSpec,
        problem: Problem,
        target: Target,
        candidates: Sequence[Candidate],
        neighbours: Sequence[Neighbour],
    ) -> None:
        self._candidates, self._places = candidates, {c: place for place, c in enumerate(candidates)}
        self._best = inf
        sizes = sizes_of(problem)
        features = Features(spec, [sizes, *(neighbour.sizes for neighbour in neighbours)])
        mean, covariance = posterior(evidence_for(features, neighbours, candidates, sizes, target), fitted())
        self._belief = Belief(mean, covariance + ANY_SCALE)

    def observe(self, candidate: Candidate, time_us: float) -> None:
        """A failure takes infinitely long."""
        self._best = min(self._best, log(time_us))
        if self._best < inf:
            slowdown = log(time_us) - self._best if time_us < inf else FAILED
            self._belief = observed(self._belief, self._places[candidate], self._best + slowdown, slowdown)

    def assume(self, candidate: Candidate) -> None:
        """As if it had been timed, and had taken just as long as expected."""
        self.observe(candidate, exp(self._belief.mean[self._places[candidate]]))

    def improvement_over(self, candidate: Candidate) -> float:
        """In log time."""
        return improvement_over(self._belief, self._places[candidate])

    def ranked(self) -> list[Candidate]:
        best = self._best if self._best < inf else self._belief.mean.min()
        return [self._candidates[place] for place in by_improvement(self._belief, best)]
