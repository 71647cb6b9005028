"""The check of a kernel's configs: against its reference if it has one, and otherwise against each other."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from math import inf

import torch
from torch import Tensor

from ...core.checks import NO_MAJORITY, UNLIKE_THE_DEFAULT, Check, Overrule
from ...core.records import Candidate
from ...dropin.call import KernelCall
from ...runtime.triton_adapter import UNFIT
from .arena import Arena, differences
from .beyond_views import BeyondViews
from .case import BadReference, Consensus
from .footprint import STRAYS, Finding, Footprint, Observer, Written, compare, has_same_total, noisy_limit
from .judge import STEPS, Judge, kernel_tolerance, widened
from .outcome import Outcome, failed

MAX_CAMPS = 6  # different results that are held at once
ATOMIC_STEPS = 16  # each atomic addition rounds to the output's type, even where their order never varies
CANCELLED = 8  # a result has cancelled if it is so many times smaller than with jittered inputs

_LEFT_OUT = {
    "layout": "is not compared, since its layout follows the config",
    "unsteady": "differs from launch to launch, so it is not compared",
}


class KernelCheck:
    def __init__(
        self, call: KernelCall, arena: Arena, launched: Callable[..., AbstractContextManager[list[Tensor]]]
    ) -> None:
        self._call, self._arena, self._launched = call, arena, launched
        self._overrule = call.checking.overrule or Overrule()
        if odd := [name for name in self._overrule.ignore if name not in call.arguments | arena.before]:
            raise BadReference(
                f"{call.problem.op} has no {odd[0]} to ignore; its tensors are {', '.join(arena.before)}"
            )
        self._observer = Observer(arena, self._overrule.ignore)
        self._footprints: dict[Candidate, Footprint] = {}
        self._skipped_zeros: set[str] = set()
        self._passed: set[Candidate] = set()
        self._reference: Judge | None = None
        self._right: dict[str, Tensor] = {}  # what the reference gave
        self._beyond = BeyondViews(arena, launched, call.configs, self._overrule.ignore)
        self._is_jittered = False

    def check(self, candidate: Candidate, consensus: Consensus, repeats: int) -> Outcome:
        launched = partial(self._launched, candidate)
        if self._overrule.off:
            with launched():
                return Outcome()
        if self._call.checking.reference:
            return self._overrun(candidate) or self._against_reference(candidate, repeats)
        left_out = [*dict(consensus.left_out)]
        if isinstance(found := self.compare(candidate, [consensus.leader], left_out), Outcome):
            return found
        for name, (kind, error, detail, _) in (item for item in found[0].items() if not item[1].agrees):
            return failed(
                "unstable" if kind == "unsteady" else "wrong", f"{name}: {detail}", error if 0 < error < inf else None
            )
        self._skipped_zeros.update(name for name, finding in found[0].items() if finding.kind == "zeros")
        if repeats > 1:
            own, leaders = self._footprints[candidate], self._footprints[consensus.leader]
            limits = {name: self._limit(name, written, leaders.get(name, written)) for name, written in own.items()}
            right, loose = {name: written.content for name, written in own.items()}, [*left_out, *self._overrule.ignore]
            judge = Judge(self._arena, right, lambda name: limits.get(name, 0.0), loose)
            if (outcome := judge.check(launched, repeats)).failure:
                return outcome
        self._passed.add(candidate)
        largest = max((finding.error for finding in found[0].values()), default=None)
        return Outcome(error=largest, reason=self._reservation(candidate, consensus, found[0]))

    def compare(
        self, candidate: Candidate, others: Sequence[Candidate], left_out: Collection[str]
    ) -> list[dict[str, Finding]] | Outcome:
        """For each of the others: how what the candidate writes stands to that, tensor by tensor."""
        if overrun := self._overrun(candidate):
            return overrun
        footprints = [self._footprint(config) for config in (*others, candidate)]
        if (ours := footprints.pop()) is None:
            return failed("overrun", "wrote outside its arguments")
        found = [self._findings(ours, theirs or {}, left_out) for theirs in footprints]
        disputed = {
            name: written.content
            for theirs, findings in zip(footprints, found, strict=True)
            for name, written in {**ours, **(theirs or {})}.items()
            if name in findings and not findings[name].agrees
        }
        return self.compare(candidate, others, left_out) if self._undo_cancellation(candidate, disputed) else found

    def assess(self, consensus: Consensus) -> Check:
        """What `check` has shown of the configs that passed it."""
        if self._overrule.off:
            return Check("unchecked", "the check was turned off")
        if self._call.checking.reference:
            return Check("reference")
        left_out = dict(consensus.left_out)
        footprint = self._footprint(consensus.leader) or {}
        written = [name for name, found in footprint.items() if found.extent.any()]
        strayed = [name for name, found in footprint.items() if found.strays]
        doubts = [f"{name} {_LEFT_OUT[reason]}" for name, reason in left_out.items()]
        doubts += [
            f"only some configs write the zeros of {name}, so it must start as zeros" for name in self._skipped_zeros
        ]
        doubts += [f"for {name}, each config that passed {STRAYS}" for name in strayed]
        doubts += filter(None, [consensus.split])
        if not written and not left_out:
            doubts.append("it writes into none of the arguments that are compared")
        stands_alone = NO_MAJORITY in consensus.split and len(self._passed) < 2
        is_checked = {*written} - {*left_out, *strayed} and not stands_alone
        return Check("agreement" if is_checked else "unchecked", "; ".join(doubts))

    def written_by(self, candidate: Candidate) -> Footprint | None:
        """None where the check is off or leaves a tensor out, since finding it takes launches on poison."""
        return None if self._overrule.off or self._overrule.ignore else self._footprint(candidate)

    def leaves_gaps(self, candidate: Candidate) -> bool:
        """Whether it writes only a part of some output."""
        return not all(written.extent.all() for written in (self._footprint(candidate) or {}).values())

    def fill_zero_inputs(self, configs: Sequence[Candidate]) -> None:
        """Zeros, as a warm-up passes, hide any mistake. Those that none of these configs writes get other values."""
        before = self._arena.before
        zeros = {n for n, t in before.items() if t.dtype in STEPS and 0 not in t.stride() and not t.any()}
        for config in configs:
            if not zeros:
                return
            with suppress(*UNFIT):
                zeros -= (self._footprint(config) or {}).keys()
        generator = torch.Generator(self._arena.device).manual_seed(0)
        for name in sorted(zeros - {*self._call.checking.zeroed, *self._overrule.ignore}):
            before[name].uniform_(1, 2, generator=generator)
            self._footprints.clear()

    def _overrun(self, candidate: Candidate) -> Outcome | None:
        if name := self._beyond.overrun(candidate):
            return failed("overrun", f"wrote outside the view {name}, unlike other configs; pass all that it may write")
        return None

    def _against_reference(self, candidate: Candidate, repeats: int) -> Outcome:
        self._reference = self._reference or self._by_reference(candidate)
        outcome = self._reference.check(partial(self._launched, candidate), repeats)
        disputed = {name: right for name, right in self._right.items() if f" {name}: " in f" {outcome.reason}"}
        return self._against_reference(candidate, repeats) if self._undo_cancellation(candidate, disputed) else outcome

    def _undo_cancellation(self, candidate: Candidate, disputed: Mapping[str, Tensor]) -> bool:
        """Where a result has cancelled, only rounding is left to compare. The inputs are then jittered for good."""
        after = self._arena.after
        names = [name for name in disputed if after[name].is_floating_point()]
        if self._is_jittered or not names:
            return False
        with self._launched(candidate):
            results = {name: after[name].clone() for name in names}
        with self._launched(candidate, partial(self._jitter, after)):
            if not any(_has_cancelled(results[name], disputed[name], after[name]) for name in names):
                return False
        self._jitter(self._arena.before)
        self._footprints.clear()
        self._is_jittered, self._reference = True, None
        return True

    def _jitter(self, tensors: Mapping[str, Tensor]) -> None:
        """Each float shrinks by up to a half, so it keeps its sign and stays in range."""
        generator = torch.Generator(self._arena.device).manual_seed(0)
        for tensor in tensors.values():
            if tensor.dtype in STEPS and 0 not in tensor.stride():
                tensor.mul_(torch.empty_like(tensor).uniform_(0.5, 1, generator=generator))

    def _reservation(self, candidate: Candidate, consensus: Consensus, found: Mapping[str, Finding]) -> str | None:
        """Why a config that was not seen to be wrong may still not take the leader's place."""
        if candidate == consensus.leader:
            return None
        doubts = [f"it skips zeros of {name}" for name, finding in found.items() if finding.skips]
        footprints = self._footprints[candidate], self._footprints[consensus.leader]
        for name, _ in consensus.left_out:
            ours, theirs = (footprint.get(name) or self._observer.untouched(name) for footprint in footprints)
            if not has_same_total(ours, theirs, self._limit(name)):
                doubts.append(f"its {name} has another total")
        return str(Check("unchecked", f"{UNLIKE_THE_DEFAULT}: {', '.join(doubts)}")) if doubts else None

    def _footprint(self, candidate: Candidate) -> Footprint | None:
        if (found := self._footprints.pop(candidate, None)) is None:
            self._footprints = dict([*self._footprints.items()][-MAX_CAMPS:])
            found = self._observer.observe(partial(self._launched, candidate))
        if found is not None:
            self._footprints[candidate] = found
        return found

    def _findings(self, ours: Footprint, theirs: Footprint, left_out: Collection[str]) -> dict[str, Finding]:
        pairs = {
            name: [side.get(name) or self._observer.untouched(name) for side in (ours, theirs)]
            for name in {**theirs, **ours}
            if name not in left_out
        }
        before = self._arena.before
        inputs = {tensor.shape for name, tensor in before.items() if name not in ours and name not in theirs}
        found = {n: compare(a, b, self._limit(n, a, b), before[n].shape in inputs) for n, (a, b) in pairs.items()}
        if all(finding.agrees for finding in found.values()):
            return found
        for side, kind in ((ours, "shorter"), (theirs, "longer")):  # one that writes nothing has no layout of its own
            if not any(written.extent.any() for written in side.values()):
                return {name: f if f.agrees else f._replace(kind=kind) for name, f in found.items()}  # type: ignore[arg-type]
        if any(finding.agrees and pairs[name][0].extent.any() for name, finding in found.items()):
            for name in (name for name, finding in found.items() if finding.kind in ("shorter", "longer")):
                # Beside a right result, fewer zeros may be fewer partial sums, which only happen to be equal.
                if not any(widened(side.content)[side.extent].any() for side in pairs[name]):
                    found[name] = found[name]._replace(kind="layout")
        return found

    def _limit(self, name: str, *sides: Written) -> float:
        dtype = self._arena.before[name].dtype
        given = self._call.checking.tolerance if self._overrule.tolerance is None else self._overrule.tolerance
        if given is not None and dtype.is_floating_point:
            return given
        tolerance = kernel_tolerance(dtype, (tensor.dtype for tensor in self._arena.before.values()))
        if any(side.is_read for side in sides) and self._call.identity.code.mentions("atomic_add"):
            tolerance = max(tolerance, ATOMIC_STEPS * STEPS.get(dtype, 0))
        return noisy_limit(tolerance, *sides) if sides else tolerance

    def _by_reference(self, first: Candidate) -> Judge:
        arena, op, reference = self._arena, self._call.problem.op, self._call.checking.reference
        # In an output that holds the result already, a config that skips a part of it would pass.
        for name, written in (self._observer.observe(partial(self._launched, first)) or {}).items():
            if not written.is_read and not differences(written.content, arena.before[name]).any():
                arena.before[name].fill_(torch.nan)
        arena.restore()
        args, keywords = self._call.split(arena.sets[0])
        named = self._call.launcher.named(args, keywords, next(iter(self._call.grids.values())))
        try:
            given = reference and reference(named | dict(zip(self._call.arguments, arena.sets[0], strict=False)))
        except Exception as error:
            raise BadReference(f"the reference of {op} raised {error!r}") from error
        if not isinstance(given, Mapping) or not given or not given.keys() <= arena.before.keys():
            raise BadReference(f"the reference of {op} must give a dict with some of: {', '.join(arena.before)}")
        for name, content in given.items():
            if not isinstance(content, Tensor) or content.shape != arena.before[name].shape:
                raise BadReference(f"the reference of {op} must give {name} the shape {[*arena.before[name].shape]}")
        self._right = right = {name: content.to(arena.device, copy=True) for name, content in given.items()}
        loose = [name for name in arena.before if name not in right or name in self._overrule.ignore]
        return Judge(arena, right, self._limit, loose)


def _has_cancelled(ours: Tensor, theirs: Tensor, jittered: Tensor) -> bool:
    """Whether both results are next to nothing, in the elements where they differ."""
    places = (widened(ours) - widened(theirs)).abs() > 0
    if not places.any():
        return False
    sizes = [widened(tensor)[places].abs().max().item() for tensor in (ours, theirs, jittered)]
    return bool(CANCELLED * max(sizes[:2]) < sizes[2] < inf)
