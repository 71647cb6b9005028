"""The parts of a graph that `linear` or `gated_linear` computes."""

from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .activations import activation_of
from .graphs import (
    RESHAPES,
    Order,
    aten,
    before,
    calls,
    is_arithmetic,
    is_closed,
    is_elementwise,
    is_same_size,
    is_static,
    is_stored,
    lies_in_order,
    named_arguments,
    shape,
    value,
)
from .swaps import Step, Swap


def _weight(product: Node) -> Step:
    return Step(aten.permute.default, [product.args[-1], [1, 0]])


def _addend(node: Node, region: Sequence[Node]) -> Node | None:
    """What a plain addition brings in from outside the region, if that has the product's dtype."""
    outside = [arg for arg in node.args if arg not in region]
    is_plain = calls(node, aten.add.Tensor) and len(node.args) == 2 and not node.kwargs and len(outside) == 1
    if not is_plain or not isinstance(value(outside[0]), Tensor):
        return None
    return outside[0] if value(outside[0]).dtype == value(region[0]).dtype else None


def _is_a_reshape(region: Sequence[Node]) -> bool:
    """Whether the result is a contiguous reshape of the first node, in the same dtype."""
    view = next((node for node in reversed(region) if calls(node, *RESHAPES)), region[0])
    last = value(region[-1])
    is_alike = is_same_size(last.shape, value(view).shape) and last.dtype == value(region[0]).dtype
    return is_alike and lies_in_order(last, range(last.ndim))


def linear(product: Node, epilogue: Sequence[Node]) -> Swap | None:
    """With the whole epilogue if the op has it. Otherwise that stays a kernel of Inductor's."""
    if not calls(product, aten.mm.default, aten.addmm.default):
        return None
    if any(name not in ("alpha", "beta") or factor != 1 for name, factor in product.kwargs.items()):
        return None
    added = product.args[0] if calls(product, aten.addmm.default) else None
    if added is None or is_same_size(value(added).shape, value(product).shape[1:]):
        bias, residual = added, None
    elif is_same_size(value(added).shape, value(product).shape):
        bias, residual = None, added
    else:
        return None
    fused = _fused(product, bias, epilogue) if epilogue and residual is None else None
    return fused or Swap("linear", [product.args[-2], _weight(product), bias, None, residual], [product], [product])


def _fused(product: Node, bias: Node | None, epilogue: Sequence[Node]) -> Swap | None:
    """The epilogue must be a bias, an activation and a residual, in that order, less any of them."""
    y, region = value(product), [product, *epilogue]
    keeps_precision = all(value(node).dtype in (y.dtype, torch.float32) for node in region)
    if type(y.shape[1]) is not int or not keeps_precision or not _is_a_reshape(region):
        return None
    operations = [node for node in epilogue if is_arithmetic(node)]
    start, end, residual = 0, len(region), None

    found = _addend(operations[0], region)
    by_column = is_same_size(value(operations[0]).shape[-1:], y.shape[1:])
    if bias is None and found and by_column and is_same_size(value(found).shape, y.shape[1:]):
        bias, start = found, region.index(operations.pop(0))

    found = _addend(operations[-1], region) if operations else None
    if found and is_same_size(value(found).shape, value(operations[-1]).shape):
        residual, end = Step(aten.reshape.default, [found, [-1, y.shape[1]]]), region.index(operations[-1])
        if region[end - 1] not in operations[-1].args:
            return None

    name = activation_of(region[start], region[start + 1 : end])
    if name is None:
        return None
    args = [product.args[-2], _weight(product), bias, None if name == "identity" else name, residual]
    return Swap("linear", args, region, region[-1:])


def patches(convolution: Node) -> Swap | None:
    """A convolution whose windows tile its input, as in a vision transformer, is a product over those patches."""
    named, reshape, permute = named_arguments(convolution), aten.reshape.default, aten.permute.default
    x, weight = convolution.args[:2]
    (batch, channels, *pixels), (width, _, *window) = shape(x), shape(weight)
    is_plain = named["groups"] == 1 and not (named["transposed"] or any(named["padding"]) or max(named["dilation"]) > 1)
    tiles = [*named["stride"]] == window and not any(size % step for size, step in zip(pixels, window, strict=True))
    if not (is_plain and tiles and max(window) > 1 and is_static([convolution])):
        return None
    counts, end = shape(convolution)[2:], 2 + 2 * len(window)
    if width == 1 or prod(counts) == 1:  # then the strides of dimensions of size 1 decide how later ops lay out theirs
        return None
    cut = Step(reshape, [x, [batch, channels, *chain(*zip(counts, window, strict=True))]])
    by_patch = Step(permute, [cut, [0, *range(2, end, 2), 1, *range(3, end, 2)]])
    rows = Step(reshape, [by_patch, [batch * prod(counts), -1]]), Step(reshape, [weight, [width, -1]])
    back = (reshape, [batch, *counts, width]), (permute, [0, len(window) + 1, *range(1, len(window) + 1)])
    return Swap("linear", [*rows, named["bias"], None, None], [convolution], [convolution], back)


def _from_one_product(node: Any, order: Order) -> list[Node] | None:
    """An `mm`, and the elementwise steps from it to the node."""
    steps, ahead = set[Node](), [node]
    while ahead:
        if not isinstance(step := ahead.pop(), Node) or not (is_elementwise(step) or calls(step, aten.mm.default)):
            return None
        if step not in steps and is_elementwise(step):
            ahead += step.all_input_nodes if is_arithmetic(step) else step.args[:1]
        steps.add(step)
    return order.sorted(steps) if sum(calls(step, aten.mm.default) for step in steps) == 1 else None


def gated_linear(node: Node, order: Order) -> Swap | None:
    if not calls(node, aten.mul.Tensor) or not is_stored(node):
        return None
    if not (first := _from_one_product(node.args[0], order)) or not (second := _from_one_product(node.args[1], order)):
        return None
    gate, up = sorted((first, second), key=lambda steps: not any(map(is_arithmetic, steps)))
    region, (x, other) = order.sorted([*gate, *up, node]), (steps[0].args[0] for steps in (gate, up))
    shares_x = before(x, *RESHAPES) is before(other, *RESHAPES) and is_same_size(value(x).shape, value(other).shape)
    alike = all(is_same_size(value(gate[end]).shape, value(up[end]).shape) for end in (0, -1))
    if gate[0] is up[0] or not (shares_x and alike and is_closed(region, [node]) and _is_a_reshape(region)):
        return None
    name = activation_of(gate[0], gate[1:])
    if name in (None, "identity") or activation_of(up[0], up[1:]) != "identity":
        return None
    return Swap("gated_linear", [x, _weight(gate[0]), _weight(up[0]), name], region, [node])
