"""`quantize`, and the module that holds its result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tunedb import UsageError

from ..adapter import KeepsDtypes, buffers_of
from . import codes as coding
from . import packing
from .codes import Codes, Packed
from .packing import FORMS, GROUP_SIZES, SCHEMES, Form

VERSION = 2
PARTS = "header", "data", "scales", "low_bits", "order"


class _Header(NamedTuple):
    """Layout 1 has the first three, and only forms with a scale for each row, or int4."""

    form: Form
    n: int
    k: int
    rounds_activations: bool = False
    low_bits: int = 0  # those of int4's scales are: 0, the zero points; 1, zeros; 2, in a tensor of their own
    is_reordered: bool = False

    @property
    def numbers(self) -> list[int]:
        first = [[*SCHEMES].index(self.form.scheme), self.n, self.k, self.form.group_size or 0]
        later = [*map(int, (self.form.in_blocks, *self[3:]))]
        is_old = not any(later) and (self.form.scheme == "int4" or not self.form.group_size)
        return [1, *first] if is_old else [2, *first, *later]

    def __str__(self) -> str:
        scheme, size, in_blocks = self.form
        return f"{self.n} x {self.k} {scheme}" + (
            f" in {'blocks' if in_blocks else 'groups'} of {size}" if size else ""
        )


class QuantizedWeight(KeepsDtypes):
    """A packed weight for `quant_linear` and `moe`. Make one with `quantize`, `from_codes` or `from_state_dict`.

    It is a module whose state is a few tensors, so it is saved, loaded and moved with the model that holds it.
    `scheme`, `group_size` and `shape` describe it.
    """

    data: Tensor
    scales: Tensor
    # What a weight that version 0.1 pickled lacks.
    rounds_activations = False
    _low_bits = 0

    def __init__(self, header: _Header, data: Tensor, scales: Tensor, *optional: Tensor | None) -> None:
        super().__init__()
        self._become(header, data, scales, *optional)
        self.register_load_state_dict_pre_hook(_refuse_another_weight)  # type: ignore[no-untyped-call]

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """The weight whose tensors are `prefix + "header"` and so on. They are not copied."""
        return cls(_checked(state, prefix), *(state.get(prefix + name) for name in PARTS[1:]))  # type: ignore[arg-type]

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        scheme: str,
        group_size: int | None = None,
        *,
        zeros: Tensor | int = 0,
        g_idx: Tensor | None = None,
        round_activations: bool = False,
    ) -> Self:
        """The weight `(codes[n, k] - zeros[n, g]) * scales[n, g]`, where g is `k // group_size`. Nothing is rounded.

        codes: [N, K], one value in each element. Integers, signed or not, or for "fp8" `float8_e4m3fn`.
        scales, zeros: [N, groups], or one value for all. fp8 in groups of 128 may have a row of scales for 128 rows.
        scheme: "int4", "int8" or "fp8".
        group_size: a multiple of 32. By default a group is a whole row.
        g_idx: each column's group, in place of `k // group_size`, as GPTQ's activation order has it.
        round_activations: let products round x to 8 bits too, where that is faster. It has no effect with groups.
        """
        packed = coding.pack(Codes(codes, scales, scheme, group_size, zeros, g_idx))
        return cls._of(packed, codes.shape[1], round_activations and packed.form.takes_8_bit_x)

    @classmethod
    def _of(cls, packed: Packed, k: int, rounds_activations: bool) -> Self:
        form, data, scales, bits, order = packed
        if bits is None or (not bits.is_meta and bits.equal(packing.low_bits(scales).to(bits.dtype))):
            kind = 0
        else:
            kind = 2 if not bits.is_meta and bits.any() else 1
        header = _Header(form, packing.rows_of(data, scales), k, rounds_activations, kind, order is not None)
        return cls(header, data, scales, bits if kind == 2 else None, order)

    @property
    def form(self) -> Form:
        return packing.form_of(self.data, self.scales, self.shape[1]) or Form(self.scheme, self.group_size)

    @property
    def order(self) -> Tensor | None:
        """With activation order: the column of the weight that each column of `data` is."""
        return buffers_of(self).get("order")  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def dtype(self) -> torch.dtype:
        """That of its scales, and by default of `dequantize`. Libraries that add adapters ask for it."""
        return self.scales.dtype

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values [N, K] that `quant_linear` multiplies by."""
        if self._low_bits or self.order is not None:
            return coding.dequantize(codes_of(self), dtype)
        return packing.unpack(self.data, self.scales, self.shape[1], dtype)

    def extra_repr(self) -> str:
        return str(_Header(self.form, *self.shape))

    def _become(self, header: _Header, *tensors: Tensor | None) -> None:
        (self.scheme, self.group_size, _), self.shape = header.form, (header.n, header.k)
        self.rounds_activations, self._low_bits = header.rounds_activations, header.low_bits
        numbers = torch.tensor(header.numbers, device=tensors[0].device)  # type: ignore[union-attr]
        buffers_of(self).clear()
        buffers_of(self).update(
            {n: t.contiguous() for n, t in zip(PARTS, (numbers, *tensors), strict=False) if t is not None}
        )


