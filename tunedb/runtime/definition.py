"""`tunedb.op`: declaring an op, and what is wrong with a declaration."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..core import registry
from ..core.errors import UsageError
from ..core.records import Buckets, Problem, Value, is_buckets
from ..core.shapes import Shape
from . import library
from .op import Op, calling_module


def op(
    name: str | None = None,
    *,
    sizes: Mapping[str, Buckets],
    problem: Callable[..., Mapping[str, Any]],
    inputs: Callable[[Problem, torch.device], Sequence[Any]],
    traits: Mapping[str, Sequence[Value]] | None = None,
    trait_defaults: Mapping[str, Value] | None = None,
    reduction: str | None = None,
    tolerance: Callable[[Problem], float] | None = None,
    examples: Sequence[Shape] = (),
    autocast: bool = False,
    fake: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., Any] | None = None,
    mutates: Sequence[str] = (),
    alike: Mapping[str, Sequence[Value]] | None = None,
    any_layout: bool = False,
) -> Callable[[Callable[..., Any]], Op]:
    """Decorate a plain PyTorch function, the op's reference. Its annotations give the torch.library schema.

    name: `linear` or `namespace::linear`; by default the function's name, in the namespace `tunedb`.
    sizes: each size and its buckets: `"exact"`, `"pow2"`, or a rising list of upper edges.
    problem: checks a call's arguments, and returns their sizes and traits by name.
    inputs: makes random arguments for `(problem, device)`; the device may be `meta`.
    traits: each trait and the values it may take; an empty list allows any.
    trait_defaults: the traits that a shape may leave out.
    reduction: the size that is summed over. The tolerance grows with it.
    tolerance: replaces the bound that is derived from the output's dtype and `reduction`.
    examples: the shapes to tune when none is given.
    autocast: cast floating-point arguments under `torch.autocast`, as for a matrix product.
    fake: gives outputs for fake tensors, where the reference cannot. Back ends may follow its strides.
    backward, setup_context: as for `torch.library.register_autograd`. Without them, backward raises.
    mutates: the tensor parameters that the reference and the back ends write into. Such an op may return None.
    alike: for each trait, the values whose rows may inform each other's interpolation, such as the 16-bit dtypes.
    any_layout: the back ends read any strides and alignment. Otherwise they get only the layouts that `inputs` makes.
    """

    def declare(reference: Callable[..., Any]) -> Op:
        namespace, _, short = (name or reference.__name__).rpartition("::")
        declared = Op(
            short,
            namespace or "tunedb",
            reference,
            {size: rule if isinstance(rule, str) else list(rule) for size, rule in sizes.items()},
            {trait: list(values) for trait, values in (traits or {}).items()},
            dict(trait_defaults or {}),
            problem,
            inputs,
            reduction,
            tolerance,
            examples,
            fake,
            [mutates] if isinstance(mutates, str) else list(mutates),
            {trait: list(values) for trait, values in (alike or {}).items()},
            any_layout,
        )
        _validate(declared)
        if mutates and backward:
            raise UsageError(f"{short} has both `mutates` and `backward`, which PyTorch cannot combine; return a copy")
        declared.modules.append(calling_module())
        declared.overload, declared.make_direct = library.register(declared, autocast, backward, setup_context)
        registry.declared[short] = declared
        return declared

    return declare


def _validate(op: Op) -> None:
    if not all(re.fullmatch(r"[A-Za-z_]\w*", part, re.ASCII) for part in (op.namespace, op.name)):
        raise UsageError(f"{op.namespace}::{op.name} is not a valid op name; use letters, digits and underscores")
    if op.name in registry.declared:
        raise UsageError(f"an op called {op.name!r} is already declared; databases know ops by name, so pick another")
    for size, rule in op.sizes.items():
        if not is_buckets(rule):
            raise UsageError(f"{op.name}: {size} has buckets {rule!r}; give 'exact', 'pow2' or a rising list of sizes")
    if both := op.sizes.keys() & op.traits.keys():
        raise UsageError(f"{op.name}: {', '.join(sorted(both))} is both a size and a trait")
    if unknown := op.trait_defaults.keys() - op.traits.keys():
        raise UsageError(f"{op.name}: {', '.join(sorted(unknown))} has a default but is not in `traits`")
    for trait, values in op.alike.items():
        if trait not in op.traits:
            raise UsageError(f"{op.name}: {trait} is in `alike` but not in `traits`")
        if unlisted := [value for value in values if value not in (op.traits[trait] or values)]:
            raise UsageError(f"{op.name}: `alike` has {trait}={unlisted[0]!r}, which is not among that trait's values")
    if op.reduction is not None and op.reduction not in op.sizes:
        raise UsageError(f"{op.name}: reduction={op.reduction!r} is not one of its sizes, {', '.join(op.sizes)}")
