"""Layered databases, and the questions asked of them."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from ..core import hardware, registry, settings
from ..core.errors import DatabaseError, LockedError, UsageError
from ..core.kernel_names import plain_name
from ..core.records import Candidate, Choice, Declared, DeclaredOp, OpSpec, Override, Problem, Target, Traits, Tuning
from ..core.shapes import Shape, dtype_of, problem_of
from ..store.reader import Reader
from . import versions
from .borrowing import trait_difference
from .ladder import Ladder, Offer
from .rejections import Rejections, Viewpoint, listed
from .staleness import same_gpu

log = logging.getLogger("tunedb")

SERVING_LOCK_WAIT_S = 2.0


class Stamp(NamedTuple):
    """It changes with a file's content and permissions."""

    inode: int
    size: int
    changed_ns: int


class Catalog:
    """The same arguments as `Database`, whose work it does. Rows are read when first needed, and then kept.

    With no path, a file that cannot be read is left out. A `quiet` catalog neither waits for it nor warns of it.
    """

    def __init__(self, path: settings.Paths | None = None, *, quiet: bool = False) -> None:
        self.readers: list[Reader] = []
        self.rejections = Rejections(self.readers)
        self._ladders: dict[object, Ladder] = {}
        self._specs: dict[str, OpSpec] = {}
        self._names: list[str] | None = None
        self._targets: dict[str | None, Target] = {}
        self._skipped: dict[Path, DatabaseError] = {}
        self._stamps: dict[Path, Stamp | None] = {}
        self._quiet = quiet
        if path is not None:
            self.readers += [Reader(file, layer=layer) for layer, file in enumerate(settings.as_paths(path))]
            return
        expected = filter(None, [*settings.named_databases(), settings.user_database()])
        self._stamps = {file: _stamp(file) for file in expected}
        wait_s = 0 if quiet else SERVING_LOCK_WAIT_S
        # Nobody asked for one of these files in particular, so a bad one must not stop the others.
        for layer, file in enumerate(settings.layers()):
            self._stamps.setdefault(file, _stamp(file))
            try:
                self.readers.append(Reader(file, layer=layer, wait_s=wait_s, on_error=partial(self._skip, file)))
            except DatabaseError as error:
                self._skip(file, error)

    @property
    def is_blind(self) -> bool:
        """Whether a file is there and cannot be read, so that its rejections are not known."""
        return any(self._stamps[file] for file in self._skipped)

    @property
    def is_locked(self) -> bool:
        return any(isinstance(error, LockedError) for error in self._skipped.values())

    def catch_up(self, wait_s: float = 0) -> bool:
        """Take in the rejections that other processes have stored since. False if that takes a new catalog.

        It does once a file has come, or has become readable. A lock that outlasts a wait is an error.
        """
        readers = {reader.path: reader for reader in self.readers}
        for file, before in self._stamps.items():
            stamp = _stamp(file)
            if file in self._skipped:
                # A file with a damaged row opens as well as ever, so it must have changed.
                is_hopeful = file not in readers or stamp != before or isinstance(self._skipped[file], LockedError)
                if (before and not stamp) or (stamp and is_hopeful and _opens(file, wait_s)):
                    return False
                self._stamps[file] = stamp
            elif stamp and stamp != before:
                if file not in readers or before is None or stamp.inode != before.inode:
                    return False
                self._stamps[file], self._names = stamp, None
                self.rejections.forget(readers[file])
        return True

    def lookup(self, op: str, shape: Shape, gpu: str | None = None) -> Choice:
        return next(self.offers(problem_of(self.spec(op), shape), self.target(gpu))).choice

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _skip(self, file: Path, error: DatabaseError) -> None:
        """It reads as empty from now on, so forget the ladders that came from it."""
        self._skipped[file] = error
        self._ladders.clear()
        if not self._quiet:
            log.warning("skipping a database until it can be read: %s", error)

    def op_names(self) -> list[str]:
        if self._names is None:
            self._names = sorted({name for reader in self.readers for name in reader.op_names()})
        return self._names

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

    def overrides(self, op: str) -> list[Override]:
        return [override for reader in self.readers for override in reader.overrides(self.spec(op))]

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
            tunings = [t for reader in self.readers for traits in spellings for t in reader.tunings(spec, traits)]
            overrides = [override for reader in self.readers for override in reader.overrides(spec)]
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
            overrides = [override for reader in self.readers for override in reader.overrides(op.spec)]
            self._ladders[key] = Ladder(op.spec, target, problem.traits, tunings, overrides, op.is_current)
        return self._ladders[key] if self._ladders[key].points else None

    def _default_needs_code(self, op: str, offer: Offer) -> bool:
        """A vendor library takes every problem. Which of its own kernels an op falls back on, only it can say."""
        return offer.match == "default" and not self.spec(op).is_vendor(offer.candidate)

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
        """The ladder, less what the op's own constraints refuse, and with the vendor's fusions that no lender timed."""
        op = registry.declared.get(problem.op)
        ladder = ladder or self.ladder(problem, target)
        for offer in ladder.offers(problem, interpolate=interpolate, among=op.every_candidate() if op else ()):
            may_be_fused = ladder.may_be_fused(offer)
            needs_code = op is None and (may_be_fused or self._default_needs_code(problem.op, offer))
            if needs_code and problem.op in registry.announced():
                op = registry.load(problem.op)
            if op and may_be_fused:
                fusions = (c for c in _vendor_fusions(op, offer.basis) if op.accepts(c, problem, target))
                yield from (offer._replace(candidate=c) for c in fusions if not ladder.is_banned([c], problem))
            if op and offer.match == "default":
                break  # the op's code knows its default for this problem and GPU
            if op is None or op.accepts(offer.candidate, problem, target):
                yield offer
        if op and (default := op.default(problem, target)):
            yield Offer(default, "default")
        raise UsageError(f"{problem} has no tuned candidate and no default that can run on {target.gpu}")


def _vendor_fusions(op: DeclaredOp, lenders: Sequence[Tuning]) -> Iterator[Candidate]:
    """The vendor's back ends that take none of the lenders' problems."""
    candidates = (Candidate(name) for name, backend in op.spec.backends.items() if backend.vendor)
    return (c for c in candidates if not any(op.accepts(c, lender.problem, lender.target) for lender in lenders))


def _stamp(file: Path) -> Stamp | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_ctime_ns)


def _opens(file: Path, wait_s: float) -> bool:
    try:
        Reader(file, wait_s=wait_s).close()
    except DatabaseError as error:
        if wait_s and isinstance(error, LockedError):
            raise
        return False
    return True
