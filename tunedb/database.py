"""Layered databases, and the questions asked of them."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from . import hardware, registry, settings
from .errors import DatabaseError, UsageError
from .lookup.ladder import Ladder, Offer
from .lookup.staleness import same_gpu
from .records import BackendSpec, Candidate, Choice, Declared, OpSpec, Override, Problem, Target, Tuning
from .shapes import Shape, dtype_of, problem_of
from .store.reader import Reader

log = logging.getLogger("tunedb")

SERVING_LOCK_WAIT_S = 2.0


class Database:
    """One file, several in layers (strongest first), or with no argument all that a serving process would read.

    Rows are read when first needed and then kept, so open a new `Database` to see later tuning.
    """

    def __init__(self, path: settings.Paths | None = None) -> None:
        self._readers: list[Reader] = []
        self._ladders: dict[object, Ladder] = {}
        self._specs: dict[str, OpSpec] = {}
        self._names: set[str] | None = None
        self._targets: dict[str | None, Target] = {}
        if path is not None:
            self._readers = [Reader(file, layer=layer) for layer, file in enumerate(settings.as_paths(path))]
            return
        # Nobody asked for one of these files in particular, so a bad one must not stop the others.
        for layer, file in enumerate(settings.layers()):
            try:
                self._readers.append(Reader(file, layer=layer, wait_s=SERVING_LOCK_WAIT_S, on_error=self._drop))
            except DatabaseError as error:
                _skip(error)

    def lookup(self, op: str, shape: Shape, gpu: str | None = None) -> Choice:
        """What would be launched for `shape` on the named GPU, or on this machine.

        If the op is imported, its constraints and source fingerprints are applied as well.
        """
        return next(self._offers(problem_of(self._spec(op), shape), self._target(gpu))).choice

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest serves tunedb's own layers.

    def _drop(self, error: DatabaseError) -> None:
        """A file failed after it was opened. It reads as empty from now on, so forget what came from it."""
        _skip(error)
        self._ladders.clear()

    def _op_names(self) -> list[str]:
        return sorted({name for reader in self._readers for name in reader.op_names()})

    def _spec(self, op: str) -> OpSpec:
        if op in registry.declared:
            return registry.declared[op].spec
        if op not in self._specs:
            self._specs[op] = self._stored_spec(op) or self._unlisted_spec(op)
        return self._specs[op]

    def _stored_spec(self, op: str) -> OpSpec | None:
        """The strongest layer's, with the traits and back ends that the op had gained when others were written."""
        spec = None
        for other in filter(None, (reader.spec(op) for reader in self._readers)):
            if spec is None:
                spec = other
            elif other.sizes.keys() == spec.sizes.keys():
                gained = {name: value for name, value in other.trait_defaults.items() if name not in spec.traits}
                spec = replace(
                    spec,
                    traits={**spec.traits, **{name: other.traits[name] for name in gained}},
                    trait_defaults={**spec.trait_defaults, **gained},
                    backends={**other.backends, **spec.backends},
                )
        return spec

    def _unlisted_spec(self, op: str) -> OpSpec:
        """An installed op that has no rows, or a kernel that is named without its suffix."""
        kernels = [name for name in self._op_names() if op and name.rpartition(".")[0] == op]
        if len(kernels) > 1:
            raise UsageError(f"several kernels are called {op}; name one of: {', '.join(kernels)}")
        if kernels:
            return self._spec(kernels[0])
        if op not in registry.names():
            known = ", ".join(sorted({*self._op_names(), *registry.names()}))
            raise UsageError(f"unknown op {op!r}; the ops are: {known or 'none'}")
        return registry.load(op).spec

    def _stored_targets(self) -> list[Target]:
        return [target for reader in self._readers for target in reader.targets()]

    def _target(self, gpu: str | None) -> Target:
        if gpu not in self._targets:
            target = hardware.local_target() if gpu is None else hardware.find(gpu, self._stored_targets())
            here = hardware.cpu_target() if target.device == "cpu" else hardware.local_gpu()
            if here and same_gpu(target, here):
                known = next((t for t in (*self._stored_targets(), *hardware.KNOWN) if t.gpu == here.gpu), here)
                target = replace(here, sm_count=known.sm_count, shared_memory=known.shared_memory)
            self._targets[gpu] = target
        return self._targets[gpu]

    def _tunings(self, op: str) -> list[Tuning]:
        return [tuning for reader in self._readers for tuning in reader.tunings(self._spec(op))]

    def _overrides(self, op: str) -> list[Override]:
        return [override for reader in self._readers for override in reader.overrides(self._spec(op))]

    def _stored_candidates(self, op: str) -> list[Candidate]:
        return [candidate for reader in self._readers for candidate in reader.candidates(self._spec(op).name)]

    def _ladder(self, problem: Problem, target: Target, op: Declared | None = None) -> Ladder:
        op = op or registry.declared.get(problem.op)
        key = (problem.op, problem.traits, target, op)
        if (ladder := self._ladders.get(key)) is None:
            spec = op.spec if op else self._spec(problem.op)
            # A table's dtypes are stored in full, and may be asked for as the table spelt them.
            spellings = dict.fromkeys([problem.traits, tuple((n, dtype_of(v) or v) for n, v in problem.traits)])
            tunings = [t for reader in self._readers for traits in spellings for t in reader.tunings(spec, traits)]
            overrides = [override for reader in self._readers for override in reader.overrides(spec)]
            ladder = self._ladders[key] = Ladder(spec, target, tunings, overrides, op.source if op else None)
        return ladder

    def _imported_ladder(self, problem: Problem, target: Target) -> Ladder | None:
        """Of imported rows alone, if its op has any."""
        if self._names is None:
            self._names = {*self._op_names()}
        if problem.op in self._names and (key := (problem.op, problem.traits, target)) not in self._ladders:
            spec = replace(self._spec(problem.op), sizes={name: "exact" for name, _ in problem.sizes})
            tunings = [t for reader in self._readers for t in reader.tunings(spec, problem.traits) if t.run.origin]
            self._ladders[key] = Ladder(spec, target, tunings, self._overrides(problem.op))
        return self._ladders.get((problem.op, problem.traits, target))

    def _default_needs_code(self, op: str, default: Candidate) -> bool:
        """A vendor library takes every problem. Which of its own kernels an op falls back on, only it can say."""
        return not self._spec(op).backends.get(default.backend, BackendSpec()).vendor and op in registry.announced()

    def _offers(self, problem: Problem, target: Target, *, interpolate: bool = True) -> Iterator[Offer]:
        """The ladder, less what the op's own constraints refuse."""
        op = registry.declared.get(problem.op)
        ladder = self._ladder(problem, target)
        for offer in ladder.offers(problem, interpolate=interpolate, among=op._every_candidate() if op else ()):
            if op is None and offer.match == "default" and self._default_needs_code(problem.op, offer.candidate):
                op = registry.load(problem.op)
            if op is None or op.accepts(offer.candidate, problem, target):
                yield offer
        if op and (default := op.default(problem, target)):
            yield Offer(default, "default")
        raise UsageError(f"{problem} has no tuned candidate and no default that can run on {target.gpu}")


def _skip(error: DatabaseError) -> None:
    log.warning("skipping a database: %s", error)
