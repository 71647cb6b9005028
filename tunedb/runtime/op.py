"""A declared op, and its back ends."""

import inspect
import itertools
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from ..core import registry
from ..core.errors import UsageError
from ..core.records import (
    MAKERS,
    BackendSpec,
    Buckets,
    Candidate,
    Config,
    Measurement,
    OpSpec,
    Problem,
    Target,
    Value,
)
from ..core.shapes import Shape
from .fingerprint import BackendSource
from .layouts import Layouts
from .plan import Trace, trace

Builder = TypeVar("Builder", bound=Callable[..., Any])
Constraint = Callable[[Problem, Config, Target], bool]


def space(where: Callable[[Config], bool] | None = None, /, **knobs: Iterable[Value]) -> list[dict[str, Any]]:
    """Every combination of the knobs' values, or those that `where` accepts."""
    configs = (dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values()))
    return [config for config in configs if where is None or where(config)]


@dataclass(frozen=True)
class Backend:
    build: Callable[..., Any]
    configs: Mapping[Candidate, Config]
    configs_on: Callable[[str | None], Mapping[Candidate, Config]]  # those, and then a maker's own
    constraint: Constraint | None
    devices: Sequence[str]
    default: bool
    heuristic: Callable[[Problem, Target], list[Candidate]] | None
    batch_invariant: Callable[[Problem, Target], Config] | None
    is_reference: bool
    timed_only: bool
    spec: BackendSpec
    source: BackendSource

    def compiler_options(self, candidate: Candidate, target: Target) -> Config:
        """The knobs that only a maker's own configs have."""
        if candidate in self.configs or candidate not in self.configs_on(target.maker):
            return {}
        knobs = {knob for config in self.configs.values() for knob in config}
        return {knob: value for knob, value in candidate.config.items() if knob not in knobs}


