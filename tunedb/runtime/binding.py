"""Turning a plan into a function that does nothing but allocate and launch.

The function is generated as straight-line Python, since a loop over steps and arguments would cost more than the
launch. A plan is split into its form, which gives the text, and its constants, which arrive through a closure. Plans of
one form share one compiled text, and nothing from a database is ever executed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from . import torch_adapter, triton_adapter
from .plan import Allocate, Call, Launch, Plan
from .triton_adapter import DESCRIPTORS, Pointer

Bound = Callable[..., Any]


def define(text: str, name: str, scope: Mapping[str, Any]) -> Callable[..., Any]:
    """The function `name` that generated `text` defines."""
    namespace = dict(scope)
    exec(compile(text, f"<tunedb {name}>", "exec"), namespace)
    return namespace[name]  # type: ignore[no-any-return]


class Code(NamedTuple):
    """The body of a function of `t0`, `t1` and so on. Its lines hold `{}` wherever the next constant goes.

    `(ARGUMENTS)` stands for all its arguments, and `run` for the function itself.
    """

    arguments: int
    lines: Sequence[str]
    constants: Sequence[Any]

    def function(self) -> Bound:
        return _factory(self.arguments, len(self.constants), *self.lines)(*self.constants)


def bind(plan: Plan, device: torch.device, empty: Callable[..., torch.Tensor] | None = None) -> Bound:
    """Load the plan's binaries, and return a function of the op's arguments. `empty` replaces the allocator."""
    return spell(plan, device, empty).function()


def spell(plan: Plan, device: torch.device, empty: Callable[..., torch.Tensor] | None = None) -> Code:
    lines: list[str] = []
    constants: list[Any] = []

    def tensor(value: Any) -> str:
        if type(value) in DESCRIPTORS:
            constants.append(partial(triton_adapter.rebased, value))
            return f"{{}}({tensor(value.base)})"
        if type(value) is not Pointer:
            constants.append(value)
            return "{}"
        if value is (whole := plan._slots[value.slot]):
            return f"t{value.slot}"
        view = value.tensor
        constants.extend((torch_adapter.restrider(), tuple(view.shape), view.stride(), view.storage_offset()))
        text = f"{{}}(t{value.slot}, {{}}, {{}}, {{}})"
        if whole and whole.dtype != value.dtype:
            constants.append(value.dtype)
            return text + ".view({})"
        return text

    index = device.index
    if device.type != "cpu" and not all(type(step) is Call for step in plan._steps):
        lines += ["if {}() != {}:", "    with {}({}): return run(ARGUMENTS)", "stream = {}({})"]
        constants += (
            torch_adapter.current_gpu(),
            index,
            torch.accelerator.device_index,
            index,
            torch_adapter.raw_stream(),
            index,
        )
    for step in plan._steps:
        if isinstance(step, Allocate):
            lines.append(f"t{step.slot} = {{}}({{}}, {{}}, {{}})")
            constants += empty or torch_adapter.allocator(device), *step[1:]
        elif isinstance(step, Launch):
            loaded = step.binary.load(index)
            if not all(step.grid):
                continue
            launch, encoders = loaded.with_descriptors([arg for arg in step.args if type(arg) in DESCRIPTORS])
            constants += launch, *step.grid, *loaded.fixed
            arguments = ["{}"] * len(loaded.fixed)
            for arg in step.args:
                if type(arg) is Pointer:
                    arguments.append(_address(arg.slot, arg.offset))
                elif type(arg) in DESCRIPTORS:
                    arguments.append(f"*{{}}({_address(arg.base.slot, arg.base.offset)})")
                    constants.append(encoders.pop(0))
                else:
                    arguments.append("{}")
                    constants.append(arg)
            lines.append(f"{{}}({{}}, {{}}, {{}}, stream, {', '.join(arguments)})")
        else:
            constants.append(step.function)
            arguments = [*map(tensor, step.args), *(f"{name}={tensor(arg)}" for name, arg in step.keywords.items())]
            lines.append(f"t{step.slot} = {{}}({', '.join(arguments)})")
    result = plan._result
    returned = ", ".join(map(tensor, result)) + "," if isinstance(result, tuple) else tensor(result)
    return Code(len(plan._args), [*lines, f"return {returned}"], constants)


def _address(slot: int, offset: int) -> str:
    return f"t{slot}.data_ptr() + {offset:d}" if offset else f"t{slot}.data_ptr()"


@lru_cache(maxsize=256)
def _factory(arguments: int, constants: int, *lines: str) -> Callable[..., Bound]:
    names, parameters = [f"c{i}" for i in range(constants)], ", ".join(f"t{i}" for i in range(arguments))
    body = "".join(f"        {line}\n" for line in lines).format(*names).replace("(ARGUMENTS)", f"({parameters})")
    return define(f"def plan({', '.join(names)}):\n    def run({parameters}):\n{body}    return run", "plan", {})
