"""A case: one problem to tune, whether it came from a declared op, a running program or a replay folder."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from ...core.checks import Check, Overrule
from ...core.errors import UsageError
from ...core.records import Candidate, Declared, Problem, Target
from ...lookup.catalog import Catalog
from ...lookup.offers import Offer
from ...runtime.codegen import Bound
from ...runtime.triton_adapter import Binary
from .arena import Arena
from .clocks import Clock
from .outcome import Outcome


class BadReference(UsageError):
    """No candidate is to blame for this, so it ends the tuning."""


Reason = Literal["layout", "unsteady"]


class Consensus(NamedTuple):
    """Whose result counts as right where there is no reference, and the tensors that no vote could decide on."""

    leader: Candidate
    left_out: tuple[tuple[str, Reason], ...] = ()
    split: str = ""  # how the vote went, if some were outvoted


class Resources(NamedTuple):
    """What a candidate's binary takes of a GPU. With several binaries, the most of each."""

    shared_bytes: int | None = None
    registers: int | None = None
    spills: int | None = None


class Harness(ABC):
    """A case with its arguments on a device. Only a worker holds one."""

    arena: Arena
    clock: Clock
    times_rejected = False  # whether a candidate is timed even if its result is rejected
    interpreted = False  # then launches have no races, and their times mean nothing
    times_host = False  # whether one candidate's launch may cost the host more than another's

    @abstractmethod
    def launched(self, candidate: Candidate) -> AbstractContextManager[list[torch.Tensor]]:
        """One launch on the arena's first set. Its result can be judged inside the `with`, which gives its outputs."""

    @abstractmethod
    def check(self, candidate: Candidate, consensus: Consensus, repeats: int) -> Outcome: ...

    @abstractmethod
    def bind(self, candidate: Candidate) -> Bound:
        """For timing: a function of one of the clock's sets of arguments."""

    def resources(self, candidate: Candidate) -> Resources:
        """Of the candidate that was launched last."""
        return Resources()

    def moved_bytes(self, candidate: Candidate) -> int | None:
        """Of a candidate that has passed its check: the inputs that it may read, and what it writes."""
        return None

    def is_opaque(self, candidate: Candidate) -> bool:
        """Whether its launch calls a function of its author's, which may send work to any stream."""
        return False

    def assess(self, consensus: Consensus) -> Check:
        """What its checks can vouch for."""
        return Check("reference")


class Case(ABC):
    """It holds no data, and is pickled to reach workers and compilers."""

    problem: Problem
    op: Declared
    function: Callable[..., object]  # whose checkout's revision is recorded
    work: int  # in about the steps of a matrix product, for estimates
    modules: Sequence[str] = ()  # that a process must import first
    is_kernel = False  # whether it is a program's own work, with binaries of its own, and not a declared op's
    by_agreement = False  # whether its configs are compared with each other, for want of a reference
    is_widened = False  # whether its default is a program's own launch, which the others must match and clearly beat
    overrule: Overrule | None = None

    @abstractmethod
    def candidates(self, target: Target) -> list[Candidate]:
        """The legal ones, the default first."""

    def reachable(self, target: Target) -> list[Candidate]:
        """Those, and all that a descent may come to, where they can be listed."""
        return self.candidates(target)

    def picks(self, target: Target) -> list[Candidate]:
        """Those that even the shortest search tries."""
        return []

    def neighbours(self, candidate: Candidate, target: Target) -> list[Candidate]:
        """In a space too large to list: those to try as well if this one leads."""
        return []

    def is_gain(self, time_us: float, over_us: float) -> bool:
        """Whether a descent follows a candidate that took so long, from one that took `over_us`."""
        return time_us < over_us

    def bottom(self) -> "Case | None":
        """The smallest problem of its bucket that there are arguments for, if that is another."""
        return None

    def specialise(self, target: Target, candidates: Sequence[Candidate]) -> list[Binary]:
        """Inside a program, once it is open: get ready for these, and give what the compile pool should build."""
        return []

    @abstractmethod
    def offers(self, target: Target, catalog: Catalog) -> Iterator[Offer]:
        """What would serve it, best first."""

    @abstractmethod
    def binaries(self, candidate: Candidate, target: Target) -> list[Binary]: ...

    @abstractmethod
    def bytes_needed(self, target: Target, candidates: Sequence[Candidate]) -> int:
        """About the most memory that tuning it holds at once. Nothing is allocated to find out."""

    @abstractmethod
    def open(self, device: torch.device) -> Harness: ...

    def load(self, candidate: Candidate, target: Target, device: torch.device) -> list[Binary]:
        """Do now what its first launch would have to."""
        for binary in (binaries := self.binaries(candidate, target)):
            binary.load(device.index)
        return binaries

    def target_on(self, machine: Target) -> Target:
        """The target of its rows, when it is tuned on this one."""
        return machine

    def packed(self) -> "Packed":
        """For another machine. There it is called, once `modules` are imported, with a folder for its files."""
        return partial(_unpickled, pickle.dumps(self))


Packed = Callable[[Path], Case]


def _unpickled(data: bytes, folder: Path) -> Case:
    return pickle.loads(data)  # type: ignore[no-any-return]
