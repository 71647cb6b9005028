"""Writing packed weights as compressed-tensors, which `transformers` and vLLM read."""

from math import gcd
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quant.codes import Codes
from ..quant.weights import QuantizedWeight, codes_of


class Kind(NamedTuple):
    """What the layers of one of the config's groups have in common."""

    codes: str
    group_size: int | None
    in_blocks: bool
    has_zeros: bool
    is_reordered: bool
    rounds_activations: bool

    @property
    def layout(self) -> str:
        if self.codes == "fp8":
            return "float-quantized" if self.rounds_activations else "naive-quantized"
        return "int-quantized" if self.rounds_activations else "pack-quantized"


def written(weight: QuantizedWeight, parts: int = 1) -> tuple[Kind, list[dict[str, Tensor]]]:
    """Its tensors, on the CPU, for each of so many layers that its rows are divided among."""
    given, (_, k), form = codes_of(weight), weight.shape, weight.form
    # The format has no short last group, so such rows get smaller groups, whose scales repeat.
    size = form.group_size and (
        form.group_size if form.in_blocks or given.g_idx is not None else gcd(form.group_size, k)
    )
    has_zeros = isinstance(given.zeros, Tensor) and bool(given.zeros.any())
    kind = Kind(form.scheme, size, form.in_blocks, has_zeros, given.g_idx is not None, weight.rounds_activations)
    codes, scales = (x.cpu().chunk(parts) for x in given[:2])
    zeros: Any = given.zeros.cpu().chunk(parts) if isinstance(given.zeros, Tensor) else [given.zeros] * parts
    layers = (given._replace(codes=c, scales=s, zeros=z) for c, s, z in zip(codes, scales, zeros, strict=True))
    return kind, [_tensors(layer, kind) for layer in layers]


def _tensors(given: Codes, kind: Kind) -> dict[str, Tensor]:
    def split(values: Any) -> Tensor:
        if kind.group_size == given.group_size:
            return values  # type: ignore[no-any-return]
        return values[:, torch.arange(0, given.codes.shape[1], kind.group_size or 1) // (given.group_size or 1)]  # type: ignore[no-any-return]

    found = {"weight_scale": split(given.scales)}
    if kind.layout == "pack-quantized":
        bits = int(kind.codes.removeprefix("int"))
        found |= {"weight_packed": _words(given.codes, bits), "weight_shape": torch.tensor(given.codes.shape)}
        found |= {"weight_zero_point": _words(split(given.zeros).t(), bits).t()} if kind.has_zeros else {}
    else:
        found["weight"] = given.codes
    found |= {} if given.g_idx is None else {"weight_g_idx": given.g_idx.cpu()}
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in found.items()}


def _words(signed: Tensor, bits: int) -> Tensor:
    octets = F.pad((signed.short() + (1 << bits - 1)).to(torch.uint8), (0, -signed.shape[1] % (32 // bits)))
    octets = octets if bits == 8 else octets[:, ::2] | octets[:, 1::2] << 4
    return octets.flatten().view(torch.int32).view(len(signed), -1)
