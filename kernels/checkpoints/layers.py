"""Reading one quantised layer's tensors. Each is named by what follows the layer's own name."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from tunedb import LayerScheme, UsageError

from ..quant.codes import Codes, coarsened
from ..quant.packing import BLOCK, SCHEMES
from ..quant.weights import QuantizedWeight
from ..tensors import cdiv
from .schemes import refuse

Tensors = Mapping[str, Tensor]
Unread = dict[str, Tensor]  # a reader takes out each tensor that it uses

SIGNS = "qweight", "weight_packed", "weight_scale", "weight_scale_inv"  # a layer that has one of these is quantised
# For rounding a layer's inputs and results. Here they keep their precision, or get scales as they come.
FOR_ACTIVATIONS = "input_scale", "input_zero_point", "output_scale", "output_zero_point", "activation_scale"
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight columns


def read(name: str, tensors: Tensors, n: int, k: int, scheme: LayerScheme) -> QuantizedWeight:
    """Every tensor must be one that the scheme has. The bias is left to the caller."""
    unread = {part: tensor for part, tensor in tensors.items() if part not in ("bias", *FOR_ACTIVATIONS)}
    try:
        given = _READERS[scheme.method](unread, n, k, scheme)
        if unread:
            raise unknown(min(unread))
        if given.codes.shape != (n, k):
            raise UsageError(f"its weight is {[*given.codes.shape]}, where the model has {[n, k]}")
        return QuantizedWeight.from_codes(
            *given[:4], zeros=given.zeros, g_idx=given.g_idx, round_activations=bool(scheme.activations)
        )
    except KeyError as error:
        raise UsageError(f"{name} lacks its {error.args[0]}, which its {scheme.method} config calls for") from error
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from error


def unknown(key: str) -> UsageError:
    return UsageError(
        f"tunedb does not know the tensor {key}, and without it the model may be wrong. "
        "Load the checkpoint with its own library"
    )


def fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned values in each word of the last dimension, from the lowest bits up."""
    if words.dtype != torch.int32:
        raise refuse(f"codes that are packed into {words.dtype}, and not int32")
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _bits(scheme: LayerScheme) -> int:
    return int(scheme.codes.removeprefix("int"))


def _matrix(unread: Unread, part: str) -> Tensor:
    tensor = unread.pop(part)
    if tensor.ndim != 2 or not tensor.numel():
        raise UsageError(f"its {part} is {[*tensor.shape]}, and no matrix")
    return tensor


def _groups_of_columns(unread: Unread, part: str, scheme: LayerScheme) -> Tensor | None:
    g_idx = unread.pop(part, None)
    if g_idx is not None and scheme.method == "compressed-tensors" and (g_idx == -1).all():  # its word for no order
        return None
    if g_idx is None and scheme.reordered:
        raise KeyError(part)
    return g_idx


def _gptq(unread: Unread, n: int, k: int, scheme: LayerScheme) -> Codes:
    bits, words = _bits(scheme), _matrix(unread, "qzeros")
    codes = _cut(fields(_matrix(unread, "qweight").t(), bits), k, bits)
    if scheme.layout == "gptq_by_word":
        words = words + (0x11111111 if bits == 4 else 0x01010101)
    zeros = _cut(fields(words, bits), n, bits).int()
    if scheme.layout == "gptq":
        zeros = (zeros + 1) % (1 << bits)
    # Many configs say `sym` of weights that are not, so only zero points that are all off by one show a fault.
    middle = 1 << bits - 1
    if scheme.symmetric and any((zeros == wrong).all() for wrong in (middle - 1, middle + 1)):
        raise UsageError(
            f"it is symmetric, but its qzeros stand for {int(zeros.max())} and not {middle}. "
            "The config's checkpoint_format may be wrong: it is gptq or gptq_v2"
        )
    scales = _scales(_matrix(unread, "scales").t(), n, k, scheme)
    return Codes(codes, scales, scheme.codes, scheme.group_size, zeros.t(), _groups_of_columns(unread, "g_idx", scheme))


def _awq(unread: Unread, n: int, k: int, scheme: LayerScheme) -> Codes:
    codes, zeros = (
        fields(_matrix(unread, part), 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).t()
        for part in ("qweight", "qzeros")
    )
    return Codes(codes, _scales(_matrix(unread, "scales").t(), n, k, scheme), "int4", scheme.group_size, zeros)


