"""Values as `torch.compile` traces them, and the hooks into its tracer."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from functools import cache
from typing import Any

import torch
import triton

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
TRACER = "torch._higher_order_ops.triton_kernel_wrap"


def steer_traced_launches() -> None:
    """A kernel that has `tunedb_traced(args, keywords, configs, grids)` then says what a graph gets.

    It gives the places of the configs to keep, and any launch options to change in the only one.
    """
    if hasattr(sys.modules.get(TRACER), "TritonHOPifier"):  # it is slow to import, and until then nothing traces
        _hook_tracer()


@cache
def _hook_tracer() -> None:
    if not (stock := private(f"{TRACER}:TritonHOPifier.call_triton_kernel")):
        return
    table = private(f"{TRACER}:kernel_side_table")

    def call_triton_kernel(tracer: Any, variable: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
        steer = getattr(variable.kernel, "tunedb_traced", None)
        if steer is None or "call_HOP" in vars(tracer):  # it calls itself, once pruning is done
            return stock(tracer, variable, args, kwargs, *rest)
        keywords = dict(kwargs)  # the tracer takes the launch options out

        def call_hop(variable: Any, grids: Any, *rest: Any) -> Any:
            is_listed = hasattr(variable.kernel, "configs")
            configs = variable.kernel.configs if is_listed else [triton.Config({})]
            places, options = steer(args, keywords, configs, grids)
            if options or len(places) < len(configs):
                fewer = copy(variable.kernel) if is_listed else triton.autotune(configs, [])(variable.kernel)
                fewer.configs = [_with(configs[place], options) for place in places]
                variable, grids = copy(variable), [grids[place] for place in places]
                variable.kernel, variable.kernel_idx = fewer, table.add_kernel(fewer)
            return type(tracer).call_HOP(tracer, variable, grids, *rest)

        tracer.call_HOP = call_hop
        try:
            return stock(tracer, variable, args, kwargs, *rest)
        finally:
            del tracer.call_HOP

    private(f"{TRACER}:TritonHOPifier").call_triton_kernel = call_triton_kernel


def _with(config: Any, options: Mapping[str, Any]) -> Any:
    if not options:
        return config
    changed = copy(config)
    vars(changed).update(options)
    return changed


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
