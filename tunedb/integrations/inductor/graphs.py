"""Reading the graph that Inductor is about to lower. Its nodes are ATen ops, and each has an example value."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...runtime import dynamo
from . import adapter

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPES = aten.view.default, aten.reshape.default  # the elements keep their order
CAST = prims.convert_element_type.default
_LIBRARY = re.compile(r"mm\.|convolution|attention")  # the ATen ops that Inductor leaves to a library


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def shape(node: Node) -> tuple[int, ...]:
    return tuple(map(dynamo.example, value(node).shape))


def stand_in(arg: Any) -> Any:
    """A node's value as a meta tensor, with the sizes that it had when it was traced."""
    return dynamo.stand_in(value(arg))


def is_static(nodes: Iterable[Node]) -> bool:
    """Whether all that they read is a tensor of fixed sizes, or a subgraph."""
    inputs = (value(source) for node in nodes for source in node.all_input_nodes if source.op != "get_attr")
    return all(
        isinstance(found, tuple | list)
        or (isinstance(found, Tensor) and {*map(type, (*found.shape, *found.stride()))} <= {int})
        for found in inputs
    )


def is_same_size(a: Iterable[Any], b: Iterable[Any]) -> bool:
    """For every size that the graph may be run on. Comparing symbolic sizes themselves would add a guard."""
    return [*map(str, a)] == [*map(str, b)]


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions of a dense tensor, the outermost first."""
    strides = [*map(dynamo.example, tensor.stride())]
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])


def lies_in_order(tensor: Tensor, dims: Iterable[int]) -> bool:
    """Whether a dense tensor has its dimensions in this order. Those of size 1 may be anywhere."""
    long = {dim for dim, size in enumerate(tensor.shape) if not is_same_size([size], [1])}
    return [dim for dim in memory_order(tensor) if dim in long] == [dim for dim in dims if dim in long]


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_move(node: Node) -> bool:
    """Whether it gives its first argument's elements in their order, perhaps in another dtype."""
    return calls(node, CAST, aten.clone.default, *RESHAPES)


def is_arithmetic(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and isinstance(value(node), Tensor) and not is_move(node)


def is_elementwise(node: Node) -> bool:
    return is_arithmetic(node) or is_move(node)


def is_opaque(node: Node) -> bool:
    """Whether Inductor fuses nothing into it."""
    if node.op != "call_function":
        return bool(node.op == "output")
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return is_foreign or bool(_LIBRARY.search(str(node.target)))


def is_stored(node: Node) -> bool:
    """Whether it must be in memory, for a user that Inductor cannot fuse it with."""
    return any(is_opaque(user) or (getattr(user.target, "is_view", False) and is_stored(user)) for user in node.users)


def is_closed(region: Collection[Node], results: Collection[Node]) -> bool:
    """Whether nothing but the results is used outside the region."""
    return all(user in region for node in region if node not in results for user in node.users)


def before(node: Any, *targets: Any) -> Any:
    """What it was before any such steps."""
    while calls(node, *targets):
        node = node.args[0]
    return node


def named_arguments(node: Node) -> dict[str, Any]:
    normalised: Any = node.normalized_arguments(node.graph.owning_module, normalize_to_only_use_kwargs=True)
    return dict(normalised.kwargs)


class Order:
    """Where each node stands, and the last opaque node that it depends on."""

    def __init__(self, graph: Graph) -> None:
        self.place = {node: place for place, node in enumerate(graph.nodes)}
        self._writes = [place for node, place in self.place.items() if adapter.mutates(node.target)]
        self._last: dict[Node, int] = {}
        for node, place in self.place.items():
            self._last[node] = (
                place if is_opaque(node) else max(map(self._last.__getitem__, node.all_input_nodes), default=-1)
            )

    def sorted(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(set(nodes), key=self.place.__getitem__)

    def has_write_among(self, nodes: Collection[Node]) -> bool:
        """Whether something is changed in place after the first of them, and before the last."""
        places = [self.place[node] for node in nodes]
        return any(min(places) < write < max(places) for write in self._writes)

    def epilogue(self, anchor: Node) -> list[Node]:
        """The steps after it that would be a kernel of their own. None, if they would ride in a later kernel anyway."""
        region, ahead = [anchor], {*anchor.users}
        while ahead and not is_stored(region[-1]):
            node = min(ahead, key=self.place.__getitem__)
            fits = is_elementwise(node) and is_same_size([value(node).numel()], [value(anchor).numel()])
            if not fits or self._last[node] != self.place[anchor]:
                return []
            region.append(node)
            ahead = (ahead - {node}) | {*node.users}
        return region[1:] if is_closed(region, region[-1:]) and any(map(is_arithmetic, region[1:])) else []
