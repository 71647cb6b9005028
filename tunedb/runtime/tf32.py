"""The trait `tf32`: whether the program lets PyTorch multiply float32 in TF32, which changes cuBLAS's speed and result.

It is the one trait that a call's arguments do not show, so tuning must set it and a plan must watch it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from ..core.records import Problem
from .codegen import Bound, Code, slot_names
from .private import private

TRAIT = "tf32"

_undo = ExitStack()
_fp32_precision = private("torch._C:_get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision)


def uses_tf32() -> bool:
    """Whether cuBLAS may multiply float32 in TF32. Reading the public name takes a microsecond."""
    return bool(_fp32_precision("cuda", "matmul") == "tf32")


def matters(problem: Problem) -> bool:
    """Whether its op has the trait, and it is in float32."""
    traits = {**problem.defaults, **dict(problem.traits)}
    return TRAIT in traits and "float32" in traits.values()


def set_for(problem: Problem) -> None:
    """In a worker: give the setting the value that the problem names, until the next problem."""
    _undo.close()
    if matters(problem):
        _undo.callback(_allow, uses_tf32())
        _allow(problem[TRAIT])


def _allow(is_allowed: bool) -> None:
    """This name also sets `fp32_precision`. Setting that alone would make reading this one an error."""
    torch.backends.cuda.matmul.allow_tf32 = is_allowed


def watching(code: Code, plan_again: Callable[[Sequence[Any]], Code]) -> Code:
    """`code` while the setting stays as it is now, and otherwise what `plan_again(args)` gives, which is asked once."""
    other: Bound | None = None

    def run_other(*args: Any) -> Any:
        nonlocal other
        if other is None:
            other = plan_again(args).function()
        return other(*args)

    first = len(code.constants)
    guard = f"if c{first}() is not {uses_tf32()}: return c{first + 1}({slot_names(code.arguments)})"
    return Code(code.arguments, [guard, *code.lines], [*code.constants, uses_tf32, run_other])
