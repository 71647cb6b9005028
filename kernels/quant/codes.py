"""Between the packed layout, and codes and scales as other programs hold them. Nothing is rounded either way."""

from typing import NamedTuple

import torch
from torch import Tensor

from tunedb import UsageError

from ..tensors import cdiv
from . import packing
from .packing import BLOCK, GROUP_SIZES, SCHEMES, TILE_K, TILE_N, Form

CHUNK = 1 << 24  # values worked on at once, which bounds the temporary memory


class Codes(NamedTuple):
    """w[n, k] = (codes[n, k] - zeros[n, g]) * scales[n, g], where g is g_idx[k], or else k // group_size."""

    codes: Tensor
    scales: Tensor
    scheme: str
    group_size: int | None = None
    zeros: Tensor | int = 0
    g_idx: Tensor | None = None


class Packed(NamedTuple):
    form: Form
    data: Tensor
    scales: Tensor
    low_bits: Tensor | None = None  # of int4's scales, whose own hold the zero points
    order: Tensor | None = None  # the column of the weights that each column of `data` is


def rows_at_once(k: int) -> int:
    return TILE_N * max(1, CHUNK // (TILE_N * k))


def pack(given: Codes, size: int | None = None) -> Packed:
    """With `size`, in groups of so many values, which must divide the given ones. By default in the largest."""
    codes, scheme, (n, k) = given.codes, given.scheme, _checked(given)
    group = min(given.group_size or k, k)
    scales, order = given.scales.to(codes.device, torch.float32), _order(given.g_idx, group, codes)
    if scheme == "fp8" and given.group_size == BLOCK and scales.shape == (cdiv(n, BLOCK), cdiv(k, BLOCK)) != (n, 1):
        if size is None:
            return Packed(Form("fp8", BLOCK, True), codes if order is None else codes[:, order], scales, None, order)
        scales = scales.repeat_interleave(BLOCK, 0)[:n]
    zeros = torch.as_tensor(given.zeros, device=codes.device)
    scales, zeros = (_by_group(name, x, n, cdiv(k, group)) for name, x in (("scales", scales), ("zeros", zeros)))
    is_by_row = size is None and group == k and scheme != "int4"
    size = size or next((size for size in GROUP_SIZES[::-1] if group % size == 0 or group == k), 0)
    if not size:
        raise UsageError(f"a group_size must be a multiple of 32, or the whole row; got {group}")
    form = Form(scheme, None if is_by_row else size)
    if form.group_size:  # the layout's own groups, to the end of its last tile
        places = (torch.arange(0, cdiv(k, TILE_K) * TILE_K, size, device=codes.device).clamp_max(k - 1) // group).long()
        scales, zeros = scales[:, places], zeros[:, places].int()
    if scheme == "int4":
        offset = 8 * bool(not codes.is_meta and (codes.min() < 0 or zeros.min() < 0))
        zeros = _within(zeros + offset, 0, 15, "the zero points of int4")
    parts = []
    for start in range(0, n, rows := rows_at_once(k)):
        part = codes[start : start + rows] if order is None else codes[start : start + rows, order]
        if scheme == "int4":
            part = packing.pack_nibbles(_within(part.int() + offset, 0, 15, "the codes of int4"))
        elif scheme == "int8":
            less = zeros[start : start + rows].repeat_interleave(form.group_size or k, 1)[:, :k]
            part = _within(part.int() - less, -128, 127, "int8's codes, less their zero points,").to(torch.int8)
        parts.append(part)
    data = torch.cat(parts) if parts[1:] else parts[0]
    if scheme != "int4":
        return Packed(form, data, scales.t() if form.group_size else scales[:, 0], None, order)
    displaced = packing.low_bits(scales.contiguous()).t().to(torch.uint8)
    return Packed(form, data, packing.with_low_bits(scales.contiguous(), zeros).t(), displaced, order)


def unpack(packed: Packed, k: int) -> Codes:
    """Codes and zero points are signed. Blocks keep their scales; all else has one for each row and group."""
    form, data, scales, displaced, order = packed
    n, groups = packing.rows_of(data, scales), cdiv(k, form.group_size or k)
    zeros: Tensor | int = 0
    if form.scheme == "int4":
        zeros = (packing.low_bits(scales).t()[:, :groups] - 8).to(torch.int8)
        scales = scales if displaced is None else packing.with_low_bits(scales, displaced.int())
        data = (packing.unpack_nibbles(data, 0, n)[:, :k] - 8).to(torch.int8)
    if not form.in_blocks:
        scales = packing.by_row(packed.data, scales, k, 0, n)[:, :groups]
    places = None if order is None else order.argsort()
    g_idx = None if places is None else (places // (form.group_size or k)).int()
    return Codes(data if places is None else data[:, places], scales, form.scheme, form.group_size, zeros, g_idx)


def dequantize(given: Codes, dtype: torch.dtype) -> Tensor:
    (n, k), scales = given.codes.shape, given.scales
    columns = torch.arange(k, device=scales.device) // (given.group_size or k) if given.g_idx is None else given.g_idx
    scales = scales if len(scales) == n else scales.repeat_interleave(BLOCK, 0)[:n]
    zeros = given.zeros[:, columns] if isinstance(given.zeros, Tensor) else given.zeros
    return ((given.codes.float() - zeros) * scales[:, columns]).to(dtype)


def coarsened(given: Codes) -> Codes:
    """With the largest groups that stand for the same weights. A writer may have had to split them."""
    (n, k), group = given.codes.shape, given.group_size
    if not group or given.g_idx is not None or given.scales.shape != (n, cdiv(k, group)):
        return given
    for size in (size for size in GROUP_SIZES[::-1] if size > group and size % group == 0):
        tensors = [x for x in (given.scales, given.zeros) if isinstance(x, Tensor)]
        fewer = [x[:, :: size // group] for x in tensors]
        if all(
            a.repeat_interleave(size // group, 1)[:, : b.shape[1]].equal(b) for a, b in zip(fewer, tensors, strict=True)
        ):
            return given._replace(scales=fewer[0], zeros=fewer[1] if fewer[1:] else given.zeros, group_size=size)
    return given


def _checked(given: Codes) -> tuple[int, int]:
    codes, scheme = given.codes, given.scheme
    if scheme not in [*SCHEMES]:
        raise UsageError(f"from_codes has no scheme {scheme!r}; it takes {', '.join(map(repr, SCHEMES))}")
    is_typed = (
        codes.dtype == SCHEMES["fp8"] if scheme == "fp8" else not (codes.is_floating_point() or codes.is_complex())
    )
    if codes.ndim != 2 or not codes.numel() or not is_typed:
        kind = SCHEMES["fp8"] if scheme == "fp8" else "an integer dtype"
        raise UsageError(f"{scheme} needs codes of shape [N, K] in {kind}; got {[*codes.shape]} in {codes.dtype}")
    if given.group_size is not None and (type(given.group_size) is not int or given.group_size < 1):
        raise UsageError(f"a group_size must be a multiple of 32, or None for the whole row; got {given.group_size!r}")
    if not given.scales.is_meta and not given.scales.float().isfinite().all():
        raise UsageError("the scales hold NaN or an infinity")
    zeros = torch.as_tensor(given.zeros, device="cpu" if isinstance(given.zeros, int) else None)
    if not zeros.is_meta and (zeros.any() if scheme == "fp8" else zeros.is_floating_point() and zeros.frac().any()):
        raise UsageError("zero points must be whole numbers, and fp8 has none")
    return codes.shape[0], codes.shape[1]


def _by_group(name: str, values: Tensor, n: int, groups: int) -> Tensor:
    if values.numel() == 1 or (groups == 1 and values.shape == (n,)):
        return values.reshape(-1, 1).expand(n, groups)
    if values.shape != (n, groups):
        raise UsageError(f"these codes need {name} of shape [{n}, {groups}], or one for all; got {[*values.shape]}")
    return values


def _within(values: Tensor, low: int, high: int, what: str) -> Tensor:
    if not values.is_meta and (values.min() < low or values.max() > high):
        raise UsageError(f"{what} must span at most {high - low + 1} values, from 0 or around it; they span more")
    return values


def _order(g_idx: Tensor | None, group: int, codes: Tensor) -> Tensor | None:
    """The columns by group, unless they are so already."""
    if g_idx is None:
        return None
    groups, order = g_idx.to(codes.device).sort(stable=True)
    places = torch.arange(codes.shape[1], device=codes.device)
    if groups.shape != places.shape or not groups.long().equal(places // group):
        raise UsageError(f"g_idx must give each of the {len(places)} columns a group, and each group {group} columns")
    return None if order.equal(places) else order.int()
