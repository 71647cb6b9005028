"""Reading one quantised layer's tensors. Each is named by what follows the layer's own name."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tunedb import UsageError

from ..quant.codes import Codes, coarsened
from ..quant.packing import BLOCK, SCHEMES
from ..quant.weights import QuantizedWeight
from ..tensors import cdiv
from .config import Scheme, refuse

Tensors = Mapping[str, Tensor]

SIGNS = "qweight", "weight_packed", "weight_scale", "weight_scale_inv"  # a layer that has one of these is quantised
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight columns


def read(name: str, tensors: Tensors, n: int, k: int, scheme: Scheme) -> QuantizedWeight:
    try:
        given = _READERS[scheme.method](tensors, n, k, scheme)
        if given.codes.shape != (n, k):
            raise UsageError(f"its weight is {[*given.codes.shape]}, where the model has {[n, k]}")
        return QuantizedWeight.from_codes(
            *given[:4], zeros=given.zeros, g_idx=given.g_idx, round_activations=scheme.rounds_activations
        )
    except KeyError as error:
        raise UsageError(f"{name} lacks its {error.args[0]}, which {scheme.method} has") from error
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from error


def fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned values in each word of the last dimension, from the lowest bits up."""
    if words.dtype != torch.int32:
        raise refuse(f"codes that are packed into {words.dtype}, and not int32")
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _bits(scheme: Scheme) -> int:
    return int(scheme.codes.removeprefix("int"))


def _gptq(tensors: Tensors, n: int, k: int, scheme: Scheme) -> Codes:
    bits, words = _bits(scheme), tensors["qzeros"]
    ones = 0x11111111 if bits == 4 else 0x01010101
    zeros = fields(words + ones if scheme.zeros == "word less ones" else words, bits).int()
    zeros = (zeros + (scheme.zeros == "each less one")) % (1 << bits)
    codes = _cut(fields(tensors["qweight"].t(), bits), k, bits)
    return Codes(codes, tensors["scales"].t(), scheme.codes, scheme.group_size, zeros[:, :n].t(), tensors.get("g_idx"))


def _awq(tensors: Tensors, n: int, k: int, scheme: Scheme) -> Codes:
    codes, zeros = (
        fields(tensors[name], 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).t() for name in ("qweight", "qzeros")
    )
    return Codes(codes, tensors["scales"].t(), "int4", scheme.group_size, zeros)


def _fp8(tensors: Tensors, n: int, k: int, scheme: Scheme) -> Codes:
    """Despite its name, `weight_scale_inv` is what the codes are multiplied by."""
    scales = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"]
    return Codes(tensors["weight"], _by_row(scales, n, k, scheme), "fp8", scheme.group_size)


def _compressed(tensors: Tensors, n: int, k: int, scheme: Scheme) -> Codes:
    """Its codes and zero points are signed, and are packed with half their range added."""
    zeros: Tensor | int = 0
    if "weight_packed" in tensors:
        middle = 1 << _bits(scheme) - 1
        codes = _cut(fields(tensors["weight_packed"], _bits(scheme)), k, _bits(scheme)).view(torch.int8) + -middle
    else:
        codes = tensors["weight"]
    if (stored := tensors.get("weight_zero_point")) is not None and scheme.codes != "fp8":
        is_packed = "weight_packed" in tensors and stored.dtype == torch.int32
        zeros = fields(stored.t(), _bits(scheme))[:, :n].t().int() - middle if is_packed else stored
    g_idx = tensors.get("weight_g_idx")
    g_idx = None if g_idx is None or (g_idx < 0).any() else g_idx  # -1 stands for no order
    scales = _by_row(tensors["weight_scale"], n, k, scheme)
    return coarsened(Codes(codes, scales, scheme.codes, scheme.group_size, zeros, g_idx))


def _cut(codes: Tensor, k: int, bits: int) -> Tensor:
    """Less the padding of its last word. Any more than that is left for the check of the shape."""
    return codes[:, :k] if codes.shape[1] == cdiv(k * bits, 32) * 32 // bits else codes


def _by_row(scales: Tensor, n: int, k: int, scheme: Scheme) -> Tensor:
    """Blocks of another size than the layout's own become groups."""
    if not scales.is_floating_point():
        raise refuse(f"scales in {scales.dtype}")
    is_own = scheme.codes == "fp8" and scheme.block_rows == scheme.group_size == BLOCK
    if scheme.block_rows == 1 or is_own or scales.shape[:1] != (cdiv(n, scheme.block_rows),):
        return scales
    return scales.float().repeat_interleave(scheme.block_rows, 0)[:n]


_READERS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "compressed-tensors": _compressed}


def guessed_scheme(tensors: Tensors, n: int, k: int) -> Scheme:
    """That of a layer in compressed-tensors' form, from its shapes alone. A state_dict has no config beside it."""
    scales, packed = tensors["weight_scale"], tensors.get("weight_packed")
    if packed is None:
        codes = "fp8" if tensors["weight"].dtype == SCHEMES["fp8"] else "int8"
    else:
        codes = "int4" if packed.shape[-1] == cdiv(k, 8) else "int8"
    if (
        scales.ndim == 2
        and scales.shape == (cdiv(n, BLOCK), cdiv(k, BLOCK))
        and len(scales) != n
        and scales.numel() > 1
    ):
        return Scheme("compressed-tensors", codes, BLOCK, BLOCK)
    groups = scales.shape[1] if scales.ndim == 2 else 1
    if k % groups:
        raise UsageError(f"{groups} groups do not divide rows of {k} values, so their size cannot be told")
    return Scheme("compressed-tensors", codes, k // groups if groups > 1 else None)
