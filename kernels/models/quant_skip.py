"""Which of a model's linear layers must keep their weights when the rest are quantised."""

import dis
import inspect
from collections import Counter
from functools import cache
from itertools import pairwise
from typing import Any

from torch import nn

from .modules import stock_class

# PEFT's adapters that only call the layer beneath. Others may read its weight, as LoRA's variant DoRA does.
_CALLERS = tuple(f"peft.tuners.{name}." for name in ("lora", "adalora", "oft", "vera"))


def spared(model: nn.Module) -> set[nn.Module]:
    """LM heads, adapters, modules that share a weight, and those whose weight is read by a module around them."""
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    found = {module for module in model.modules() if any(uses[id(p)] > 1 for p in module.parameters(recurse=False))}
    found.update(
        module for name, module in model.named_modules() if any(p.startswith("lora_") for p in name.split("."))
    )
    for module in model.modules():
        if hasattr(module, "get_output_embeddings"):
            found.add(module.get_output_embeddings())  # type: ignore[operator]
        home = type(module).__module__
        is_adapter = home.startswith("peft.tuners.") and "base_layer" in dict(module.named_children())
        if is_adapter and (not home.startswith(_CALLERS) or getattr(module, "lora_variant", None)):
            found.update(module.modules())
    return found | read_directly(model)


def read_directly(model: nn.Module) -> set[nn.Module]:
    """The modules whose weight is read by a module around them, which needs it to be a tensor."""
    found: set[nn.Module] = set()
    for module in model.modules():
        may_read = getattr(module, "slow_but_exact", True)  # Bloom reads two of its largest weights only with this
        if may_read and (names := _read_by(stock_class(module))):
            found.update(inner for path, inner in module.named_modules() if names & {*path.split(".")})
    return found


@cache
def _read_by(kind: Any) -> set[str]:
    """Each NAME of a `NAME.weight` in the class's `forward`, and in the methods that it leads to."""
    names, methods = set(), ["forward"]
    for method in methods:
        if inspect.isfunction(function := inspect.unwrap(getattr(kind, method, len))):
            methods += [name for name in function.__code__.co_names if name not in methods]
            steps = (step for step in dis.get_instructions(function) if step.opname != "EXTENDED_ARG")
            for owner, attribute in pairwise(steps):
                if attribute.argval == "weight" and attribute.opname == "LOAD_ATTR":
                    names.add(owner.argval[-1] if isinstance(owner.argval, tuple) else owner.argval)  # two loads in one
    return names
