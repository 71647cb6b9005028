"""Counting the products and attention that a compiled graph leaves to Inductor.

Each is a call of the op that could take its place, and a miss while that op's problem is not tuned. The count goes into
the graph's source, so that it also comes back from Inductor's cache.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ...core import registry
from ...core.records import Match
from ...workloads.tally import Call, Tally

Spelt = tuple[str, dict[str, Any], Match, tuple[str, ...]]


def source_for(calls: Sequence[Call]) -> str:
    """To end a module whose `call` runs the graph."""
    spelt = [(call.problem.op, call.problem.shape, call.match, call.stale) for call in calls]
    return f"\nfrom {__name__} import counting\ncall = counting(call, {spelt!r})\n" if calls else ""


def counting(run: Callable[..., Any], spelt: Sequence[Spelt]) -> Callable[..., Any]:
    calls = Counter(Call(registry.spec(op).problem(shape), match, stale) for op, shape, match, stale in spelt)
    count = Tally(calls).count

    def call(*args: Any) -> Any:
        count()
        return run(*args)

    return call
