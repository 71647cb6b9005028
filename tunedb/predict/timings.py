"""What one tuned problem tells the model. This alone of the model's files needs no NumPy."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from ..core.records import BackendSpec, Candidate, OpSpec, Target

Sizes = tuple[int, ...]


class Difference(NamedTuple):
    """How a tuned problem differs from the one that is asked about, sizes aside. The names are roles of features."""

    other_dtype: int = 0
    other_gpu: int = 0
    other_variant: int = 0  # as one activation is of another
    plainer: int = 0  # it has a trait's default, where the other has another value

    @property
    def of_traits(self) -> bool:
        return sum(self) > self.other_gpu

    @property
    def size(self) -> int:
        return self.other_dtype + 2 * (self.other_gpu + self.other_variant) + 4 * self.plainer


class Timings(NamedTuple):
    """One problem's log times over that of its best kernel, best first. A library's may be negative."""

    kernels: dict[Candidate, float]
    libraries: dict[Candidate, float]
    shared_bytes: Mapping[Candidate, int]

    @classmethod
    def of(cls, spec: OpSpec, log_times: Mapping[Candidate, float], shared_bytes: Mapping[Candidate, int]) -> Self:
        ordered = sorted(log_times, key=lambda candidate: (log_times[candidate], candidate))
        kernels = [candidate for candidate in ordered if not is_library(spec, candidate)]
        libraries = [candidate for candidate in ordered if is_library(spec, candidate)]
        best = min((log_times[candidate] for candidate in kernels or libraries), default=0.0)
        return cls({c: log_times[c] - best for c in kernels}, {c: log_times[c] - best for c in libraries}, shared_bytes)

    @property
    def winner(self) -> Candidate:
        times = self.libraries | self.kernels
        return min(times, key=times.__getitem__)


class Neighbour(NamedTuple):
    sizes: Sizes
    target: Target
    difference: Difference
    timings: Timings


def fixed_tile(backend: BackendSpec, size: str) -> int:
    """How much of this size one program takes whatever the config, or 0."""
    return 0 if size in backend.tiles or size in backend.steps else backend.smallest.get(size, 0)


def is_library(spec: OpSpec, candidate: Candidate) -> bool:
    """Whether it picks its own kernel for each problem, so that no tiling says anything of its time."""
    return candidate.config_json == "{}" or spec.is_vendor(candidate)
