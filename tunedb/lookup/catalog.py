"""The questions that are asked of layered databases: their ops, targets and tunings, and what they offer."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from ..core import hardware, registry, settings
from ..core.errors import DatabaseError, UsageError
from ..core.kernel_names import plain_name
from ..core.records import (
    Candidate,
    Choice,
    Declared,
    Measurement,
    OpSpec,
    Override,
    Problem,
    Revert,
    Target,
    Traits,
    Tuning,
)
from ..core.shapes import Shape, dtype_of, problem_of
from ..core.stamps import in_force
from . import versions
from .borrowing import trait_difference
from .ladder import Ladder
from .layers import Layers
from .legality import legal_offers
from .offers import Offer
from .rejections import Viewpoint, listed
from .staleness import same_gpu


class Catalog(Layers):
    """The same arguments as `Database`, whose work it does. Rows are read when first needed, and then kept."""

    def __init__(self, path: settings.Paths | None = None, *, quiet: bool = False) -> None:
        self._ladders: dict[object, Ladder] = {}
        self._specs: dict[str, OpSpec] = {}
        self._targets: dict[str | None, Target] = {}
        super().__init__(path, quiet=quiet)
        if self.readers[1:]:
            for reader in self.readers:
                reader.other_reverts = self.reverts

    def _skip(self, file: Path, error: DatabaseError) -> None:
        super()._skip(file, error)
        self._ladders.clear()  # some of their rows came from it

    def lookup(self, op: str, shape: Shape, gpu: str | None = None) -> Choice:
        return next(self.offers(problem_of(self.spec(op), shape), self.target(gpu))).choice

    def spec(self, op: str) -> OpSpec:
        if op in registry.declared:
            return registry.declared[op].spec
        self._specs[op] = self.known_spec(op) or self._unlisted_spec(op)
        return self._specs[op]

    def known_spec(self, op: str) -> OpSpec | None:
        """The stored one, which is then kept. An op that was listed has none once its file cannot be read."""
        if op not in self._specs and (spec := self.stored_spec(op)):
            self._specs[op] = spec
        return self._specs.get(op)

    def stored_spec(self, op: str) -> OpSpec | None:
        """The strongest layer's, with the traits and back ends that the op had gained when others were written."""
        spec = None
        for other in filter(None, (reader.spec(op) for reader in self.readers)):
            if spec is None:
                spec = other
            elif other.sizes.keys() == spec.sizes.keys():
                gained = {name: value for name, value in other.trait_defaults.items() if name not in spec.traits}
                spec = replace(
                    spec,
                    traits={**spec.traits, **{name: other.traits[name] for name in gained}},
                    trait_defaults={**spec.trait_defaults, **gained},
                    backends={**other.backends, **spec.backends},
                    alike={**other.alike, **spec.alike},
                )
        return spec

    def _unlisted_spec(self, op: str) -> OpSpec:
        """An installed op that has no rows, or a kernel that is named without its suffix."""
        kernels = self.kernels_called(op)
        if len(kernels := sorted({*kernels} - {*versions.successors(self.readers, kernels)})) > 1:
            raise UsageError(f"several kernels are called {op}; name one of: {', '.join(kernels)}")
        if kernels:
            return self.spec(kernels[0])
        if op not in registry.names():
            known = ", ".join(sorted({*self.op_names(), *registry.names()}))
            raise UsageError(f"unknown op {op!r}; the ops are: {known or 'none'}")
        return registry.load(op).spec

    def stored_targets(self) -> list[Target]:
        return [target for reader in self.readers for target in reader.targets()]

    def target(self, gpu: str | None) -> Target:
        if gpu not in self._targets:
            target = hardware.local_target() if gpu is None else hardware.find(gpu, self.stored_targets())
            here = hardware.cpu_target() if target.device == "cpu" else hardware.local_gpu()
            if here and same_gpu(target, here):
                known = next((t for t in (*self.stored_targets(), *hardware.KNOWN) if t.gpu == here.gpu), here)
                target = replace(here, sm_count=known.sm_count, shared_memory=known.shared_memory)
            self._targets[gpu] = target
        return self._targets[gpu]

    def tunings(self, op: str) -> list[Tuning]:
        return [tuning for reader in self.readers for tuning in reader.tunings(self.spec(op))]

    def reverts(self) -> list[Revert]:
        """Undoings included. Those of one layer hold for the runs of all."""
        return [revert for reader in self.readers for revert in reader.reverts()]

    def overrides(self, op: str | OpSpec) -> list[Override]:
        """Those in force: the strongest layer's first, and of those the latest."""
        spec = self.spec(op) if isinstance(op, str) else op
        layers = (sorted(reader.overrides(spec), key=lambda o: o.stamp, reverse=True) for reader in self.readers)
        return in_force(chain.from_iterable(layers))

    def stored_candidates(self, op: str) -> list[Candidate]:
        return [candidate for reader in self.readers for candidate in reader.candidates(self.spec(op).name)]

    def kernels_called(self, name: str) -> list[str]:
        return [op for op in self.op_names() if name and plain_name(op) == name]

    def every_version(self, names: Sequence[str]) -> list[str]:
        """The ops that these name. A kernel's plain name stands for all that are called so."""
        return [op for name in names for op in self.kernels_called(name) or [self.spec(name).name]]

    def kernel_with_source(self, name: str, sizes: Collection[str], source: str) -> str | None:
        """The stored op of a kernel called `name` that has these sizes, and rows of this very code."""
        specs = filter(None, map(self.known_spec, self.kernels_called(name)))
        alike = (spec.name for spec in specs if spec.sizes.keys() == {*sizes})
        return next((op for op in alike if any(reader.has_source(op, source) for reader in self.readers)), None)

    def ladder(self, problem: Problem, target: Target, op: Declared | None = None) -> Ladder:
        op = op or registry.declared.get(problem.op)
        key = (problem.op, problem.traits, target, op)
        if (ladder := self._ladders.get(key)) is None:
            spec = op.spec if op else self.spec(problem.op)
            # A table's dtypes are stored in full, and may be asked for as the table spelt them.
            spellings = dict.fromkeys([problem.traits, tuple((n, dtype_of(v) or v) for n, v in problem.traits)])
            is_gone = partial(_is_gone, op, target) if op else None
            tunings = [t for reader in self.readers for ours in spellings for t in reader.tunings(spec, ours, is_gone)]
            overrides = self.overrides(spec)
            borrowed, is_current = partial(self.borrowable, spec, problem.traits), op.is_current if op else None
            ladder = self._ladders[key] = Ladder(spec, target, problem.traits, tunings, overrides, is_current, borrowed)
        return ladder

    def borrowable(self, spec: OpSpec, traits: Traits) -> list[Tuning]:
        """The tunings whose traits differ from these, and may lend to them."""
        return [
            tuning
            for reader in self.readers
            for theirs in reader.traits(spec.name)
            if theirs != traits and trait_difference(spec, theirs, traits)
            for tuning in reader.tunings(spec, theirs)
        ]

    def imported_ladder(self, problem: Problem, target: Target) -> Ladder | None:
        """Of imported rows alone, if its op has any."""
        key = problem.op, problem.traits, target
        if problem.op in self.op_names() and key not in self._ladders and (stored := self.known_spec(problem.op)):
            spec = replace(stored, sizes={name: "exact" for name, _ in problem.sizes})
            tunings = [t for reader in self.readers for t in reader.tunings(spec, problem.traits) if t.run.origin]
            self._ladders[key] = Ladder(spec, target, problem.traits, tunings, self.overrides(problem.op))
        return self._ladders.get(key)

    def earliest_ladder(self, problem: Problem, target: Target, op: Declared) -> Ladder | None:
        """Of the rows that version 0.1 stored, if there are any."""
        key = problem.op, problem.traits, target, op, "0.1"
        if key not in self._ladders:
            stored = (t for reader in self.readers for t in reader.tunings(op.spec, problem.traits))
            tunings = [t for t in stored if t.run.tunedb_version.startswith("0.1.")]
            overrides = self.overrides(op.spec)
            self._ladders[key] = Ladder(op.spec, target, problem.traits, tunings, overrides, op.is_current)
        return self._ladders[key] if self._ladders[key].points else None

    def offers(
        self, problem: Problem, target: Target, *, interpolate: bool = True, ladder: Ladder | None = None
    ) -> Iterator[Offer]:
        """The legal offers, less any that was wrong for this problem. Others stand in for a default that was."""
        declared = registry.declared.get(problem.op)
        rejected = self.rejections.at(problem, Viewpoint(target, declared.is_current if declared else None))
        refused = {candidate: found.reason for candidate, found in rejected.items() if found.holds}
        for offer in self.legal_offers(problem, target, interpolate=interpolate, ladder=ladder):
            if offer.candidate not in refused:
                yield offer
            elif offer.match == "default":
                op = registry.declared.get(problem.op)
                others = op.candidates(problem, target) if op else sorted({*self.stored_candidates(problem.op)})
                yield from (Offer(candidate, "default") for candidate in others if candidate not in refused)
                raise UsageError(f"{problem} has no tuned candidate, and its default is wrong. {listed(refused)}")

    def legal_offers(
        self, problem: Problem, target: Target, *, interpolate: bool = True, ladder: Ladder | None = None
    ) -> Iterator[Offer]:
        return legal_offers(ladder or self.ladder(problem, target), problem, interpolate)


def _is_gone(op: Declared, target: Target, tuning: Tuning, winner: Measurement) -> bool:
    """Whether its code has changed, or a declared op takes that config no longer."""
    if not op.is_current(winner):
        return True
    declared = registry.declared.get(op.spec.name)
    return declared is not None and not declared.accepts(winner.candidate, tuning.problem, target)
