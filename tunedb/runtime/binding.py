"""Turning a plan into a function that does nothing but allocate and launch.

The function is generated as straight-line Python, since a loop over steps and arguments would cost more than the
launch. Its text holds only names from code; every value arrives through a closure. Plans of one form therefore share
one compiled text, and nothing from a database is ever executed.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch

from . import adapter
from .adapter import Pointer
from .plan import Allocate, Launch, Plan

Bound = Callable[..., Any]


def define(text: str, name: str, scope: Mapping[str, Any]) -> Callable[..., Any]:
    """The function `name` that generated `text` defines."""
    namespace = dict(scope)
    exec(compile(text, f"<tunedb {name}>", "exec"), namespace)
    return namespace[name]  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _factory(arguments: int, constants: int, lines: tuple[str, ...]) -> Callable[..., Bound]:
    body = "".join(f"        {line}\n" for line in lines)
    head = f"def plan({', '.join(f'c{i}' for i in range(constants))}):\n"
    return define(
        f"{head}    def run({', '.join(f't{i}' for i in range(arguments))}):\n{body}    return run", "plan", {}
    )


def bind(plan: Plan, device: torch.device, empty: Callable[..., torch.Tensor] | None = None) -> Bound:
    """Load the plan's binaries, and return a function of the op's arguments. `empty` replaces the allocator."""
    constants: list[Any] = []

    def constant(value: Any) -> str:
        constants.append(value)
        return f"c{len(constants) - 1}"

    def tensor(value: Any) -> str:
        if not isinstance(value, Pointer):
            return constant(value)
        base, view = plan._slots[value.slot], value.tensor
        if value is base or base is None:
            return f"t{value.slot}"
        layout = ", ".join(map(constant, (tuple(view.shape), view.stride(), view.storage_offset())))
        return f"{constant(adapter.restrider())}(t{value.slot}, {layout})"

    def address(value: Any) -> str:
        if not isinstance(value, Pointer):
            return constant(value)
        return f"t{value.slot}.data_ptr()" + (f" + {constant(value.offset)}" if value.offset else "")

    lines = []
    if device.type != "cpu" and any(isinstance(step, Allocate | Launch) for step in plan._steps):
        index, arguments = constant(device.index), ", ".join(f"t{i}" for i in range(len(plan._args)))
        lines += [
            f"if {constant(adapter.current_gpu())}() != {index}:",
            f"    with {constant(torch.accelerator.device_index)}({index}): return run({arguments})",
            f"stream = {constant(adapter.raw_stream())}({index})",
        ]
    for step in plan._steps:
        if isinstance(step, Allocate):
            layout = ", ".join(map(constant, step[1:]))
            lines.append(f"t{step.slot} = {constant(empty or adapter.allocator(device))}({layout})")
        elif isinstance(step, Launch):
            if not step.binary.is_loaded(device.index):
                with torch.accelerator.device_index(device.index):
                    step.binary.load(device.index)
            loaded = step.binary.load(device.index)
            parts = [*map(constant, step.grid), "stream", *map(constant, loaded.fixed), *map(address, step.args)]
            lines.append(f"{constant(loaded.launch)}({', '.join(parts)})")
        else:
            parts = [*map(tensor, step.args)]
            parts += [f"{name}={tensor(value)}" for name, value in step.keywords.items()]
            lines.append(f"t{step.slot} = {constant(step.function)}({', '.join(parts)})")
    result = plan._result
    lines.append(
        f"return {', '.join(map(tensor, result))}," if isinstance(result, tuple) else f"return {tensor(result)}"
    )
    return _factory(len(plan._args), len(constants), tuple(lines))(*constants)
