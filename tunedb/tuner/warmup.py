"""Compiling, ahead of the first request, every binary that a workload or a replay folder can reach."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from math import gcd
from pathlib import Path
from typing import Any

from ..core import registry, settings
from ..core.errors import UsageError
from ..core.records import Candidate, Problem, Target
from ..lookup.buckets import span
from ..lookup.catalog import Catalog
from ..runtime import devices, serving
from ..runtime.op import load
from ..runtime.triton_adapter import Binary
from ..workloads import replay_folder
from ..workloads import workload as workloads
from ..workloads.models import Serving
from .execute.compile_pool import compile_all
from .execute.processes import ForkServer
from .measure.case import Case
from .measure.op_case import OpCase, tensors
from .measure.replay_case import as_tuned, cases_of
from .selection import Scope, select

Use = Callable[[Case, Candidate], list[Binary]]

IN_PROCESS = 4  # so few binaries compile here sooner than a pool could start
FEW_ENTRIES = 8  # with more, the compilers start before it is known whether any binary is missing


def warmup(
    workload: workloads.Workload | None = None,
    device: str | None = None,
    *,
    model: settings.PathLike | None = None,
    tensor_parallel: int | None = None,
    quantize: str | None = None,
    dtype: str | None = None,
    max_batch: int | None = None,
    max_context: int | None = None,
) -> dict[str, int]:
    """Compile and load every binary that the workload can reach, for every size in its ranges.

    It may be a folder from `TUNEDB_RECORD`. It may also be a replay folder, whose kernels are then covered too. That
    imports code, so it must be trusted. `model` and the arguments after it are those of `tune`.

    Gives the number of `binaries`, and how many of them had to be `compiled`. With `on_miss="error"`, a problem that is
    not tuned raises here, before it can in production. Nothing is run, and nothing is tuned.
    """
    if workload is None and model is None:
        raise UsageError("warmup needs a workload or a model")
    scope = Scope(model=model, serving=Serving(tensor_parallel, quantize, dtype, max_batch, max_context))
    if replay_folder.is_folder(workload) and (Path(workload).expanduser() / replay_folder.MARKER).exists():
        entries, kernels = _read(scope._replace(replay=workload))
    else:
        entries, kernels = _read(scope._replace(workload=workload))
    where = devices.pick(None if device is None else str(device))
    target, catalog = devices.target_of(where), serving.databases()
    return _prepare(entries, kernels, target, catalog, lambda case, candidate: case.load(candidate, target, where))


def compile_ahead(scope: Scope, gpu: str | None, db: Path | None, out: Path) -> dict[str, Any]:
    """Fill the Triton cache `out` for a GPU that need not be here. With no workload, cover every tuned bucket."""

    def build(case: Case, candidate: Candidate) -> list[Binary]:
        for binary in (binaries := case.binaries(candidate, target)):
            binary.compile()
        return binaries

    with Catalog(db) as catalog:
        if (target := catalog.target(gpu)).device == "cpu":
            raise UsageError("the CPU's back ends need no compiling; name a GPU with --gpu")
        entries, kernels = _read(scope)
        if not scope.has_files:
            entries = list(_tuned_buckets(catalog, scope.ops or registry.names(), target))
        if not entries and not kernels:
            raise UsageError(f"there is nothing to compile for {target.gpu}: tune first, or give a --workload")
        out.mkdir(parents=True, exist_ok=True)
        os.environ["TRITON_CACHE_DIR"] = str(out.absolute())
        rows = Catalog([]) if settings.policy().disabled else catalog
        counts = _prepare(entries, kernels, target, rows, build)
    return {"gpu": target.gpu, "folder": str(out), **counts}


def _read(scope: Scope) -> tuple[list[workloads.Entry], Sequence[replay_folder.Recorded]]:
    scope.serving.require(scope.model)
    lines, kernels = scope.lines(), []
    if scope.replay is not None:
        recorded = select(Scope(scope.ops, replay=scope.replay))
        lines += recorded.lines
        kernels = [*recorded.calls]
    return [workloads.entry_of(line, registry.spec) for line in lines], kernels


def _tuned_buckets(catalog: Catalog, ops: Iterable[str], target: Target) -> Iterator[workloads.Entry]:
    for spec in map(registry.spec, ops):
        for problem in {t.problem for t in catalog.tunings(spec.name) if t.target.arch == target.arch}:
            sizes = {name: [span(spec.sizes[name], size)] for name, size in problem.sizes}
            yield workloads.Entry(spec, sizes | {name: [value] for name, value in problem.traits}, 1)


def _op_cases(entries: Sequence[workloads.Entry], target: Target, catalog: Catalog) -> list[Case]:
    """Only for the sizes that Triton, or a back end, could specialise differently."""
    kinds: dict[object, Problem] = {}

    @cache
    def known(op: str) -> set[Problem]:
        overridden = (end for override in catalog.overrides(op) for end in override.ends)
        return {*(tuning.problem for tuning in catalog.tunings(op)), *overridden}

    for entry in entries:
        op, ranged = load(entry.spec.name), [n for n, b in entry.spec.sizes.items() if b != "exact"]
        for problem in entry.representatives(_alike(known(op.name), entry)):
            offer = next(serving.offers(op, problem, target, catalog))
            sizes = tuple(
                (gcd(v, 16), v.bit_length(), v.bit_count() == 1) if name in ranged else v for name, v in problem.sizes
            )
            kinds.setdefault((op.name, problem.traits, sizes, offer.candidate, offer.match), problem)
    return [case for problem in kinds.values() for case in _variants(problem)]


def _alike(problems: Iterable[Problem], entry: workloads.Entry) -> Iterator[Problem]:
    """Those that may share a bucket with one of the entry's."""
    exact = [name for name, buckets in entry.spec.sizes.items() if buckets == "exact"]
    return (
        p for p in problems if all(any(p.shape.get(name, 0) in span for span in entry.values[name]) for name in exact)
    )


