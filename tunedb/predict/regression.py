"""A Gaussian process for the log of a candidate's time over that of its problem's best kernel.

Two rows of kernels are alike broadly, at a middle range, closely, and along a slope. Each role has a weight for each
of these, and a fifth that says what waste costs before any row is seen. Rows of libraries have five weights of their
own. The last weight says how far the role makes a kernel's time erratic. All the rows of one problem share a level, so
it is their differences that tell.

`python -m tools.fit_interpolation` fits the weights, and passes torch as `xp` to get their gradient.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

Weights = Mapping[str, Any]

INERTIA = 4  # so many rows' worth of belief that the spreads are right
APART = 300.0  # the distance between any kernel and any library


class Evidence(NamedTuple):
    """Candidates on problems. There is a row for each value of `y`, and then one for each question."""

    roles: Sequence[str]  # of the columns of `x`
    y: Any
    x: Any
    problem: Any  # a column for each, which marks its rows
    candidate: Any  # a number for each
    is_library: Any
    usual: Any  # the candidate's mean on the neighbours
    scatter: Any  # its variance there
    timed: Any  # and how many of them timed it


class Constants(NamedTuple):
    """The weights that belong to no role. Spreads are standard deviations."""

    level: Any  # the spread of a problem's
    few_level: Any  # what that gains over its count of kernels, since the best of few may be far from the best
    noise: Any
    slow_noise: Any  # times a kernel's slowdown: the slower it is, the less its time says of others
    usual: Any  # the slowdown of a kernel about which nothing is known
    skew: Any  # the share of a kernel's doubt that is expected as a slowdown
    by_usual: Any  # a library's spreads grow with its distance from the best kernel
    by_scatter: Any  # and with how much that varies nearby
    doubt: Any  # so many problems' worth of belief that a library ties with the best kernel


class Belief(NamedTuple):
    """Of the log times of the candidates that were asked about."""

    mean: Any
    covariance: Any


@cache
def fitted() -> Weights:
    weights = json.loads(files(__package__).joinpath("weights.json").read_bytes())
    return {name: np.array(values) for name, values in weights.items()}


def posterior(evidence: Evidence, weights: Weights, xp: Any = np) -> Belief:
    known, count = len(evidence.y), len(evidence.x)
    constants = Constants(*weights["constants"])
    mean, covariance = _prior(evidence, weights, xp)
    # The errors border the covariance, so that one factorisation also solves for them.
    bordered = xp.zeros((count + 1, count + 1))
    bordered[:count, :count], bordered[count, count] = covariance, 1e15
    bordered[count, :known] = bordered[:known, count] = evidence.y - mean[:known]
    noise = constants.noise**2 + xp.zeros(count)
    noise[:known] += xp.where(evidence.is_library[:known], 0, constants.slow_noise * evidence.y) ** 2
    diagonal = xp.arange(count)
    bordered[diagonal, diagonal] += noise
    factor = xp.linalg.cholesky(bordered)
    errors, across, left = factor[count, :known], factor[known:count, :known], factor[known:count, known:count]

    # Where the known rows are rougher than the weights expect, all is less sure.
    roughness = (errors @ errors + INERTIA) / (known + INERTIA)
    covariance, is_library = roughness * (left @ left.T), evidence.is_library[known:]
    # A kernel can be far slower than expected, but hardly faster than the best. So doubt of it alone costs time.
    shared_doubt = xp.where(is_library[:, None] | is_library, covariance.max(), covariance).min()
    doubt = xp.where(is_library, 0, covariance.diagonal() - shared_doubt).clip(1e-12) ** 0.5
    return Belief(mean[known:] + across @ errors + constants.skew * doubt, covariance)


def observed(belief: Belief, place: int, value: float, slowdown: float) -> Belief:
    """The belief once the candidate at this place has been timed."""
    constants, column = Constants(*fitted()["constants"]), belief.covariance[place]
    share = column / (column[place] + constants.noise**2 + (constants.slow_noise * slowdown) ** 2)
    return Belief(belief.mean + share * (value - belief.mean[place]), belief.covariance - np.outer(share, column))


def _prior(evidence: Evidence, weights: Weights, xp: Any) -> Belief:
    roles, _, x, problem, candidate, is_library, usual, scatter, timed = evidence
    constants, kind = Constants(*weights["constants"]), is_library * 1
    # A role of two words has weights of its own only where they were fitted, and otherwise its first word's.
    by_role = [weights[role if role in weights else role.split()[0]] for role in roles]
    by_column = xp.concatenate(by_role).reshape(len(roles), -1).T
    of_kernels, of_libraries = by_column[:-1].reshape(2, 5, 1, -1)
    centred = x - x.sum(0) / len(x)
    views = of_kernels * centred
    views[:, is_library] = of_libraries * centred[is_library]
    sloped, waste = views[3:]
    unrest = xp.sqrt(1 + kind * ((constants.by_usual * usual) ** 2 + constants.by_scatter**2 * scatter))
    spreads = weights["spreads"].reshape(2, 4)[kind].T * unrest
    erratic = xp.sqrt(1 + x**2 @ by_column[-1] ** 2)
    broad, middle, close, offset = spreads
    of_views = xp.stack([broad, middle * erratic, close * erratic])

    covariance = _likeness(_lifted(views[:3], APART * kind, xp) / of_views[:, :, None])
    levels = constants.level + constants.few_level / problem[~is_library].sum(0).clip(1)
    slopes = xp.column_stack([sloped, offset * kind, offset * (1 - kind), levels * problem])
    covariance += slopes @ slopes.T
    # What makes a kernel slow may be its own, and tell little of others. It holds for that kernel on other problems.
    covariance += (candidate[:, None] == candidate) * (constants.slow_noise * usual * (1 - kind)) ** 2
    mean = xp.where(is_library, usual * timed / (timed + constants.doubt), constants.usual)
    return Belief(mean + waste.sum(1), covariance)


def _lifted(points: Any, apart: Any, xp: Any) -> Any:
    """Each view's points, with one more coordinate, and then two columns from which a product makes distances."""
    views, count, width = points.shape
    lifted = xp.ones((views, count, width + 3))
    lifted[..., :width], lifted[..., -3] = points, apart
    lifted[..., -2] = xp.einsum("vij,vij->vi", points, points) + apart**2 + 0.5
    return lifted


def _likeness(lifted: Any) -> Any:
    """The views' sum of 1 / (1 + squared distance). Dividing a point by a spread multiplies its likeness by that."""
    other = -2 * lifted
    other[..., -2], other[..., -1] = lifted[..., -1], lifted[..., -2]
    return sum(1 / (points @ others.T) for points, others in zip(lifted, other, strict=True))
