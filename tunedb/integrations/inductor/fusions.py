"""The parts of a graph that have a choice of back end: a library's kernel, one of Inductor's templates, or our op."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...core.kernel_names import shape_of
from ...core.records import Buckets, Value
from ...runtime import devices, tf32
from . import adapter, attention_swaps, norm_swaps, product_swaps
from .choices import HALF_OCTAVES
from .graphs import Order, aten, calls, is_arithmetic, named_arguments, shape, stand_in, value
from .swaps import Swap

PRODUCTS = {  # and where each has its first matrix
    aten.mm.default: 0,
    aten.addmm.default: 1,
    aten.bmm.default: 0,
    aten.baddbmm.default: 1,
    aten._int_mm.default: 0,
    aten._scaled_mm.default: 0,
}
FLEX = "flex_attention", "flex_attention_backward"

Sizes = Mapping[str, tuple[int, Buckets]]


class Fusion(NamedTuple):
    """Templates apply to its `anchors`. The rest of its `region` is what they, or our op, could take in."""

    name: str
    sizes: Sizes
    traits: Mapping[str, Value]
    anchors: Sequence[Node]
    region: Sequence[Node]
    results: Sequence[Node]
    swap: Swap | None = None

    @property
    def device(self) -> torch.device:
        return value(self.results[0]).device  # type: ignore[no-any-return]


def fusions_of(graph: Graph) -> list[Fusion]:
    """In the order of their results."""
    order, found, taken = Order(graph), [], set[Node]()
    for find in (_gated, _anchored, _attention, _norm):
        for fusion in find(graph, order):
            if find is _attention or taken.isdisjoint(fusion.region):  # layers may share a mask
                is_possible = fusion.swap and fusion.swap.is_possible(order)
                found.append(fusion if is_possible else fusion._replace(swap=None))
                taken.update(fusion.region)
    real = [f for f in found if f.device.type in devices.TYPES and all(size for size, _ in f.sizes.values())]
    return sorted(real, key=lambda fusion: order.place[fusion.results[0]])


def _gated(graph: Graph, order: Order) -> Iterator[Fusion]:
    for node in graph.nodes:
        if swap := product_swaps.gated_linear(node, order):
            anchors = [step for step in swap.region if calls(step, *PRODUCTS)]
            sizes, traits = _of_product(anchors[0])
            traits["activation"] = swap.args[-1]
            yield Fusion("gated_mm", sizes, traits, anchors, swap.region, swap.results, swap)


def _anchored(graph: Graph, order: Order) -> Iterator[Fusion]:
    channels_last = adapter.prefers_channels_last(graph)
    for node in graph.nodes:
        if calls(node, *PRODUCTS, aten.convolution.default):
            name, epilogue = node.target.__name__.partition(".")[0].lstrip("_"), order.epilogue(node)
            sizes, traits = _of_product(node) if node.target in PRODUCTS else _of_convolution(node, channels_last)
            traits["epilogue"], region = (
                "+".join(dict.fromkeys(map(_origin, filter(is_arithmetic, epilogue)))),
                [node, *epilogue],
            )
            swap = product_swaps.linear(node, epilogue) if node.target in PRODUCTS else product_swaps.patches(node)
            yield Fusion(name, sizes, traits, [node], region, region[-1:], swap)
        elif (name := getattr(node.target, "__name__", "")) in FLEX:
            results = [user for user in node.users if isinstance(value(user), Tensor)]
            yield Fusion(name, *_of_flex(node), [node], order.sorted([node, *results]), order.sorted(results))


def _attention(graph: Graph, order: Order) -> Iterator[Fusion]:
    for node in graph.nodes:
        if swap := attention_swaps.attention(node, order):
            q, k, _, mask, is_causal, *_ = swap.args
            sizes, traits = _of_heads(q, k)
            kind = "boolean" if mask else "causal" if is_causal else ""
            traits |= {"mask": kind, "kernel": attention_swaps.ATTENTIONS[node.target], "repeated": k not in node.args}
            yield Fusion("attention", sizes, traits, [], swap.region, swap.results, swap)


def _norm(graph: Graph, order: Order) -> Iterator[Fusion]:
    for node in graph.nodes:
        if swap := norm_swaps.rms_norm(node, order):
            *rows, width = shape(swap.args[0])
            sizes: Sizes = {"M": (prod(rows), "pow2"), "N": (width, "exact")}
            yield Fusion(swap.op, sizes, _dtypes(*swap.args), [], swap.region, swap.results, swap)


def _origin(node: Node) -> str:
    """The op that the program called, which Inductor may have taken apart."""
    name = str(node.meta.get("original_aten") or node.target).split(".")[1]
    return "batch_norm" if "batch_norm" in name else name.strip("_")


def _dtypes(*args: Any) -> dict[str, Value]:
    tensors = [found for found in map(value, args) if isinstance(found, Tensor)]
    return shape_of({}, [str(tensor.dtype).removeprefix("torch.") for tensor in tensors])[0]


def layout_of(*matrices: Tensor) -> str:
    """As BLAS has it: `n` for dense rows and `t` for dense columns. `s` is neither."""
    return "".join("n" if m.stride(-1) == 1 else "t" if m.stride(-2) == 1 else "s" for m in matrices)


def _multiplies_in_tf32(operand: Tensor) -> bool:
    return operand.dtype == torch.float32 and tf32.uses_tf32()


def of_matrices(a: Tensor, b: Tensor) -> tuple[dict[str, tuple[int, Buckets]], dict[str, Value]]:
    (*batch, m, k), n = a.shape, b.shape[-1]
    sizes: dict[str, tuple[int, Buckets]] = {"M": (m, HALF_OCTAVES), "N": (n, "exact"), "K": (k, "exact")}
    traits: dict[str, Value] = _dtypes(a, b) | {"layout": layout_of(a, b), "tf32": _multiplies_in_tf32(a)}
    return ({"batch": (batch[0], HALF_OCTAVES)} if batch else {}) | sizes, traits


def _of_product(node: Node) -> tuple[Sizes, dict[str, Value]]:
    first = PRODUCTS[node.target]
    sizes, traits = of_matrices(*map(stand_in, node.args[first : first + 2]))
    return sizes, traits | {"adds": "" if not first else "bias" if value(node.args[0]).ndim == 1 else "matrix"}


def _of_convolution(node: Node, channels_last: bool) -> tuple[Sizes, dict[str, Value]]:
    named, (batch, channels, *pixels) = named_arguments(node), shape(node)
    x, weight = stand_in(node.args[0]), shape(named["weight"])
    window = {name: "x".join(map(str, named[name])) for name in ("stride", "padding", "dilation")}
    traits = {
        "kernel": "x".join(map(str, weight[2:])),
        **{
            name: "" if {*text.split("x")} == {"0" if name == "padding" else "1"} else text
            for name, text in window.items()
        },
        "groups": named["groups"] * (named["groups"] != 1),
        "transposed": named["transposed"],
        "bias": named["bias"] is not None,
        "channels_last": x.stride(1) == 1 or (x.ndim == 4 and channels_last),
        "tf32": x.dtype == torch.float32 and adapter.convolves_in_tf32(),
    }
    sizes: Sizes = {"M": (batch * prod(pixels), HALF_OCTAVES), "N": (channels, "exact"), "K": (weight[1], "exact")}
    return sizes, _dtypes(x) | traits


def _of_heads(q: Node, k: Node) -> tuple[Sizes, dict[str, Value]]:
    (batch, heads, length, size), (_, kv_heads, keys, _) = shape(q), shape(k)
    sizes: Sizes = {"B": (batch, "pow2"), "H": (heads, "exact"), "L": (length, HALF_OCTAVES), "S": (keys, HALF_OCTAVES)}
    return sizes, _dtypes(q) | {"D": size, "group": heads // max(kv_heads, 1)}


def block_mask_of(node: Node) -> Sequence[Any]:
    """Two lengths; four pairs of a count of blocks and their indices; and at its end, the blocks' sizes and a graph."""
    return next(arg for arg in node.args if isinstance(arg, tuple | list) and len(arg) > 10)


def _of_flex(node: Node) -> tuple[Sizes, dict[str, Value]]:
    q, k, v = (arg for arg in node.args[:3] if isinstance(arg, Node))
    sizes, traits = _of_heads(q, k)
    graphs = [getattr(node.graph.owning_module, str(n.target)) for n in node.all_input_nodes if n.op == "get_attr"]
    steps = [str(step.target) for graph in graphs for step in graph.graph.nodes if step.op == "call_function"]
    blocks = [str(min(size, 1024)) for size in block_mask_of(node)[-3:-1] if type(size) is int]
    mods = hashlib.sha256(" ".join(steps).encode()).hexdigest()[:8]
    traits |= {"Dv": shape(v)[-1], "blocks": "x".join(blocks), "mods": f"m{mods}"}
    return sizes, traits | {"tf32": _multiplies_in_tf32(value(q))}
