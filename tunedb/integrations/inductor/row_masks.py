"""A boolean mask that is broadcast along the keys, as `transformers` makes for an encoder while it is being compiled.

No fused kernel for a GPU takes one, so PyTorch would hold all the scores in float32. But such a mask shows a query
every key or none.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from . import adapter

EXAMPLE = "example_value"
DEVICES = ("cuda",)
_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"


def rewrite(program: GraphModule) -> None:
    """In the program's own graphs, before PyTorch has chosen a kernel."""
    for module in (module for module in program.modules() if isinstance(module, GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            named = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
            if _can_drop_mask(node, named):
                _clear_afterwards(node, named["attn_mask"])
                module.recompile()


def _can_drop_mask(node: Node, named: dict[str, Any]) -> bool:
    if not named.keys() <= {*_PARAMETERS} or named.get("is_causal"):
        return False
    if named.get("dropout_p") and adapter.draws_as_eager():  # another kernel would draw other numbers
        return False
    mask, result = _example(named.get("attn_mask")), _example(node)
    if mask is None or result is None or result.device.type not in DEVICES:
        return False
    if not result.is_contiguous():  # later views may count on its strides
        return False
    return mask.dtype == torch.bool and str(mask.stride()[-1:]) == "(0,)" and str(mask.shape[-1]) != "0"


def _example(node: Any) -> torch.Tensor | None:
    """It shows the tensor as it is at the graph's end, so there is none where a method like `t_` changes that."""
    if not isinstance(node, Node) or not adapter.is_plain_tensor(node.meta.get(EXAMPLE)):
        return None
    is_changed = any(user.op == "call_method" and str(user.target).endswith("_") for user in node.users)
    return None if is_changed else node.meta[EXAMPLE]


def _clear_afterwards(node: Node, mask: Node) -> None:
    """Attend to every key, and then multiply the queries that see none by zero. That keeps a NaN, as the mask would."""
    if node.args[3:]:
        node.update_arg(3, None)
    else:
        node.update_kwarg("attn_mask", None)
    with (graph := node.graph).inserting_before(node.next):
        rows = graph.call_function(operator.getitem, (mask, (..., slice(1))))
        cleared = graph.call_function(torch.mul, (node, rows))
        dense = graph.call_method("contiguous", (cleared,))
    dense.meta[EXAMPLE] = node.meta[EXAMPLE]
    for added in (rows, cleared, dense):
        added.meta["custom"] = node.meta.get("custom", {})  # such as the stream that it runs on
    node.replace_all_uses_with(dense, lambda user: user is not cleared)
