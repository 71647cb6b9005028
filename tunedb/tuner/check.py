"""Is a candidate's result right? Poisoned memory, guard bands, and a reference in higher precision."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import sqrt
from typing import Any

import torch
from torch import Tensor

from ..records import Candidate, Problem, Target
from ..runtime.binding import Bound
from ..runtime.definition import Op
from ..runtime.plan import META
from .handoff import Outcome, failed

GUARD = 1 << 16  # bytes on each side of a tensor
POISON = 0xFF  # NaN in every floating-point type that has one


def tensors(values: Any) -> list[Tensor]:
    return [v for v in (values if isinstance(values, tuple | list) else [values]) if isinstance(v, Tensor)]


def _widened(arg: Any) -> Any:
    if isinstance(arg, Tensor) and arg.is_floating_point():
        return arg.to(torch.float64 if arg.element_size() >= 4 else torch.float32)
    return arg


def raw_bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def tolerance(dtype: torch.dtype, reduction: int) -> float:
    """Two roundings to the output's type, plus the random walk of an fp32 sum of this length."""
    if not dtype.is_floating_point:
        return 0.0
    return 2 * torch.finfo(dtype).eps + 4 * min(torch.finfo(dtype).eps, 2.0**-23) * sqrt(max(reduction, 16))


def bytes_needed(op: Op, problem: Problem, target: Target, candidates: Sequence[Candidate]) -> int:
    """About the most memory that tuning this problem holds at once. Nothing is allocated to find out."""
    args = op.inputs(problem, META)
    inputs = sum(tensor.untyped_storage().nbytes() for tensor in tensors(args))
    # A plan that allocates its outputs gives their size at once. The reference does too, but running it on meta
    # tensors makes PyTorch import its symbolic machinery, which can take seconds.
    for candidate in {candidate.backend: candidate for candidate in candidates}.values():
        with suppress(Exception):  # the worker meets a back end's error again, and records it
            if outputs := op.plan(candidate, problem, target, args)._output_bytes():
                return 5 * inputs + 12 * outputs
    return 5 * inputs + 12 * sum(output.nbytes for output in tensors((op.fake or op.reference)(*args)))


class Expectation:
    """One tensor's right content.

    The error is the largest |result - expected| / (|expected| + rms(expected)). Relative to each element alone, a
    correct sum that cancels to nearly zero would fail. `written` marks the elements that count towards the rms.
    """

    def __init__(self, expected: Tensor, limit: float, written: Tensor | None = None) -> None:
        self._expected, self._limit = _widened(expected) if expected.element_size() < 4 else expected, limit
        self._weight = torch.ones((), device=expected.device)
        if expected.is_floating_point():
            size = self._expected.nan_to_num(0, 0, 0).abs_()
            counted = size if written is None else size[written]
            rms = torch.linalg.vector_norm(counted) / sqrt(max(counted.numel(), 1))
            self._weight = size.add_(rms).clamp_min_(torch.finfo(size.dtype).tiny).reciprocal_()

    def compare(self, output: Tensor) -> Outcome:
        expected, limit = self._expected, self._limit
        result = output.to(expected.dtype) if output.element_size() == 1 else output
        errors = result - expected if expected.is_floating_point() else (result != expected).float()
        errors.mul_(self._weight)
        error = torch.linalg.vector_norm(errors, torch.inf).item() if errors.numel() else 0.0
        if not error <= limit:
            # An infinity or a NaN is right where the reference has the same.
            errors = errors.abs_().masked_fill_((result == expected) | (result.isnan() & expected.isnan()), 0)
            if lost := int((~errors.isfinite()).sum()):
                return failed("wrong", f"{lost} of {errors.numel()} elements are unwritten, NaN or infinite")
            if (error := errors.max().item()) > limit:
                return failed("wrong", f"error {error:.3g} is over the tolerance of {limit:.3g}", error)
        return Outcome(error=error)


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """The first failure, or else the largest error."""
    error = 0.0
    for outcome in outcomes:
        if outcome.failure:
            return outcome
        error = max(error, outcome.error or 0.0)
    return Outcome(error=error)


