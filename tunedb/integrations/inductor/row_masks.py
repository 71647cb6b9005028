"""A boolean mask that is broadcast along the keys, as `transformers` makes for an encoder while it is being compiled.

No fused kernel takes one, so PyTorch would hold all the scores in float32. But it shows a query every key or none.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

EXAMPLE = "example_value"


def rewrite(program: GraphModule) -> None:
    """In the program's own graphs, before PyTorch has chosen a kernel."""
    for module in (module for module in program.modules() if isinstance(module, GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            mask = node.args[3] if node.args[3:] else node.kwargs.get("attn_mask")
            if _is_by_row(mask) and node.meta[EXAMPLE].is_contiguous():  # later views may count on its strides
                _clear_afterwards(node, mask)
                module.recompile()


def _clear_afterwards(node: Node, mask: Any) -> None:
    """Attend to every key, and then give zeros to the queries that see none."""
    if node.args[3:]:
        node.update_arg(3, None)
    else:
        node.update_kwarg("attn_mask", None)
    with (graph := node.graph).inserting_before(node.next):
        rows = graph.call_function(operator.getitem, (mask, (..., slice(1))))
        cleared = graph.call_function(torch.where, (rows, node, 0))
        dense = graph.call_method("contiguous", (cleared,))
    dense.meta[EXAMPLE] = node.meta[EXAMPLE]
    node.replace_all_uses_with(dense, lambda user: user is not cleared)


def _is_by_row(mask: Any) -> bool:
    found = mask.meta.get(EXAMPLE) if isinstance(mask, Node) else None
    return isinstance(found, Tensor) and found.dtype == torch.bool and str(found.stride()[-1:]) == "(0,)"
