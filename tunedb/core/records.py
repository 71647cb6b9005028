"""The project's words as small frozen types. Every layer passes these."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

Value = bool | int | float | str | None
Config = Mapping[str, Any]
Traits = tuple[tuple[str, Value], ...]  # by name, without those at their default
Buckets = Literal["exact", "pow2"] | Sequence[int]
Match = Literal["pinned", "exact", "bucket", "nearest", "default"]
Stage = Literal["screen", "final"]
Failure = Literal["compile", "resources", "wrong", "overrun", "unstable", "error", "memory", "crash", "timeout"]

REJECTED = ("wrong", "unstable")  # the failures of a candidate that ran safely
IMPORTED = "imported from "  # how the method of a run begins whose rows another tool made
NARROWED = "+"  # how the uid of a run begins that `export --max-configs` made of another, as in `+4:UID`

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode


def to_json(value: Mapping[str, Any]) -> str:
    """The one spelling of a mapping, so that equal mappings are equal text in SQL."""
    return _encode(dict(value))


def to_text(value: Mapping[str, Any]) -> str:
    """A shape or a config as it is typed on the command line."""
    return ",".join(f"{name}={item if isinstance(item, str) else json.dumps(item)}" for name, item in value.items())


def now() -> str:
    """The one spelling of a moment, since runs are ordered by this text."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def is_buckets(rule: Any) -> bool:
    if isinstance(rule, str):
        return rule in ("exact", "pow2")
    return isinstance(rule, list) and all(type(b) is int and a < b for a, b in pairwise([0, *rule]))


_from_json = lru_cache(maxsize=16384)(json.loads)


@dataclass(frozen=True)
class Problem:
    """What an op is asked to compute. `problem["M"]` reads a size or a trait.

    `traits` leaves out those at their default, so an op can gain a trait and keep its stored rows.
    """

    op: str
    sizes: tuple[tuple[str, int], ...]
    traits: Traits
    defaults: Mapping[str, Value] = field(default_factory=dict, compare=False, repr=False)
    # Derived; set once, since constraints and back ends read them in every first call.
    shape: dict[str, Any] = field(init=False, compare=False, repr=False)
    work: int = field(init=False, compare=False, repr=False)  # the product of the sizes: a cost that needs no clock

    def __post_init__(self) -> None:
        self.__dict__.update(shape=dict(self.sizes + self.traits), work=prod([size for _, size in self.sizes]))

    @property
    def stored(self) -> dict[str, str]:
        """The columns that identify it in a database."""
        return {"op": self.op, "traits": to_json(dict(self.traits)), "sizes": to_json(dict(self.sizes))}

    def __getitem__(self, name: str) -> Any:
        return self.shape[name] if name in self.shape else self.defaults[name]

    def __str__(self) -> str:
        return f"{self.op} {to_text(self.shape)}"


class Candidate(NamedTuple):
    """A back end and one config. Its order is the stable key that breaks ties."""

    backend: str
    config_json: str = "{}"

    @classmethod
    def of(cls, backend: str, config: Config) -> "Candidate":
        return cls(backend, to_json(config))

    @property
    def config(self) -> dict[str, Any]:
        return dict(_from_json(self.config_json))

    def is_like(self, backend: str | None, knobs: Config) -> bool:
        """Whether it is of this back end, if one is named, and has these knobs among its own."""
        config = self.config
        return backend in (None, self.backend) and all(config.get(name, ...) == value for name, value in knobs.items())

    def __str__(self) -> str:
        return f"{self.backend} {to_text(self.config)}".rstrip()


MAKERS = {"sm_": "nvidia", "gfx": "amd", "xe_": "intel"}  # by how the names of their architectures begin


@dataclass(frozen=True)
class Target:
    """A GPU, or the CPU, and the software stack on it. None is unknown, or does not apply."""

    gpu: str
    arch: str | None = None
    sm_count: int | None = None
    shared_memory: int | None = None
    driver: str | None = None
    runtime: str | None = None
    triton: str | None = None
    torch: str | None = None

    @property
    def model(self) -> "Target":
        """The GPU alone, with no stack."""
        return Target(self.gpu, self.arch, self.sm_count, self.shared_memory)

    @cached_property
    def device(self) -> str:
        """As a back end's `devices` name it: `cpu`, or `cuda` for a GPU of any maker."""
        return "cpu" if self.gpu.startswith("CPU") else "cuda"

    @cached_property
    def maker(self) -> str | None:
        """A GPU's: `nvidia`, `amd` or `intel`."""
        return MAKERS.get((self.arch or "")[:3])


def original_of(uid: str) -> str:
    """The uid of the run that took a run's times. A revert of that covers both."""
    return uid.rpartition(":")[2] if uid.startswith(NARROWED) else uid


