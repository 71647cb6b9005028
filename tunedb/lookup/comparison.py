"""One back end against the rest, for a caller who must choose between an op and a way of its own."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..core.records import Candidate, Problem, Target, Tuning
from ..core.shapes import Shape, problem_of
from .buckets import sizes_of, top
from .catalog import Catalog
from .ladder import Ladder
from .measured import own_and_lent
from .staleness import same_gpu

_found: WeakKeyDictionary[Ladder, dict[str, list[Tuning]]] = WeakKeyDictionary()  # witnesses, by back end


class Comparison(NamedTuple):
    """Two times on one problem. `is_own` says that it is this GPU's, with the traits and in the bucket asked about."""

    backend_us: float
    best_us: float
    is_own: bool


def compare(catalog: Catalog, op: str, shape: Shape, backend: str, gpu: str | None) -> Comparison | None:
    from ..predict.neighbours import Neighbourhood

    problem, target = problem_of(catalog.spec(op), shape), catalog.target(gpu)
    ladder, sizes = catalog.ladder(problem, target), sizes_of(problem)
    witnesses = _found.setdefault(ladder, {})
    if backend not in witnesses:
        witnesses[backend] = _witnesses(catalog, ladder, problem, backend)
    if not witnesses[backend]:
        return None
    for tuning in Neighbourhood(ladder.spec, witnesses[backend]).nearest(sizes, 1):
        times = ladder.standings(tuning).times
        theirs = min(time for candidate, time in times.items() if candidate.backend == backend)
        others = [time for c, time in times.items() if c.backend != backend and _may_serve(ladder, c, problem)]
        if others:
            return Comparison(theirs, min(others), _is_own(ladder, tuning, problem, target))
    return None


def _witnesses(catalog: Catalog, ladder: Ladder, problem: Problem, backend: str) -> list[Tuning]:
    """The tunings that timed the back end, of the closest kind that has any: this GPU's first, and these traits."""
    same = (tuning for reader in catalog.readers for tuning in reader.tunings(ladder.spec, problem.traits))
    own, lent = own_and_lent(same, ladder.target)
    own_alike, lent_alike = own_and_lent(catalog.borrowable(ladder.spec, problem.traits), ladder.target)
    for tunings in (own, own_alike, lent, lent_alike):
        timed = [t for t in tunings if not t.is_bottom and backend in {c.backend for c in ladder.standings(t).times}]
        if timed:
            return [*{tuning.sizes: tuning for tuning in reversed(timed)}.values()]
    return []


def _may_serve(ladder: Ladder, candidate: Candidate, problem: Problem) -> bool:
    return candidate.backend in ladder.spec.backends and not ladder.is_banned([candidate], problem)


def _is_own(ladder: Ladder, tuning: Tuning, problem: Problem, target: Target) -> bool:
    pairs = zip(ladder.spec.sizes.values(), tuning.sizes, sizes_of(problem), strict=True)
    in_bucket = all(top(buckets, theirs) == top(buckets, ours) for buckets, theirs, ours in pairs)
    return in_bucket and tuning.origin.traits == problem.traits and same_gpu(tuning.target, target)
