"""`tunedb prune`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from ..core import hardware, registry, settings
from ..core.kernel_names import is_kernel
from ..core.records import Batch, Measurement, OpSpec
from ..lookup import staleness, versions
from ..lookup.catalog import Catalog
from ..store.bulk import BulkWriter
from ..store.reader import Reader
from . import thinning
from .contents import Thin


def prune(
    db: Path | None, ops: Sequence[str], *, stale: bool, losing: bool, dry_run: bool, any_stack: bool = False
) -> dict[str, object]:
    """Drop the rows that a later run replaced, and those asked for. Gives the measurements dropped, by reason.

    With `any_stack`, only its source can make a row stale.
    """
    path, counts = db or settings.writable_database(), Counter[str]()
    with Catalog(path) as catalog:
        names = catalog.every_version(ops) or catalog.op_names()
        specs = [*filter(None, map(catalog.stored_spec, names))]
        is_stale = _stale_test(catalog, specs, ops, any_stack) if stale else None
    with Catalog(None if db is None else []) as layers:
        reverts = layers.reverts()
    with closing(Reader(path)) as reader:
        reader.other_reverts = reverts.copy  # a run that another layer reverts must not replace what serves
        changes = (change for spec in specs for change in _changes(reader, spec, is_stale, losing, counts))
        if dry_run:
            for _ in changes:
                pass
        else:
            with BulkWriter(path) as writer:
                with writer.transaction():
                    for before, after in changes:
                        writer.rewrite(before[0].problem, after)
                    writer.drop_orphans()
                writer.vacuum()
    return {"db": path, "dry_run": dry_run, **{name: counts[name] for name in ("replaced", "stale", "losing", "kept")}}


def _changes(
    reader: Reader,
    spec: OpSpec,
    is_stale: Callable[[Batch, Measurement], bool] | None,
    losing: bool,
    counts: Counter[str],
) -> Iterator[tuple[Sequence[Batch], Sequence[Batch]]]:
    reverted = reader.reverted()
    steps: dict[str, Thin] = {"replaced": thinning.apart(reverted, thinning.current, list)}
    if losing:
        contenders = thinning.Contenders(spec, reader.tunings(spec))
        steps["losing"] = thinning.apart(reverted, contenders.thin, thinning.wrong_results)
    if is_stale:
        steps["stale"] = lambda batches: thinning.only(batches, lambda batch, m: not is_stale(batch, m))
    for before in reader.problems(spec):
        after: Sequence[Batch] = before
        for reason, step in steps.items():
            counts[reason] += _size(after) - _size(after := step(after))
        counts["kept"] += _size(after)
        if _size(after) < _size(before):
            yield before, after


def _size(batches: Sequence[Batch]) -> int:
    return sum(len(batch.rows) for batch in batches)


def _stale_test(
    catalog: Catalog, specs: Sequence[OpSpec], named: Sequence[str], any_stack: bool
) -> Callable[[Batch, Measurement], bool]:
    """What would be labelled stale on this machine. Of another GPU's rows, only the source can be judged.

    A kernel's code is not at hand, so the version that was tuned last stands for it.
    """
    replaced = versions.successors(catalog.readers, catalog.op_names(), vouched=named)
    sources = {spec.name: _last_source(catalog, spec.name) for spec in specs if is_kernel(spec.name)}
    ops = {spec.name: registry.load(spec.name) for spec in specs if spec.name in registry.names()}
    here = [] if any_stack else [catalog.target(None), hardware.cpu_target()]

    def is_stale(batch: Batch, m: Measurement) -> bool:
        if batch.run.origin:
            return False
        op = ops.get(batch.problem.op)
        last = sources.get(batch.problem.op, "")  # fingerprints of two lengths are of two kinds, and say nothing
        edited = not op.is_current(m) if op else len(last) == len(m.source) and last != m.source
        edited = edited or batch.problem.op in replaced
        return edited or any(staleness.same_gpu(batch.target, t) and staleness.stale(batch.target, t) for t in here)

    return is_stale


def _last_source(catalog: Catalog, op: str) -> str:
    last = max(catalog.tunings(op), key=lambda tuning: tuning.run.age, default=None)
    return next((m.source for m in last.origin.load(last.row, False) if m.run.uid == last.run.uid), "") if last else ""
