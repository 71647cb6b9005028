"""A Gaussian process for the log of a candidate's time over a baseline's.

Two rows are alike in four ways, each with its own weight for each role: by their problems alone, since the baseline has
good and bad days; broadly; closely; and along a slope. A fifth weight says what waste costs before any row is seen.
`python -m tools.fit_interpolation` fits the weights, and passes torch as `xp` to get their gradient.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

Weights = Mapping[str, Any]


class Evidence(NamedTuple):
    """`x` has a row for each value of `y`, and then one for each question. `leaders` has each problem's least `y`."""

    roles: Sequence[str]
    x: Any
    y: Any
    leaders: Any


class Posterior(NamedTuple):
    """The first two are of the questions' answers."""

    mean: Any
    covariance: Any
    of_rows: Any  # the covariance that the known rows were expected to have
    roughness: Any


@cache
def fitted() -> Weights:
    weights = json.loads(files(__package__).joinpath("weights.json").read_bytes())
    return {name: np.array(values) for name, values in weights.items()}


def posterior(evidence: Evidence, weights: Weights, xp: Any = np) -> Posterior:
    roles, x, y, leaders = evidence
    level, by_problem, by_gain, by_scatter, broad, close, noise, inertia = weights["spreads"] ** 2
    (doubt, usual), known, gain = weights["mean"], len(y), leaders.mean()
    scaled = (x - x.mean(0)) * xp.stack([weights[role] for role in roles]).T[:, None]
    gaps = [_distances(points) for points in scaled[:3]]
    # The larger a gain is, and the more it differs among the neighbours, the more it may differ here.
    k = (by_problem + by_gain * gain**2 + by_scatter * ((leaders - gain) ** 2).mean()) * xp.exp(-gaps[0])
    k = k + broad * (1 + gaps[1]) * xp.exp(-gaps[1]) + close * xp.exp(-gaps[2]) + scaled[3] @ scaled[3].T
    k = k + level + noise * xp.eye(len(x))
    prior = gain / (1 + doubt**2 / len(leaders)) + usual + scaled[4].sum(1)
    errors = y - prior[:known]
    solved = xp.linalg.solve(k[:known, :known], xp.hstack([errors[:, None], k[:known, known:]]))
    # Where the neighbours' own rows are rougher than the weights expect, all is less sure.
    roughness = (errors @ solved[:, 0] + inertia) / (known + inertia)
    across = k[known:, :known] @ solved
    return Posterior(
        prior[known:] + across[:, 0], roughness * (k[known:, known:] - across[:, 1:]), k[:known, :known], roughness
    )


def likeliest(evidence: Evidence, choices: Sequence[Weights]) -> Posterior:
    """Under the weights that explain the known rows best."""

    def surprise(found: Posterior) -> float:
        inertia = choices[0]["spreads"][-1] ** 2
        return round(
            float(np.linalg.slogdet(found.of_rows)[1] + (len(evidence.y) + inertia) * np.log(found.roughness)), 3
        )

    results = [posterior(evidence, weights) for weights in choices]
    return min(results, key=surprise) if len(results) > 1 else results[0]


def _distances(points: Any) -> Any:
    squares = (points * points).sum(1)
    return (squares[:, None] + squares - 2 * points @ points.T).clip(1e-9) ** 0.5
