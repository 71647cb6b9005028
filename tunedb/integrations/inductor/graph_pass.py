"""Choosing a back end for each fusion of a graph."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.fx import Graph

from ...core import callbacks, settings
from ...core.errors import UsageError
from ...core.records import Candidate, Problem
from ...lookup.offers import Offer
from ...runtime import devices, serving
from ...runtime.op import load
from ...workloads.tally import Call
from . import adapter, choices, counting
from .fusion_case import OURS, TEMPLATE, FusionCase, apply, problem_of
from .fusions import Fusion, fusions_of
from .graphs import is_static

log = logging.getLogger("tunedb")

# Back ends of ours that launch what Inductor would.
LIKE_INDUCTOR = {"cublas", "cublas_triton", "torch", "sdpa", "sdpa_general"}
# Inductor's norms and convolutions are not what our ops were timed against, so there only a race can tell.
PREDICTABLE = "mm", "addmm", "gated_mm", "attention"
NORMS = "rms_norm", "add_rms_norm"


class Open(NamedTuple):
    """A fusion, and the problem that our op would be given, if it takes the call."""

    fusion: Fusion
    ours: Problem | None


def rewrite(graph: Graph) -> str:
    """Gives the code that counts what is left to Inductor."""
    found = [Open(fusion, _our_problem(fusion)) for fusion in fusions_of(graph)]
    if settings.policy().tunes:
        _tune_our_ops(found)
    cases = [FusionCase(f, bool(ours)) if is_static(f.region) else None for f, ours in found]
    firsts = {case.problem: case for case in reversed(cases) if case}
    due = [case for case in reversed(firsts.values()) if case.is_due()]
    for case in due:  # so that Inductor's processes compile for all while the first is timed
        case.specialise(case.target, case.candidates(case.target))
    for case in firsts.values():
        if case in due:
            for candidate in case.candidates(case.target):
                case.compiled(candidate)
        if settings.policy().tunes:
            case.tune_if_asked()
    chosen = [_choice(open_, case and firsts[case.problem]) for open_, case in zip(found, cases, strict=True)]
    _start_loading([open_ for open_, choice in zip(found, chosen, strict=True) if choice == OURS])
    left = _calls_of_ours([open_ for open_, choice in zip(found, chosen, strict=True) if choice != OURS])
    for (fusion, _), choice in reversed([*zip(found, chosen, strict=True)]):
        if choice:
            apply(fusion, choice)
    return counting.source_for(left)


def _our_problem(fusion: Fusion) -> Problem | None:
    """Our float32 kernels never use TF32, and a package that is to run without Python cannot call them."""
    policy = settings.policy()
    is_ruled_out = adapter.is_ahead_of_time() or adapter.rounds_as_eager() or policy.batch_invariant or policy.disabled
    if fusion.swap and not is_ruled_out:
        with suppress(UsageError), adapter.on_real_tensors():
            problem = load(fusion.swap.op).problem(fusion.swap.stand_ins)
            if problem["layout"] != "strided" and (problem["dtype"] != "float32" or fusion.device.type == "cpu"):
                _our_offer(problem, fusion.device)  # which raises if the op has no candidate left for it
                return problem
    return None


def _our_offer(problem: Problem, device: torch.device) -> Offer:
    return next(serving.offers(load(problem.op), problem, devices.target_of(device)))


def _calls_of_ours(left: Sequence[Open]) -> list[Call]:
    """Of those whose op's own rows could put it in their place."""
    calls = [(ours, fusion.device) for fusion, ours in left if ours and fusion.name in PREDICTABLE]
    offers = {call: _our_offer(*call) for call in {*calls}}
    return [Call.of(problem, offers[problem, device]) for problem, device in calls]


def _tune_our_ops(found: Sequence[Open]) -> None:
    """Now, and not once the program has ended, since the graph depends on how fast they are."""
    for device in {fusion.device for fusion, _ in found}:
        problems = dict.fromkeys(ours for fusion, ours in found if ours and fusion.device == device)
        if missing := [problem for problem in problems if not choices.is_tuned(_our_offer(problem, device))]:
            with serving.lock, adapter.on_real_tensors():
                callbacks.tune_now(missing, device)
                serving.reread()


def _choice(open_: Open, case: FusionCase | None) -> Candidate | None:
    """What won its race; or else our op, where its own rows put it ahead; or else what won nearby.

    A graph for any size takes no template, whose config would be fixed for all of them. Our ops choose at run time.
    """
    (op, problem), target = problem_of(open_.fusion), choices.target_of(open_.fusion.device)

    def is_legal(candidate: Candidate) -> bool:
        """The case may be that of another fusion with the same problem, whose swap says nothing of this one's."""
        if candidate == OURS:
            return bool(open_.ours) and not _is_pytorchs_norm(*open_)
        return bool(case and case.has_template(candidate))

    offer = case and choices.choose(op, problem, target, is_legal)
    if offer and choices.is_tuned(offer):
        return offer.candidate
    if _is_predicted_ahead(*open_) and choices.may_guess(op, problem, target, OURS):
        return OURS
    if offer and offer.match != "default":
        return offer.candidate
    # Left to itself, max-autotune might take a template that was wrong.
    return choices.DEFAULT if TEMPLATE in choices.evidence_of(op, problem, target).doubted else None


def _is_pytorchs_norm(fusion: Fusion, problem: Problem | None) -> bool:
    """Whether our op would launch PyTorch's GPU kernel, which may give NaN for zero in a row whose squares overflow."""
    if not problem or fusion.name not in NORMS or fusion.device.type == "cpu":
        return False
    return load(problem.op).spec.is_vendor(_our_offer(problem, fusion.device).candidate)


def _is_predicted_ahead(fusion: Fusion, problem: Problem | None) -> bool:
    if not problem or fusion.name not in PREDICTABLE:
        return False
    offer = _our_offer(problem, fusion.device)
    backend, is_vendor = offer.candidate.backend, load(problem.op).spec.is_vendor(offer.candidate)
    if backend == "cublaslt":  # it saves Inductor's kernel for the activation, unless a residual still needs one
        return bool(problem["activation"] and not problem["residual"]) and offer.match != "default"
    if backend in LIKE_INDUCTOR or backend == f"sdpa_{fusion.traits.get('kernel')}":
        return False
    return choices.is_tuned(offer) or (not is_vendor and choices.is_sure(offer))


def _start_loading(swapped: Sequence[Open]) -> None:
    """Our kernels compile while Inductor writes its own, and not one after another in the first call."""
    started = set[tuple[object, torch.device]]()  # problems share binaries
    for (problem, device), swap in {(ours, fusion.device): fusion.swap for fusion, ours in swapped}.items():
        if not problem or not swap or device.type == "cpu":
            continue
        with adapter.on_real_tensors():
            candidate = _our_offer(problem, device).candidate
            plan = load(problem.op).plan(candidate, problem, devices.target_of(device), swap.stand_ins)
        for binary in plan.binaries:
            if (binary, device) not in started:
                started.add((binary, device))
                adapter.in_background(binary.load, device.index)
