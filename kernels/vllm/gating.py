"""A feed-forward's first product and its activation, in one launch where that is faster."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.utils.torch_utils import direct_register_custom_op

from ..gemm import gated_linear
from ..quant import quant_gated_linear
from ..quant.packing import BLOCK, form_of, rows_of
from . import markers, races
from .gated_product import product_then_gate
from .server import Part, Server, doublings, up_to

KIND = "gated activation"


def gated(x: Tensor, data: Tensor, scales: Tensor | None, activation: str, round_x: bool) -> Tensor:
    """The weight has the gate's rows, and then the others."""
    if scales is None:
        op, args = gated_linear.op, (x, *data.chunk(2), activation)
    elif rows_of(data, scales) % (2 * BLOCK):  # a tile would straddle the halves
        return product_then_gate(x, data, scales, activation, round_x)
    else:
        form = form_of(data, scales, x.shape[-1])
        (gate, up), (of_gate, of_up) = data.chunk(2), scales.chunk(2, 0 if form and form.in_blocks else -1)
        op, args = quant_gated_linear.op, (x, gate, of_gate, up, of_up, activation, round_x)
    if races.wins(op.name, op.describe(*args)):
        return op(*args)  # type: ignore[no-any-return]
    return product_then_gate(x, data, scales, activation, round_x)


def _fake(x: Tensor, data: Tensor, scales: Tensor | None, activation: str, round_x: bool) -> Tensor:
    both = len(data) if scales is None else rows_of(data, scales)
    return x.new_empty((*x.shape[:-1], both // 2))


direct_register_custom_op("gated", gated, fake_impl=_fake, target_lib=markers.LIBRARY)


def parts(modules: Sequence[nn.Module], products: Iterable[Part], server: Server) -> Iterator[Part]:
    """Those that the graph is likely to show: a merged product and an activation, in one module."""
    by_layer = {part.module: part for part in products if part.op}
    shared = {inner for module in modules if isinstance(module, SharedExperts) for inner in module.modules()}
    for module in modules:
        activations = [child for child in module.children() if type(child) in (SiluAndMul, GeluAndMul)]
        layers = [child for child in module.children() if isinstance(child, MergedColumnParallelLinear)]
        if len(activations) == len(layers) == 1 and layers[0] in by_layer:
            part = _part(by_layer[layers[0]], activations[0], server)
            yield Part(KIND, "a shared expert is not compiled") if module in shared else part


def _part(product: Part, activation: Any, server: Server) -> Part:
    if not server.is_compiled or activation.enabled():
        return Part(KIND, "it is not compiled")
    if server.has_lora or getattr(product.module, "bias", None) is not None:
        return Part(KIND, "something is added to the product")
    assert product.shape and product.op
    op = "gated_linear" if product.op == "linear" else "quant_gated_linear"
    shape = _halved(product.shape) | {"M": up_to(server.rows)}
    shape["activation"] = "silu" if type(activation) is SiluAndMul else markers.gelu_name(activation)
    if op == "quant_gated_linear" and shape["N"] % BLOCK:
        return Part(KIND, f"its width is no multiple of {BLOCK}")
    sizes = [shape | {"M": rows} for rows in doublings(product.rows)]
    reason = product.reason or races.reason_to_leave(op, sizes)
    return Part(KIND, reason, op, shape, races.RIVAL, activation, product.rows)


def _halved(shape: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in shape.items() if name != "bias"} | {"N": shape["N"] // 2}
