"""The calls of PyTorch's attention kernels that `attention` computes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from .graphs import RESHAPES, Order, aten, calls, is_same_size, named_arguments, value
from .swaps import Step, Swap

ATTENTIONS = {
    aten._scaled_dot_product_flash_attention.default: "flash",
    aten._scaled_dot_product_cudnn_attention.default: "cudnn",
    aten._scaled_dot_product_efficient_attention.default: "efficient",
    aten._scaled_dot_product_flash_attention_for_cpu.default: "cpu",
}
_ARGUMENTS = {"query", "key", "value", "attn_bias", "attn_mask", "dropout_p", "is_causal", "scale"}
_ARGUMENTS |= {"compute_log_sumexp", "return_debug_mask"}  # which only add results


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


class _Mask(NamedTuple):
    """A boolean mask for our op, and the nodes that make the kernel's additive one."""

    argument: Node | Step | None
    region: Sequence[Node]


def _boolean(mask: Node) -> _Mask | None:
    """The mask that PyTorch has made additive, and perhaps padded and broadcast."""
    steps = [mask]
    while calls(steps[0], aten.expand.default):
        steps.insert(0, steps[0].args[0])
    if calls(cut := steps[0], aten.slice.Tensor) and calls(padded := cut.args[0], aten.constant_pad_nd.default):
        is_whole = is_same_size(value(cut).shape, value(padded.args[0]).shape) and cut.args[2:3] == (0,)
        if not is_whole or len(padded.args[1]) != 2 or padded.args[1][0] or cut.args[4:] not in ((), (1,)):
            return None
        steps[:0] = padded.args[0], padded
    if not calls(where := steps[0], aten.where.self):
        return None
    shown, (if_shown, if_hidden) = where.args[0], map(_constant, where.args[1:])
    region = [*where.all_input_nodes[1:], *steps]
    if if_shown != 0 or not isinstance(if_hidden, float):
        return None
    if if_hidden == -torch.inf:
        return _Mask(shown, region)
    # For cuDNN, PyTorch may hide a key by a finite number. In a program's own mask, that would mean something else.
    is_pytorchs = any(call is F.scaled_dot_product_attention for _, call in where.meta.get("source_fn_stack", ()))
    return _Mask(_all_where_none(shown), region) if is_pytorchs else None


def _all_where_none(shown: Node) -> Step:
    """The same finite number on each of a query's scores hides none of its keys."""
    sees_none = Step(aten.logical_not.default, [Step(aten.any.dim, [shown, -1, True])])
    return Step(aten.logical_or.default, [shown, sees_none])


def _suits_at_any_size(q: Node, k: Node, v: Node) -> bool:
    """The op is asked only about the sizes that were traced, but the graph may run on others."""
    of_q, of_k, of_v = (value(node).shape for node in (q, k, v))
    return type(of_q[-1]) is int and is_same_size(of_k, of_v) and is_same_size(of_q[::3], of_k[::3])


def attention(node: Node, order: Order) -> Swap | None:
    used = [user for user in node.users if user.users]
    if not calls(node, *ATTENTIONS) or [user.args[1:] for user in used] != [(0,)]:
        return None
    named = named_arguments(node)
    if not named.keys() <= _ARGUMENTS or named["dropout_p"] or isinstance(named["scale"], Node):
        return None
    q, given = named["query"], named.get("attn_bias") or named.get("attn_mask")
    keys, values = _unrepeated(named["key"]), _unrepeated(named["value"])
    if len(keys) != len(values) or not is_same_size(value(keys[0]).shape, value(values[0]).shape):
        keys, values = keys[-1:], values[-1:]
    mask = _boolean(given) if given else _Mask(None, [])
    if mask is None or not _suits_at_any_size(q, keys[0], values[0]):
        return None
    is_square = is_same_size(value(q).shape[2:3], value(keys[0]).shape[2:3])
    if named["is_causal"] and not is_square:  # the kernels differ on where its diagonal lies
        return None
    region = order.sorted([*keys[1:], *values[1:], *mask.region, node, *node.users])
    args = [q, keys[0], values[0], mask.argument, named["is_causal"], named["scale"], True, False]
    return Swap("attention", args, region, used)
