"""Workloads: the problems that a program calls, one JSON object a line.

{"op": "linear", "shape": {"M": "1..4096", "N": [4096, 14336], "K": 4096, "dtype": "bfloat16"}, "count": 32}
"""

import itertools
import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import gcd, prod
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..core import settings
from ..core.errors import UsageError
from ..core.kernel_names import is_kernel
from ..core.records import OpSpec, Problem
from ..core.shapes import named, parse_value, problem_of, span_of, trait_of
from ..core.urls import refuse_url
from ..lookup.buckets import bucket_of, cover, stretch

log = logging.getLogger("tunedb")

T = TypeVar("T")
Workload = settings.PathLike | Iterable[Mapping[str, Any]]

MAX_BYTES = 64 << 20
MAX_PROBLEMS = 1_000_000  # that one line may stand for
MAX_TO_TUNE = 100_000  # that the ranges and lists of one job may stand for, which is days on a GPU
PER_BUCKET = 4  # problems of one bucket that are tuned; the others match it as `bucket`
MAX_CHAIN = 24  # calls


class Chain(NamedTuple):
    """Of a line `{"chain": [CALL, ...]}`: so many calls that follow each other, again and again, in a graph."""

    place: str
    length: int
    weight: float  # its count


@dataclass(frozen=True)
class Line:
    """One line, not yet checked against its op."""

    place: str
    op: str
    shape: Any
    count: float = 1
    chain: Chain | None = None  # of which it is the next call. Other lines count that call


@dataclass(frozen=True)
class Entry:
    """Every combination of these values is called `count` times. A size's values are ranges."""

    spec: OpSpec
    values: Mapping[str, list[Any]]
    count: float

    def every_problem(self) -> Iterator[Problem]:
        return self._combine(lambda name, span: span)

    def representatives(self, known: Iterable[Problem]) -> Iterator[Problem]:
        """Between them they meet every choice and every binary, where the `known` problems are tuned or pinned.

        Those change only at such a problem, a stretch's edge or a power of two, and with a size's factors of two. So
        on each side of each such place, the nearest size of each divisibility is enough. Exact sizes are all kept.
        """
        shapes = [problem.shape for problem in known]

        def pick(name: str, span: range) -> Iterable[int]:
            if self.spec.sizes[name] == "exact":
                return span
            places, size = {span[0], span[-1]}, span[0]
            while size in span:
                size = stretch(self.spec, name, size).stop
                places.add(size - 1)
            places |= {1 << power for power in range(span[-1].bit_length())} | {s[name] for s in shapes if name in s}
            near = {size for place in filter(span.__contains__, places) for size in _around(place)}
            return sorted(filter(span.__contains__, near))

        return self._combine(pick)

    def one_per_bucket(self) -> Iterator[Problem]:
        return self._combine(self._bucket_tops)

    def buckets(self) -> int:
        """How many problems `one_per_bucket` gives."""
        return self._count(self._axes(self._bucket_tops))

    def _bucket_tops(self, name: str, span: range) -> Sequence[int]:
        rule = self.spec.sizes[name]
        return span if rule == "exact" else cover(rule, span[0], span[-1], MAX_PROBLEMS)

    def _axes(self, pick: Callable[[str, range], Any]) -> list[list[Any]]:
        return [
            [pick(name, span) for span in values] if name in self.spec.sizes else [values]
            for name, values in self.values.items()
        ]

    def _count(self, axes: list[list[Any]]) -> int:
        if (count := prod(sum(map(len, axis)) for axis in axes)) > MAX_PROBLEMS:
            raise UsageError(
                f"a shape of {self.spec.name} stands for over {MAX_PROBLEMS:,} problems; narrow its ranges"
            )
        return count

    def _combine(self, pick: Callable[[str, range], Any]) -> Iterator[Problem]:
        self._count(axes := self._axes(pick))
        for values in itertools.product(*map(itertools.chain.from_iterable, axes)):
            yield self.spec.problem(dict(zip(self.values, values, strict=True)))


def _around(size: int) -> Iterator[int]:
    yield size
    for side in (1, -1):
        yield from {gcd(other, 16): other for other in range(size + 16 * side, size, -side)}.values()


def line_of(problem: Problem) -> str:
    """Its JSON in a workload, without a count."""
    return json.dumps({"op": problem.op, "shape": problem.shape})


def chain_of(calls: Sequence[Problem]) -> str | None:
    """The same for a graph with these calls, if it has more than one problem."""
    calls = _layer_of(calls)
    if len({*calls}) < 2:
        return None
    return f'{{"chain": [{", ".join(map(line_of, calls))}]}}'


