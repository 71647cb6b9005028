"""What tuning bought: for each problem, for each op and GPU, and for a workload."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from statistics import fmean, geometric_mean
from typing import Any

from ..core.kernel_names import BACKEND, GIVEN_OPTIONS, GRID, LAUNCH_OPTIONS, is_kernel, is_widened, plain_name
from ..core.records import Measurement, OpSpec, Problem, Tuning
from ..lookup import versions
from ..lookup.buckets import bucket_of, separation, sizes_of
from ..lookup.catalog import Catalog
from ..lookup.ranking import latest, passed, standings
from ..workloads import workload as workloads
from .results import Result, result_of, tuned

log = logging.getLogger("tunedb")


@dataclass
class Row:
    result: Result
    backends: dict[str, float] = field(default_factory=dict)  # each one's best time
    failures: dict[str, int] = field(default_factory=dict)
    calls: float | None = None
    tuning: Tuning | None = None  # none if no final was held

    @property
    def vendor_gain(self) -> float | None:
        result = self.result
        return result.vendor_us / result.time_us if result.vendor_us and result.time_us else None

    @property
    def is_loss(self) -> bool:
        """A winner may be a little slower than the fastest, where the two tie and its launch is cheaper."""
        return any(gain and gain < 1 for gain in (self.result.gain, self.vendor_gain))


@dataclass
class Section:
    """One op on one GPU. A kernel may be `replaced_by` the op of a later version, or by its widened one."""

    spec: OpSpec
    gpu: str
    rows: list[Row]
    uncovered_calls: float | None = None
    replaced_by: str | None = None

    @property
    def is_triton_kernel(self) -> bool:
        return is_kernel(self.spec.name) and self.spec.backends.keys() == {BACKEND}

    def as_json(self) -> dict[str, Any]:
        return {
            "op": self.spec.name,
            "gpu": self.gpu,
            **summary(self.rows),
            "uncovered_calls": self.uncovered_calls,
            "problems": [
                asdict(r.result)
                | {"calls": r.calls, "backends": r.backends, "vendor_gain": r.vendor_gain, "failures": r.failures}
                for r in self.rows
            ],
        }


def sections(
    catalog: Catalog, ops: Sequence[str], gpu: str | None, workload: workloads.Workload | None
) -> list[Section]:
    found: dict[tuple[str, str], list[Row]] = defaultdict(list)
    ops = catalog.every_version(ops)
    for row in map(row_of, tuned(catalog, ops, gpu)):
        found[row.result.op, row.result.gpu].append(row)
    listed = {_problem_key(row) for rows in found.values() for row in rows}
    for row in _unfinished(catalog, ops, gpu):
        if _problem_key(row) not in listed:
            listed.add(_problem_key(row))
            found[row.result.op, row.result.gpu].append(row)
    result = [Section(catalog.spec(op), model, rows) for (op, model), rows in sorted(found.items())]
    _find_replacements(catalog, result)
    if workload is not None:
        lines = workloads.read(workload)
        if untuned := {line.op for line in lines} - {section.spec.name for section in result}:
            log.warning("the estimate leaves out the workload's calls of %s", ", ".join(sorted(untuned)))
        for section in result:
            entries = [_entry_of(line, section.spec) for line in lines if line.op == section.spec.name]
            _count_calls(section, entries)
    return result


def _problem_key(row: Row) -> tuple[object, ...]:
    return row.result.op, row.result.gpu, frozenset(row.result.shape.items())


def row_of(tuning: Tuning) -> Row:
    table = standings(tuning, finalists_only=True)
    slowest_first = sorted(table.ranked, key=lambda m: -(m.time_us or 0))
    best = {m.candidate.backend: m.time_us for m in slowest_first if m.time_us}
    result = result_of(tuning.origin.spec, tuning, table)
    return Row(result, dict(sorted(best.items())), _kinds(table.failed), None, tuning)


def _find_replacements(catalog: Catalog, found: Sequence[Section]) -> None:
    """An autotuned kernel's launch is counted under both of its ops."""

    def kernel_of(section: Section) -> tuple[str, str, str]:
        return plain_name(section.spec.name), section.spec.lineage.partition(" ")[0], section.gpu

    later = versions.successors(catalog.readers, {section.spec.name for section in found})
    widened = {kernel_of(s): s.spec.name for s in found if is_widened(s.spec.sizes) and s.spec.name not in later}
    for section in found:
        section.replaced_by = None if is_widened(section.spec.sizes) else widened.get(kernel_of(section))
        if section.spec.name in later and any(
            (s.spec.name, s.gpu) == (later[section.spec.name], section.gpu) for s in found
        ):
            section.replaced_by = later[section.spec.name]


def summary(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "over_default": _spread(row.result.gain for row in rows),
        "over_vendor": _spread(row.vendor_gain for row in rows),
        "losses": sum(row.is_loss for row in rows),
        "without_winner": sum(row.result.backend is None for row in rows),
        "failures": dict(sum((Counter(row.failures) for row in rows), Counter[str]())),
        "weighted": weighted(rows),
    }


