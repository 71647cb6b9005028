"""Putting our ops into the graph that vLLM has traced. It goes by what flows where, so it needs to know no model.

vLLM cuts the graph at each attention, and compiles each piece once for each range of sizes. The rotation is put in
before the cut. The rest goes only into the pieces for small steps, so large ones run just what they would without us.
"""

import operator
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..tensors import DTYPES
from . import markers, norms, rotation
from .hooks import Hook

_VIEWS = "view", "reshape", "flatten", "unflatten"  # which keep the order of the values
_HARMLESS = "size", "Size", "_get_data_attr", "getitem", "empty", "floordiv", "mul", "rms_norm", *_VIEWS


def _name(node: Any) -> str:
    """Of what a node calls, less any overload."""
    if not isinstance(node, Node) or not node.op.startswith("call_"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _calls(graph: Graph, name: str) -> list[Node]:
    return [node for node in graph.nodes if _name(node) == name]


def _example(node: Any) -> Any:
    return node.meta["example_value"]


def _parameter(node: Any) -> Node | None:
    """The input of the graph that it is."""
    node = node.args[0] if _name(node) == "_get_data_attr" else node
    return node if isinstance(node, Node) and node.op == "placeholder" else None


def _replace(node: Node, place: Node, target: Any, *args: Any) -> Node:
    with node.graph.inserting_after(place):
        new = node.graph.call_function(target, args)
    new.meta["example_value"] = _example(node)
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
    return new


def _erase_unused(node: Any) -> None:
    """And what only it used. A node that writes has no user, so it is never reached."""
    if isinstance(node, Node) and node.op != "placeholder" and not node.users and not node._erased:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            _erase_unused(each)


def take_products(graph: Graph, most_rows: int) -> list[Node]:
    """Gives the new nodes."""
    ours = []
    for node in graph.find_nodes(op="call_function", target=markers.product):
        y, x, data, scales, bias, round_x, rows = node.args
        is_known = scales is not None or y.target is torch.nn.functional.linear
        if most_rows > rows or not is_known or _example(x).dtype != _example(y).dtype or _is_shared(y, node):
            node.replace_all_uses_with(y)
            _erase_unused(node)
            continue
        user = next(iter(node.users), None)
        if len(node.users) == 1 and user and user.target is markers.activation and bias is None:
            gated = torch.ops.tunedb_vllm.gated.default
            ours.append(_replace(user, node, gated, x, data, scales, user.args[1], round_x))
            graph.erase_node(node)
        elif scales is None:
            ours.append(_replace(node, node, torch.ops.tunedb.linear.default, x, data, bias))
        else:
            packed = torch.ops.tunedb.quant_linear.default
            ours.append(_replace(node, node, packed, x, data, scales, bias, None, None, round_x))
        _erase_unused(y)
    return ours


def _is_shared(y: Node, marker: Node) -> bool:
    return any(user is not marker and _name(user) != "size" for user in y.users)


def take_norms(graph: Graph, products: Collection[Node], most_rows: int) -> None:
    """Those beside one of our products. vLLM fuses one that follows a sum over GPUs with that."""
    for node in _calls(graph, "fused_add_rms_norm"):
        x, residual, weight, eps, *others = node.args
        if node.kwargs or any(other is not None for other in others) or not _parameter(weight):
            continue
        examples = [_example(each) for each in (x, residual, weight)]
        dtype, neighbours = examples[0].dtype, [x, *(user for part in node.users for user in part.users)]
        if any(example.dtype != dtype for example in examples) or examples[0].shape != examples[1].shape:
            continue
        if _name(x) == "all_reduce" or not any(neighbour in products for neighbour in neighbours):
            continue
        if not norms.reason_to_leave(len(examples[2]), DTYPES[dtype], most_rows):
            _replace(node, node, torch.ops.tunedb.add_rms_norm.default, x, residual, weight, eps)


def take_rotations(graph: Graph) -> None:
    for attention in _calls(graph, "unified_attention_with_output"):
        update = attention.kwargs.get("kv_cache_dummy_dep")
        others = [value for name, value in attention.kwargs.items() if name != "kv_cache_dummy_dep"]
        if _name(update) != "unified_kv_cache_update" or len(attention.args) != 5 or any(others):
            continue
        query, key, value, output, layer_name = attention.args
        if update.args[:2] != (key, value) or (found := _rotation_of(query, key, value, attention)) is None:
            continue
        with graph.inserting_before(attention):
            rotated = graph.call_function(rotation.ROTATE, (*found, layer_name))
        rotated.meta["example_value"] = _example(query).new_empty(_example(query).shape)
        attention.args, attention.kwargs = (rotated, None, None, output, layer_name), {}
        for unused in (update, query, key, value):
            _erase_unused(unused)


def _rotation_of(query: Node, key: Node, value: Node, attention: Node) -> tuple[Any, ...] | None:
    """The arguments of `rotation.rotate`, if the queries and the keys come straight from one rotation."""
    ends = [_source(query), _source(key)]
    marker = ends[0].args[0] if _name(ends[0]) == "getitem" else None
    if not isinstance(marker, Node) or not (arguments := _rotary_arguments(marker)):
        return None
    if [(end.target, end.args) for end in ends] != [(operator.getitem, (marker, place)) for place in (0, 1)]:
        return None
    positions, q, k, angles = arguments
    q, k, v = (_matrix(node) for node in (q, k, value))
    if not (q and k and v) or _example(positions).ndim != 1 or not _is_quiet(marker, attention):
        return None
    if _example(query).shape[2] != _example(angles).shape[1]:
        return None
    q_norm, k_norm = (_head_norm(node, _example(angles).shape[1]) for node in (q, k))
    if q_norm and k_norm and q_norm.args[2] == k_norm.args[2] and _is_quiet(min(q_norm, k_norm), attention):
        weights = [_parameter(norm.args[1]) for norm in (q_norm, k_norm)]
        return _matrix(q_norm.args[0]), _matrix(k_norm.args[0]), v, positions, angles, *weights, q_norm.args[2]
    return q, k, v, positions, angles, None, None, 0.0


def _rotary_arguments(node: Node) -> tuple[Any, ...] | None:
    """If it rotates whole heads in Llama's style. vLLM 0.36 has a node of its own for that, and so needs no marker."""
    if node.target is markers.rotary:
        return tuple(node.args)
    if _name(node) != "rotary_embedding" or getattr(node.target, "namespace", "") != "vllm_ir" or len(node.args) != 6:
        return None
    positions, q, k, size, angles, is_neox = node.args
    return (positions, q, k, angles) if is_neox is True and size == _example(angles).shape[1] else None


def _views(node: Any) -> Iterator[Node]:
    yield node
    while node.op == "call_method" and node.target in _VIEWS and _example(node).dtype == _example(node.args[0]).dtype:
        node = node.args[0]
        yield node


def _source(node: Node) -> Node:
    return [*_views(node)][-1]


def _matrix(node: Any) -> Node | None:
    """It, or what it is a view of, with a row for each token."""
    tokens = str(_example(node).shape[0])
    return next((n for n in _views(node) if _example(n).ndim == 2 and str(_example(n).shape[0]) == tokens), None)


def _head_norm(node: Node, size: int) -> Node | None:
    norm = _source(node)
    if _name(norm) != "rms_norm" or norm.target.namespace != "vllm_ir" or norm.kwargs:
        return None
    x, weight, _, *others = norm.args
    if any(other is not None for other in others) or not _parameter(weight) or not _matrix(x):
        return None
    return norm if _example(weight).shape == (size,) and _example(weight).dtype == _example(x).dtype else None


def _is_quiet(start: Node, attention: Node) -> bool:
    """Whether nothing between them can write to a tensor, the cache aside."""
    node = start
    while node is not attention:
        is_known = _name(node) in (*_HARMLESS, "unified_kv_cache_update") or _rotary_arguments(node)
        if node.op != "placeholder" and not is_known:
            return False
        node = node.next
    return True


def _before_the_cut(stock: Callable[..., Any], backend: Any, graph: GraphModule, example_inputs: Any) -> Any:
    if rotation.is_wanted(backend.compilation_config.static_forward_context.values()):
        take_rotations(graph.graph)
        graph.recompile()
    return stock(backend, graph, example_inputs)


def _for_a_range(stock: Callable[..., Any], manager: Any, graph: GraphModule, *args: Any, **named: Any) -> Any:
    if not graph.graph.find_nodes(op="call_function", target=markers.product):
        return stock(manager, graph, *args, **named)
    piece = GraphModule(graph, deepcopy(graph.graph))
    most_rows = named["compile_range"].end
    take_norms(piece.graph, take_products(piece.graph, most_rows), most_rows)
    piece.recompile()
    return stock(manager, piece, *args, **named)


_COMPILE = (
    "self, graph, example_inputs, additional_inductor_config, compilation_config, compile_range, graph_index, "
    "num_graphs, is_encoder"
)
HOOKS = [
    Hook("vllm.compilation.backends:VllmBackend", "__call__", "self, graph, example_inputs", _before_the_cut),
    Hook("vllm.compilation.backends:CompilerManager", "compile", _COMPILE, _for_a_range),
]
