"""What all of them share."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import getitem
from typing import Any

from torch import Tensor

from tunedb import Config, Plan, Problem, Target

from ...tensors import HALVES
from ..races import RIVAL


def vllm(module: str) -> Any:
    return import_module(f"vllm.{module}")


@cache
def _is_installed() -> bool:
    return find_spec("vllm") is not None


def rival(
    op: Any, suits: Callable[[Problem, Target], object], name: str = RIVAL, dtypes: Sequence[str] = HALVES
) -> Any:
    def constraint(problem: Problem, config: Config, target: Target) -> bool:
        is_plain = problem.work > 0 and problem["dtype"] in dtypes and problem.shape.get("layout", "rows") == "rows"
        return bool(is_plain and target.maker == "nvidia" and _is_installed() and suits(problem, target))

    return op.backend(name, constraint=constraint, timed_only=True)


def pair(plan: Plan, both: Tensor) -> tuple[Tensor, Tensor]:
    """The two results of a `plan.call`."""
    return plan.call(getitem, both, 0), plan.call(getitem, both, 1)
