"""The parts of a graph that `rms_norm` or `add_rms_norm` computes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .graphs import (
    CAST,
    RESHAPES,
    Order,
    aten,
    before,
    calls,
    is_arithmetic,
    is_closed,
    is_opaque,
    is_same_size,
    is_stored,
    value,
)
from .swaps import Swap


def _only_user(node: Node, *targets: Any) -> Node | None:
    return user if len(node.users) == 1 and calls(user := next(iter(node.users)), *targets) else None


def rms_norm(root: Node, order: Order) -> Swap | None:
    """`x * rsqrt(mean(x²) + eps) * weight`, between casts, and with the addition that made x."""
    if not calls(root, aten.rsqrt.default) or not calls(shifted := root.args[0], aten.add.Tensor, aten.add.Scalar):
        return None
    if shifted.kwargs or len(shifted.args) != 2:
        return None
    mean, eps = shifted.args
    if not calls(mean, aten.mean.dim) or type(eps) is not float or not calls(mean.args[0], aten.pow.Tensor_Scalar):
        return None
    (wide, power), scaled = mean.args[0].args, _only_user(root, aten.mul.Tensor)
    over_rows = mean.args[1:] in (([-1], True), ([value(wide).ndim - 1], True)) and not mean.kwargs
    if power != 2 or not value(wide).ndim or not over_rows or not scaled or {*scaled.args} != {wide, root}:
        return None
    x, weight, steps = before(wide, CAST), None, [scaled]
    if wide is not x and (wide.args[0] is not x or value(wide).dtype != torch.float32):
        return None
    while step := _only_user(steps[-1], CAST) or (weight is None and _only_user(steps[-1], aten.mul.Tensor)):
        if value(step).dtype not in (value(x).dtype, torch.float32) or is_stored(steps[-1]):
            break
        if is_arithmetic(step):
            weight = next((arg for arg in step.args if arg is not steps[-1]), None)
            if not isinstance(value(weight), Tensor) or not is_same_size(value(weight).shape, value(x).shape[-1:]):
                return None
        steps.append(step)
    region = order.sorted([*{wide} - {x}, mean.args[0], mean, shifted, root, *steps])
    if value(steps[-1]).dtype != value(x).dtype or not is_stored(steps[-1]) or not is_closed(region, steps[-1:]):
        return None
    terms = x.args if calls(x, aten.add.Tensor) and not x.kwargs else ()
    is_sum = len(terms) == 2 and all(_is_in_memory(term, [x]) and _is_alike(term, x) for term in terms)
    if is_sum and all(user in region or order.place[user] > order.place[steps[-1]] for user in x.users):
        return Swap("add_rms_norm", [*terms, weight, eps], [x, *region], [steps[-1], x])
    return Swap("rms_norm", [x, weight, eps], region, steps[-1:]) if _is_in_memory(x, region) else None


def _is_alike(a: Node, b: Node) -> bool:
    return (
        isinstance(value(a), Tensor)
        and is_same_size(value(a).shape, value(b).shape)
        and value(a).dtype == value(b).dtype
    )


def _is_in_memory(node: Any, norm: Sequence[Node]) -> bool:
    """Otherwise Inductor would compute it inside its own norm, and ours would cost a kernel more."""
    source = before(node, *RESHAPES, operator.getitem)
    if not isinstance(source, Node):
        return False
    return bool(source.op == "placeholder" or is_opaque(source) or source.users.keys() - {*norm, node})