def weighted(rows: Iterable[Row]) -> dict[str, float] | None:
    """The device time of all the workload's calls that have a tuning, with the winners and with the defaults."""
    known = [(r.calls, r.result.time_us, r.result.default_us) for r in rows]
    terms = [(calls, calls * ours, calls * default) for calls, ours, default in known if calls and ours and default]
    if not terms:
        return None
    calls, ours, default = map(sum, zip(*terms, strict=True))
    return {"calls": calls, "time_us": ours, "default_us": default, "gain": default / ours}


def totals(found: Sequence[Section]) -> dict[str, dict[str, float]]:
    """For each GPU, the workload's gain over all its ops."""
    standing = [section for section in found if not section.replaced_by]
    by_gpu = groupby(sorted(standing, key=lambda section: section.gpu), key=lambda section: section.gpu)
    return {gpu: total for gpu, group in by_gpu if (total := weighted(row for s in group for row in s.rows))}


def _spread(gains: Iterable[float | None]) -> dict[str, float] | None:
    if not (known := [gain for gain in gains if gain]):
        return None
    return {"geomean": geometric_mean(known), "mean": fmean(known), "max": max(known), "min": min(known)}


def _kinds(rows: Iterable[Measurement]) -> dict[str, int]:
    return dict(Counter(m.failure or "error" for m in rows if not passed(m)))


def _unfinished(catalog: Catalog, ops: Sequence[str], gpu: str | None) -> Iterator[Row]:
    """Problems for which every candidate failed, or whose job was stopped."""
    model, names = gpu and catalog.target(gpu).gpu, [catalog.spec(op).name for op in ops]
    for reader in catalog.readers:
        for spec in filter(None, map(reader.spec, names or reader.op_names())):
            for batches in reader.problems(spec, unfinished=True):
                for name in sorted({b.target.gpu for b in batches} - {b.target.gpu for b in batches if b.finished}):
                    failures = _kinds(latest(m for b in batches if b.target.gpu == name for m in b.rows).values())
                    if model in (None, name):
                        yield Row(
                            Result(spec.name, name, batches[0].problem.shape, failed=sum(failures.values())),
                            {},
                            failures,
                        )


def _entry_of(line: workloads.Line, spec: OpSpec) -> workloads.Entry:
    """A widened kernel's traits are the constants of each launch, and the stored op lists only those of one."""
    if is_widened(spec.sizes) and isinstance(line.shape, Mapping):
        spec = replace(spec, traits={name: [] for name in line.shape if name not in spec.sizes})
    return workloads.entry_of(line, lambda _: spec)


def _count_calls(section: Section, entries: Iterable[workloads.Entry]) -> None:
    """A call counts for the closest tuned problem of its bucket, which is the one that serves it.

    An autotuned kernel may have been recorded with another config than the one that was widened. Failing its own
    bucket, such a launch counts where all is the same but what the config decides.
    """
    finders = [_finder(section, ())]
    if decided := _decided_by_a_list(section):
        finders.append(_finder(section, decided))
    for row in section.rows:
        row.calls = 0
    section.uncovered_calls = 0
    for entry in entries:
        for problem in entry.every_problem():
            if found := next(filter(None, (find(problem) for find in finders)), None):
                found.calls = (found.calls or 0) + entry.count
            else:
                section.uncovered_calls += entry.count


def _finder(section: Section, ignored: Collection[str]) -> Callable[[Problem], Row | None]:
    def split(problem: Problem) -> tuple[object, tuple[int, ...]]:
        """Its bucket, and its sizes."""
        traits = tuple((name, value) for name, value in problem.traits if name not in ignored)
        sizes = tuple((name, size) for name, size in problem.sizes if name not in ignored)
        rest = replace(problem, traits=traits, sizes=sizes)
        return (traits, bucket_of(section.spec, rest)), sizes_of(rest)

    buckets: dict[object, list[tuple[tuple[int, ...], Row]]] = defaultdict(list)
    for row in section.rows:
        if row.tuning:
            bucket, sizes = split(row.tuning.problem)
            buckets[bucket].append((sizes, row))

    def find(problem: Problem) -> Row | None:
        bucket, sizes = split(problem)
        mates = buckets.get(bucket)
        return min(mates, key=lambda mate: separation(mate[0], sizes))[1] if mates else None

    return find


def _decided_by_a_list(section: Section) -> set[str]:
    """The parts of a widened kernel's shape that follow from the config that its list chose, if it has a list."""
    defaults = (row.tuning.default for row in section.rows if row.tuning and row.tuning.default)
    knobs = {name for default in defaults for name in default.config} - {*LAUNCH_OPTIONS}
    return {*knobs, *GRID, GIVEN_OPTIONS} if knobs and is_widened(section.spec.sizes) else set()
