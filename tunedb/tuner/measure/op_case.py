"""A problem of a declared op, as a case. The op makes its arguments, and its reference says what is right."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ...core.errors import TunedbError, UsageError
from ...core.records import Candidate, Problem, Target
from ...dropin.tensors import raw_bytes
from ...formats import vllm
from ...lookup.buckets import span
from ...lookup.catalog import Catalog
from ...lookup.offers import Offer
from ...runtime import devices, serving, tf32
from ...runtime.codegen import Bound, bind
from ...runtime.op import Op, load
from ...runtime.plan import META, Trace
from ...runtime.triton_adapter import Binary
from .arena import POISON, Arena
from .case import Case, Consensus, Harness, Resources
from .clocks import MAX_LAUNCHES, GraphClock, WallClock, captured, sets_to_rotate
from .judge import Expectation, Judge, op_tolerance, widened
from .outcome import Outcome, failed, worst
from .traffic import distinct_bytes

ENGINE_OPS = {op for engine in vllm.ENGINES for op in vllm.kernel_ops(engine)}
OUTSIDE_THE_GRAPH = (
    "a CUDA graph misses some of its work, so it can be neither timed nor replayed. "
    "Launch on torch.cuda.current_stream(), or on a stream that waits for it and that it waits for"
)


def tensors(values: Any) -> list[Tensor]:
    return [v for v in (values if isinstance(values, tuple | list) else [values]) if isinstance(v, Tensor)]


def _rounded_up(low: int, limit: int) -> list[int]:
    """`low`, and then its next multiple of 2, of 4 and so on, below `limit`. An op may take only whole pages, say."""
    multiples = {low + -low % 2**power for power in range(limit.bit_length())}
    return sorted(size for size in multiples if size < limit)


class OpCase(Case):
    """For compiling, the arguments at the places `absent` are None."""

    op: Op

    def __init__(self, problem: Problem, absent: Sequence[int] = ()) -> None:
        self.problem, self.op, self.absent = problem, load(problem.op), absent
        self.function, self.work, self.modules = self.op.reference, problem.work, self.op.modules

    def __reduce__(self) -> tuple[Any, ...]:
        return OpCase, (self.problem, self.absent)

    @cached_property
    def stand_ins(self) -> list[Any]:
        return [None if place in self.absent else arg for place, arg in enumerate(self.op.inputs(self.problem, META))]

    def candidates(self, target: Target) -> list[Candidate]:
        default = self.op.default(self.problem, target)
        others = *self.op.candidates(self.problem, target), *self.op.timed_only(self.problem, target)
        return [*dict.fromkeys([default, *others])] if default else []

    def picks(self, target: Target) -> list[Candidate]:
        return [*self.op.picks(self.problem, target), *self.op.timed_only(self.problem, target)]

    def bottom(self) -> "OpCase | None":
        if self.problem.op in ENGINE_OPS:  # an engine takes the nearest size of its file, and knows no buckets
            return None
        lowest = self
        for name, size in self.problem.sizes:
            for smaller in _rounded_up(span(self.op.sizes[name], size).start, size):
                case = OpCase(self.op.spec.problem(lowest.problem.shape | {name: smaller}))
                if case._is_made_like(self):
                    lowest = case
                    break
        return None if lowest is self else lowest

    def _is_made_like(self, other: "OpCase") -> bool:
        """Whether the op makes arguments of these very sizes, with the traits of the other's."""
        try:
            made = self.op.problem(self.stand_ins)
            return made.sizes == self.problem.sizes and made.traits == self.op.problem(other.stand_ins).traits
        except Exception:  # an op may refuse a size in any way
            return False

    def offers(self, target: Target, catalog: Catalog) -> Iterator[Offer]:
        return serving.offers(self.op, self.problem, target, catalog)

    def binaries(self, candidate: Candidate, target: Target) -> list[Binary]:
        return self.op.plan(candidate, self.problem, target, self.stand_ins).binaries

    def load(self, candidate: Candidate, target: Target, device: torch.device) -> list[Binary]:
        bind(plan := self.op.plan(candidate, self.problem, target, self.stand_ins), device)
        return plan.binaries

    def bytes_needed(self, target: Target, candidates: Sequence[Candidate]) -> int:
        op, args = self.op, self.stand_ins
        inputs = (12 if op.mutates else 5) * sum(tensor.untyped_storage().nbytes() for tensor in tensors(args))
        # A plan that allocates its outputs gives their size at once. The reference does too, but running it on meta
        # tensors makes PyTorch import its symbolic machinery, which can take seconds.
        for candidate in {candidate.backend: candidate for candidate in candidates}.values():
            with suppress(Exception):  # the worker meets a back end's error again, and records it
                if (outputs := op.plan(candidate, self.problem, target, args).output_bytes) is not None:
                    return inputs + 12 * outputs
        return inputs + 12 * sum(output.nbytes for output in tensors((op.fake or op.reference)(*args)))

    def open(self, device: torch.device) -> Harness:
        tf32.set_for(self.problem)
        torch.manual_seed(0)
        return OpHarness(self.op, self.problem, device)


