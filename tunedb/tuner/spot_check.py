"""Checking candidates in the middle of a call, on copies of its arguments. Nothing is timed, and nothing stored."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from ..core.checks import NO_MAJORITY, Overrule
from ..core.records import Candidate, Problem
from ..dropin.call import KernelCall
from ..dropin.widening.call import WidenedCall
from ..lookup.rejections import WRONG
from ..runtime import devices
from ..runtime.dynamo import no_modes
from ..runtime.op import load
from ..runtime.vetting import Question, Verdict
from .measure import agreement
from .measure.case import BadReference, Consensus
from .measure.kernel_case import KernelHarness
from .measure.op_case import OpHarness
from .measure.outcome import Outcome, failed

R = TypeVar("R")

VOTERS = 12  # and more, if it takes more to have each knob's least and greatest value
REPEATS = 8


class _Undecided(Exception):
    """Its text completes "cannot be checked, since "."""


def check_now(what: KernelCall | Problem, device: torch.device, question: Question) -> Verdict:
    """A kernel's call, or a declared op's problem."""
    if device.type != "cpu" and devices.is_capturing():
        return Verdict(doubt="its first call is inside a CUDA graph capture")
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False), devices.beside_captures(), no_modes():
            if isinstance(what, KernelCall):
                return _of_a_kernel(what, device, question)
            return _of_an_op(what, device, question)
    except _Undecided as doubt:
        return Verdict(doubt=str(doubt))
    except (torch.OutOfMemoryError, MemoryError):
        return Verdict(doubt="there is no memory for copies of its arguments")


def _of_an_op(problem: Problem, device: torch.device, question: Question) -> Verdict:
    with devices.random_state_kept():  # its `inputs` draw random numbers
        harness = _opened(OpHarness, load(problem.op), problem, device)

    def check(candidate: Candidate) -> Outcome:
        harness.arena.restore()
        return harness.judge.check(partial(harness.launched, candidate), REPEATS)

    return _verdict([offer.candidate for offer in question.offers], check, question.every)


def _of_a_kernel(call: KernelCall, device: torch.device, question: Question) -> Verdict:
    """An overrule that its rows were tuned with holds here too."""
    stored = (Overrule.of(tuning.run) for offer in question.offers for tuning in offer.basis)
    overrule = call.checking.overrule or next(filter(None, stored), None)
    call = replace(call, checking=call.checking._replace(overrule=overrule))
    harness = _opened(partial(KernelHarness, is_timed=False), call, device)
    return _of_its_configs(harness, call, question)


def _of_its_configs(harness: KernelHarness, call: KernelCall, question: Question) -> Verdict:
    candidates = [offer.candidate for offer in question.offers]
    if isinstance(call, WidenedCall):
        own, repeats = Consensus(call.own), 1 if harness.interpreted else REPEATS
        return _verdict(candidates, lambda candidate: harness.check(candidate, own, repeats), question.every, False)
    voters = _voters(call, question)
    _contained(harness.checker.fill_zero_inputs, voters)
    repeated = partial(_repeated_mistake, harness, call, question)
    consensus = None
    if call.checking.by_agreement:
        if all(voter in question.evidence.convicted for voter in voters):
            raise _Undecided("it has no `reference`, and no config to compare with that was never wrong")
        consensus = _consensus(harness, [voter for voter in voters if not repeated(voter)], question)
    if consensus and harness.assess(consensus).basis == "unchecked":
        pins = [offer.candidate for offer in question.offers if offer.match == "pinned"]
        order = sorted(question.defaults, key=lambda candidate: candidate in question.evidence.suspects)
        candidates = [candidate for candidate in dict.fromkeys([*pins, *order]) if candidate in candidates]
        question = question._replace(every=False)

    def check(candidate: Candidate) -> Outcome:
        if call.checking.by_agreement and (mistake := repeated(candidate)):
            return mistake
        outcome = harness.check(candidate, consensus or Consensus(candidate), 1 if harness.interpreted else REPEATS)
        if call.checking.reference and not outcome.failure and harness.checker.leaves_gaps(candidate):
            rivals = [voter for voter in voters if voter in candidates]
            if _fullest(harness, Consensus(candidate), rivals) != candidate:
                return outcome._replace(reason="it skips zeros that another config writes")
        return outcome

    return _verdict(candidates, check, question.every)


def _repeated_mistake(harness: KernelHarness, call: KernelCall, question: Question, c: Candidate) -> Outcome | None:
    for rejected in (config for config in question.evidence.miscomputing if config in call.configs):
        found = _contained(harness.checker.compare, c, [rejected], [])
        if not isinstance(found, Outcome) and all(finding.kind == "same" for finding in found[0].values()):
            return failed("wrong", f"it gives the result that {rejected} was rejected for")
    return None


def _verdict(
    candidates: Sequence[Candidate], check: Callable[[Candidate], Outcome], every: bool, must_launch: bool = True
) -> Verdict:
    passed, wrong, unusable = [], {}, {}
    ran = False
    for candidate in candidates:
        outcome = _contained(check, candidate)
        ran = ran or outcome.failure != "error"
        if outcome.failure in WRONG:
            wrong[candidate] = outcome.reason or ""
        elif outcome.reason:
            unusable[candidate] = outcome.reason
        else:
            passed.append(candidate)
            if not every:
                break
    # If none runs at all, the fault is the call's, and its launch will raise the error as it is.
    return Verdict(passed, wrong, unusable) if ran or not must_launch else Verdict(candidates)


def _voters(call: KernelCall, question: Question) -> list[Candidate]:
    """In the author's order. Each may have to be compiled, so of many only the first and the most unlike vote."""
    evidence = question.evidence
    eligible = [c for c in call.configs if c not in evidence.avoided] or [question.offers[0].candidate]
    knobs = {candidate: candidate.config for candidate in eligible}
    chosen = {eligible[0], question.offers[0].candidate}
    for knob in {name for config in knobs.values() for name, value in config.items() if isinstance(value, int)}:
        values = {c: config[knob] for c, config in knobs.items() if isinstance(config.get(knob), int)}
        chosen |= {min(values, key=values.__getitem__), max(values, key=values.__getitem__)}
    others = [candidate for candidate in eligible if candidate not in chosen]
    places = max(VOTERS - len(chosen), 0)
    if places:
        chosen.update(others[:: -(-len(others) // places) or 1])
    return [candidate for candidate in eligible if candidate in chosen]


def _consensus(harness: KernelHarness, voters: Sequence[Candidate], question: Question) -> Consensus | None:
    """Configs that were wrong elsewhere do not settle a dispute, and a tie goes only to a default that never was."""
    compare, suspects = partial(_contained, harness.checker.compare), question.evidence.suspects
    consensus = agreement.count_votes(compare, voters)[0]
    unspoilt = [voter for voter in voters if voter not in suspects]
    if consensus and consensus.split and 1 < len(unspoilt) < len(voters):
        consensus = agreement.count_votes(compare, unspoilt)[0]
    if consensus is None:
        return None
    is_unfounded = NO_MAJORITY in consensus.split and question.defaults[0] in suspects
    if is_unfounded or (consensus.split and unspoilt and consensus.leader in suspects):
        raise _Undecided(f"its configs disagree, and it has no `reference` ({consensus.split.partition(', and')[0]})")
    return consensus._replace(leader=_fullest(harness, consensus, voters))


def _fullest(harness: KernelHarness, consensus: Consensus, voters: Iterable[Candidate]) -> Candidate:
    """A tail of zeros hides that it was dropped. So of those that agree, the one that writes the most leads."""
    leader, left_out = consensus.leader, [*dict(consensus.left_out)]
    for voter in voters:
        found = _contained(harness.checker.compare, leader, [voter], left_out)
        if not isinstance(found, Outcome):
            findings = found[0].values()
            if all(finding.agrees for finding in findings) and any(finding.skips for finding in findings):
                leader = voter
    return leader


def _opened(harness: Callable[..., R], *args: Any) -> R:
    opened = _contained(harness, *args)
    if isinstance(opened, Outcome):
        raise _Undecided(f"its check cannot be prepared ({opened.reason})")
    return opened


def _contained(step: Callable[..., R], *args: Any) -> R | Outcome:
    try:
        return step(*args)
    except (BadReference, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        return failed("error", error)
