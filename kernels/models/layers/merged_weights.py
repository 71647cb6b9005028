"""Several linear layers of one input as one product. Their weights become neighbours in one allocation.

Each layer keeps its own tensors, so the `state_dict` is as it was, and whatever writes to them is seen. A program may
part them again, as `.to()` does, so every call looks whether they are still neighbours.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...adapter import buffers_of, children_of, is_watched, parameters_of, version_of
from ...quant.packing import BLOCK
from . import calls
from .overlays import TunedLinear, bare
from .quantized import QuantizedLinear


def can_merge(layers: Sequence[Any]) -> bool:
    kinds = {_kind(layer) for layer in layers}
    return len(kinds) == 1 and None not in kinds


def _kind(layer: Any) -> object:
    """What merged layers have in common. None for one that cannot be merged."""
    if type(layer) is TunedLinear and layer.weight.is_contiguous():
        return layer.weight.dtype, layer.weight.device, layer.bias is None
    if type(layer) is QuantizedLinear:
        weight = layer.weight
        # Tiles and blocks of rows must not straddle two layers.
        if weight.order is None and weight.shape[0] % BLOCK == 0 and not weight.scales.is_inference():
            return weight.form, weight.rounds_activations, weight.device, layer.bias is None
    return None


@torch.no_grad()
def merge(layers: Sequence[Any]) -> None:
    weights = [layer.weight.data if type(layer) is QuantizedLinear else layer.weight for layer in layers]
    for tensors in (weights, [layer.bias for layer in layers]):
        if tensors[0] is not None and _joined(*tensors) is None:
            with torch.inference_mode(tensors[0].is_inference()):
                parts = torch.cat([tensor.data for tensor in tensors]).split([*map(len, tensors)])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.data = part


def on_its_own(tensor: Any) -> Any:
    """The same memory, in a storage that holds no more than it."""
    if type(tensor) is not Tensor or tensor.is_meta or not tensor.is_contiguous():
        return tensor
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size()
    if storage.nbytes() == tensor.nbytes:
        return tensor
    return tensor.new_empty(0).set_(storage[start : start + tensor.nbytes], 0, tensor.shape, tensor.stride())


def _joined(first: Tensor, *others: Tensor) -> Tensor | None:
    """One view of them all, if they follow each other in the first one's storage."""
    start, size, rows, layout = first.data_ptr(), first.nbytes, first.shape[0], (first.dtype, first.stride())
    for other in others:
        if other is None or other.data_ptr() != start + size or (other.dtype, other.stride()) != layout:
            return None
        size, rows = size + other.nbytes, rows + other.shape[0]
    storage = first.untyped_storage()
    if start + size > storage.data_ptr() + storage.nbytes() or not first.is_contiguous():
        return None
    return first.as_strided((rows, *first.shape[1:]), layout[1])


def product(x: Tensor, layers: Sequence[Any], kept: dict[str, Any]) -> Sequence[Tensor] | None:
    """Each layer's result, or None if they must be called one by one. `kept` is the caller's, for what is copied."""
    if all(type(layer) is QuantizedLinear and not is_watched(layer) for layer in layers):
        packed = [children_of(layer)["weight"] for layer in layers]
        weights, sizes = [buffers_of(weight)["data"] for weight in packed], [weight.shape[0] for weight in packed]
        biases = [parameters_of(layer).get("bias") for layer in layers]
    else:
        packed, (weights, biases) = [], zip(*map(bare, layers), strict=True)  # type: ignore[assignment]
        if not all(type(weight) is torch.nn.Parameter for weight in weights):
            return None
        sizes = [weight.shape[0] for weight in weights]
    weight, bias = _joined(*weights), None if biases[0] is None else _joined(*biases)
    if weight is None or (bias is None and any(each is not None for each in biases)):
        kept.clear()
        return None
    if packed:
        y = calls.quant_linear(x, weight, _scales(packed, kept), bias, None, None, packed[0].rounds_activations)
    else:
        y = calls.linear(x, weight, bias, None, None)
    return None if y is None else y.split_with_sizes(sizes, -1)


def _scales(packed: Sequence[Any], kept: dict[str, Any]) -> Tensor:
    """A copy: those of groups have the layers' rows as their columns, so no view joins them."""
    scales = [buffers_of(weight)["scales"] for weight in packed]
    if kept.get("of") != (state := [(each.data_ptr(), version_of(each)) for each in scales]):
        kept.update(of=state, scales=torch.cat(scales, 0 if packed[0].form.in_blocks else -1), sources=scales)
    return kept["scales"]  # type: ignore[no-any-return]