def _fp8(unread: Unread, n: int, k: int, scheme: LayerScheme) -> Codes:
    """Despite its name, `weight_scale_inv` is what the codes are multiplied by, except in GPTQModel's."""
    is_inverse = "weight_scale_inv" in unread or scheme.scales_divide
    scales = _scales(unread.pop("weight_scale_inv" if is_inverse else "weight_scale"), n, k, scheme)
    if scheme.scales_divide:
        scales = scales.float().reciprocal()
    return Codes(unread.pop("weight"), scales, "fp8", scheme.group_size)


def _compressed(unread: Unread, n: int, k: int, scheme: LayerScheme) -> Codes:
    """Its codes and zero points are signed, and are packed with half their range added."""
    is_packed = scheme.codes != "fp8" and ("weight_packed" in unread or "weight" not in unread)
    codes = _signed(_matrix(unread, "weight_packed"), k, scheme) if is_packed else unread.pop("weight")
    if scheme.codes != "fp8" and codes.dtype != torch.int8:
        raise UsageError(f"its weight is in {codes.dtype}, where {scheme.codes} is stored in torch.int8")
    if (shape := unread.pop("weight_shape", None)) is not None and shape.tolist() != [n, k]:
        raise UsageError(f"its weight_shape is {shape.tolist()}, where the model has {[n, k]}")
    zeros: Tensor | int = 0
    if scheme.symmetric is False or "weight_zero_point" in unread:
        stored = unread.pop("weight_zero_point")
        is_in_words = is_packed and stored.dtype == torch.int32 and stored.ndim == 2
        zeros = _signed(stored.t(), n, scheme).t().int() if is_in_words else stored.float()
        if scheme.symmetric and zeros.any():
            raise UsageError("its config says that it is symmetric, but its weight_zero_point is not 0")
        if not zeros.any():
            zeros = 0
    g_idx = _groups_of_columns(unread, "weight_g_idx", scheme)
    scales = _scales(unread.pop("weight_scale"), n, k, scheme)
    if isinstance(zeros, Tensor) and zeros.squeeze().shape != scales.squeeze().shape:
        raise UsageError(f"its zero points are {[*zeros.shape]}, and its scales {[*scales.shape]}")
    return coarsened(Codes(codes, scales, scheme.codes, scheme.group_size, zeros, g_idx))


def _signed(words: Tensor, length: int, scheme: LayerScheme) -> Tensor:
    bits = _bits(scheme)
    return _cut(fields(words, bits), length, bits).view(torch.int8) + -(1 << bits - 1)


def _cut(values: Tensor, length: int, bits: int) -> Tensor:
    """Less the padding of its last word. Any more than that is left for the check of the shape."""
    return values[:, :length] if values.shape[1] == cdiv(length * bits, 32) * 32 // bits else values


def _scales(scales: Tensor, n: int, k: int, scheme: LayerScheme) -> Tensor:
    """Blocks of another size than the layout's own become groups."""
    if not scales.is_floating_point():
        raise refuse(f"scales in {scales.dtype}")
    shape = cdiv(n, scheme.block_rows), cdiv(k, scheme.group_size or k)
    if (scheme.group_size and scales.shape != shape) or (scheme.strategy == "channel" and scales.numel() != n):
        raise UsageError(f"these codes need scales of shape {[*shape]}; got {[*scales.shape]}")
    if scheme.block_rows == 1 or (scheme.codes == "fp8" and scheme.block_rows == scheme.group_size == BLOCK):
        return scales
    return scales.float().repeat_interleave(scheme.block_rows, 0)[:n]


_READERS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "compressed-tensors": _compressed}


def guessed_scheme(tensors: Tensors, n: int, k: int, rounds_activations: bool) -> LayerScheme:
    """That of a layer in compressed-tensors' form, from its shapes alone. A state_dict has no config beside it."""
    scales, packed = tensors["weight_scale"], tensors.get("weight_packed")
    if packed is not None:
        codes = "int4" if packed.shape[-1] == cdiv(k, 8) else "int8"
    else:
        codes = "fp8" if tensors.get("weight", scales).dtype == SCHEMES["fp8"] else "int8"
    strategy = "tensor" if scales.numel() == 1 else "channel"
    scheme = LayerScheme("compressed-tensors", codes, strategy, activations=codes if rounds_activations else None)
    if scales.shape == (cdiv(n, BLOCK), cdiv(k, BLOCK)) and len(scales) != n and scales.numel() > 1:
        return replace(scheme, strategy="block", group_size=BLOCK, block_rows=BLOCK)
    groups = scales.shape[1] if scales.ndim == 2 else 1
    if k % groups:
        raise UsageError(f"{groups} groups do not divide rows of {k} values, so their size cannot be told")
    return replace(scheme, strategy="group", group_size=k // groups) if groups > 1 else scheme