class OpHarness(Harness):
    times_host = True

    def __init__(self, op: Op, problem: Problem, device: torch.device) -> None:
        self._op, self._problem, self._target = op, problem, devices.target_of(device)
        made = op.inputs(problem, device)
        if (found := op.problem(made)) != problem:
            raise TunedbError(f"the `inputs` function was asked for {problem}, but made {found}; it would never match")
        self.arena = arena = Arena(dict(zip(op.parameters, made, strict=False)), device, many=bool(op.mutates))
        clock = WallClock if device.type == "cpu" else GraphClock
        self._sets = arena.sets if op.mutates else _sets(op, problem, device, made)
        self.clock = clock(device, self._sets, arena.restore if op.mutates else None)
        self.judge = _by_reference(op, problem, arena, made)
        self._last: tuple[Candidate, Trace, Bound] | None = None

    @contextmanager
    def launched(self, candidate: Candidate) -> Iterator[list[Tensor]]:
        run = self._planned(candidate)[1]
        if self._op.mutates:
            self.arena.restore()
        try:
            self._settle(candidate)
            outputs = tensors(run(*self.arena.sets[0]))
            self._settle(candidate)
            yield outputs
            _poison(outputs)  # a later candidate may be handed this memory, unwritten
        finally:
            self.arena.release()

    def check(self, candidate: Candidate, consensus: Consensus, repeats: int) -> Outcome:
        outcome = self.judge.check(partial(self.launched, candidate), repeats)
        if outcome.failure or not self.is_opaque(candidate):
            return outcome
        replayed = self.judge.check(partial(self._replayed, candidate))
        if replayed.failure:
            return failed(replayed.failure, f"{OUTSIDE_THE_GRAPH} ({replayed.reason})")
        return outcome

    def is_opaque(self, candidate: Candidate) -> bool:
        return self._may_leave_stream(self._planned(candidate)[0])

    def bind(self, candidate: Candidate) -> Bound:
        plan = self._planned(candidate)[0]
        run = bind(plan.timed, self.arena.device)
        if plan.hides_work:  # what it makes once is made now
            for args in self._sets:
                run(*args)
        return run

    def resources(self, candidate: Candidate) -> Resources:
        loaded = [binary.load(self.arena.device.index) for binary in self._planned(candidate)[0].binaries]
        each = ([getattr(kernel, name) for kernel in loaded] for name in Resources._fields)
        return Resources(*(max((value for value in values if value is not None), default=None) for values in each))

    def moved_bytes(self, candidate: Candidate) -> int | None:
        """Nothing says how much of a mutated argument is read or written."""
        outputs = self._planned(candidate)[0].output_bytes
        if outputs is None or self._op.mutates:
            return None
        return distinct_bytes(tensors(self.arena.sets[0])) + outputs

    @contextmanager
    def _replayed(self, candidate: Candidate) -> Iterator[list[Tensor]]:
        """Like `launched`, from a CUDA graph. Work that escapes the capture runs at once, on poisoned arguments."""
        arena, outputs = self.arena, list[Tensor]()
        run = bind(self._planned(candidate)[0], arena.device, arena.empty)
        arena.poison()
        torch.accelerator.synchronize()
        try:
            graph = captured(lambda: outputs.extend(tensors(run(*arena.sets[0]))), arena.device)
            torch.accelerator.synchronize()
            for _ in range(2):  # a buffer that was cleared outside the capture is still clear in the first
                _poison(outputs)
                arena.restore()
                graph.replay()
            yield outputs
            _poison(outputs)
        finally:
            arena.release()

    def _settle(self, candidate: Candidate) -> None:
        """Work on another stream must race neither with this check nor with the next candidate's."""
        if self.is_opaque(candidate):
            torch.accelerator.synchronize()

    def _empty_at_once(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Poisoned before any stream can write to it, so that a candidate on another stream fails for that reason."""
        tensor = self.arena.empty(shape, strides, dtype)
        torch.accelerator.synchronize()
        return tensor

    def _planned(self, candidate: Candidate) -> tuple[Trace, Bound]:
        """Its plan, and that bound to the arena's allocator."""
        if self._last is None or self._last[0] != candidate:
            plan = self._op.plan(candidate, self._problem, self._target, self.arena.sets[0])
            if plan.interpreted:
                raise UsageError("ran under Triton's interpreter, whose times mean nothing")
            empty = self._empty_at_once if self._may_leave_stream(plan) else self.arena.empty
            self._last = candidate, plan, bind(plan, self.arena.device, empty)
        return self._last[1:]

    def _may_leave_stream(self, plan: Trace) -> bool:
        return self.arena.device.type != "cpu" and plan.calls_functions


def _poison(outputs: Sequence[Tensor]) -> None:
    for output in outputs:
        raw_bytes(output).fill_(POISON)


def _sets(op: Op, problem: Problem, device: torch.device, made: Sequence[Any]) -> list[Sequence[Any]]:
    """Each has data of its own, such as a routing. A tensor that they share is a table, of which each reads a part."""
    first, shared = op.inputs(problem, device), {*map(id, tensors(made))}
    own = sum(tensor.nbytes for tensor in tensors(first) if id(tensor) not in shared)
    count = min(sets_to_rotate(device, own), MAX_LAUNCHES)
    return [first, *(op.inputs(problem, device) for _ in range(count - 1))]


def _by_reference(op: Op, problem: Problem, arena: Arena, made: Sequence[Any]) -> Judge:
    def limit(dtype: torch.dtype) -> float:
        return (
            op.tolerance(problem) if op.tolerance else op_tolerance(dtype, problem[op.reduction] if op.reduction else 1)
        )

    # A vendor library may take longer to plan the reference for a new shape than all the rest of a short search.
    layouts = [(output.shape, output.dtype) for output in tensors((op.fake or op.reference)(*arena.sets[0]))]
    arena.restore()
    wide = dict(zip(op.parameters, map(widened, made), strict=False))
    outputs = tensors(op.reference(*wide.values()))
    expected = [Expectation(output, limit(dtype)) for output, (_, dtype) in zip(outputs, layouts, strict=True)]

    def returned(outputs: list[Tensor]) -> Outcome:
        found = [(output.shape, output.dtype) for output in outputs]
        dense = all(output.is_contiguous() for output in outputs)
        if not dense and op.fake:
            dense = [o.stride() for o in outputs] == [o.stride() for o in tensors(op.fake(*arena.sets[0]))]
        if found != layouts or not dense:
            return failed("wrong", f"gave {found}, where contiguous tensors of {layouts} are expected")
        return worst(map(Expectation.compare, expected, outputs))

    right = {name: wide[name] for name in op.mutates if name in arena.before}
    return Judge(arena, right, lambda name: limit(arena.before[name].dtype), returned=returned)
