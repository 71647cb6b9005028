"""Finding the parts of a graph that one of our ops computes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ...runtime.op import load
from . import adapter
from .graphs import (
    CAST,
    RESHAPES,
    Order,
    aten,
    before,
    calls,
    is_arithmetic,
    is_closed,
    is_elementwise,
    is_opaque,
    is_same_size,
    is_static,
    is_stored,
    named_arguments,
    shape,
    stand_in,
    value,
)

OPS = "linear", "gated_linear", "attention", "rms_norm", "add_rms_norm"
ATTENTIONS = {
    aten._scaled_dot_product_flash_attention.default: "flash",
    aten._scaled_dot_product_cudnn_attention.default: "cudnn",
    aten._scaled_dot_product_efficient_attention.default: "efficient",
    aten._scaled_dot_product_flash_attention_for_cpu.default: "cpu",
}
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class View(NamedTuple):
    """An argument that is a view of a node, or of another view."""

    target: Any
    node: "Node | View"
    how: Sequence[Any]


def _stand_in(arg: Any) -> Any:
    return arg.target(_stand_in(arg.node), [*map(stand_in, arg.how)]) if isinstance(arg, View) else stand_in(arg)


class Swap(NamedTuple):
    """A call of our op that gives the `results`, and so makes the other nodes of the `region` needless.

    `views` are the targets and arguments of the steps from the op's result to the graph's, if a reshape will not do.
    """

    op: str
    args: Sequence[Any]
    region: Sequence[Node]
    results: Sequence[Node]
    views: Sequence[tuple[Any, Sequence[int]]] = ()

    @property
    def stand_ins(self) -> list[Any]:
        return [*map(_stand_in, self.args)]

    def apply(self, copies: Mapping[Node, Node] | None = None) -> None:
        """To its own graph, or to one that has these copies of its nodes."""
        at: Callable[[Node], Node] = (lambda node: node) if copies is None else copies.__getitem__
        graph, mode = (last := at(self.results[0])).graph, value(last).fake_mode

        def emit(target: Any, *args: Any) -> Node:
            node = graph.call_function(target, args)
            with mode:
                node.meta["val"] = target(*map_arg(args, value))
            return node

        def argument(arg: Any) -> Any:
            is_view = isinstance(arg, View)
            return emit(arg.target, argument(arg.node), map_arg(arg.how, at)) if is_view else map_arg(arg, at)

        with graph.inserting_before(last):
            call = emit(load(self.op).overload, *map(argument, self.args))
            for place, result in enumerate(map(at, self.results)):
                found = emit(operator.getitem, call, place) if self.results[1:] else call
                for target, how in self.views:
                    found = emit(target, found, how)
                if not is_same_size(value(found).shape, value(result).shape):
                    view = next(node for node in reversed(self.region) if calls(node, *RESHAPES))
                    found = emit(aten.reshape.default, found, map_arg(view.args[1], at))
                result.replace_all_uses_with(found, lambda user: user not in {*map(at, self.region)})
        for node in map(at, reversed(self.region)):
            if not node.users:
                graph.erase_node(node)


# Products


@cache
def _every_half() -> Tensor:
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cpu")
    values = torch.cat([bits.view(torch.bfloat16).double(), bits.view(torch.float16).double()])
    return values[values.isfinite()]


def _function_of(source: Node, steps: Sequence[Node]) -> str | None:
    """Which activation the steps compute from the source alone, however it is spelt. Each 16-bit value is tried."""
    dtypes = value(source).dtype, torch.float32, torch.float64
    if not any(map(is_arithmetic, steps)):
        return "identity" if all(value(step).dtype in dtypes for step in steps) else None
    with adapter.on_real_tensors(), torch.no_grad():
        known = {source: (x := _every_half())}
        for step in steps:
            moves = not is_arithmetic(step)
            if not {*([step.args[0]] if moves else step.all_input_nodes)} <= known.keys():
                return None
            if moves and value(step).dtype not in dtypes:
                return None
            args, keywords = map_arg((step.args[:1], {}) if moves else (step.args, step.kwargs), known.__getitem__)
            known[step] = args[0] if moves else step.target(*args, **keywords)
        y = known[steps[-1]].double()
        return next((name for name, f in _FUNCTIONS.items() if torch.allclose(y, f(x), rtol=1e-5, atol=1e-7)), None)


def _is_alike(a: Node, b: Node) -> bool:
    return (
        isinstance(value(a), Tensor)
        and is_same_size(value(a).shape, value(b).shape)
        and value(a).dtype == value(b).dtype
    )


def _weight(product: Node) -> View:
    return View(aten.permute.default, product.args[-1], [1, 0])


def _addend(node: Node, region: Sequence[Node]) -> Node | None:
    """What a plain addition brings in from outside the region."""
    outside = [arg for arg in node.args if arg not in region]
    is_plain = calls(node, aten.add.Tensor) and len(node.args) == 2 and not node.kwargs and len(outside) == 1
    return outside[0] if is_plain and isinstance(value(outside[0]), Tensor) else None


def _keeps_its_shape(region: Sequence[Node]) -> bool:
    """Whether the result is a reshape of the first node, in the same dtype."""
    view = next((node for node in reversed(region) if calls(node, *RESHAPES)), region[0])
    last = value(region[-1])
    return is_same_size(last.shape, value(view).shape) and last.dtype == value(region[0]).dtype


def linear(product: Node, epilogue: Sequence[Node]) -> Swap | None:
    """With the whole epilogue if the op has it. Otherwise that stays a kernel of Inductor's."""
    if not calls(product, aten.mm.default, aten.addmm.default) or any(v != 1 for v in product.kwargs.values()):
        return None
    x, y, region = product.args[-2], value(product), [product, *epilogue]
    added = product.args[0] if calls(product, aten.addmm.default) else None
    bias, residual = (added, None) if added is None or value(added).ndim == 1 else (None, added)
    bare = Swap("linear", [x, _weight(product), bias, None, residual], region[:1], region[:1])
    if residual is not None and not is_same_size(value(residual).shape, y.shape):
        return None
    if not epilogue or residual is not None or not _keeps_its_shape(region):
        return bare
    sums, start, end = [node for node in epilogue if is_arithmetic(node)], 0, len(region)
    found = _addend(sums[0], region)
    by_column = found and all(is_same_size(s, y.shape[1:]) for s in (value(found).shape, value(sums[0]).shape[-1:]))
    if bias is None and by_column and value(found).dtype == y.dtype:
        bias, start = found, region.index(sums.pop(0))
    found = _addend(sums[-1], region) if sums else None
    if found and is_same_size(value(found).shape, value(sums[-1]).shape) and value(found).dtype == y.dtype:
        residual, end = View(aten.reshape.default, found, [-1, shape(product)[1]]), region.index(sums[-1])
    is_fixed = type(y.shape[1]) is int
    if not is_fixed or any(value(node).dtype not in (y.dtype, torch.float32) for node in region):
        return bare
    if residual is not None and region[end - 1] not in sums[-1].args:
        return bare
    if not (name := _function_of(region[start], region[start + 1 : end])):
        return bare
    return Swap(
        "linear", [x, _weight(product), bias, None if name == "identity" else name, residual], region, region[-1:]
    )


