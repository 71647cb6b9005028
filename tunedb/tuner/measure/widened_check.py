"""The check of configs that a kernel's author did not choose. The program's own launch is right: nobody votes."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import cached_property

import torch
from torch import Tensor

from ...core.checks import UNLIKE_THE_DEFAULT, Check
from ...core.records import Candidate
from ...dropin.widening.call import WidenedCall
from ...lookup.widened import checked_with
from .arena import Arena
from .beyond_views import BeyondViews
from .case import Consensus
from .footprint import Finding, Footprint
from .judge import widened
from .kernel_check import KernelCheck
from .outcome import Outcome, failed
from .stray_reads import guards_touched


class WidenedCheck(KernelCheck):
    """Another config must write the very elements that the program's launch does, with the same values.

    Where that launch gives nothing to compare with, it stays.
    """

    _call: WidenedCall

    def __init__(
        self, call: WidenedCall, arena: Arena, launched: Callable[..., AbstractContextManager[list[Tensor]]]
    ) -> None:
        super().__init__(call, arena, launched)
        self._own, self._condition = call.own, checked_with(call.circumstances())
        self._beyond = BeyondViews(arena, launched, [self._own], self._overrule.ignore)

    def check(self, candidate: Candidate, consensus: Consensus, repeats: int) -> Outcome:
        outcome = Outcome()
        if self._doubt and candidate != self._own:
            outcome = Outcome(reason=str(Check("unchecked", UNLIKE_THE_DEFAULT)))
        elif candidate != self._own:
            # Nobody votes, so the results of other configs would only take up memory.
            self._footprints = {c: found for c, found in self._footprints.items() if c in (self._own, candidate)}
            outcome = super().check(candidate, Consensus(self._own), repeats)
            is_last_word = repeats > 1 or self._arena.device.type == "cpu"  # since it costs a compile
            if not outcome.failure and is_last_word and self._call.changes_constants(candidate):
                outcome = self._stray_reads(candidate) or outcome
            if not outcome.failure and self._call.changes_constants(candidate):
                outcome = outcome._replace(reason=outcome.reason or self._condition)
        if not outcome.failure:
            with self._launched(candidate):  # the harness reads the shared memory of the last that was launched
                pass
        return outcome

    def assess(self, consensus: Consensus) -> Check:
        return Check("unchecked", self._doubt) if self._doubt else Check("reference")

    @cached_property
    def _doubt(self) -> str:
        self.fill_zero_inputs([self._own])
        if (footprint := self._footprint(self._own)) is None or self._beyond.leaves_its_views(self._own):
            return "the program's own launch writes outside its arguments"
        if any(written.strays for written in footprint.values()):
            return "the program's own launch reads outside its arguments"
        if unsteady := [name for name, found in self._findings(footprint, footprint, ()).items() if not found.agrees]:
            return f"{unsteady[0]} differs from launch to launch"
        if not any(_tells(written.content[written.extent]) for written in footprint.values()):
            return "the program's own launch writes nothing but zeros and NaN"
        return ""

    @cached_property
    def _own_strays(self) -> Tensor:
        return guards_touched(self._call, self._own, self._arena)

    def _stray_reads(self, candidate: Candidate) -> Outcome | None:
        if (guards_touched(self._call, candidate, self._arena) & ~self._own_strays).any():
            return failed("overrun", "read outside its arguments, where the program's own launch does not")
        return None

    def _overrun(self, candidate: Candidate) -> Outcome | None:
        if name := self._beyond.overrun(candidate):
            return failed("overrun", f"wrote outside the view {name}, which the program's own launch does not")
        return None

    def _findings(self, ours: Footprint, theirs: Footprint, left_out: Collection[str]) -> dict[str, Finding]:
        found = super()._findings(ours, theirs, left_out)
        for name, finding in found.items():
            is_new = name in ours and ours[name].extent.any() and not (name in theirs and theirs[name].extent.any())
            if finding.kind == "zeros" or (finding.agrees and is_new):
                found[name] = Finding("layout", detail="it writes other elements than the program's own launch")
        return found


def _tells(values: Tensor) -> bool:
    """Whether a mistake could show in them."""
    values = widened(values)
    return bool((values.nan_to_num(0, 0, 0) if torch.is_floating_point(values) else values).any())
