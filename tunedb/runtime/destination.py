"""Calling an op with a tensor of the caller's as its first result."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache
from typing import Any

import torch

from ..core.errors import UsageError
from ..core.records import Candidate, Problem, Target
from . import serving
from .hot_path import HotPath, Parameter
from .op import Op
from .plan import Allocate, Invoke, Trace, misalignment
from .triton_adapter import Pointer


class _WithDestination(Op):
    """The same op to the databases. It has one more argument, the last."""

    def problem(self, args: Sequence[Any]) -> Problem:
        return super().problem(args[:-1])

    def planner(self, candidate: Candidate, problem: Problem, args: Sequence[Any]) -> Callable[..., Any]:
        build = super().planner(candidate, problem, args[:-1])
        return lambda plan, config, *stand_ins: build(plan, config, *stand_ins[:-1])

    def plan(self, candidate: Candidate, problem: Problem, target: Target, args: Sequence[Any]) -> Trace:
        plan, out = super().plan(candidate, problem, target, args), args[-1]
        if plan.result is None:
            raise UsageError(f"{self.name} has no result to put into a tensor")
        first, *others = (plan.result,) if isinstance(plan.result, Pointer) else plan.result
        given = plan.slots[len(args) - 1]
        wanted, steps = Allocate(first.slot, tuple(out.shape), out.stride(), out.dtype), [*plan.steps]
        places = [place for place, step in enumerate(steps) if isinstance(step, Allocate) and step == wanted]
        if places and first is plan.slots[first.slot] and not misalignment(out):
            steps[places[0]] = Invoke(first.slot, _itself, [given], {})
        else:
            steps.append(Invoke(len(plan.slots), _copy, [given, first], {}))
        assert given
        return plan._replace(steps=steps, result=(given, *others) if others else given)


def _itself(out: torch.Tensor) -> torch.Tensor:
    return out


def _copy(out: torch.Tensor, result: torch.Tensor) -> None:
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        got = f"{[*out.shape]} in {out.dtype}"
        raise UsageError(f"the result is {[*result.shape]} in {result.dtype}, and cannot be put into {got}")
    out.copy_(result)


def with_destination(op: Op, parameters: Sequence[Parameter]) -> Callable[..., Any]:
    @cache
    def twin() -> Op:
        return _WithDestination(**{field.name: getattr(op, field.name) for field in fields(op)})

    def on_call(*args: Any) -> Any:
        if torch.is_grad_enabled() and any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
            raise UsageError(f"{op.name}.into records no gradient: call it under torch.no_grad(), or call the op")
        return serving.resolve(twin(), args, path)(*args)

    path = HotPath([parameter._replace(default=...) for parameter in parameters] + [Parameter("tensor", ...)], on_call)
    return path.kernel  # type: ignore[no-any-return]