def patches(convolution: Node) -> Swap | None:
    """A convolution whose windows tile its input, as in a vision transformer, is a product over those patches."""
    named, reshape = named_arguments(convolution), aten.reshape.default
    x, weight = convolution.args[:2]
    (batch, channels, *pixels), (width, _, *window) = shape(x), shape(weight)
    is_plain = named["groups"] == 1 and not (named["transposed"] or any(named["padding"]) or max(named["dilation"]) > 1)
    tiles = [*named["stride"]] == window and not any(size % step for size, step in zip(pixels, window, strict=True))
    if not (is_plain and tiles and max(window) > 1 and is_static([convolution])):
        return None
    counts, end = shape(convolution)[2:], 2 + 2 * len(window)
    cut = View(reshape, x, [batch, channels, *chain(*zip(counts, window, strict=True))])
    by_patch = View(aten.permute.default, cut, [0, *range(2, end, 2), 1, *range(3, end, 2)])
    rows = View(reshape, by_patch, [batch * prod(counts), -1]), View(reshape, weight, [width, -1])
    back = (reshape, [batch, *counts, width]), (aten.permute.default, [0, len(window) + 1, *range(1, len(window) + 1)])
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
    if gate[0] is up[0] or not (shares_x and alike and is_closed(region, [node]) and _keeps_its_shape(region)):
        return None
    if (name := _function_of(gate[0], gate[1:])) in (None, "identity") or _function_of(up[0], up[1:]) != "identity":
        return None
    return Swap("gated_linear", [x, _weight(gate[0]), _weight(up[0]), name], region, [node])


