"""Compiling, ahead of the first request, every binary that a workload can reach."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import cache, partial
from math import gcd
from pathlib import Path
from typing import Any

from .. import registry
from .. import workload as workloads
from ..database import Database
from ..errors import UsageError
from ..lookup.buckets import span
from ..records import Candidate, Problem, Target
from ..runtime import devices, serving
from ..runtime.binding import bind
from ..runtime.definition import Op
from ..runtime.plan import META, Plan
from ..runtime.triton_adapter import Binary
from . import handoff
from .check import tensors
from .compiler import CompilePool
from .processes import Nursery

IN_PROCESS = 4  # so few binaries compile here sooner than a pool could start


def warmup(workload: workloads.Workload, device: str | None = None) -> dict[str, int]:
    """Compile and load every binary that the workload can reach, for every size in its ranges.

    Gives the number of `binaries`, and how many of them had to be `compiled`. With `on_miss="error"`, a problem that is
    not tuned raises here, before it can in production. Nothing is run, and nothing is tuned.
    """
    entries = [workloads.entry_of(line, registry.spec) for line in workloads.of_ops(workload)]
    where = devices.pick(None if device is None else str(device))
    return _prepare(entries, devices.target_of(where), serving.database, partial(bind, device=where))


def compile_ahead(
    ops: Sequence[str], workload: workloads.Workload | None, gpu: str | None, db: Path | None, out: Path
) -> dict[str, Any]:
    """Fill the Triton cache `out` for a GPU that need not be here. With no workload, cover every tuned bucket."""
    with Database(db) as database:
        target = database._target(gpu)
        if target.device == "cpu":
            raise UsageError("the CPU's back ends need no compiling; name a GPU with --gpu")
        if workload is None:
            entries = list(_tuned_buckets(database, ops or registry.names(), target))
        else:
            entries = [workloads.entry_of(line, registry.spec) for line in workloads.of_ops(workload, ops)]
        if not entries:
            raise UsageError(f"there is nothing to compile for {target.gpu}: tune first, or give a --workload")
        out.mkdir(parents=True, exist_ok=True)
        os.environ["TRITON_CACHE_DIR"] = str(out.absolute())
        counts = _prepare(entries, target, lambda: database, lambda plan: [b.compile() for b in plan._binaries()])
    return {"gpu": target.gpu, "folder": str(out), **counts}


def _tuned_buckets(database: Database, ops: Iterable[str], target: Target) -> Iterator[workloads.Entry]:
    for spec in map(registry.spec, ops):
        for problem in {t.problem for t in database._tunings(spec.name) if t.target.arch == target.arch}:
            sizes = {name: [span(spec.sizes[name], size)] for name, size in problem.sizes}
            yield workloads.Entry(spec, sizes | {name: [value] for name, value in problem.traits}, 1)


def _calls(op: Op, problem: Problem) -> list[list[Any]]:
    """The problem's arguments, with and without each optional tensor whose absence leaves it the same problem."""
    calls = [list(op.inputs(problem, META))]
    for place, parameter in enumerate(inspect.signature(op.reference).parameters.values()):
        if parameter.default is None and tensors(calls[0][place : place + 1]):
            for args in [[*args[:place], None, *args[place + 1 :]] for args in calls]:
                with suppress(UsageError):
                    calls += [args] if op.problem(args) == problem else []
    return calls


def _alike(problems: Iterable[Problem], entry: workloads.Entry) -> Iterator[Problem]:
    """Those that may share a bucket with one of the entry's."""
    exact = [name for name, buckets in entry.spec.sizes.items() if buckets == "exact"]
    return (
        p for p in problems if all(any(p.shape.get(name, 0) in span for span in entry.values[name]) for name in exact)
    )


def _prepare(
    entries: Sequence[workloads.Entry], target: Target, source: Callable[[], Database], use: Callable[[Plan], object]
) -> dict[str, int]:
    # Plans are made only for the sizes that Triton, or a back end, could specialise differently.
    kinds: dict[object, Problem] = {}

    @cache
    def known(op: str) -> set[Problem]:
        pinned = (override.problem for override in source()._overrides(op))
        return {*(tuning.problem for tuning in source()._tunings(op)), *filter(None, pinned)}

    for entry in entries:
        op, ranged = registry.declared[entry.spec.name], [n for n, b in entry.spec.sizes.items() if b != "exact"]
        for problem in entry.representatives(_alike(known(op.name), entry)):
            offer = next(serving.offers(op, problem, target, source))
            sizes = tuple(
                (gcd(v, 16), v.bit_length(), v.bit_count() == 1) if name in ranged else v for name, v in problem.sizes
            )
            kinds.setdefault((op.name, problem.traits, sizes, offer.candidate, offer.match), problem)

    def binaries_after(action: Callable[[Plan], object]) -> dict[Binary, tuple[Problem, Candidate]]:
        def act(plan: Plan) -> list[Binary]:
            action(plan)
            return plan._binaries()

        found: dict[Binary, tuple[Problem, Candidate]] = {}
        for problem in kinds.values():
            op = registry.declared[problem.op]
            for args in _calls(op, problem):
                ladder = serving.offers(op, problem, target, source)
                offer, binaries = serving.first_usable(op, problem, target, args, ladder, act)
                found |= dict.fromkeys(binaries, (problem, offer.candidate))
        return found

    missing = [user for binary, user in binaries_after(lambda _: None).items() if not binary.is_compiled()]
    if len(missing) > IN_PROCESS:
        modules = handoff.modules_of({registry.declared[problem.op] for problem, _ in missing})
        with Nursery() as nursery, CompilePool(nursery, modules, target) as pool:
            wait([job for problem, candidate in missing for job in pool.submit(problem, [candidate])[candidate]])
    return {"binaries": len(binaries_after(use)), "compiled": len(missing)}
