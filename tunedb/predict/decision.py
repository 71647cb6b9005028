"""From a belief to an order: in which to serve the candidates, and in which to time them.

Errors are taken to follow Student's t with two degrees of freedom, since a few are far larger than the rest.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from ..core.records import Gain
from .regression import Belief

AVERSION = 5.0  # a loss to the vendor costs so many times its size again
WORST_LOSS = 0.5  # up to this log ratio. If the rest did too, no gain would be worth a wide doubt
LIKELY = 1.5  # scales of the error on each side of a gain's likely range


def by_cost(belief: Belief, vendors: Sequence[int]) -> dict[int, Gain | None]:
    """Each place, cheapest first, with its gain over whichever of the `vendors` is expected to be fastest."""
    if not vendors:
        return dict.fromkeys(_least_first(belief.mean))
    means, scales = over(belief, min(vendors, key=belief.mean.round(6).__getitem__))
    ranges = np.exp((scales[:, None] * [0, -LIKELY, LIKELY] - means[:, None]).clip(max=50).round(6)).tolist()
    return {place: None if place in vendors else Gain(*ranges[place]) for place in _least_first(cost(means, scales))}


def by_improvement(belief: Belief, best: float) -> list[int]:
    """The places by what timing each is expected to gain over `best`: it is likely fast, or little is known of it."""
    return _least_first(-_excess(best - belief.mean, belief.covariance.diagonal().clip(0) ** 0.5))


def improvement_over(belief: Belief, served: int) -> float:
    """The log time that the most promising candidate is expected to save over the one at this place.

    Errors are taken to be normal here. The rare large ones are losses, and would be counted as gains.
    """
    means, scales = over(belief, served)
    normal = NormalDist()
    in_scales = [gain * normal.cdf(gain) + normal.pdf(gain) for gain in (-means / scales).tolist()]
    return float((scales * in_scales).max())


def over(belief: Belief, vendor: int) -> tuple[Any, Any]:
    """The mean and the scale of each log time over the one at this place."""
    mean, covariance = belief
    variances = covariance.diagonal() + covariance[vendor, vendor] - 2 * covariance[vendor]
    return mean - mean[vendor], variances.clip(1e-18) ** 0.5


def cost(mean: Any, scale: Any) -> Any:
    """What is expected of a log time over the vendor's, when a loss weighs more than a gain."""
    return mean + AVERSION * (_excess(mean, scale) - _excess(mean - WORST_LOSS, scale))


def _excess(mean: Any, scale: Any) -> Any:
    """The expected value, if what is below zero counts as zero."""
    return (mean + (mean**2 + 2 * scale**2) ** 0.5) / 2


def _least_first(values: Any) -> list[int]:
    """Rounded, so that the last bits, which follow the BLAS, decide no tie."""
    return [*values.round(6).argsort(kind="stable").tolist()]
