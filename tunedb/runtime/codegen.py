"""Turning a plan into a function that does nothing but allocate and launch.

The function is generated as straight-line Python, since a loop over steps and arguments would cost more than the
launch. A plan is split into its form, which gives the text, and its constants, which arrive through a closure. Plans of
one form share one compiled text, and nothing from a database is ever executed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from ..workloads.tally import Tally
from . import devices, dispatcher, triton_adapter
from .plan import Allocate, Invoke, Trace
from .triton_adapter import DESCRIPTORS, Pointer

Bound = Callable[..., Any]


def define(text: str, name: str, scope: Mapping[str, Any]) -> Callable[..., Any]:
    """The function `name` that generated `text` defines."""
    namespace = dict(scope)
    exec(compile(text, f"<tunedb {name}>", "exec"), namespace)
    return namespace[name]  # type: ignore[no-any-return]


class Code(NamedTuple):
    """The body of a function `run` of `t0`, `t1` and so on. Its constants are called `c0`, `c1` and so on."""

    arguments: int
    lines: Sequence[str]
    constants: Sequence[Any]

    def function(self) -> Bound:
        return _factory(self.arguments, len(self.constants), *self.lines)(*self.constants)

    def counted(self, tally: Tally) -> "Code":
        """With a tick before its last line, which returns."""
        *steps, last = self.lines
        return Code(self.arguments, [*steps, f"next(c{len(self.constants)}.ticks)", last], [*self.constants, tally])


def calling(function: Bound, arguments: int, *plans: Code) -> Code:
    """Code that hands its arguments on to `function`, and after them each of `plans` as a function."""
    passed = slot_names(arguments), _names(1, 1 + len(plans))
    return Code(arguments, [f"return c0({', '.join(passed)})"], [function, *map(Code.function, plans)])


@lru_cache(maxsize=64)
def slot_names(count: int) -> str:
    return ", ".join(f"t{slot}" for slot in range(count))


def bind(plan: Trace, device: torch.device, empty: Callable[..., torch.Tensor] | None = None) -> Bound:
    """Load the plan's binaries, and return a function of the op's arguments. `empty` replaces the allocator."""
    return generate(plan, device, empty).function()


def generate(plan: Trace, device: torch.device, empty: Callable[..., torch.Tensor] | None = None) -> Code:
    lines: list[str] = []
    constants: list[Any] = []

    def named(*values: Any) -> str:
        start = len(constants)
        constants.extend(values)
        return _names(start, len(constants))

    def tensor(value: Any) -> str:
        if type(value) in DESCRIPTORS:
            return f"{named(partial(triton_adapter.rebased, value))}({tensor(value.base)})"
        if type(value) is not Pointer:
            return named(value)
        if value is (whole := plan.slots[value.slot]):
            return f"t{value.slot}"
        layout = tuple(value.tensor.shape), value.tensor.stride(), value.tensor.storage_offset()
        view = f"{named(dispatcher.restrider())}(t{value.slot}, {named(*layout)})"
        return f"{view}.view({named(value.dtype)})" if whole and whole.dtype != value.dtype else view

    if device.type != "cpu" and not all(type(step) is Invoke for step in plan.steps):
        index = named(device.index)
        lines += [
            f"if {named(devices.current_gpu())}() != {index}:",
            f"    with {named(torch.accelerator.device_index)}({index}): return run({slot_names(plan.arguments)})",
            f"stream = {named(devices.raw_stream())}({index})",
        ]
    for step in plan.steps:
        if isinstance(step, Allocate):
            lines.append(f"t{step.slot} = {named(empty or dispatcher.allocator(device))}({named(*step[1:])})")
        elif isinstance(step, Invoke):
            arguments = [*map(tensor, step.args), *(f"{name}={tensor(arg)}" for name, arg in step.keywords.items())]
            lines.append(f"t{step.slot} = {named(step.function)}({', '.join(arguments)})")
        else:
            loaded = step.binary.load(device.index)
            launch, encoders = loaded.with_descriptors([arg for arg in step.args if type(arg) in DESCRIPTORS])
            arguments = [*map(named, step.args)]
            for place, arg in enumerate(step.args):
                if type(arg) is Pointer:
                    arguments[place] = _address(arg)
                elif type(arg) in DESCRIPTORS:
                    arguments[place] = f"*{named(encoders.pop(0))}({_address(arg.base)})"
            arguments[:0] = named(*step.grid), "stream", *map(named, loaded.fixed)
            if all(step.grid):
                lines.append(f"{named(launch)}({', '.join(arguments)})")
    result = plan.result
    returned = ", ".join(map(tensor, result)) + "," if isinstance(result, tuple) else tensor(result)
    return Code(plan.arguments, [*lines, f"return {returned}"], constants)


def _address(pointer: Pointer) -> str:
    return f"t{pointer.slot}.data_ptr() + {pointer.offset:d}" if pointer.offset else f"t{pointer.slot}.data_ptr()"


@lru_cache(maxsize=4096)
def _names(start: int, end: int) -> str:
    return ", ".join(f"c{place}" for place in range(start, end))


@lru_cache(maxsize=256)
def _factory(arguments: int, constants: int, *lines: str) -> Callable[..., Bound]:
    body = "".join(f"        {line}\n" for line in lines)
    return define(
        f"def plan({_names(0, constants)}):\n    def run({slot_names(arguments)}):\n{body}    return run", "plan", {}
    )
