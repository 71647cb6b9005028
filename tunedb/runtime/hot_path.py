"""The hot path: one dictionary hit, one guard, then the plan.

Reading every tensor's shape, strides, dtype and device from Python would cost as much as the launch. So the key is
only a hint, made of element counts and scalars, and one call into C++ confirms the rest: the guard that
`torch.compile` uses, which also sees the dispatcher's state. Signatures with the same hint form a short chain.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from . import dispatcher
from .codegen import Bound, Code, define, slot_names
from .plan import ALIGNMENT

MAX_HINTS = 4096
MAX_CHAIN = 16

_KERNEL = """
def kernels():
    def hint({arguments}):
        return {hint}

    def kernel({parameters}):
        try:
            plan = None if {watched} else cached(({hint}))
        except (TypeError, AttributeError):  # a symbolic size has no hash, and a wrong argument no size
            plan = None
        return (plan or slow)({arguments})

    return hint, kernel
"""


class Parameter(NamedTuple):
    kind: Literal["tensor", "optional tensor", "scalar", "other"]
    default: Any  # `...` if it has none


_HINTS = {
    "tensor": "{0}.numel()",
    "optional tensor": "{0} is None",
    "scalar": "{0}",
    "other": "tuple({0}) if type({0}) is list else {0}",
}


class HotPath:
    """`kernel` takes an op's arguments. It runs a remembered plan, or else `slow`, as it does while any of
    `interceptors` is true. With `kind`, it notes the kinds of call whose plan only runs the op's reference, each
    with the function that counts it.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        slow: Callable[..., Any],
        interceptors: Sequence[Callable[[], object]] = (dispatcher.dispatch_modes,),
        kind: Callable[..., Hashable] | None = None,
    ) -> None:
        self._slow, self._kind = slow, kind
        self.left_to_the_caller: dict[Hashable, Callable[[], None]] = {}
        self._chains: dict[Any, Bound] = {}
        self._lengths: dict[Any, int] = {}
        names = [f"a{place}" for place in range(len(parameters))]
        text = _KERNEL.format(
            arguments=", ".join(names),
            parameters=", ".join(
                f"a{i}" if p.default is ... else f"a{i}=defaults[{i}]" for i, p in enumerate(parameters)
            ),
            watched=" or ".join(f"interceptor{i}()" for i in range(len(interceptors))),
            hint=", ".join(
                [
                    *(_HINTS[p.kind].format(f"a{i}") for i, p in enumerate(parameters)),
                    "grad_mode()",
                    dispatcher.FORWARD_LEVEL,
                ]
            ),
        )
        scope = {
            "cached": self._chains.get,
            "slow": slow,
            **dispatcher.FORWARD_SCOPE,
            **{f"interceptor{i}": interceptor for i, interceptor in enumerate(interceptors)},
            "grad_mode": torch.is_grad_enabled,
            "defaults": [parameter.default for parameter in parameters],
        }
        self._hint, self.kernel = define(text, "kernels", scope)()

    def leave(self, args: Sequence[Any], count: Callable[[], None]) -> None:
        """Note that calls of this one's kind only run the reference."""
        if self._kind and (kind := self._kind(*args)) and len(self.left_to_the_caller) < MAX_HINTS:
            self.left_to_the_caller[kind] = count

    def remember(self, args: Sequence[Any], plan: Code) -> None:
        """Run `plan` at once for later calls that look exactly like this one."""
        if not dispatcher.SEES_DISPATCHER:
            return
        hint = self._hint(*args)
        if len(self._chains) >= MAX_HINTS and hint not in self._chains:
            self.clear()
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        check = dispatcher.tensor_guard(tensors)
        # The guard never passes one tensor that is given twice.
        if check(*tensors) and (length := self._lengths.get(hint, 0)) < MAX_CHAIN:
            # The guard goes into the plan's own function, which saves a Python call.
            lines = [_guard(args, len(plan.constants)), *plan.lines]
            constants = [*plan.constants, check, self._chains.get(hint, self._slow)]
            self._chains[hint] = Code(plan.arguments, lines, constants).function()
            self._lengths[hint] = length + 1

    def clear(self) -> None:
        self._chains.clear()
        self._lengths.clear()
        self.left_to_the_caller.clear()


def _guard(args: Sequence[Any], first: int) -> str:
    """A line whose two constants, from number `first`, are the check and what to call if it fails."""
    offsets = {f"t{i}": arg.data_ptr() % ALIGNMENT for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
    if any(offsets.values()):
        moved = " or ".join(f"{name}.data_ptr() % {ALIGNMENT} != {offset}" for name, offset in offsets.items())
    else:
        moved = f"({' | '.join(f'{name}.data_ptr()' for name in offsets)}) & {ALIGNMENT - 1}"
    return f"if not c{first}({', '.join(offsets)}) or {moved}: return c{first + 1}({slot_names(len(args))})"
