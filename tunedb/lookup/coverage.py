"""Which problems a pin or a ban covers."""

from collections.abc import Iterable
from math import prod

from ..core.records import OpSpec, Override, Problem, Target
from .buckets import span


def spans_of(spec: OpSpec, override: Override) -> dict[str, range]:
    """For each size of its shape: the range that was given, or else the bucket.

    A pin with no stamp is from format 1 or 2, where it held for its own problem alone.
    """
    up_to, spans = dict(override.up_to), {}
    for name, size in override.problem.sizes if override.problem else ():
        if name in up_to or (override.kind == "pin" and not override.stamp):
            spans[name] = range(size, up_to.get(name, size) + 1)
        else:
            spans[name] = span(spec.sizes.get(name, "exact"), size)
    return spans


def covers(spec: OpSpec, override: Override, problem: Problem, target: Target) -> bool:
    if override.gpu not in (None, target.gpu):
        return False
    if override.problem is None:
        return True
    spans, sizes = spans_of(spec, override), dict(problem.sizes)
    if override.problem.traits != problem.traits or spans.keys() != sizes.keys():
        return False
    return all(size in spans[name] for name, size in sizes.items())


def pins_for(spec: OpSpec, overrides: Iterable[Override], problem: Problem, target: Target) -> list[Override]:
    """One that names this very problem comes first, and then the narrowest. Those that are alike keep their order."""

    def breadth(pin: Override) -> int:
        if pin.problem == problem and not pin.up_to:
            return 1
        return prod(map(len, spans_of(spec, pin).values()))

    return sorted((o for o in overrides if o.kind == "pin" and covers(spec, o, problem, target)), key=breadth)