@dataclass(frozen=True)
class Run:
    """One tuning job's provenance, or one imported file's.

    Runs are ordered by `age`, which is the same in every file. An import counts as older than any tuning job.
    """

    uid: str
    started_at: str
    tunedb_version: str
    method: str
    revision: str | None = None
    label: str | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    power_limit_w: float | None = None
    throttling: str | None = None
    other_processes: int | None = None
    follows: str | None = None  # the dates of runs that came before it, though they are later than its own

    @cached_property
    def origin(self) -> str | None:
        """The format that it was imported from. tunedb has not checked such rows."""
        return self.method.removeprefix(IMPORTED) if self.method.startswith(IMPORTED) else None

    @cached_property
    def original(self) -> str:
        return original_of(self.uid)

    @cached_property
    def stamp(self) -> str:
        """See `stamps.py`."""
        return f"{self.follows} {self.started_at}" if self.follows else self.started_at

    @cached_property
    def age(self) -> tuple[bool, str, str]:
        return self.origin is None, self.stamp, self.uid

    def is_since(self, moment: str) -> bool:
        """Whether it began between then and now, as one from a clock that is ahead did not. With no moment, true."""
        return not moment or moment <= self.started_at <= now()


class Measurement(NamedTuple):
    """One candidate's time on one problem and target, or why it has none.

    With `samples` 0 it was not timed. Such a row in a final names a winner, and in a screen a candidate that works.
    """

    candidate: Candidate
    source: str
    run: Run
    stage: Stage
    time_us: float | None = None
    spread_us: float | None = None
    samples: int | None = None
    launch_us: float | None = None
    shared_bytes: int | None = None
    error: float | None = None
    failure: Failure | None = None
    reason: str | None = None
    position: int | None = None  # of a finalist, in a list that ties go by, such as a kernel's configs
    registers: int | None = None  # of each thread
    spills: int | None = None  # 4-byte words of local memory for each thread
    moved_bytes: int | None = None  # of a finalist: the inputs that it may read, whole, and the elements that it writes


class Final(NamedTuple):
    """How one run's search of one problem ended. The fields are those of a `Batch`."""

    run: Run
    default: Candidate | None
    exhaustive: bool
    is_bottom: bool
    tried: int
    excused: tuple[Candidate, ...]


class Batch(NamedTuple):
    """One run's measurements of one problem on one target: the unit in which rows are copied."""

    problem: Problem
    target: Target
    run: Run
    rows: Sequence[Measurement]
    finished: bool = True  # whether they end with a final
    default: Candidate | None = None
    exhaustive: bool = False
    is_bottom: bool = False
    tried: int = 0  # the candidates that the final was chosen from, where that may be more than these rows show
    excused: tuple[Candidate, ...] = ()  # earlier winners that could not enter the final, as being illegal by then

    @property
    def listed(self) -> int:
        """How many candidates have rows here."""
        return len({row[:2] for row in self.rows})

    @property
    def final(self) -> Final:
        return Final(
            self.run, self.default, self.exhaustive, self.is_bottom, max(self.tried, self.listed), self.excused
        )


class Origin(NamedTuple):
    """What all the tunings of one op, set of traits, target and run in one file have in common."""

    spec: "OpSpec"
    traits: Traits
    target: Target
    run: Run
    # A problem's measurements on the target, by its row. Without screens, only finalists and failures.
    load: Callable[[int, bool], Sequence[Measurement]]
    file: Path | None = None
    layer: int = 0


@dataclass(eq=False, slots=True)
class Tuning:
    """A problem whose finalists were timed side by side in one run. Only such problems are served.

    A lookup makes thousands of these, so they are kept small; measurements are loaded only for the few that it uses.
    """

    origin: Origin
    sizes: tuple[int, ...]
    default: Candidate | None
    exhaustive: bool
    row: int
    is_bottom: bool = False  # whether it only timed the finalists of a larger problem of its bucket

    @property
    def problem(self) -> Problem:
        spec = self.origin.spec
        return Problem(
            spec.name, tuple(zip(spec.sizes, self.sizes, strict=True)), self.origin.traits, spec.trait_defaults
        )

    @property
    def target(self) -> Target:
        return self.origin.target

    @property
    def run(self) -> Run:
        return self.origin.run


