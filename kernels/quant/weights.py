"""`quantize`, and the module that holds its result."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tunedb import UsageError

from ..adapter import KeepsDtypes
from . import packing
from .packing import GROUP_SIZES, SCHEMES, TILE_N, VERSION

CHUNK = 1 << 24  # values quantised at once, which bounds the temporary memory


class _Header(NamedTuple):
    scheme: str
    n: int
    k: int
    group_size: int | None

    def __str__(self) -> str:
        return f"{self.n} x {self.k} {self.scheme}" + (f" in groups of {self.group_size}" if self.group_size else "")


class QuantizedWeight(KeepsDtypes):
    """A packed weight for `quant_linear`. Make one with `quantize` or `from_state_dict`.

    It is a module whose state is the tensors `header`, `data` and `scales`, so it is saved, loaded and moved with the
    model that holds it. `scheme`, `group_size` and `shape` describe it.
    """

    data: Tensor
    scales: Tensor

    def __init__(self, header: _Header, data: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.scheme, self.group_size, self.shape = header.scheme, header.group_size, (header.n, header.k)
        numbers = [VERSION, [*SCHEMES].index(self.scheme), *self.shape, self.group_size or 0]
        self.register_buffer("header", torch.tensor(numbers, device=data.device))
        self.register_buffer("data", data.contiguous())
        self.register_buffer("scales", scales.contiguous())
        self.register_load_state_dict_pre_hook(_refuse_another_weight)  # type: ignore[no-untyped-call]

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """The weight whose tensors are `prefix + "header"` and so on. They are not copied."""
        return cls(_checked(state, prefix), state[prefix + "data"], state[prefix + "scales"])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values [N, K] that `quant_linear` multiplies by."""
        return packing.unpack(self.data, self.scales, self.shape[1], dtype)

    def extra_repr(self) -> str:
        return str(_Header(self.scheme, *self.shape, self.group_size))


def quantize(w: Tensor, scheme: str, group_size: int | None = None, *, zero_points: bool = False) -> QuantizedWeight:
    """Round w of shape [N, K] to the nearest values of `scheme`, and pack them on w's device.

    "int8" and "fp8" (e4m3) have a scale for each row. "int4" has one for each `group_size` values of a row: 32, 64 or,
    by default, 128. With `zero_points`, each group's 16 levels span its own range, in place of one centred on zero.
    """
    if scheme not in [*SCHEMES]:
        raise UsageError(f"quantize has no scheme {scheme!r}; it takes {', '.join(map(repr, SCHEMES))}")
    if scheme != "int4" and (group_size is not None or zero_points):
        raise UsageError(f"{scheme} has one scale for each row; group_size and zero_points are for int4")
    if group_size not in (None, *GROUP_SIZES):
        raise UsageError(f"int4 takes a group_size of 32, 64 or 128; got {group_size!r}")
    if w.ndim != 2 or not w.numel() or not w.is_floating_point():
        raise UsageError(
            f"quantize needs floating-point weights of shape [N, K], not empty; got {[*w.shape]} in {w.dtype}"
        )
    (n, k), group = w.shape, int(group_size or 128) if scheme == "int4" else None
    parts = []
    for rows in w.detach().split(TILE_N * max(1, CHUNK // (TILE_N * k))):
        rows = rows.to(torch.float32, memory_format=torch.contiguous_format)
        if not rows.is_meta and not rows.isfinite().all():
            raise UsageError("cannot quantize weights that hold NaN or an infinity")
        parts.append(
            packing.pack_4_bit(rows, group, zero_points) if group else packing.pack_8_bit(rows, SCHEMES[scheme])
        )
    data, scales = zip(*parts, strict=True)
    return QuantizedWeight(_Header(scheme, n, k, group), torch.cat(data), torch.cat(scales, -1))


def _checked(state: Mapping[str, Tensor], prefix: str) -> _Header:
    """The header of a stored weight whose tensors agree with it."""
    if missing := [prefix + name for name in ("header", "data", "scales") if prefix + name not in state]:
        raise UsageError(f"the state of a quantised weight lacks {', '.join(missing)}")
    header = state[prefix + "header"]
    version, *fields = header.tolist() if header.dtype == torch.int64 and header.ndim == 1 and len(header) else [0]
    if version > VERSION:
        raise UsageError(
            f"{prefix}header has packed layout {version}, and this tunedb reads up to {VERSION}: upgrade it"
        )
    known = [(number, size) for number, name in enumerate(SCHEMES) for size in (GROUP_SIZES if name == "int4" else [0])]
    if version < 1 or len(fields) != 4 or (fields[0], fields[3]) not in known:
        raise UsageError(f"{prefix}header is not the header of a quantised weight. Was it converted to another dtype?")
    found = _Header([*SCHEMES][fields[0]], fields[1], fields[2], fields[3] or None)
    dtypes = {"data": SCHEMES[found.scheme], "scales": torch.float32}
    for (name, dtype), shape in zip(dtypes.items(), packing.shapes(*found), strict=True):
        if (tensor := state[prefix + name]).shape != shape or tensor.dtype != dtype:
            got = f"{[*tensor.shape]} in {tensor.dtype}"
            raise UsageError(f"{prefix}{name} of a {found} weight must be {[*shape]} in {dtype}; got {got}")
    return found


def _refuse_another_weight(weight: QuantizedWeight, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Loading casts in silence, which would turn one scheme's data into nonsense in another's."""
    if not any(prefix + name in state for name in ("header", "data", "scales")):
        return
    if (found := str(_checked(state, prefix))) != weight.extra_repr():
        raise UsageError(
            f"{prefix}header is of a {found} weight, and cannot be loaded into a {weight.extra_repr()} one. "
            "Quantize with the same arguments, or use QuantizedWeight.from_state_dict"
        )