# Attention


def _unrepeated(node: Any) -> list[Node]:
    """From the heads to this copy of them for every query head, as `transformers` makes it; or only the node."""
    steps = [node]
    for target in (RESHAPES, [aten.clone.default], [aten.expand.default], [aten.unsqueeze.default]):
        if not calls(steps[0], *target) or len(steps[0].users) > 1:
            return [node]
        steps.insert(0, steps[0].args[0])
    heads, _, expanded, _, repeated = (value(step).shape for step in steps)
    if len(heads) != 4 or steps[1].args[1] not in (2, -3) or len(expanded) != 5:
        return [node]
    merged = expanded[0], expanded[1] * expanded[2], *expanded[3:]
    return steps if is_same_size([*expanded[:2], *expanded[3:]], heads) and is_same_size(merged, repeated) else [node]


def _constant(node: Any) -> Any:
    if calls(node, aten.full.default, aten.scalar_tensor.default):
        return node.args[-1]
    return None if isinstance(node, Node) else node


def _boolean(mask: Node) -> list[Node] | None:
    """From a boolean mask to this one, which PyTorch has made additive, and perhaps padded and broadcast."""
    steps = [mask]
    while calls(steps[0], aten.expand.default):
        steps.insert(0, steps[0].args[0])
    if calls(cut := steps[0], aten.slice.Tensor) and calls(padded := cut.args[0], aten.constant_pad_nd.default):
        is_whole = is_same_size(value(cut).shape, value(padded.args[0]).shape) and cut.args[2] == 0
        if not is_whole or len(padded.args[1]) != 2 or padded.args[1][0] or cut.args[4:] not in ((), (1,)):
            return None
        steps[:0] = padded.args[0], padded
    if not calls(steps[0], aten.where.self):
        return None
    # For cuDNN, PyTorch may hide a key by a finite number. In a program's own mask, that would mean something else.
    is_pytorchs = any(call is F.scaled_dot_product_attention for _, call in steps[0].meta.get("source_fn_stack", ()))
    shown, hidden = map(_constant, steps[0].args[1:])
    is_boolean = shown == 0 and (is_pytorchs or hidden == -torch.inf)
    return [steps[0].args[0], *steps] if is_boolean else None


def attention(node: Node, order: Order) -> Swap | None:
    used = [user for user in node.users if user.users]
    if not calls(node, *ATTENTIONS) or [user.args[1:] for user in used] != [(0,)]:
        return None
    named = named_arguments(node)
    q, given = named["query"], named.get("attn_bias") or named.get("attn_mask")
    keys, values = _unrepeated(named["key"]), _unrepeated(named["value"])
    mask: Any = _boolean(given) if given else [None]
    if len(keys) != len(values) or not is_same_size(value(keys[0]).shape, value(values[0]).shape):
        keys, values = keys[-1:], values[-1:]
    is_square = is_same_size(value(q).shape[2:3], value(keys[0]).shape[2:3])  # the kernels differ on any other
    if not mask or named["dropout_p"] or (named["is_causal"] and not is_square) or isinstance(named["scale"], Node):
        return None
    constants = mask[1].all_input_nodes[1:] if given else []
    region = order.sorted([*keys[1:], *values[1:], *constants, *mask[1:], node, *node.users])
    args = [q, keys[0], values[0], mask[0], named["is_causal"], named["scale"], True, False]
    return Swap("attention", args, region, used)


# Norms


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
    if power != 2 or not over_rows or not scaled or {*scaled.args} != {wide, root}:
        return None
    x, weight, steps = before(wide, CAST), None, [scaled]
    if wide is not x and (wide.args[0] is not x or value(wide).dtype != torch.float32):
        return None
    while step := _only_user(steps[-1], CAST, *[aten.mul.Tensor] * (weight is None)):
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


def _is_in_memory(node: Any, norm: Sequence[Node]) -> bool:
    """Otherwise Inductor would compute it inside its own norm, and ours would cost a kernel more."""
    source = before(node, *RESHAPES, operator.getitem)
    if not isinstance(source, Node):
        return False
    return bool(source.op == "placeholder" or is_opaque(source) or source.users.keys() - {*norm, node})
