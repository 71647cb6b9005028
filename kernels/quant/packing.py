"""Version 1 of the packed layout, in plain PyTorch. docs/ops.md describes it; stored weights depend on every detail."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import cdiv

VERSION = 1
SCHEMES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.int16}  # and the dtype of their data
GROUP_SIZES = (32, 64, 128)
TILE_N, TILE_K, WORDS = 64, 128, 32  # int4 is stored in tiles, whose rows are so many words of four values each
_TINY = 2.0**-100  # the scale of a row of zeros


def name_of(scheme: str, group_size: int | None) -> str:
    """The value of `quant_linear`'s trait `weights`, such as `int8` or `int4_g128`."""
    return f"{scheme}_g{group_size}" if group_size else scheme


def shapes(scheme: str, n: int, k: int, group_size: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the data, and of the scales."""
    if group_size is None:
        return (n, k), (n,)
    return (cdiv(n, TILE_N), cdiv(k, TILE_K), TILE_N, WORDS), (cdiv(k, TILE_K) * TILE_K // group_size, n)


def pack_8_bit(w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = (w.abs().amax(1) / largest).clamp_min(_TINY)
    values = (w / scales[:, None]).clamp(-largest, largest)
    return (values.round() if dtype == torch.int8 else values).to(dtype), scales


def pack_4_bit(w: Tensor, group_size: int, zero_points: bool) -> tuple[Tensor, Tensor]:
    n, k = w.shape
    groups = F.pad(w, (0, -k % TILE_K, 0, -n % TILE_N)).unflatten(1, (-1, group_size))
    low, high = groups.amin(2, True).clamp_max(0), groups.amax(2, True).clamp_min(0)
    step = (high / 15 - low / 15 if zero_points else high.maximum(-low) / 7.5).clamp_min(_TINY)
    zeros = (-low / step).round().clamp(0, 15).int() if zero_points else 8
    scales = ((step.view(torch.int32) & ~15) + 16 + zeros).view(torch.float32)
    nibbles = ((groups / scales).round() + zeros).clamp(0, 15).int().view(-1, TILE_N, cdiv(k, TILE_K), 4, WORDS)
    words = (nibbles << _shifts(w.device)).sum(3).to(torch.int16)
    return words.transpose(1, 2), scales[:n, :, 0].t()


def unpack(data: Tensor, scales: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    """The weights [N, K] that data and scales stand for."""
    if data.ndim == 2:
        return (data.to(scales.dtype) * scales[:, None]).to(dtype)
    (groups, n), padded_k = scales.shape, data.shape[1] * TILE_K
    rows = data.transpose(1, 2).flatten(0, 1)[:n, :, None]
    nibbles = (rows >> _shifts(data.device).short() & 15).reshape(n, groups, padded_k // max(groups, 1))
    zeros = scales.float().view(torch.int32).t()[..., None] & 15
    return ((nibbles - zeros) * scales.t()[..., None]).flatten(1)[:, :k].to(dtype).contiguous()


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 16, 4, dtype=torch.int32, device=device)[:, None]