class Checker:
    """One problem's inputs and expected result."""

    def __init__(self, op: Op, problem: Problem, device: torch.device) -> None:
        self._device = device
        self._allocations: list[Tensor] = []
        self._band = torch.full((2 * GUARD,), POISON, dtype=torch.uint8, device=device)
        made = op.inputs(problem, device)
        self.args = [self._guarded_copy(arg) if isinstance(arg, Tensor) else arg for arg in made]
        self._inputs = [(buffer, buffer.clone()) for buffer in self._allocations]
        # A vendor library may take longer to plan the reference for a new shape than all the rest of a short search.
        self._layouts = [(output.shape, output.dtype) for output in tensors((op.fake or op.reference)(*made))]
        self._fake = op.fake
        length = problem[op.reduction] if op.reduction else 1
        self._expected = [
            Expectation(expected, op.tolerance(problem) if op.tolerance else tolerance(dtype, length))
            for expected, (_, dtype) in zip(tensors(op.reference(*map(_widened, made))), self._layouts, strict=True)
        ]

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The allocator for plans under test: poisoned, between guard bands."""
        return self._guarded(torch.Size(shape).numel() * dtype.itemsize).view(dtype).view(shape)

    def check(self, run: Bound, repeats: int = 1) -> Outcome:
        """Launch `repeats` times. `run` must have been bound with `empty`."""
        try:
            known: list[Tensor] = []
            for attempt in range(repeats):
                self._allocations = []
                outputs = tensors(run(*self.args))
                # Most kernels repeat bit for bit, which is far quicker to confirm than the error.
                same = len(known) == len(outputs) > 0 and all(map(torch.equal, outputs, known))
                if not same:
                    outcome = self._compare(outputs)
                    known = [output.clone() for output in outputs] if repeats > 1 else []
                outcome = self._trespass(inputs_too=attempt in (0, repeats - 1)) or outcome
                for output in outputs:  # a later candidate may be handed this memory, unwritten
                    raw_bytes(output).fill_(POISON)
                if outcome.failure:
                    return outcome if repeats == 1 else failed("unstable", f"launch {attempt + 1}: {outcome.reason}")
            return outcome
        finally:
            self._allocations = []

    def restore(self) -> None:
        """Undo whatever a failed candidate did to the inputs."""
        for buffer, original in self._inputs:
            buffer.copy_(original)

    def _guarded(self, size: int) -> Tensor:
        buffer = torch.full((size + 2 * GUARD,), POISON, dtype=torch.uint8, device=self._device)
        self._allocations.append(buffer)
        return buffer[GUARD:-GUARD]

    def _guarded_copy(self, tensor: Tensor) -> Tensor:
        copy = self._guarded(tensor.untyped_storage().nbytes()).copy_(raw_bytes(tensor)).view(tensor.dtype)
        return copy.as_strided(tensor.shape, tensor.stride(), copy.storage_offset() + tensor.storage_offset())

    def _compare(self, outputs: list[Tensor]) -> Outcome:
        layouts = [(output.shape, output.dtype) for output in outputs]
        dense = all(output.is_contiguous() for output in outputs)
        if not dense and self._fake:
            dense = [o.stride() for o in outputs] == [o.stride() for o in tensors(self._fake(*self.args))]
        if layouts != self._layouts or not dense:
            return failed("wrong", f"gave {layouts}, where contiguous tensors of {self._layouts} are expected")
        return worst(map(Expectation.compare, self._expected, outputs))

    def _trespass(self, inputs_too: bool) -> Outcome | None:
        for buffer in self._allocations:
            if not torch.equal(torch.cat([buffer[:GUARD], buffer[-GUARD:]]), self._band):
                return failed("overrun", "wrote outside an output or a workspace")
        for buffer, original in self._inputs if inputs_too else ():
            words = buffer.numel() // 8 * 8  # comparing words is several times quicker; the last bytes are guard
            if not torch.equal(buffer[:words].view(torch.int64), original[:words].view(torch.int64)):
                return failed("overrun", "wrote to an input, or next to one")
        return None