@dataclass(eq=False)
class Op:
    """A declared op. Call it, or `torch.ops.<namespace>.<name>`; add implementations with `backend`."""

    name: str
    namespace: str
    reference: Callable[..., Any]
    sizes: Mapping[str, Buckets]
    traits: Mapping[str, Sequence[Value]]
    trait_defaults: Mapping[str, Value]
    describe: Callable[..., Mapping[str, Any]]
    inputs: Callable[[Problem, torch.device], Sequence[Any]]
    reduction: str | None
    tolerance: Callable[[Problem], float] | None
    examples: Sequence[Shape]
    fake: Callable[..., Any] | None
    mutates: Sequence[str]
    alike: Mapping[str, Sequence[Value]]
    any_layout: bool
    backends: dict[str, Backend] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)  # what a worker imports to declare it again
    overload: Any = None
    make_direct: Any = None  # gives a hot path whose kernel is like the overload, but may skip the dispatcher
    call_into: Any = None  # takes the arguments, and then a tensor for the first result

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if keywords or is_dynamo_compiling():
            return self.overload(*args, **keywords)
        return self._direct(*args)

    @cached_property
    def _direct(self) -> Any:
        return self.make_direct(None, None).kernel

    @cached_property
    def parameters(self) -> list[str]:
        return [*inspect.signature(self.reference).parameters]

    @cached_property
    def _layouts(self) -> Layouts:
        return Layouts(self.inputs, self.reference, self.fake, [*map(self.parameters.index, self.mutates)])

    def into(self, out: torch.Tensor, *args: Any) -> Any:
        """Call the op with `out` as its first result. Pass every argument, by position.

        A back end writes straight into a contiguous `out`. It must share no memory with an argument. No gradient is
        recorded, and `torch.compile` cannot trace it.
        """
        return self.call_into(*args, out)

    def where(self, accepts: Callable[..., bool], kind: Callable[..., Hashable] | None = None) -> Callable[..., Any]:
        """The op as a function that gives None unless `accepts(*args)`, for a caller that has another way.

        It is not asked again of a call like one that it accepted, so it costs a warm call nothing. It may look at the
        tensors' classes, dtypes, devices, shapes, strides and need of gradients, and at PyTorch's modes; not at data.
        Pass every argument, by position.

        Give `kind` if the other way is the op's reference. `kind(*args)` sums a call up cheaply, or gives None. Once a
        back end with `is_reference` has served calls of a kind, those give None too, and save the trip through the op.
        The function's attribute `left` maps those kinds to what counts a call, for a caller that looks them up itself.
        """
        path, overload = self.make_direct(accepts, kind), self.overload
        direct, left = path.kernel, path.left_to_the_caller

        def call(*args: Any) -> Any:
            if is_dynamo_compiling():
                return overload(*args) if accepts(*args) else None
            if left and (count := left.get(kind(*args))):  # type: ignore[misc]
                count()
                return None
            return direct(*args)

        call.left = left  # type: ignore[attr-defined]
        return call

    def backend(
        self,
        name: str,
        *,
        configs: Iterable[Config] = ({},),
        more_configs: Mapping[str, Iterable[Config]] | None = None,
        constraint: Constraint | None = None,
        devices: Sequence[str] = ("cuda",),
        default: bool = False,
        vendor: bool = False,
        tiles: Mapping[str, str | int] | None = None,
        steps: Mapping[str, str] | None = None,
        splits: Mapping[str, str] | None = None,
        batch_invariant: Callable[[Problem, Target], Config] | None = None,
        is_reference: bool = False,
        timed_only: bool = False,
        heuristic: Callable[[Problem, Target], Iterable[Config]] | None = None,
    ) -> Callable[[Builder], Builder]:
        """Decorate `build(plan, config, *args)`, which describes one implementation through a `Plan`.

        `constraint(problem, config, target)` says which `configs` are legal; no other is tuned or launched. A `default`
        back end serves, with its first legal config, where nothing is tuned. `vendor` marks the stock way, which
        reports compare against. A back end is for GPUs only, unless `devices` is `["cpu"]` or `["cpu", "cuda"]`.
        `"cuda"` is a GPU of any maker; a constraint can read `target.maker`.

        `more_configs` maps `"nvidia"`, `"amd"` or `"intel"` to further configs for that maker's GPUs. A knob that none
        of `configs` has, such as `waves_per_eu`, is an option of its Triton compiler: the plan adds it to every launch.

        `tiles`, `steps` and `splits` map a size to the knob that divides it, as in `{"M": "BLOCK_M"}`: into one program
        a tile, into the steps of a program's loop, or into that many programs which share the loop. Interpolation
        then allows for padding and for partly filled waves. A tile that no knob sets is a number, as in `{"B": 1}`. A
        split of 0 says that the back end itself fills a wave.

        `batch_invariant(problem, target)` gives, without reading the batch size, a config whose result for a row is
        bitwise the same in any batch. It is used as it is, whatever the constraint says.

        `is_reference` says that it launches just what the op's reference does. Where it is chosen and gradients are
        needed, the reference itself runs, with PyTorch's own backward, which costs the host less than any formula.

        `timed_only` is for another program's way: it is checked, timed and stored, and never serves a call. That
        program's plug-in asks `Database.compare` which way to take.

        `heuristic(problem, target)` gives the configs that a library would pick by itself, the likeliest first. They
        are legal whatever `configs` and the constraint say, and every search tries them. The first is the default.
        """
        if name in self.backends:
            raise UsageError(f"{self.name} already has a back end called {name!r}")
        if isinstance(devices, str) or not set(devices) <= {"cpu", "cuda"}:
            raise UsageError(f"back end {name!r} has devices={devices!r}; give a list of 'cpu' and 'cuda' (any GPU)")
        candidates = _candidates(name, configs)
        if not candidates:
            raise UsageError(f"back end {name!r} has no configs; leave `configs` out if it has no knobs")
        fixed = {size: tile for size, tile in (tiles or {}).items() if type(tile) is int and size in self.sizes}
        tiled = {size: str(knob) for size, knob in (tiles or {}).items() if fixed.get(size, 0) < 1}
        steps, splits = dict(steps or {}), dict(splits or {})
        for size, knob in (*tiled.items(), *steps.items(), *splits.items()):
            if size not in self.sizes or any(type(config.get(knob)) is not int for config in candidates.values()):
                raise UsageError(
                    f"back end {name!r} divides {size} by {knob}, but those are not a size and an int knob"
                )
        smallest = {size: min(c[knob] for c in candidates.values()) for size, knob in (tiled | steps).items()}
        spec = BackendSpec(vendor, tiled, steps, splits, smallest | fixed)

        by_maker = more_configs or {}
        if odd := sorted(by_maker.keys() - MAKERS.values()):
            raise UsageError(f"back end {name!r} has more_configs for {odd[0]!r}; name {', '.join(MAKERS.values())}")

        @cache
        def configs_on(maker: str | None) -> Mapping[Candidate, Config]:
            return candidates | _candidates(name, by_maker.get(maker, ())) if maker else candidates

        @lru_cache(maxsize=1024)
        def picks(problem: Problem, target: Target) -> list[Candidate]:
            return [Candidate.of(name, config) for config in heuristic(problem, target)] if heuristic else []

        def register(build: Builder) -> Builder:
            rules = constraint, (*devices,), default, heuristic and picks, batch_invariant, is_reference, timed_only
            source = BackendSource(build, [*candidates.values()])
            self.backends[name] = Backend(build, candidates, configs_on, *rules, spec, source)
            self.modules.append(calling_module())
            self.__dict__.pop("spec", None)
            return build

        return register

    @cached_property
    def spec(self) -> OpSpec:
        defaults: dict[str, Candidate] = {}
        for backend in self.backends.values():
            for device in backend.devices if backend.default else ():
                defaults.setdefault(device, next(iter(backend.configs)))
        backends = {name: backend.spec for name, backend in self.backends.items() if not backend.timed_only}
        return OpSpec(self.name, self.sizes, self.traits, self.trait_defaults, backends, defaults, self.alike)

    def source(self, backend: str) -> str | None:
        return self.backends[backend].source.fingerprint if backend in self.backends else None

    def is_current(self, row: Measurement) -> bool:
        return (backend := self.backends.get(row.candidate.backend)) is not None and backend.source.matches(row.source)

    def problem(self, args: Sequence[Any]) -> Problem:
        shape = self.describe(*args)
        if shape.keys() | self.trait_defaults != self.sizes.keys() | self.traits:
            expected = ", ".join([*self.sizes, *self.traits])
            raise UsageError(f"the `problem` function of {self.name} gave {', '.join(shape)}; it must give {expected}")
        return self.spec.problem(shape)

    def accepts(self, candidate: Candidate, problem: Problem, target: Target) -> bool:
        """Whether the candidate may serve the problem here."""
        return self.can_run(candidate, problem, target) and not self.backends[candidate.backend].timed_only

    def can_run(self, candidate: Candidate, problem: Problem, target: Target) -> bool:
        """Whether the candidate is in a config space of today's code, and legal here."""
        backend = self.backends.get(candidate.backend)
        if backend is None or target.device not in backend.devices:
            return False
        if backend.heuristic and candidate in backend.heuristic(problem, target):
            return True
        config = backend.configs_on(target.maker).get(candidate)
        return config is not None and (backend.constraint is None or backend.constraint(problem, config, target))

    def every_candidate(self, target: Target | None = None) -> Iterator[Candidate]:
        """With a target, those of its maker too."""
        maker = target.maker if target else None
        return (candidate for backend in self.backends.values() for candidate in backend.configs_on(maker))

    def picks(self, problem: Problem, target: Target) -> list[Candidate]:
        """Those of its heuristics."""
        heuristics = (b.heuristic for b in self.backends.values() if b.heuristic and target.device in b.devices)
        return [candidate for heuristic in heuristics for candidate in heuristic(problem, target)]

    def candidates(self, problem: Problem, target: Target) -> list[Candidate]:
        listed = (candidate for candidate in self.every_candidate(target) if self.accepts(candidate, problem, target))
        return [*dict.fromkeys([*self.picks(problem, target), *listed])]

    def timed_only(self, problem: Problem, target: Target) -> list[Candidate]:
        """Those that the tuner tries besides."""
        listed = (c for backend in self.backends.values() if backend.timed_only for c in backend.configs)
        return [candidate for candidate in listed if self.can_run(candidate, problem, target)]

    def default(self, problem: Problem, target: Target) -> Candidate | None:
        """A heuristic's first pick; or the first legal config of a default back end; failing that, of any."""
        backends = sorted(self.backends.values(), key=lambda backend: not backend.default)
        legal = (c for backend in backends for c in backend.configs if self.accepts(c, problem, target))
        return next(itertools.chain(self.picks(problem, target), legal), None)

    def batch_invariant(self, problem: Problem, target: Target) -> Candidate:
        for name, backend in self.backends.items():
            if backend.batch_invariant and target.device in backend.devices:
                empty = not problem.work and self.default(problem, target)
                return empty or Candidate.of(name, backend.batch_invariant(problem, target))
        raise UsageError(
            f"{self.name} cannot promise batch-invariant results on {target.gpu}: none of its back ends declares "
            "`batch_invariant`. Turn the mode off to call it"
        )

    def planner(self, candidate: Candidate, problem: Problem, args: Sequence[Any]) -> Callable[..., Any]:
        """The back end's function, after any copies into the layouts that it was checked on."""
        build = self.backends[candidate.backend].build
        return build if self.any_layout else self._layouts.adapted(build, problem, args)

    def plan(self, candidate: Candidate, problem: Problem, target: Target, args: Sequence[Any]) -> Trace:
        backend = self.backends[candidate.backend]
        build, options = self.planner(candidate, problem, args), backend.compiler_options(candidate, target)
        plan = trace(
            build, candidate.config, problem, target, args, may_return_none=bool(self.mutates), options=options
        )
        if plan.hides_work and not backend.timed_only:
            raise UsageError(f"back end {candidate.backend!r} uses plan.once or plan.untimed, so it must be timed_only")
        return plan


def _candidates(backend: str, configs: Iterable[Config]) -> dict[Candidate, Config]:
    try:
        return {Candidate.of(backend, config): dict(config) for config in configs}
    except (TypeError, ValueError) as error:
        raise UsageError(f"back end {backend!r}: each config must be a dict of JSON values ({error})") from error


def load(name: str) -> Op:
    return cast(Op, registry.load(name))


def calling_module() -> str:
    """The module whose top level is running: importing it repeats the declaration."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame.f_globals["__name__"] for frame in frames if frame.f_code.co_name == "<module>"), "__main__")
