"""Giving an op whose own kernels are the default a stock back end, so that every call runs on every GPU."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tunedb import Config, Problem, Target

from .targets import has_matrix_unit

Test = Callable[[Problem, Target], bool]


def lacks_matrix_unit(problem: Problem, target: Target) -> bool:
    return problem.work > 0 and target.device != "cpu" and not has_matrix_unit(target)


def default_where(test: Test, config: Config | None = None) -> Callable[[Problem, Target], list[Config]]:
    """A `heuristic` that makes its back end the default where `test` holds."""
    return lambda problem, target: [config or {}] if test(problem, target) else []


def backend(
    op: Any,
    name: str,
    *,
    configs: Iterable[Config] = ({},),
    devices: Sequence[str] = ("cuda", "cpu"),
    is_best: Test = lacks_matrix_unit,
    may_win: Test = lambda *_: False,
) -> Any:
    """Like `op.backend`. It is the default where it `is_best` or nothing else is legal, and legal where it `may_win`.

    Register it after the op's other default back ends.
    """
    listed = [*configs]

    def constraint(problem: Problem, config: Config, target: Target) -> bool:
        others = (candidate for candidate in op.every_candidate() if candidate.backend != name)
        return may_win(problem, target) or not any(op.accepts(candidate, problem, target) for candidate in others)

    heuristic = default_where(is_best, listed[0])
    return op.backend(
        name, configs=listed, constraint=constraint, devices=devices, default=True, vendor=True, heuristic=heuristic
    )
