"""Is a candidate's result right?"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from math import sqrt
from typing import Any

import torch
from torch import Tensor

from .arena import Arena, differences
from .outcome import Outcome, failed, worst

STEPS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-12, torch.float64: 2**-32}
SENTINEL, GAP = 512, 16  # a sentinel is at least so large, and stands apart from the other values by this factor


def widened(arg: Any) -> Any:
    if isinstance(arg, Tensor) and arg.is_floating_point():
        return arg.to(torch.float64 if arg.element_size() >= 4 else torch.float32)
    return arg


def op_tolerance(dtype: torch.dtype, reduction: int) -> float:
    """Against a reference in higher precision: two roundings, plus the random walk of an fp32 sum of this length."""
    if not dtype.is_floating_point:
        return 0.0
    return 2 * torch.finfo(dtype).eps + 4 * min(torch.finfo(dtype).eps, 2.0**-23) * sqrt(max(reduction, 16))


def kernel_tolerance(dtype: torch.dtype, among: Iterable[torch.dtype]) -> float:
    """Four roundings to the coarsest type among the arguments, since a tile's size decides where a kernel rounds.

    An 8-bit type counts only for itself. float32 gets about TF32's precision, which `tl.dot` uses by default.
    """
    if not dtype.is_floating_point:
        return 0.0
    return 4 * max(STEPS.get(dtype) or torch.finfo(dtype).eps / 2, *(STEPS.get(other, 0) for other in among))


def over_tolerance(error: float, limit: float) -> str:
    return f"error {error:.3g} is over the tolerance of {limit:.3g}"


def _without_sentinels(sizes: Tensor) -> Tensor:
    """Less values such as a mask's -1e9. A heavy tail has no gap, and a sparse output has only zeros below it."""
    while sizes.numel() and (top := sizes.max().item()) >= SENTINEL:
        rest = sizes[sizes < top / GAP]
        if not (rest.numel() and 0 < rest.max().item() < top / GAP**2):
            break
        sizes = rest
    return sizes


class Expectation:
    """One tensor's right content.

    The error is the largest |result - expected| / (|expected| + rms(expected)). Relative to each element alone, a
    correct sum that cancels to nearly zero would fail. `written` marks the elements that count towards the rms, but
    sentinels never do.
    """

    def __init__(self, expected: Tensor, limit: float, written: Tensor | None = None) -> None:
        self._expected, self._limit = widened(expected) if expected.element_size() < 4 else expected, limit
        self._weight = torch.ones((), device=expected.device)
        if expected.is_floating_point():
            size = self._expected.nan_to_num(0, 0, 0).abs_()
            counted = _without_sentinels(size if written is None else size[written])
            rms = torch.linalg.vector_norm(counted) / sqrt(max(counted.numel(), 1))
            self._weight = size.add_(rms).clamp_min_(torch.finfo(size.dtype).tiny).reciprocal_()

    def compare(self, output: Tensor) -> Outcome:
        errors, limit = self._signed(output), self._limit
        error = torch.linalg.vector_norm(errors, torch.inf).item() if errors.numel() else 0.0
        if not error <= limit:
            if lost := int((errors := self.errors(output)).isinf().sum()):
                return failed("wrong", f"{lost} of {errors.numel()} elements are unwritten, NaN or infinite")
            if (error := errors.max().item()) > limit:
                return failed("wrong", over_tolerance(error, limit), error)
        return Outcome(error=error)

    def errors(self, output: Tensor) -> Tensor:
        """Each element's. An infinity or a NaN is right where the reference has the same, and else infinitely wrong."""
        expected, result = self._expected, output.to(self._expected.dtype)
        errors = self._signed(result).abs_().nan_to_num_(torch.inf, torch.inf)
        return errors.masked_fill_((result == expected) | (result.isnan() & expected.isnan()), 0)

    def _signed(self, output: Tensor) -> Tensor:
        expected = self._expected
        result = output.to(expected.dtype) if output.element_size() == 1 else output
        return (result - expected if expected.is_floating_point() else (result != expected).float()).mul_(self._weight)


class Judge:
    """`right` is what a launch must leave in some of the arena's tensors, and `limit` gives each one's tolerance.

    The `loose` tensors may hold anything. Any other must stay as it came: within its tolerance, or for an op bit for
    bit. An op also has `returned`, which judges its outputs.
    """

    def __init__(
        self,
        arena: Arena,
        right: Mapping[str, Tensor],
        limit: Callable[[str], float],
        loose: Collection[str] = (),
        returned: Callable[[list[Tensor]], Outcome] | None = None,
    ) -> None:
        self._arena, self._limit, self._loose, self._returned = arena, limit, loose, returned
        self._right = {name: self._expectation(name, content) for name, content in right.items() if name not in loose}

    def check(self, launched: Callable[[], AbstractContextManager[list[Tensor]]], repeats: int = 1) -> Outcome:
        """Many launches expose races."""
        known: list[Tensor] = []
        for attempt in range(repeats):
            with launched() as outputs:
                results = [*outputs, *(self._arena.after[name] for name in self._right)]
                # Most kernels repeat bit for bit, which is far quicker to confirm than the error.
                if not (known and len(known) == len(results) and all(map(torch.equal, results, known))):
                    outcome = self.verdict(outputs)
                    known = [result.clone() for result in results] if repeats > 1 else []
                elif self._returned and not self._right:  # whatever it did to its inputs is still there at the end
                    outcome = self._trespass(inputs_too=attempt == repeats - 1) or outcome
                elif attempt == repeats - 1 or self._arena.overrun():
                    outcome = self.verdict(outputs)
            if outcome.failure:
                return outcome if repeats == 1 else failed("unstable", f"launch {attempt + 1}: {outcome.reason}")
        return outcome

    def verdict(self, outputs: list[Tensor]) -> Outcome:
        """On these outputs, and on what is in the arena's first set."""
        returned = [self._returned(outputs)] if self._returned else []
        return self._trespass(inputs_too=True) or worst([*returned, *self._in_arena()])

    def _trespass(self, inputs_too: bool) -> Outcome | None:
        arena, only_reads = self._arena, self._returned and not self._right
        if arena.overrun(arguments_too=not only_reads):
            return failed("overrun", f"wrote outside {'an output or a workspace' if only_reads else 'its arguments'}")
        if (
            inputs_too
            and self._returned
            and (not arena.is_intact() if only_reads else {*arena.written()} - {*self._right})
        ):
            return failed("overrun", "wrote to an input that is not in the op's `mutates`, or next to one")
        return None

    def _in_arena(self) -> Iterator[Outcome]:
        arena = self._arena
        others = [] if self._returned else [name for name in arena.written() if name not in self._loose]
        for name in dict.fromkeys([*self._right, *others]):
            outcome = (self._right.get(name) or self._expectation(name, arena.before[name])).compare(arena.after[name])
            yield outcome._replace(reason=outcome.reason and f"{name}: {outcome.reason}")

    def _expectation(self, name: str, content: Tensor) -> Expectation:
        before = self._arena.before[name]
        # What was not written may be anything at all, and must not set the scale.
        return Expectation(content, self._limit(name), differences(content.to(before.dtype), before))
