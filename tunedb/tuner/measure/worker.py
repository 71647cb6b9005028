"""The worker: the one thing that runs candidates. It holds one case at a time, and decides nothing."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from ...core.checks import Check
from ...core.errors import TunedbError
from ...core.records import REJECTED, Candidate
from ...runtime import triton_adapter
from ...runtime.codegen import Bound
from .case import BadReference, Case, Consensus
from .clocks import MAX_LAUNCHES, BrokenCapture, NoClock, Sampler, free_graph_memory
from .footprint import Finding
from .kernel_case import KernelHarness
from .outcome import Outcome, failed

P = ParamSpec("P")
R = TypeVar("R")

SCREEN_US, SCREEN_LAUNCHES = 200, 24  # one look lasts about this long, with at most this many launches
FINAL_US = 500  # and one of a finalist's samples
FAR_BEHIND = 4  # a finalist that is so many times slower than the first candidate gets shorter samples
REPEATS, MIN_REPEATS, REPEATS_S = 64, 8, 2.0  # a finalist is checked this often; a slow one less


class Worker:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def open(self, case: Case) -> str:
        """Gives the method by which it will be timed."""
        self.close()
        self._typical_us: float | None = None
        try:
            self._harness = case.open(self.device)
        except TunedbError:
            raise
        except Exception as error:
            raise TunedbError(f"cannot prepare {case.problem}: {failed('error', error).reason}") from error
        return (NoClock if self._harness.interpreted else self._harness.clock).method + str(case.overrule or "")

    def close(self) -> None:
        self._finalists: dict[Candidate, Sampler] = {}
        self.__dict__.pop("_harness", None)
        free_graph_memory(self.device)

    def screen(self, candidate: Candidate, consensus: Consensus) -> Outcome:
        """Check the candidate once, and take one short look at its time."""
        outcome = self._checked(candidate, consensus, repeats=1)
        if outcome.failure and not (outcome.failure in REJECTED and self._harness.times_rejected):
            return outcome
        run = self._harness.bind(candidate)
        launches = self._launches(run, SCREEN_US, SCREEN_LAUNCHES)
        samples = self._sampler(candidate, run, launches)(2 if launches > 1 or self.device.type == "cpu" else 1)
        return outcome._replace(time_us=min(samples), spread_us=max(samples) - min(samples), samples=len(samples))

    def admit(self, candidate: Candidate, consensus: Consensus, screened_us: float, stressed: bool) -> Outcome:
        """Check a finalist many times over, which exposes races, and get it ready to be sampled."""
        repeats = max(MIN_REPEATS, min(REPEATS, int(REPEATS_S * 1e6 / screened_us)))
        outcome = self._checked(candidate, consensus, repeats if stressed and not self._harness.interpreted else 1)
        if outcome.failure:
            return outcome._replace(time_us=screened_us) if self._harness.times_rejected else outcome
        outcome = outcome._replace(moved_bytes=self._harness.moved_bytes(candidate))
        run = self._harness.bind(candidate)
        most = min(MAX_LAUNCHES, ceil(FAR_BEHIND * FINAL_US / screened_us))
        self._finalists[candidate] = self._sampler(candidate, run, self._launches(run, FINAL_US, most))
        return outcome._replace(launch_us=self._harness.clock.launch_us(run) if self._harness.times_host else None)

    def launch_us(self, candidate: Candidate) -> float | None:
        return self._harness.clock.launch_us(self._harness.bind(candidate))

    def sample(self, candidate: Candidate) -> list[float]:
        return self._finalists[candidate](2)

    def compare(
        self, candidate: Candidate, others: Sequence[Candidate], left_out: Sequence[str]
    ) -> list[dict[str, Finding]] | Outcome:
        assert isinstance(self._harness, KernelHarness)
        return self._harness.checker.compare(candidate, others, left_out)

    def assess(self, leader: Candidate, consensus: Consensus) -> Check:
        return self._harness.assess(consensus)

    def contained(self, step: Callable[..., R], *args: Any) -> R | Outcome:
        """Run one of the steps above, and turn its exception into the candidate's failure.

        One that spoilt the GPU context is raised again, since the process is then of no further use.
        """
        try:
            result: R | Outcome = step(self, *args)
        except (BrokenCapture, BadReference):
            raise
        except triton_adapter.OutOfResources as error:
            result = failed("resources", error)
        except (torch.OutOfMemoryError, MemoryError) as error:
            result = failed("memory", error)
        except Exception as error:
            result = failed("error", error)
        if isinstance(result, Outcome) and result.failure:
            self._harness.arena.restore()
            if self.device.type != "cpu":
                torch.accelerator.synchronize()
        return result

    def _checked(self, candidate: Candidate, consensus: Consensus, repeats: int) -> Outcome:
        harness = self._harness
        outcome = harness.check(candidate, consensus, repeats)
        return outcome._replace(**harness.resources(candidate)._asdict())

    def _sampler(self, candidate: Candidate, run: Bound, launches: int) -> Sampler:
        clock = self._harness.clock
        sampler = clock.sampler(run, launches)
        return clock.on_every_stream(sampler, run, launches) if self._harness.is_opaque(candidate) else sampler

    def _launches(self, run: Bound, duration_us: float, most: int) -> int:
        """How many launches make one sample. All candidates get the same, so a sample's fixed cost favours none."""
        clock = self._harness.clock
        if self._typical_us is None:
            self._typical_us = min(
                clock.sampler(run, min(clock.most_launches, 1 if self.device.type == "cpu" else 4))(2)
            )
        return max(1, min(most, clock.most_launches, round(duration_us / self._typical_us)))


class Client(Protocol):
    """Has a worker take one step of one candidate of its open case. Whatever goes wrong is that candidate's failure."""

    restarts: int

    def attempt(
        self, step: Callable[Concatenate[Worker, Candidate, P], R], candidate: Candidate, *args: P.args, **_: P.kwargs
    ) -> R | Outcome: ...