def _layer_of(calls: Sequence[T]) -> Sequence[T]:
    """Of too many for a chain: what repeats in their middle, as a model's layer does, or else a stretch of that."""
    if len(calls) <= MAX_CHAIN:
        return calls
    middle = calls[len(calls) // 4 : -len(calls) // 4]
    for period in range(1, min(MAX_CHAIN, len(middle) // 2) + 1):
        if middle[period:] == middle[:-period]:
            return middle[:period]
    return middle[:MAX_CHAIN]


def counted(calls: Iterable[tuple[str, int]]) -> list[dict[str, Any]]:
    """A workload's objects, from each one's JSON without its count, and that count."""
    return [json.loads(line) | {"count": count} for line, count in calls]


def as_text(lines: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def read(workload: Workload, ops: Collection[str] = ()) -> list[Line]:
    """The lines of a file, of the files in a folder, or of a list of the same objects. With `ops`, only theirs."""
    return [line for line in _lines(workload, ops) if not line.chain]


def of_ops(workload: Workload, ops: Collection[str] = ()) -> list[Line]:
    """The same with the calls of chains, less kernels under `tunedb.autotune`, whose arguments no shape describes."""
    lines = _lines(workload, ops)
    if kernels := sorted({line.op for line in lines if is_kernel(line.op)}):
        log.warning(
            "skipping %s: a kernel needs `tunedb tune -- COMMAND`, or a folder from `record --replay`",
            ", ".join(kernels),
        )
    return [line for line in lines if not is_kernel(line.op)]


def _lines(workload: Workload, ops: Collection[str]) -> list[Line]:
    return [line for line in _every_line(workload) if not ops or line.op in ops]


def _every_line(workload: Workload) -> list[Line]:
    if not isinstance(workload, str | os.PathLike):
        listed = [workload] if isinstance(workload, Mapping) else workload
        return _numbered("workload entry", listed)
    refuse_url(workload)
    path = Path(workload).expanduser()
    return _lines_of_folder(path) if os.path.isdir(path) else _lines_of_file(path)  # noqa: PTH112 (is_dir can raise)


def _lines_of_folder(folder: Path) -> list[Line]:
    """Of each `.jsonl` in it or below it. Other programs may write there too, so one that is no workload is skipped."""
    lines = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in names if name.endswith(".jsonl") and not name.startswith(".")):
            try:
                lines += _lines_of_file(Path(parent, name))
            except UsageError as error:
                log.warning("skipping a file: %s", error)
    if not lines:
        raise UsageError(f"the folder {folder} holds no workload. Run a program with TUNEDB_RECORD set to it")
    return lines


def _lines_of_file(path: Path) -> list[Line]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the workload {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"the workload {path} is not UTF-8 text; save it as UTF-8") from error
    if len(text) > MAX_BYTES:
        raise UsageError(f'the workload {path} is over {MAX_BYTES >> 20} MiB; write sizes as ranges, as in "1..4096"')
    if text.lstrip().startswith("["):
        try:
            return _numbered(f"{path}, entry", parse_json(text))
        except UsageError:
            raise
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} begins as a JSON array, but is not one: {error}") from error
    lines = []
    for number, row in enumerate(map(str.strip, text.split("\n")), 1):
        if row and not row.startswith("#"):
            place = f"{path}, line {number}"
            try:
                value = parse_json(row)
            except json.JSONDecodeError as error:
                fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                raise UsageError(f"{place}: {fault}. Write one JSON object a line") from error
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{place}: {error}. Write one JSON object a line") from error
            lines += _lines_of(place, value)
    return lines


def parse_json(text: str) -> Any:
    """`json.loads` would keep the last of two equal keys in silence."""
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return result


def _numbered(name: str, values: Iterable[Any]) -> list[Line]:
    return [line for number, value in enumerate(values, 1) for line in _lines_of(f"{name} {number}", value)]


def _lines_of(place: str, value: Any) -> list[Line]:
    if not (isinstance(value, Mapping) and "chain" in value):
        return [_line(place, value)]
    calls = value["chain"]
    if unknown := value.keys() - {"chain", "count"}:
        raise UsageError(f"{place}: a chain's line may have only a count besides, and not {min(map(repr, unknown))}")
    if not isinstance(calls, list | tuple) or len(calls) < 2:
        raise UsageError(f"{place}: a chain is a list of two calls or more")
    lines = [_line(f"{place}, call {number}", call) for number, call in enumerate(calls, 1)]
    layer = _layer_of(calls)
    chain, aside = Chain(place, len(layer), _count(place, value)), Chain(place, 0, 0)  # the second is never whole
    chained = [replace(lines[calls.index(call)], count=0, chain=chain) for call in layer]
    others = (line for line, call in zip(lines, calls, strict=True) if call not in layer)
    return chained + [replace(line, count=0, chain=aside) for line in others]


def _line(place: str, value: Any) -> Line:
    if not (
        isinstance(value, Mapping)
        and isinstance(value.get("op"), str)
        and isinstance(value.get("shape"), Mapping | str)
    ):
        raise UsageError(f'{place}: expected an object such as {{"op": "linear", "shape": {{"M": 1, ...}}}}')
    if unknown := value.keys() - {"op", "shape", "count"}:
        raise UsageError(f"{place}: unknown key {min(unknown)!r}; a line has op, shape and perhaps count")
    return Line(place, value["op"], value["shape"], _count(place, value))


def _count(place: str, value: Mapping[str, Any]) -> float:
    count: Any = value.get("count", 1)
    if isinstance(count, str):
        count = parse_value(count.strip())
    if type(count) not in (int, float) or not 0 <= count < 1e18:
        raise UsageError(f"{place}: count={count!r} must be a number, 0 or more")
    return count  # type: ignore[no-any-return]


@contextmanager
def located(line: Line) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{line.place}: {error}" if line.place else str(error)) from None


def entry_of(line: Line, spec_of: Callable[[str], OpSpec]) -> Entry:
    with located(line):
        spec, values = spec_of(line.op), {}
        for name, given in named(spec, line.shape).items():
            listed = given if isinstance(given, list | tuple) else [given]
            if not listed:
                raise UsageError(f"{name} is an empty list")
            values[name] = [span_of(name, v) if name in spec.sizes else trait_of(spec, name, v) for v in listed]
        return Entry(spec, values, line.count)


def chains_of(lines: Iterable[Line], spec_of: Callable[[str], OpSpec]) -> list[tuple[Problem, ...]]:
    """The calls of each chain, the most counted first. One that has lost a call is left out."""
    calls: dict[Chain, list[Problem]] = defaultdict(list)
    for line in lines:
        if line.chain:
            with located(line):
                calls[line.chain].append(problem_of(spec_of(line.op), line.shape))
    counts: dict[tuple[Problem, ...], float] = defaultdict(float)
    for chain, problems in calls.items():
        if len(problems) == chain.length:
            counts[(*problems,)] += chain.weight
    return sorted(counts, key=lambda problems: -counts[problems])


def within_a_job(entries: Iterable[Entry]) -> list[Entry]:
    """Refuses those that stand for too much, before any problem is made of them."""
    entries, total = [*entries], 0
    for entry in entries:
        if (count := entry.buckets()) > 1:
            total += count
        if total > MAX_TO_TUNE:
            exact = [name for name, rule in entry.spec.sizes.items() if rule == "exact"]
            why = f" Each value of {' and '.join(exact)} is a problem of its own." if exact else ""
            raise UsageError(
                f"a shape of {entry.spec.name} stands for {count:,} problems, which takes the job over "
                f"{MAX_TO_TUNE:,}.{why} List the sizes that are really called, or split the job"
            )
    return entries


def to_tune(entries: Iterable[Entry]) -> list[Problem]:
    """The problems that make every call an `exact` or `bucket` match, costliest first."""
    return [*calls_to_tune(entries)]


def calls_to_tune(entries: Iterable[Entry]) -> dict[Problem, float]:
    """Those, each with its calls. A bucket's most called also stands for the work of those that are left out."""
    buckets: dict[object, Counter[Problem]] = defaultdict(Counter)
    for entry in within_a_job(entries):
        for problem in entry.one_per_bucket():
            buckets[problem.op, problem.traits, bucket_of(entry.spec, problem)][problem] += entry.count  # type: ignore[assignment]
    costs: dict[Problem, float] = {}
    for calls in buckets.values():
        kept = sorted(calls, key=lambda problem: (-calls[problem], -problem.work))[:PER_BUCKET]
        costs |= {problem: calls[problem] * problem.work for problem in kept}
        costs[kept[0]] += sum(count * problem.work for problem, count in calls.items() if problem not in kept)
    return {problem: costs[problem] / problem.work for problem in sorted(costs, key=lambda problem: -costs[problem])}
