"""The packed layout, in plain PyTorch. docs/packing.md describes it; stored weights depend on every detail."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import cdiv

SCHEMES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.int16}  # and the dtype of their data
GROUP_SIZES = (32, 64, 128)
BLOCK = 128  # the side of a square of fp8 values that share a scale
TILE_N, TILE_K, WORDS = 64, 128, 32  # int4 is stored in tiles, whose rows are so many words of four values each
_TINY = 2.0**-100  # the scale of a row of zeros


class Form(NamedTuple):
    """A scheme, and what shares a scale: a row, a group of a row, or such groups of BLOCK rows."""

    scheme: str
    group_size: int | None = None
    in_blocks: bool = False

    @property
    def name(self) -> str:
        """The value of the ops' trait `weights`."""
        return self.scheme + ("_block" if self.in_blocks else f"_g{self.group_size}" if self.group_size else "")

    @property
    def takes_8_bit_x(self) -> bool:
        return self.in_blocks or not self.group_size

    def shapes(self, n: int, k: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the data, and of the scales."""
        data = (cdiv(n, TILE_N), cdiv(k, TILE_K), TILE_N, WORDS) if self.scheme == "int4" else (n, k)
        if self.in_blocks:
            return data, (cdiv(n, BLOCK), cdiv(k, BLOCK))
        return data, (cdiv(k, TILE_K) * TILE_K // self.group_size, n) if self.group_size else (n,)


_ALL = [Form("int8"), Form("fp8"), *(Form(s, size) for s in ("int4", "int8", "fp8") for size in GROUP_SIZES)]
FORMS = {form.name: form for form in (*_ALL, Form("fp8", BLOCK, True))}


def rows_of(data: Tensor, scales: Tensor) -> int:
    return data.shape[0] if data.ndim == 2 else scales.shape[-1]


def form_of(data: Tensor, scales: Tensor, k: int) -> Form | None:
    """None unless they are the packed weights of rows of k values."""
    if scales.dtype != torch.float32 or not scales.ndim or not scales.numel():
        return None
    n, forms = rows_of(data, scales), (form for form in FORMS.values() if SCHEMES[form.scheme] == data.dtype)
    return next((form for form in forms if form.shapes(n, k) == (data.shape, scales.shape)), None)


def round_8_bit(w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = (w.abs().amax(1) / largest).clamp_min(_TINY)
    values = (w / scales[:, None]).clamp(-largest, largest)
    return (values.round() if dtype == torch.int8 else values).to(dtype), scales


def round_4_bit(w: Tensor, group_size: int, zero_points: bool) -> tuple[Tensor, Tensor]:
    n, k = w.shape
    groups = F.pad(w, (0, -k % TILE_K, 0, -n % TILE_N)).unflatten(1, (-1, group_size))
    low, high = groups.amin(2, True).clamp_max(0), groups.amax(2, True).clamp_min(0)
    step = (high / 15 - low / 15 if zero_points else high.maximum(-low) / 7.5).clamp_min(_TINY)
    zeros = (-low / step).round().clamp(0, 15).int() if zero_points else 8
    scales = with_low_bits((step.view(torch.int32) + 16).view(torch.float32), zeros)
    return pack_nibbles(((groups / scales).round() + zeros).clamp(0, 15).flatten(1)), scales[:n, :, 0].t()


def low_bits(scales: Tensor) -> Tensor:
    """Where int4 keeps each group's zero point."""
    return scales.float().view(torch.int32) & 15


def with_low_bits(scales: Tensor, bits: Tensor | int) -> Tensor:
    return (scales.view(torch.int32) & ~15 | bits).view(torch.float32)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    n, k = nibbles.shape
    padded = F.pad(nibbles.to(torch.int16), (0, -k % TILE_K, 0, -n % TILE_N))
    planes = padded.view(-1, TILE_N, cdiv(k, TILE_K), 4, WORDS) << _shifts(nibbles.device)
    return planes.sum(3, dtype=torch.int16).transpose(1, 2)


def unpack_nibbles(data: Tensor, start: int, stop: int) -> Tensor:
    """Of those rows, with the padding of K."""
    tiles = data[start // TILE_N : cdiv(stop, TILE_N)]
    rows = tiles.transpose(1, 2).flatten(0, 1)[start % TILE_N : start % TILE_N + stop - start, :, None]
    return (rows >> _shifts(data.device) & 15).flatten(1)


def by_row(data: Tensor, scales: Tensor, k: int, start: int, stop: int) -> Tensor:
    """The scales of those rows, as [rows, groups]."""
    if scales.ndim == 1:
        return scales[start:stop, None]
    if data.ndim == 2 and scales.shape == FORMS["fp8_block"].shapes(len(data), k)[1]:
        return scales[torch.arange(start, stop, device=scales.device) // BLOCK]
    return scales[:, start:stop].t()


def unpack(data: Tensor, scales: Tensor, k: int, dtype: torch.dtype, rows: tuple[int, int] | None = None) -> Tensor:
    """The weights [N, K] that data and scales stand for, or those from one row up to another."""
    start, stop = rows or (0, rows_of(data, scales))
    factors = by_row(data, scales, k, start, stop)[..., None]
    if scales.ndim == 1:
        return (data[start:stop].to(scales.dtype) * factors[:, 0]).to(dtype)
    if data.ndim == 2:
        values = F.pad(data[start:stop].to(scales.dtype), (0, -k % TILE_K)).unflatten(1, (factors.shape[1], -1))
    else:
        values = unpack_nibbles(data, start, stop).unflatten(1, (factors.shape[1], -1)) - low_bits(factors)
    return torch.mul(values, factors).flatten(1)[:, :k].to(dtype).contiguous()


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 16, 4, dtype=torch.int16, device=device)[:, None]
