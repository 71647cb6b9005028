"""The project's words as small frozen types. Every layer passes these."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import prod
from pathlib import Path
from typing import Any, Literal, NamedTuple

Value = bool | int | float | str | None
Config = Mapping[str, Any]
Buckets = Literal["exact", "pow2"] | Sequence[int]
Match = Literal["pinned", "exact", "bucket", "nearest", "default"]
Stage = Literal["screen", "final"]
Failure = Literal["compile", "resources", "wrong", "overrun", "unstable", "error", "memory", "crash", "timeout"]


def to_json(value: Mapping[str, Any]) -> str:
    """The one spelling of a mapping, so that equal mappings are equal text in SQL."""
    return json.dumps(dict(value), sort_keys=True, separators=(",", ":"), allow_nan=False)


def to_text(value: Mapping[str, Any]) -> str:
    """A shape or a config as it is typed on the command line."""
    return ",".join(f"{name}={item if isinstance(item, str) else json.dumps(item)}" for name, item in value.items())


_from_json = lru_cache(maxsize=16384)(json.loads)


@dataclass(frozen=True)
class Problem:
    """What an op is asked to compute. `problem["M"]` reads a size or a trait.

    `traits` leaves out those at their default, so an op can gain a trait and keep its stored rows.
    """

    op: str
    sizes: tuple[tuple[str, int], ...]
    traits: tuple[tuple[str, Value], ...]
    defaults: Mapping[str, Value] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def shape(self) -> dict[str, Any]:
        return dict(self.sizes + self.traits)

    @property
    def work(self) -> int:
        """The product of the sizes: a rough cost that needs no measurement."""
        return prod(size for _, size in self.sizes)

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

    def __str__(self) -> str:
        return f"{self.backend} {to_text(self.config)}".rstrip()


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
    def device(self) -> str:
        """PyTorch's device type."""
        return "cpu" if self.gpu.startswith("CPU") else "cuda"


@dataclass(frozen=True)
class Run:
    """One tuning job's provenance. Runs are ordered by `age`, which is the same in every file."""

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

    @property
    def age(self) -> tuple[str, str]:
        return self.started_at, self.uid


class Measurement(NamedTuple):
    """One candidate's time on one problem and target, or why it has none."""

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


@dataclass(frozen=True, eq=False)
class Tuning:
    """A problem whose finalists were timed side by side in one run. Only such problems are served.

    `load` gives every measurement of the problem on the target. It is called only if they are needed.
    """

    problem: Problem
    target: Target
    run: Run
    default: Candidate | None
    exhaustive: bool
    load: Callable[[], Sequence[Measurement]] = field(repr=False)
    file: Path | None = None
    layer: int = 0


@dataclass(frozen=True)
class Override:
    """A pin or a ban. A ban with no GPU or no problem holds for all, and covers every config that has its knobs."""

    kind: Literal["pin", "ban"]
    op: str
    gpu: str | None
    problem: Problem | None
    backend: str
    config_json: str

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.backend, self.config_json)

    def applies(self, problem: Problem, target: Target) -> bool:
        return self.gpu in (None, target.gpu) and self.problem in (None, problem)

    def has_knobs(self, candidate: Candidate) -> bool:
        config = candidate.config
        return all(name in config and config[name] == value for name, value in self.candidate.config.items())

    def bans(self, candidate: Candidate, problem: Problem, target: Target) -> bool:
        covered = candidate.backend == self.backend and self.has_knobs(candidate)
        return self.kind == "ban" and covered and self.applies(problem, target)

    def __str__(self) -> str:
        return f"{self.problem or self.op} on {self.gpu or 'any GPU'}: {self.candidate}"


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


@dataclass(frozen=True)
class BackendSpec:
    """What lookup and reports know of a back end: `tiles` and `splits` map a size to the knob that divides it."""

    vendor: bool = False
    tiles: Mapping[str, str] = field(default_factory=dict)
    splits: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OpSpec:
    """The part of an op that is data. It is stored, so a database can be read without the op's code."""

    name: str
    sizes: Mapping[str, Buckets]
    traits: Mapping[str, Sequence[Value]]
    trait_defaults: Mapping[str, Value] = field(default_factory=dict)
    backends: Mapping[str, BackendSpec] = field(default_factory=dict)
    defaults: Mapping[str, Candidate] = field(default_factory=dict)  # by device type

    def problem(self, shape: Mapping[str, Any]) -> Problem:
        """The problem for a shape that is known to be well formed; `shapes.problem_of` checks one that is not."""
        defaults = self.trait_defaults
        traits = [(name, shape[name]) for name in sorted(shape) if name not in self.sizes]
        return Problem(
            self.name,
            tuple((name, shape[name]) for name in self.sizes),
            tuple((name, value) for name, value in traits if name not in defaults or value != defaults[name]),
            defaults,
        )
