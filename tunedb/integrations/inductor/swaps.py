"""A call of one of our ops, and how it takes the place of a part of a graph."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, contiguous_format
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from ...runtime.op import load
from . import adapter
from .graphs import RESHAPES, Order, aten, calls, is_same_size, lies_in_order, memory_order, stand_in, value

OPS = "linear", "gated_linear", "attention", "rms_norm", "add_rms_norm"

_ANNOTATIONS = "custom"  # in a node's meta: what the program has said of it, such as the stream that it runs on
_MADE = "tunedb_argument"  # in the meta of a step that was made for a swap: that swap's annotations


class Step(NamedTuple):
    """An argument that the graph does not have yet: an ATen op on nodes, constants and other steps."""

    target: Any
    args: Sequence[Any]


def _stand_in(arg: Any) -> Any:
    """With its offset, since a tensor at an odd address is another problem to our ops."""
    if isinstance(arg, Step):
        return arg.target(*map(_stand_in, arg.args))
    found = stand_in(arg)
    if not isinstance(found, Tensor):
        return found
    return found.as_strided(found.shape, found.stride(), stand_in(value(arg).storage_offset()))


def _sources(arg: Any) -> list[Node]:
    if isinstance(arg, Step):
        return [source for each in arg.args for source in _sources(each)]
    return [arg] if isinstance(arg, Node) else []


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

    def is_possible(self, order: Order) -> bool:
        """Whether one call, where the first result stands, reads what the region reads and leaves what it leaves."""
        needs_itself = any(source in self.region for arg in self.args for source in _sources(arg))
        annotations = [node.meta.get(_ANNOTATIONS) or {} for node in self.region]
        is_uniform = all(each == annotations[0] for each in annotations)
        has_known_layout = not any(free_unbacked_symbols(value(result).stride()) for result in self.results)
        return is_uniform and has_known_layout and not needs_itself and not order.has_write_among(self.region)

    def apply(self, copies: Mapping[Node, Node] | None = None) -> None:
        """To its own graph, or to one that has these copies of its nodes."""
        writer = _Writer(self.results[0], copies)
        region = [*map(writer.own, self.region)]
        call = writer.emit(load(self.op).overload, *map(writer.argument, self.args))
        for place, result in enumerate(map(writer.own, self.results)):
            found = writer.emit(operator.getitem, call, place) if len(self.results) > 1 else call
            for target, how in self.views:
                found = writer.emit(target, found, how)
            if not is_same_size(value(found).shape, value(result).shape):
                view = next(node for node in reversed(region) if calls(node, *RESHAPES))
                found = writer.emit(aten.reshape.default, found, view.args[1])
            result.replace_all_uses_with(writer.laid_out(found, value(result)), lambda user: user not in region)
        for node in reversed(region):
            if not node.users:
                node.graph.erase_node(node)


class _Writer:
    """Puts nodes, each with its example value, just before one that is to be replaced."""

    def __init__(self, replaced: Node, copies: Mapping[Node, Node] | None) -> None:
        self._copies = copies
        self._replaced = self.own(replaced)
        self._annotations = replaced.meta.get(_ANNOTATIONS)

    def own(self, node: Node) -> Node:
        return node if self._copies is None else self._copies[node]

    def emit(self, target: Any, *args: Any, **keywords: Any) -> Node:
        graph = self._replaced.graph
        with graph.inserting_before(self._replaced):
            node = graph.call_function(target, args, keywords)
        with value(self._replaced).fake_mode:
            node.meta["val"] = target(*map_arg(args, value), **keywords)
        if self._annotations:
            node.meta[_ANNOTATIONS] = self._annotations
        return node

    def argument(self, arg: Any) -> Any:
        """A step is made once, however many swaps need it: all the layers of a model share their mask."""
        if not isinstance(arg, Step):
            return map_arg(arg, self.own)
        args = tuple(map(self.argument, arg.args))
        made = (user for user in args[0].users if _MADE in user.meta and user.meta[_MADE] == self._annotations)
        node = next((user for user in made if calls(user, arg.target) and user.args == args), None)
        if node is None:
            node = self.emit(arg.target, *args)
            node.meta[_MADE] = self._annotations
        elif self._replaced < node:
            self._replaced.prepend(node)
        return node

    def laid_out(self, node: Node, like: Tensor) -> Node:
        """With the strides that the program saw, on which `as_strided` and other people's kernels count."""
        dims = memory_order(like)
        if lies_in_order(value(node), dims):
            return node
        ordered = self.emit(aten.permute.default, node, dims)
        dense = self.emit(aten.clone.default, ordered, memory_format=contiguous_format)
        adapter.keep_in_memory(dense)
        return self.emit(aten.permute.default, dense, [dims.index(dim) for dim in range(like.ndim)])
