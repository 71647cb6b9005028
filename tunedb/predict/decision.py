"""From a belief to an order: in which to serve the candidates, and in which to time them.

Errors are taken to follow Student's t with two degrees of freedom, since a few are far larger than the rest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.records import Gain
from .regression import Belief

AVERSION = 3.0  # a loss to the stock way costs so many times its size again
WORST_LOSS = 0.15  # up to this log ratio. A larger one costs no more again, or no large gain would be worth a doubt
LIKELY = 1.3  # scales of the error on each side of a gain's likely range


def excess(mean: Any, scale: Any) -> Any:
    """The expected value of a log ratio, if what is below zero counts as zero."""
    return (mean + (mean**2 + 2 * scale**2) ** 0.5) / 2


def over(belief: Belief, stock: int) -> tuple[Any, Any]:
    """The mean and the scale of each log time over that of the candidate at `stock`."""
    mean, covariance = belief
    variances = covariance.diagonal() + covariance[stock, stock] - 2 * covariance[stock]
    return mean - mean[stock], variances.clip(1e-12) ** 0.5


def cost(mean: Any, scale: Any) -> Any:
    return mean + AVERSION * (excess(mean, scale) - excess(mean - WORST_LOSS, scale))


def cheapest_first(belief: Belief, stock: Sequence[int]) -> tuple[list[int], Any, Any]:
    """Places by their expected cost."""
    raise NotImplementedError
