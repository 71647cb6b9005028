"""Writing packed weights as compressed-tensors, which `transformers` and vLLM read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import gcd
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quant.codes import Codes
from ..quant.packing import BLOCK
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


def config_of(kinds: Mapping[str, Kind], others: Iterable[str]) -> dict[str, Any]:
    """`others` names the layers that are not quantised. The commonest kind is that of every layer not named."""
    names = defaultdict(list)
    for name, kind in kinds.items():
        names[kind].append(name)
    ranked = sorted(names, key=lambda kind: -len(names[kind]))
    groups = [{"targets": names[kind] if place else ["Linear"], **_group(kind)} for place, kind in enumerate(ranked)]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts := {kind.layout for kind in names}) == 1 else "mixed-precision",
        "config_groups": {f"group_{place}": group for place, group in enumerate(groups)},
        "ignore": [*others],
    }


def _group(kind: Kind) -> dict[str, Any]:
    numbers = {"type": "float" if kind.codes == "fp8" else "int", "num_bits": 4 if kind.codes == "int4" else 8}
    by_group = {"strategy": "group", "group_size": kind.group_size}
    weights: dict[str, Any] = {**(by_group if kind.group_size else {"strategy": "channel"})}
    if kind.in_blocks:
        weights = {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
    weights |= {**numbers, "symmetric": not kind.has_zeros, "dynamic": False}
    weights |= {"actorder": "group"} if kind.is_reordered else {}
    inputs = {**numbers, **(by_group if kind.in_blocks else {"strategy": "token"}), "symmetric": True, "dynamic": True}
    return {"format": kind.layout, "weights": weights, "input_activations": inputs if kind.rounds_activations else None}
