"""What the readers of other tools' files share."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ..core import hardware
from ..core.kernel_names import BACKEND, imported_shape, op_name, stored_knobs
from ..core.records import IMPORTED, BackendSpec, Batch, Candidate, Item, Measurement, OpSpec, Run, Target, Value, now
from ..core.version import __version__
from ..store import codec
from .input_file import InputFile


@dataclass(frozen=True)
class Hints:
    """What a person says of files that do not say it themselves."""

    gpu: str | None = None
    op: str | None = None
    sizes: Sequence[str] = ()
    traits: Sequence[str] = ()
    time: str | None = None
    keys: Sequence[str] = ()
    knobs: Sequence[str] = field(default=(), repr=False)
    ignore: Sequence[str] = field(default=(), repr=False)
    where: Mapping[str, str] = field(default_factory=dict, repr=False)
    knobs_of: Callable[[str], Collection[str]] = field(default=lambda _: (), repr=False)  # as an op's rows spell them
    declared_knobs: Callable[[str], Collection[str]] = field(default=lambda _: (), repr=False)  # as its code does
    known: Callable[[str], OpSpec | None] = field(default=lambda _: None, repr=False)  # an op that exists already

    def target(self, **stack: str | None) -> Target:
        if not (self.gpu and hardware.canonical(self.gpu)):
            raise ValueError('it does not name its GPU; add, say, --gpu "NVIDIA H100 80GB HBM3"')
        return hardware.described(codec.text(self.gpu), **stack)


def run_for(source: InputFile, origin: str, *circumstances: object) -> Run:
    """One file is one run. Its id follows its content and how it was read, so a repeat is recognised."""
    name = source.name.encode(errors="replace").decode()
    uid = hashlib.sha256(ascii((source.digest, name, origin, circumstances)).encode()).hexdigest()[:32]
    return Run(uid, now(), __version__, IMPORTED + origin, label=name)


def timed(candidate: Candidate, run: Run, time: Any, unit_us: float, **columns: Any) -> Measurement:
    """A time that is NaN, infinite, zero or negative is a failure."""
    if type(time) not in (int, float):
        raise ValueError(f"the time {time!r:.60} is not a number")
    if not 0 < time * unit_us < inf:
        return rejected(candidate, run, f"its time is {time}")
    # Fifteen digits, so that 0.0123 ms is 12.3 µs.
    return Measurement(
        candidate, "", run, "final", float(time if unit_us == 1 else f"{time * unit_us:.15g}"), **columns
    )


def untimed(candidate: Candidate, run: Run) -> Measurement:
    return Measurement(candidate, "", run, "final", samples=0)


def rejected(candidate: Candidate, run: Run, reason: str, failure: Any = "error") -> Measurement:
    return Measurement(candidate, "", run, "final", failure=failure, reason=reason)


def spec_for(
    name: str,
    sizes: Iterable[str],
    traits: Iterable[str],
    backends: Iterable[str],
    defaults: Mapping[str, Value] | None = None,
) -> OpSpec:
    """An op that has no code: each size is its own bucket, and a trait may take any value."""
    fields = dict.fromkeys(sizes, "exact"), {trait: [] for trait in traits}, defaults or {}  # type: ignore[var-annotated]
    return codec.spec_of(name, *fields, {backend: vars(BackendSpec()) for backend in backends}, {})


def triton_config(knobs: Mapping[str, Any]) -> Candidate:
    return codec.candidate_of(BACKEND, stored_knobs(knobs))


def triton_kernel(
    name: str, key: Sequence[Any], names: Sequence[str], target: Target, run: Run, rows: Sequence[Measurement]
) -> Iterator[Item]:
    """`key` is Triton's: the values of the key arguments, then each tensor's dtype."""
    shape, sizes = imported_shape(key, names)
    traits = {trait: value for trait, value in shape.items() if trait not in sizes}
    yield (spec := spec_for(op_name(name, sizes), sizes, traits, [BACKEND]))
    yield Batch(codec.problem_of(spec, traits, {size: shape[size] for size in sizes}), target, run, rows)
