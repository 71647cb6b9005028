"""From what some neighbours timed, a belief about the candidates of a problem near them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, islice

import numpy as np

from ..core.records import Candidate, Target
from .features import Features, Fit
from .regression import Belief, Evidence, fitted, posterior
from .timings import Difference, Neighbour, Sizes, Timings, is_library

LEADERS, MAX_KERNELS = 3, 20  # of one neighbour's kernels: the rows that always count, and the most that do
ENOUGH_ROWS = 160  # after so many, the further neighbours are not heard


class Model:
    """It can be asked about any sizes. The neighbours come nearest first, and there must be a candidate."""

    def __init__(self, features: Features, neighbours: Sequence[Neighbour], candidates: Sequence[Candidate]) -> None:
        self.candidates, self._features = candidates, features
        self._problems: list[tuple[Sizes, Target, Difference]] = []
        asked, rows, places = {*candidates}, list[tuple[Candidate, float]](), list[int]()
        for sizes, target, difference, timings in neighbours:
            if len(rows) < ENOUGH_ROWS:
                telling = _telling(timings, asked)
                rows += telling
                places += [len(self._problems)] * len(telling)
                self._problems.append((sizes, target, difference))
        self._y = np.array([value for _, value in rows])
        self._places = np.array(places + [len(self._problems)] * len(candidates))

        by_candidate = defaultdict(list)
        for candidate, value in rows:
            by_candidate[candidate].append(value)
        numbers = {candidate: number for number, candidate in enumerate(dict.fromkeys([*candidates, *by_candidate]))}
        by_row = np.array([numbers[candidate] for candidate, _ in rows] + [*range(len(candidates))])
        shared_bytes: dict[Candidate, int] = {}
        for neighbour in reversed(neighbours):
            shared_bytes |= neighbour.timings.shared_bytes

        configs = [features.of_config(candidate, shared_bytes.get(candidate)) for candidate in numbers]
        axes = sorted(set().union(*(config.coordinates for config in configs)))
        backends = sorted({candidate.backend for candidate in numbers})
        self._roles = [role for role, _ in (*features.problem_axes, *axes)]
        self._roles += [*Fit._fields[:-1], *(f"overhang {backend}" for backend in backends)]
        self._configs = np.array([[config.coordinates.get(axis, 0.0) for axis in axes] for config in configs])[by_row]
        self._backends = self._configs[:, [axes.index(("backend", backend)) for backend in backends]]
        self._tilings = np.array([config.tiling for config in configs], dtype=float)[by_row]

        are_libraries = [is_library(features.spec, candidate) for candidate in numbers]
        summaries = np.zeros((3, len(numbers)))
        for candidate, values in by_candidate.items():
            if are_libraries[numbers[candidate]]:
                usual = sum(values) / len(values)
                scatter = sum((value - usual) ** 2 for value in values) / len(values)
                summaries[:, numbers[candidate]] = usual, scatter, len(values)
        self._libraries = np.array(are_libraries)[by_row], *summaries[:, by_row]

    def belief(self, sizes: Sizes, target: Target) -> Belief:
        return posterior(self.evidence(sizes, target), fitted())

    def evidence(self, sizes: Sizes, target: Target) -> Evidence:
        problems, places = [*self._problems, (sizes, target, Difference())], self._places
        coordinates = np.array([[*self._features.of_problem(theirs, how).values()] for theirs, _, how in problems])
        extents = np.array([[*theirs, gpu.sm_count or 1, gpu.shared_memory or 0] for theirs, gpu, _ in problems], float)
        *fit, overhang = self._features.fit(self._tilings, extents[places])
        x = np.hstack([coordinates[places], self._configs, np.transpose(fit), overhang[:, None] * self._backends])
        return Evidence(self._roles, self._y, x, np.eye(len(problems))[places], *self._libraries)


def _telling(timings: Timings, asked: Collection[Candidate]) -> list[tuple[Candidate, float]]:
    """The rows that tell most about these candidates."""
    kernels = iter(timings.kernels.items())
    telling = chain(islice(kernels, LEADERS), (row for row in kernels if row[0] in asked))
    return [*islice(timings.libraries.items(), MAX_KERNELS), *islice(telling, MAX_KERNELS)]
