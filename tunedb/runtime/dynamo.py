"""Values as `torch.compile` traces them, and the hooks into its tracer."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from functools import cache
from typing import Any

import torch

from .private import private

_compile_context = private("torch._guards:CompileContext.try_get", torch.compiler.is_compiling)


def is_compiling() -> bool:
    return bool(_compile_context())


def example(value: Any) -> Any:
    """The value that a symbolic number had when it was traced. Unlike `int`, this does not tie the graph to it."""
    symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return getattr(getattr(value, "node", None), "hint", None) or 1 if symbolic else value


def unwrapped(value: Any) -> Any:
    """Dynamo wraps each argument of a traced launch, and gives the sizes of its grid as proxies."""
    if not isinstance(value, torch.fx.Proxy) and hasattr(value, "as_python_constant"):
        value = value.as_python_constant() if value.is_python_constant() else value.as_proxy()
    return value.node.meta["example_value"] if isinstance(value, torch.fx.Proxy) else value


def stand_in(value: Any) -> Any:
    """A traced value as a meta tensor or a plain number, with the sizes that it had when it was traced."""
    if not isinstance(value, torch.Tensor):
        return example(value)
    sizes, strides = ([*map(example, part)] for part in (value.shape, value.stride()))
    with no_modes():
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")


no_modes = private("torch.utils._python_dispatch:_disable_current_modes", nullcontext)
_TRACER = "torch._higher_order_ops.triton_kernel_wrap"


def narrow_traced_launches(kind: type) -> None:
    """For kernels of this kind, `narrow(args, keywords, configs, grids)` then says which configs a graph gets."""
    if _TRACER in sys.modules:  # it is slow to import, and until then nothing traces
        _hook_tracer(kind)


@cache
def _hook_tracer(kind: type) -> None:
    if not (stock := private(f"{_TRACER}:TritonHOPifier.call_triton_kernel")):
        return
    table = private(f"{_TRACER}:kernel_side_table")

    def call_triton_kernel(tracer: Any, variable: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
        kernel: Any = variable.kernel
        if not isinstance(kernel, kind) or "call_HOP" in vars(tracer):  # it calls itself, once pruning is done
            return stock(tracer, variable, args, kwargs, *rest)
        keywords = dict(kwargs)  # the tracer takes the launch options out

        def call_hop(variable: Any, grids: Any, *rest: Any) -> Any:
            configs = variable.kernel.configs
            places = kernel.narrow(args, keywords, configs, grids)  # type: ignore[attr-defined]
            if len(places) < len(configs):
                variable, fewer, grids = copy(variable), copy(variable.kernel), [grids[place] for place in places]
                fewer.configs = [configs[place] for place in places]
                variable.kernel, variable.kernel_idx = fewer, table.add_kernel(fewer)
            return type(tracer).call_HOP(tracer, variable, grids, *rest)

        tracer.call_HOP = call_hop
        try:
            return stock(tracer, variable, args, kwargs, *rest)
        finally:
            del tracer.call_HOP

    private(f"{_TRACER}:TritonHOPifier").call_triton_kernel = call_triton_kernel


def was_written(value: Any) -> bool:
    """Whether it is a tensor that some operation has changed in place."""
    return bool(getattr(value, "_version", 0))


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.compiler.disable` does after a graph break, with no wrapper and without importing the compiler."""
    names = "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP"
    set_strategy, strategy, skip = found = [private(f"torch._C:_dynamo.eval_frame.{name}") for name in names]
    if any(part is None for part in found):
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    set_strategy(function.__code__, strategy(skip, skip))
    return function