def _packed(weight: QuantizedWeight) -> Packed:
    bits = buffers_of(weight).get("low_bits")
    if weight._low_bits == 1:
        bits = torch.zeros_like(weight.scales, dtype=torch.uint8)
    return Packed(weight.form, weight.data, weight.scales, bits, weight.order)


def codes_of(weight: QuantizedWeight) -> Codes:
    return coding.unpack(_packed(weight), weight.shape[1])


def blank(form: Form, n: int, k: int, rounds_activations: bool = False) -> QuantizedWeight:
    """On the meta device."""
    shapes = zip(form.shapes(n, k), (SCHEMES[form.scheme], torch.float32), strict=True)
    tensors = (torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes)
    return QuantizedWeight(_Header(form, n, k, rounds_activations and form.takes_8_bit_x), *tensors)


def common_form(layers: Iterable[tuple[Form, int]]) -> Form:
    """The one that holds all of a mixture's layers exactly, as `quant_moe` needs. Each is a form and its rows."""
    forms, rows = zip(*layers, strict=True)
    schemes = {form.scheme for form in forms}
    if {"int8", "fp8"} <= schemes:
        raise UsageError("tunedb cannot run a mixture that has experts' layers in both int8 and fp8")
    is_straddled = forms[0].in_blocks and any(n % packing.BLOCK for n in rows)
    if len({*forms}) == 1 and not is_straddled:
        return forms[0]  # type: ignore[no-any-return]
    scheme = min(schemes - {"int4"}, default="int4")  # either 8-bit type holds int4's codes less their zero points
    return Form(scheme, min(form.group_size for form in forms if form.group_size))


def stacked(*groups: Sequence[QuantizedWeight]) -> list[QuantizedWeight]:
    """For each group, whose weights have one shape: their rows, one weight after another. All get one form."""
    weights = [weight for group in groups for weight in group]
    if any(weight.order is not None for weight in weights):
        raise UsageError("tunedb cannot run experts that have activation order")
    form = common_form((weight.form, weight.shape[0]) for weight in weights)
    return [_joined([_in_form(weight, form) for weight in group]) for group in groups]


def _in_form(weight: QuantizedWeight, form: Form) -> QuantizedWeight:
    if weight.form == form:
        return weight
    given, k = codes_of(weight), weight.shape[1]
    if given.scheme != form.scheme:
        zeros = torch.as_tensor(given.zeros).repeat_interleave(given.group_size or k, 1)[:, :k]
        given = Codes((given.codes - zeros).to(SCHEMES[form.scheme]), given.scales, form.scheme, given.group_size)
    return QuantizedWeight._of(coding.pack(given, form.group_size), k, rounds_activations=False)


