"""A chain: calls that follow each other in a graph, as a layer's do. Their finalists are timed again in it.

Kernels overlap with their neighbours and share SMs with them. So one that wins back to back with itself may lose in a
model, by an amount that depends on which kernels are beside it. No stand-in for those predicts that.
"""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple, TypeVar

import torch

from ...core.records import Batch, Candidate, Measurement, Problem
from ...core.winner import fastest_first, rank_finalists, time_of, within_noise
from ...runtime import devices, tf32
from ...runtime.codegen import Bound, bind
from ...runtime.op import load
from .clocks import GraphClock, WallClock, sets_to_rotate
from .op_case import tensors
from .outcome import Outcome
from .rounds import summarised
from .worker import FINAL_US, Worker

K = TypeVar("K")
Choices = Mapping[Problem, Candidate]

METHOD = ", in a chain of calls"  # added to the clock's
MAX_CALLS = 96  # in one sample
ROUNDS = 4
PASSES = 2  # over the problems, since a change of one may change what is best for its neighbours


class Chain(NamedTuple):
    """The `finals` are of the problems whose winner may change, with that first. The others keep what serves."""

    calls: Sequence[Problem]
    served: Choices
    served_before: Choices  # the job
    finals: Mapping[Problem, Batch]


def overruled(worker: Worker, chain: Chain) -> tuple[str, dict[Problem, list[Measurement]]]:
    """The method, and new times for the finalists of each problem whose winner is clearly beaten in the chain."""
    worker.close()
    replayer = _Replayer(chain, worker.device)
    chosen = _best_start(chain, replayer)
    found = {}
    for _ in range(PASSES):
        before = dict(chosen)
        for problem, final in chain.finals.items():
            times = replayer.times({row.candidate: chosen | {problem: row.candidate} for row in final.rows})
            found[problem] = rows = _in_the_chain(final.rows, times, chain.calls.count(problem))
            best = rank_finalists(rows, final.default)[0]
            chosen[problem] = rows[0].candidate if within_noise(rows[0], best) else best.candidate
        if chosen == before:
            break
    changed = {problem: rows for problem, rows in found.items() if chosen[problem] != rows[0].candidate}
    return replayer.clock.method + METHOD, changed


def _best_start(chain: Chain, replayer: "_Replayer") -> dict[Problem, Candidate]:
    """Some kernels gain only together, which changing one at a time would not find.

    So the winners first meet what served before them, and each back end's best wherever it has a finalist.
    """
    starts = [dict(chain.served), dict(chain.served)]
    of_backends: dict[str, dict[Problem, Candidate]] = {}
    for problem, final in chain.finals.items():
        for row in reversed(fastest_first(final.rows)):
            of_backends.setdefault(row.candidate.backend, dict(chain.served))[problem] = row.candidate
            if row.candidate == chain.served_before[problem]:
                starts[1][problem] = row.candidate
    starts += of_backends.values()
    times = replayer.times(dict(enumerate(starts)))
    return starts[min(times, key=lambda place: time_of(times[place]))]


def _in_the_chain(
    finalists: Sequence[Measurement], times: Mapping[Candidate, Outcome], calls: int
) -> list[Measurement]:
    """The one with which the chain is fastest keeps its own time. Each other gets that, and what it adds to a call."""
    best = min(finalists, key=lambda row: time_of(times[row.candidate]))
    rows = []
    for row in finalists:
        outcome = times[row.candidate]
        added_us = (time_of(outcome) - time_of(times[best.candidate])) / calls
        spread_us = (outcome.spread_us or 0) / calls
        rows.append(row._replace(time_us=time_of(best) + added_us, spread_us=spread_us, samples=outcome.samples))
    return rows


class _Replayer:
    """Runs the chain over and over, on enough sets of arguments that no weight stays in the cache."""

    def __init__(self, chain: Chain, device: torch.device) -> None:
        self._calls, self._device = chain.calls, device
        self._bound: dict[tuple[int, Candidate], tuple[Bound, bool]] = {}
        tf32.set_for(next(filter(tf32.matters, chain.calls), chain.calls[0]))
        torch.manual_seed(0)
        self._sets = [self._arguments()]
        size = sum(tensor.nbytes for args in self._sets[0] for tensor in tensors(args))
        most = ceil(MAX_CALLS / len(chain.calls))
        self._sets += [self._arguments() for _ in range(min(most, sets_to_rotate(device, size)))]
        self.clock = (WallClock if device.type == "cpu" else GraphClock)(device, self._sets)
        once_us = min(self.clock.sampler(self._run_of(chain.served), 1)(2))
        self._repeats = min(most, ceil(FINAL_US / once_us))

    def times(self, variants: Mapping[K, Choices]) -> dict[K, Outcome]:
        """Of one run of the chain with each. The order alternates, as the clock may drift."""
        samplers = {key: self.clock.sampler(self._run_of(choices), self._repeats) for key, choices in variants.items()}
        samples: dict[K, list[float]] = {key: [] for key in variants}
        for turn in range(ROUNDS):
            for key in reversed(samples) if turn % 2 else samples:
                samples[key] += samplers[key](2)
        return {key: summarised(Outcome(), times) for key, times in samples.items()}

    def _arguments(self) -> list[Sequence[Any]]:
        return [load(problem.op).inputs(problem, self._device) for problem in self._calls]

    def _run_of(self, choices: Choices) -> Bound:
        steps = [self._step(place, choices[problem]) for place, problem in enumerate(self._calls)]

        def run(*arguments: Sequence[Any]) -> None:
            result = None
            for (step, takes_a_result), args in zip(steps, arguments, strict=True):
                result = step(*(_fed(args, result) if takes_a_result else args))

        return run

    def _step(self, place: int, candidate: Candidate) -> tuple[Bound, bool]:
        """A call, and whether its first argument may be another tensor. What it makes once is made now."""
        if (place, candidate) not in self._bound:
            problem = self._calls[place]
            op = load(problem.op)
            plan = op.plan(candidate, problem, devices.target_of(self._device), self._sets[0][place])
            step = bind(plan.timed, self._device)
            for arguments in self._sets:
                step(*arguments[place])
            self._bound[place, candidate] = step, not (plan.hides_work or op.parameters[0] in op.mutates)
        return self._bound[place, candidate]


def _fed(args: Sequence[Any], result: Any) -> Sequence[Any]:
    """With the last call's result as the first, if it fits. As in a model, that one is then in the cache."""
    for first, output in zip(tensors(args[:1]), tensors(result), strict=False):
        is_alike = (output.dtype, output.numel()) == (first.dtype, first.numel()) and first.is_floating_point()
        if is_alike and first.is_contiguous() and output.is_contiguous():
            return output.view_as(first), *args[1:]
    return args