@dataclass(frozen=True)
class Override:
    """A pin or a ban, or with `lifted` its removal. Of those with one subject, that with the last `stamp` holds.

    A ban with no GPU or no problem holds for all, and covers every config that has its knobs.
    """

    kind: Literal["pin", "ban"]
    op: str
    gpu: str | None
    problem: Problem | None
    backend: str
    config_json: str
    up_to: tuple[tuple[str, int], ...] = ()  # the end of each size that is a range; `problem` has its start
    stamp: str = ""
    lifted: bool = False

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.backend, self.config_json)

    @property
    def subject(self) -> "Override":
        return replace(self, stamp="", lifted=False)

    @property
    def shape(self) -> dict[str, Any] | None:
        """As it is typed."""
        if self.problem is None:
            return None
        return self.problem.shape | {name: f"{self.problem[name]}..{end}" for name, end in self.up_to}

    @property
    def ends(self) -> list[Problem]:
        """The smallest and the largest problem that it names."""
        if self.problem is None:
            return []
        sizes = dict(self.problem.sizes) | dict(self.up_to)
        return [self.problem, replace(self.problem, sizes=tuple(sizes.items()))]

    def forbids(self, candidate: Candidate) -> bool:
        """Whether it is a ban of this candidate, wherever it holds."""
        return self.kind == "ban" and candidate.is_like(self.backend, self.candidate.config)

    def __str__(self) -> str:
        where = f"{self.op} {to_text(self.shape or {})}".rstrip()
        return f"{where} on {self.gpu or 'any GPU'}: {self.candidate}"


@dataclass(frozen=True)
class Revert:
    """That a run's rows do not count, or with `lifted` that they do again. The last `stamp` holds."""

    uid: str
    stamp: str
    lifted: bool = False

    @property
    def subject(self) -> str:
        return self.uid


@dataclass(frozen=True)
class Choice:
    """The candidate to use, how it matched, and what differs from its measurement.

    `time_us` is known only where this very problem was measured.
    """

    backend: str
    config: dict[str, Any]
    match: Match
    stale: list[str] = field(default_factory=list)
    time_us: float | None = None


class Gain(NamedTuple):
    """A predicted speed over the vendor's, and the range that it likely lies in."""

    expected: float
    low: float
    high: float


@dataclass(frozen=True)
class BackendSpec:
    """What is stored of a back end. `tiles`, `steps` and `splits` map sizes to the knobs that divide them."""

    vendor: bool = False
    tiles: Mapping[str, str] = field(default_factory=dict)
    steps: Mapping[str, str] = field(default_factory=dict)
    splits: Mapping[str, str] = field(default_factory=dict)
    smallest: Mapping[str, int] = field(default_factory=dict)  # each size's smallest tile or step
    interpolate: bool = True  # whether its configs may serve outside the buckets that they were tuned in


@dataclass(frozen=True)
class OpSpec:
    """The part of an op that is data. It is stored, so a database can be read without the op's code."""

    name: str
    sizes: Mapping[str, Buckets]
    traits: Mapping[str, Sequence[Value]]
    trait_defaults: Mapping[str, Value] = field(default_factory=dict)
    backends: Mapping[str, BackendSpec] = field(default_factory=dict)
    defaults: Mapping[str, Candidate] = field(default_factory=dict)  # by device type
    alike: Mapping[str, Sequence[Value]] = field(default_factory=dict)  # by trait: the values that lend each other rows
    lineage: str = ""  # of a kernel: a hash of where it is defined, which the ops of its edited versions share

    def is_vendor(self, candidate: Candidate) -> bool:
        return candidate.backend in self.backends and self.backends[candidate.backend].vendor

    def problem(self, shape: Mapping[str, Any]) -> Problem:
        """The problem for a shape that is known to be well formed; `shapes.problem_of` checks one that is not."""
        defaults, sizes = self.trait_defaults, self.sizes
        traits = [
            (name, value) for name, value in shape.items() if name not in sizes and defaults.get(name, ...) != value
        ]
        traits.sort()
        return Problem(self.name, tuple([(name, shape[name]) for name in sizes]), tuple(traits), defaults)


Item = Revert | OpSpec | Override | Batch  # a database is a stream of these, each op before its rows


class Declared(Protocol):
    """What lookup needs of an op whose code is at hand: a declared op, or a kernel under `tunedb.autotune`."""

    @property
    def spec(self) -> OpSpec: ...

    def source(self, backend: str) -> str | None:
        """The fingerprint of a back end's code, or None if there is no such back end."""

    def is_current(self, row: Measurement) -> bool:
        """Whether it was measured on today's code."""


class DeclaredOp(Declared, Protocol):
    """A declared op also knows its configs, and which are legal."""

    @property
    def examples(self) -> Sequence[Any]: ...

    def every_candidate(self, target: Target | None = None) -> Iterator[Candidate]: ...

    def accepts(self, candidate: Candidate, problem: Problem, target: Target) -> bool: ...

    def candidates(self, problem: Problem, target: Target) -> list[Candidate]: ...

    def default(self, problem: Problem, target: Target) -> Candidate | None: ...