def _joined(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    (n, k), form = weights[0].shape, weights[0].form
    rounds = all(weight.rounds_activations for weight in weights)
    if form.scheme == "int4" and n % packing.TILE_N:  # a tile would straddle two weights
        codes, each, _, _, zeros, _ = zip(*map(codes_of, weights), strict=True)
        whole = Codes(torch.cat(codes), torch.cat(each), "int4", form.group_size, torch.cat(zeros))
        return QuantizedWeight._of(coding.pack(whole, form.group_size), k, rounds)
    packed, axis = [*map(_packed, weights)], 0 if form.in_blocks else -1
    scales, bits = torch.cat([p.scales for p in packed], axis), None
    if form.scheme == "int4":
        bits = torch.cat(
            [packing.low_bits(p.scales).byte() if p.low_bits is None else p.low_bits for p in packed], axis
        )
    return QuantizedWeight._of(Packed(form, torch.cat([p.data for p in packed]), scales, bits), k, rounds)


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
    for rows in w.detach().split(coding.rows_at_once(k)):
        rows = rows.to(torch.float32, memory_format=torch.contiguous_format)
        if not rows.is_meta and not rows.isfinite().all():
            raise UsageError("cannot quantize weights that hold NaN or an infinity")
        parts.append(
            packing.round_4_bit(rows, group, zero_points) if group else packing.round_8_bit(rows, SCHEMES[scheme])
        )
    data, scales = zip(*parts, strict=True)
    return QuantizedWeight(_Header(Form(scheme, group), n, k), torch.cat(data), torch.cat(scales, -1))


def _checked(state: Mapping[str, Tensor], prefix: str) -> _Header:
    """The header of a stored weight whose tensors agree with it."""
    if missing := [prefix + name for name in PARTS[:3] if prefix + name not in state]:
        raise UsageError(f"the state of a quantised weight lacks {', '.join(missing)}")
    header = state[prefix + "header"]
    numbers = header.tolist() if header.dtype == torch.int64 and header.ndim == 1 and len(header) else [0]
    if numbers[0] > VERSION:
        raise UsageError(
            f"{prefix}header has packed layout {numbers[0]}, and this tunedb reads up to {VERSION}: upgrade it"
        )
    _, scheme, n, k, size, in_blocks, rounds, bits, is_reordered = [*numbers, *[0] * 8][:9]
    form = Form(dict(enumerate(SCHEMES)).get(scheme, ""), size or None, bool(in_blocks))
    found = _Header(form, n, k, bool(rounds), bits, bool(is_reordered))
    if form not in FORMS.values() or bits not in (0, 1, 2) or found.numbers != numbers:
        raise UsageError(f"{prefix}header is not the header of a quantised weight. Was it converted to another dtype?")
    data, scales = form.shapes(n, k)
    wanted = {"data": (data, SCHEMES[form.scheme]), "scales": (scales, torch.float32)}
    wanted |= {"low_bits": (scales, torch.uint8)} if bits == 2 else {}
    wanted |= {"order": ((k,), torch.int32)} if is_reordered else {}
    for name in PARTS[1:]:
        tensor = state.get(prefix + name)
        if (got := None if tensor is None else (tensor.shape, tensor.dtype)) != wanted.get(name):
            right, wrong = (f"{[*x[0]]} in {x[1]}" if x else "absent" for x in (wanted.get(name), got))
            raise UsageError(f"{prefix}{name} of a {found} weight must be {right}; got {wrong}")
    return found


def _refuse_another_weight(weight: QuantizedWeight, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Loading casts in silence, which would turn one scheme's data into nonsense in another's."""
    if not any(prefix + name in state for name in PARTS):
        return
    if str(found := _checked(state, prefix)) != weight.extra_repr():
        raise UsageError(
            f"{prefix}header is of a {found} weight, and cannot be loaded into a {weight.extra_repr()} one. "
            "Quantize with the same arguments, or use QuantizedWeight.from_state_dict"
        )
    optional = (state.get(prefix + name) for name in PARTS[3:])
    room = [None if tensor is None else torch.empty_like(tensor, device=weight.device) for tensor in optional]
    weight._become(found, weight.data, weight.scales, *room)
