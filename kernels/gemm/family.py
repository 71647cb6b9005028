"""Giving an op the family's back ends."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from tunedb import Config, Plan, Problem, Target

from ..makers import tuned_over
from .product import Operands, Product

FP8_SUMS = 2**-8  # what the matrix unit's short sums of fp8 products add to the error
TILING: dict[str, Any] = {"tiles": {"M": "BLOCK_M", "N": "BLOCK_N"}, "steps": {"K": "BLOCK_K"}}


class Family:
    """`product(plan, *args)` describes a call of `op`, and `operands(problem)` a problem of it, or gives None.

    `runs` is a further constraint on all of its back ends.
    """

    def __init__(
        self,
        op: Any,
        product: Callable[..., Product],
        operands: Callable[[Problem], Operands | None],
        runs: Callable[[Problem, Target], bool] | None = None,
    ) -> None:
        self._op, self._product, self._operands, self._runs = op, product, operands, runs

    def add(self, name: str, module: Any, configs: Iterable[Config] | None = None, **options: Any) -> None:
        """`module` has `CONFIGS`, `legal(operands, problem, config, target)` and `build(plan, config, product)`."""
        operands_of, legal, runs = self._operands, module.legal, self._runs

        def constraint(problem: Problem, config: Config, target: Target) -> bool:
            operands = operands_of(problem)
            return (
                operands is not None
                and (not runs or runs(problem, target))
                and legal(operands, problem, config, target)
            )

        register = self._op.backend(name, **tuned_over(configs or module.CONFIGS), constraint=constraint, **options)
        register(partial(_build, module.build, self._product))


def _build(
    build: Callable[..., Tensor], product: Callable[..., Product], plan: Plan, config: Config, *args: Any
) -> Tensor:
    return build(plan, config, product(plan, *args))