def _variants(problem: Problem) -> list[OpCase]:
    """With and without each optional tensor whose absence leaves it the same problem."""
    cases = [whole := OpCase(problem)]
    for place, parameter in enumerate(inspect.signature(whole.op.reference).parameters.values()):
        if parameter.default is None and tensors(whole.stand_ins[place : place + 1]):
            for case in [OpCase(problem, [*case.absent, place]) for case in cases]:
                with suppress(UsageError):
                    cases += [case] if whole.op.problem(case.stand_ins) == problem else []
    return cases


def _prepare(
    entries: Sequence[workloads.Entry],
    kernels: Sequence[replay_folder.Recorded],
    target: Target,
    catalog: Catalog,
    use: Use,
) -> dict[str, int]:
    def binaries_after(act: Use) -> dict[Binary, tuple[Case, Candidate]]:
        found: dict[Binary, tuple[Case, Candidate]] = {}
        for case in cases:
            here = case.target_on(target)
            offer, binaries = serving.first_usable(case.problem, here, case.offers(here, catalog), partial(act, case))
            found |= dict.fromkeys(binaries, (case, offer.candidate))
        return found

    # The choices for a whole model take seconds, and so do the compilers' imports.
    with ForkServer() if len(entries) > FEW_ENTRIES and target.device != "cpu" else nullcontext() as forks:
        cases = [*cases_of(as_tuned(kernels, catalog, target)), *_op_cases(entries, target, catalog)]
        planned = binaries_after(lambda case, candidate: case.binaries(candidate, target))
        missing = [user for binary, user in planned.items() if not binary.is_compiled()]
        if len(missing) > IN_PROCESS:
            compile_all(missing, target, forks)
    return {"binaries": len(binaries_after(use)), "compiled": len(missing)}
