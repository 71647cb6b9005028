"""What a kernel should leave in its arguments: its reference's word, or else the majority's."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import UsageError
from ...records import Candidate, Problem
from ..check import Expectation, worst
from ..handoff import Outcome, failed
from .arena import Arena, differences

log = logging.getLogger("tunedb")

MAX_CAMPS = 6  # different results that are held at once
_STEPS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-12, torch.float64: 2**-32}

# Launches a candidate on the restored first set, and calls back while its result is there. False if it failed.
Trial = Callable[[Candidate, Callable[[], object]], bool]


def tolerance(dtype: torch.dtype, among: Iterable[torch.dtype]) -> float:
    """Four roundings to the coarsest type among the arguments, since a tile's size decides where a kernel rounds.

    An 8-bit type counts only for itself. float32 gets about TF32's precision, which `tl.dot` uses by default.
    """
    if not dtype.is_floating_point:
        return 0.0
    return 4 * max(_STEPS.get(dtype) or torch.finfo(dtype).eps / 2, *(_STEPS.get(other, 0) for other in among))


class Verdict:
    """The right content of some tensors. With `whole`, the others must stay as they came, less the `ignored`."""

    def __init__(
        self,
        arena: Arena,
        right: Mapping[str, Tensor],
        limit: float | None,
        whole: bool,
        ignored: Collection[str] = (),
    ) -> None:
        self._arena, self._limit, self._whole, self._ignored = arena, limit, whole, ignored
        self._right = {name: self._expectation(name, content) for name, content in right.items()}

    @classmethod
    def as_it_stands(cls, arena: Arena, limit: float | None, ignored: Collection[str] = ()) -> "Verdict":
        return cls(arena, {name: arena.after[name].clone() for name in arena.written()}, limit, True, ignored)

    def check(self) -> Outcome:
        """Judge what is in the arena's first set."""
        if self._arena.overrun():
            return failed("overrun", "wrote outside its arguments")
        return worst(self.by_name().values())

    def by_name(self) -> dict[str, Outcome]:
        arena, outcomes = self._arena, {}
        for name in dict.fromkeys([*self._right, *(arena.written() if self._whole else ())]):
            if name not in self._ignored:
                right = self._right.get(name) or self._expectation(name, arena.before[name])
                outcome = right.compare(arena.after[name])
                outcomes[name] = outcome._replace(reason=outcome.reason and f"{name}: {outcome.reason}")
        return outcomes

    def _expectation(self, name: str, content: Tensor) -> Expectation:
        before, limit = self._arena.before[name], self._limit
        if limit is None or not before.is_floating_point():
            limit = tolerance(before.dtype, (tensor.dtype for tensor in self._arena.before.values()))
        # What was not written may be anything at all, and must not set the scale.
        return Expectation(content, limit, differences(content.to(before.dtype), before))


def by_reference(arena: Arena, given: Any, limit: float | None, problem: Problem) -> Verdict:
    """`given` is what the kernel's `reference` returned."""
    if not isinstance(given, Mapping) or not given or not given.keys() <= arena.before.keys():
        raise UsageError(f"the reference of {problem.op} must give a dict with some of: {', '.join(arena.before)}")
    for name, content in given.items():
        if not isinstance(content, Tensor) or content.shape != arena.before[name].shape:
            raise UsageError(f"the reference of {problem.op} must give {name} the shape {[*arena.before[name].shape]}")
    return Verdict(arena, {name: content.to(arena.device, copy=True) for name, content in given.items()}, limit, False)


def by_majority(
    arena: Arena,
    voters: Sequence[Candidate],
    trial: Trial,
    limit: float | None,
    problem: Problem,
    ignored: Collection[str] = (),
) -> Verdict:
    camps: dict[Verdict, list[Candidate]] = {}

    def vote(voter: Candidate) -> None:
        if arena.overrun():
            return
        camp = next((camp for camp in camps if not camp.check().failure), None)
        if camp is None and len(camps) == MAX_CAMPS:
            del camps[min(reversed(camps), key=lambda camp: len(camps[camp]))]
        camps.setdefault(camp or Verdict.as_it_stands(arena, limit, ignored), []).append(voter)

    for voter in voters:
        trial(voter, lambda voter=voter: vote(voter))  # type: ignore[misc]
    if not camps:
        return Verdict(arena, {}, limit, False)  # each one overran, and the screens will say so
    leader, *others = sorted(camps, key=lambda camp: -len(camps[camp]))
    if len(camps[leader]) == 1 and not ignored:
        # No two agree. If one does not even agree with itself, the order of its atomics may show in the result.
        noisy: list[str] = []
        trial(camps[leader][0], lambda: noisy.extend(name for name, o in leader.by_name().items() if o.failure))
        if noisy:
            log.warning("%s: %s differs from launch to launch, so it is not checked", problem, ", ".join(noisy))
            return by_majority(arena, voters, trial, limit, problem, noisy)
    if others and len(camps[others[0]]) == len(camps[leader]):
        log.warning(
            "%s: its configs give different results, and none has a majority. Only those that agree with %s are kept; "
            "give the kernel a `reference` to say which is right",
            problem,
            camps[leader][0],
        )
    return leader


def rehearse(arena: Arena, candidates: Sequence[Candidate], trial: Trial) -> bool:
    """Whether any candidate runs."""
    unchanged = Verdict(arena, {}, None, True)
    seen: list[Outcome] = []
    runner = next((c for c in candidates if trial(c, lambda: seen.append(unchanged.check()))), None)
    if runner and not seen[-1].failure:
        _poison_outputs(arena, runner, trial)
    return runner is not None


def _poison_outputs(arena: Arena, candidate: Candidate, trial: Trial) -> None:
    """The kernel seems to change nothing, so `torch.empty` may have handed out memory that holds the result already.

    A config that skips part of its output would then pass. Find the tensors that are only written, and fill them with
    NaN.
    """

    def only_writes(name: str) -> bool:
        found: list[bool] = []
        trial(candidate, lambda: found.append(arena.written() == [name] and not arena.after[name].isnan().all()))
        return any(found)

    for name, before in arena.before.items():
        if before.dtype in _STEPS and 0 not in before.stride():
            kept = before.clone()
            before.fill_(torch.nan)
            if not only_writes(name):
                before.copy_(kept)
