"""What some neighbours timed, and the candidates of a problem near them, as the rows of one table."""

from collections.abc import Collection, Sequence
from itertools import chain, compress, islice, repeat

import numpy as np
from numpy.typing import NDArray

from ..core.records import Candidate, Target
from .features import Features, Fit
from .neighbours import Array
from .regression import Evidence
from .timings import Difference, Neighbour, Sizes, Timings

LEADERS, MAX_KERNELS = 3, 20  # of one neighbour's kernels: the rows that always count, and the most that do
ENOUGH_ROWS = 90  # after so many, the further neighbours are not heard: the time grows with their square


def evidence_for(
    features: Features, neighbours: Sequence[Neighbour], candidates: Sequence[Candidate], sizes: Sizes, target: Target
) -> Evidence:
    """The neighbours come nearest first, and there must be a candidate."""
    asked = {*candidates}
    timed: list[Candidate] = []
    y: list[float] = []
    counts: list[int] = []
    shared_bytes: dict[Candidate, int] = {}
    for neighbour in reversed(neighbours):
        shared_bytes |= neighbour.timings.shared_bytes
    for neighbour in neighbours:
        if len(y) < ENOUGH_ROWS:
            telling = _telling(neighbour.timings, asked)
            timed += telling
            y += telling.values()
            counts.append(len(telling))

    problems = [*(neighbour[:3] for neighbour in neighbours[: len(counts)]), (sizes, target, Difference())]
    problem_of = np.repeat(range(len(problems)), [*counts, len(candidates)])
    coordinates = np.array([[*features.of_problem(theirs, how).values()] for theirs, _, how in problems])
    extents = np.array([[*theirs, gpu.sm_count or 1, gpu.shared_memory or 0] for theirs, gpu, _ in problems], float)

    numbers = {candidate: number for number, candidate in enumerate(dict.fromkeys([*candidates, *timed]))}
    config_of = np.array([numbers[candidate] for candidate in chain(timed, candidates)])
    configs = [features.of_config(candidate, shared_bytes.get(candidate)) for candidate in numbers]
    axes = sorted(set().union(*(config.coordinates for config in configs)))
    knobs = np.array([[*map(config.coordinates.get, axes, repeat(0.0))] for config in configs])[config_of]
    tilings = np.array([config.tiling for config in configs], dtype=float)[config_of]
    is_library = np.array([config.is_library for config in configs])[config_of]

    fit = features.fit(tilings, extents[problem_of])
    backends = {place: name for place, (role, name) in enumerate(axes) if role == "backend"}
    overhangs = fit[-1, :, None] * knobs[:, [*backends]]
    roles = [role for role, _ in (*features.problem_axes, *axes)]
    roles += [*Fit._fields[:-1], *(f"overhang {name}" for name in backends.values())]
    x = np.hstack([coordinates[problem_of], knobs, fit[:-1].T, overhangs])
    varies = (x != x[0]).any(0)
    varies[0] = True  # so that there is always a column
    roles, x = [*compress(roles, varies)], x.compress(varies, axis=1)
    values = np.array(y)
    summaries = _summaries(config_of[: len(y)], values, len(configs))[:, config_of]
    return Evidence(roles, values, x, np.eye(len(problems))[problem_of], config_of, is_library, *summaries)


def _telling(timings: Timings, asked: Collection[Candidate]) -> dict[Candidate, float]:
    """The rows that tell most about these candidates."""
    kernels = iter(timings.kernels)
    telling = [*islice(kernels, LEADERS), *filter(asked.__contains__, kernels)]
    rows = dict(islice(timings.libraries.items(), MAX_KERNELS))
    return rows | {kernel: timings.kernels[kernel] for kernel in telling[:MAX_KERNELS]}


def _summaries(numbers: NDArray[np.intp], values: Array, count: int) -> Array:
    """The mean, the variance and the count of the values that have each number."""
    counts = np.bincount(numbers, minlength=count)
    divisors = np.maximum(counts, 1)
    means = np.bincount(numbers, values, count) / divisors
    squares = np.bincount(numbers, (values - means[numbers]) ** 2, count)
    return np.array([means, squares / divisors, counts])
