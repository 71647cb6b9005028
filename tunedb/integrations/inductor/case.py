"""Inductor's work as a case. Each candidate is compiled as it would be served, and must agree with the default mode."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...core import settings
from ...core.checks import Check
from ...core.records import Candidate, Problem, Target
from ...lookup.catalog import Catalog
from ...lookup.offers import Offer
from ...runtime import devices, serving
from ...runtime.codegen import Bound
from ...runtime.triton_adapter import Binary
from ...tuner.measure.arena import Arena
from ...tuner.measure.case import Case, Consensus, Harness
from ...tuner.measure.clocks import NoClock, QueueClock, WallClock
from ...tuner.measure.judge import Expectation, Judge, kernel_tolerance
from ...tuner.measure.op_case import tensors
from ...tuner.measure.outcome import Outcome, failed, worst
from . import adapter, choices


class InductorCase(Case):
    is_kernel = True
    op: choices.InductorOp

    def __init__(self, op: choices.InductorOp, problem: Problem, device: torch.device) -> None:
        self.op, self.problem, self.work, self.device = op, problem, problem.work, device
        self.function, self.target = torch.compile, choices.target_of(device)
        self._started: dict[Candidate, Callable[[], Bound] | Exception] = {}

    @abstractmethod
    def start(self, candidate: Candidate) -> Callable[[], Bound]:
        """Begin to compile it. The result waits for that, and gives a function of the arguments."""

    @abstractmethod
    def arguments(self) -> Mapping[str, Any]: ...

    def is_due(self) -> bool:
        """Whether the settings ask for it to be tuned now."""
        policy, offer = settings.policy(), next(self.offers(self.target, serving.databases()))
        if job := policy.job:
            is_own = offer.basis and str(offer.basis[0].origin.file) == job.db
            return policy.tunes and not (is_own and choices.is_tuned(offer) and not offer.stale and not job.since)
        return policy.tunes and not choices.is_tuned(offer)

    def tune_if_asked(self) -> None:
        with serving.lock, adapter.on_real_tensors(), torch.autocast(self.device.type, enabled=False):
            serving.tune_if_asked(
                self.problem, self.target, self.offers(self.target, serving.databases()), self, self.device
            )

    def specialise(self, target: Target, candidates: Sequence[Candidate]) -> list[Binary]:
        for candidate in candidates:
            if candidate not in self._started:
                try:
                    self._started[candidate] = cache(self.start(candidate))
                except Exception as error:
                    self._started[candidate] = error
        return []

    def compiled(self, candidate: Candidate) -> Bound | Exception:
        self.specialise(self.target, [candidate])
        try:
            started = self._started[candidate]
            return started if isinstance(started, Exception) else started()
        except Exception as error:
            self._started[candidate] = error
            return error

    def offers(self, target: Target, catalog: Catalog) -> Iterator[Offer]:
        return choices.offers(self.op, self.problem, target, catalog)

    def binaries(self, candidate: Candidate, target: Target) -> list[Binary]:
        return []  # Inductor has compiling processes of its own

    def bytes_needed(self, target: Target, candidates: Sequence[Candidate]) -> int:
        return 0  # it is never sent to another GPU

    def target_on(self, machine: Target) -> Target:
        return self.target

    def open(self, device: torch.device) -> Harness:
        return _Harness(self, device)


class _Harness(Harness):
    def __init__(self, case: InductorCase, device: torch.device) -> None:
        self._case, self.interpreted = case, case.target != devices.target_of(device)
        self.arena = arena = Arena(case.arguments(), device, many=not self.interpreted)
        clock = NoClock if self.interpreted else WallClock if device.type == "cpu" else QueueClock
        self.clock = clock(device, arena.sets, arena.restore)
        self._judges: dict[Candidate, Judge] = {}

    @contextmanager
    def launched(self, candidate: Candidate) -> Iterator[list[Tensor]]:
        self.arena.restore()
        outputs = self.bind(candidate)(*self.arena.sets[0])
        yield tensors(outputs)

    def check(self, candidate: Candidate, consensus: Consensus, repeats: int) -> Outcome:
        if isinstance(error := self._case.compiled(candidate), Exception):
            return failed("resources" if "out of resource" in str(error) else "compile", error)
        if consensus.leader.backend != choices.STOCK:
            return failed("error", "the default mode's own code failed, so there is nothing to compare it with")
        if consensus.leader not in self._judges:
            self._judges[consensus.leader] = self._judge(consensus.leader)
        return self._judges[consensus.leader].check(partial(self.launched, candidate), repeats)

    def assess(self, consensus: Consensus) -> Check:
        return Check("agreement")

    def bind(self, candidate: Candidate) -> Bound:
        if isinstance(run := self._case.compiled(candidate), Exception):
            raise run
        return run

    def _judge(self, leader: Candidate) -> Judge:
        arena = self.arena
        dtypes = {tensor.dtype for tensor in arena.before.values()}
        with self.launched(leader) as outputs:
            right = {name: arena.after[name].clone() for name in arena.written()}
            expected = [Expectation(output.clone(), kernel_tolerance(output.dtype, dtypes)) for output in outputs]

        def returned(outputs: list[Tensor]) -> Outcome:
            return worst(expectation.compare(output) for expectation, output in zip(expected, outputs, strict=True))

        def limit(name: str) -> float:
            return kernel_tolerance(arena.before[name].dtype, dtypes)

        return Judge(arena, right, limit, returned=returned if expected else None)


def random_like(value: Tensor, generator: torch.Generator, scale: float | None) -> Tensor:
    """With its strides. Floats are normal at this scale, or with none near 1. Integers that may be indices are 0."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    data = torch.randn(reach, device=value.device, generator=generator)
    if value.is_floating_point():
        data = data.abs_().add_(0.5) if scale is None else data.mul_(scale)
    else:
        data = data > -1 if value.dtype == torch.bool else data.mul_(20 if value.element_size() == 1 else 0)
    return data.to(value.dtype).as_strided(value.shape, value.stride())
