"""Sequences of unequal lengths: where each one's queries and keys lie. The kernels read that on the device."""

from math import e, exp, log2
from random import Random
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tunedb import Plan

from ..primitives import prefetch
from ..targets import is_sm90, overlapped
from ..tensors import dense
from .call import alignment, hinted, padded, strides_of
from .scores import seen_from

MAX_KEYS = 2**27  # of a sequence, or of a packed cache; so that a position and a window add up in int32
UNBOUNDED = 2**30  # a side of a window
_WIDEN = tl.constexpr(
    "{ .reg .b32 t; .reg .b16 a, b; prmt.b32 t, $2, 0, 0x3120; mov.b32 {a, b}, t; "
    "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)


class Ragged(NamedTuple):
    """q is [tokens, Hq, D]. k and v are [B or 1, Hkv, S, D], or with a `table` [pages, Hkv, page, D].

    Sequence b has the queries from `tops[b]` to `tops[b + 1]`, or else just query b. With `offsets` it has so many keys
    as lie from `offsets[b]` to `offsets[b + 1]`, and unless there is a table, those very ones. `lengths` overrules the
    count, though it never reaches another sequence's packed keys, and `starts` hides the first. Its last query stands
    at its last key, and each query sees from `left` keys before its own to `right` after.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor | None
    table: Tensor | None
    starts: Tensor | None
    scale: float  # as in `Attention`
    tops: Tensor | None = None
    offsets: Tensor | None = None
    left: int = UNBOUNDED
    right: int = 0
    softcap: float = 0.0
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @property
    def batch(self) -> int:
        return len(self.q) if self.tops is None else len(self.tops) - 1

    @property
    def page(self) -> int:
        return 0 if self.table is None else self.k.shape[2]

    @property
    def room(self) -> int:
        return self.k.shape[2] * (1 if self.table is None else self.table.shape[1] * bool(len(self.k)))

    @property
    def table_row(self) -> int:
        return 0 if self.table is None else self.table.stride(0)

    @property
    def cap(self) -> float | None:
        """For powers of two, as `scale` is."""
        return self.softcap * log2(e) if self.softcap else None

    @property
    def scale_strides(self) -> tuple[int, ...]:
        """By sequence and by head, of the keys' scales and then of the values'."""
        shape, scales = (self.batch, self.k.shape[1]), (self.k_scale, self.v_scale)
        of_keys, of_values = ((0, 0) if scale is None else strides_of(scale.expand(shape)) for scale in scales)
        return *of_keys, *of_values

    def made_dense(self, plan: Plan) -> "Ragged":
        """A table's rows may lie apart."""
        small = ["lengths", "starts", "tops", "offsets", "sinks"]
        if self.table is not None and self.table.stride(1) != 1:
            small.append("table")
        dense_ones: dict[str, Any] = {name: dense(plan, getattr(self, name)) for name in small}
        return self._replace(**dense_ones)

    def extents(self, plan: Plan) -> dict[str, Any]:
        """The arguments of a kernel that calls `extent`."""
        named = {name: getattr(self, name) for name in ("tops", "offsets", "lengths", "starts", "left")}
        sizes = {"B": self.batch, "T": len(self.q), "S": self.room}
        return named | sizes | {"PAGE": self.page} | overlapped(is_sm90(plan.target))

    def operands(self, out: Tensor, lse: Tensor | None) -> dict[str, Any]:
        """The further arguments of a kernel that attends."""
        (pages, kv_heads, _, size), tensors = self.k.shape, {name: getattr(self, name) for name in "qkv"}
        return {
            **tensors,
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
            **{f"{name}_strides": strides_of(tensor) for name, tensor in tensors.items()},
            "scale_strides": self.scale_strides,
            "table": self.table,
            "sinks": self.sinks,
            "out": out,
            "lse": lse,
            "kv_heads": kv_heads,
            "group": self.q.shape[1] // kv_heads,
            "pages": pages,
            "table_row": self.table_row,
            "right": self.right,
            "scale": self.scale,
            "cap": self.cap,
            "D": size,
        }

    def hints(self) -> dict[str, Any]:
        """Those of a kernel that calls `fetch`."""
        same = strides_of(self.k) == strides_of(self.v)
        return {"BLOCK_D": padded(self.q.shape[2]), "ALIGN": alignment(self.k, self.v), "SAME": same}


# The numbers among those arguments, which would each multiply the binaries.
EXTENTS = ["B", "T", "S", "left"]
OPERANDS = ["kv_heads", "group", "pages", "table_row", "right"]


def mixed_lengths(count: int, longest: int) -> list[int]:
    """For tuning: one of the longest, among others that are log-normal, as a server's requests are."""
    rng = Random(count)
    lengths = [max(1, min(longest, round(longest / 2 * exp(rng.gauss(0, 0.7))))) for _ in range(count - 1)]
    return [*lengths[: count // 2], longest, *lengths[count // 2 :]][:count]


@triton.jit
def _read(numbers: tl.tensor, live: tl.tensor, low: tl.tensor, high: tl.tensor, EARLY: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(numbers, live, 0, volatile=EARLY), low), high).to(tl.int32)


@triton.jit
def extent(
    b: tl.tensor,
    tops: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    sizes: tl.tensor,
    PAGE: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """Each sequence's first query and count of them; the first key that any of them sees, and the one after its last.

    Whatever the numbers are, these lie within the tensors. EARLY reads may come before the numbers' last write.
    """
    B, T, S, left = sizes
    live, top, count, start = b < B, b, (b < B).to(tl.int32), b * 0
    end = start + S
    if tops is not None:
        top = _read(tops + b, live, 0, T, EARLY)
        count = _read(tops + b + 1, live, top, T, EARLY) - top
    if lengths is not None:
        end = _read(lengths + b, live, 0, S, EARLY)
    if offsets is not None:
        offset = _read(offsets + b, live, 0, 2**31 - 1 if PAGE else S, EARLY)
        if lengths is None or PAGE == 0:
            end = tl.minimum(_read(offsets + b + 1, live, offset, 2**31 - 1, EARLY) - offset, end)
        if PAGE == 0:
            start, end = offset, tl.minimum(offset + end, S)
    if starts is not None:
        start = _read(starts + b, live, start, end, EARLY)
    return top, count, seen_from(end - count, start, left), end


@triton.jit
def clear_rows(
    out: tl.tensor, lse: tl.tensor, first: tl.tensor, step: tl.tensor, where: tl.tensor, D: tl.constexpr
) -> None:
    """One head's results for tokens that are in no sequence."""
    head, heads, dims, T = where
    for row in range(first, T, step):
        tl.store(out + (tl.cast(row, tl.int64) * heads + head) * D + dims, 0.0, dims < D)
        tl.store(lse + tl.cast(head, tl.int64) * T + row, float("-inf"))


@triton.jit
def look_up(
    table: tl.tensor, batch: tl.tensor, keys: tl.tensor, end: tl.tensor, PAGE: tl.constexpr, EARLY: tl.constexpr = False
) -> tl.tensor:
    """Each key's entry of the table, or else its sequence. With a table, `batch` is where its row begins."""
    return (
        batch if table is None else tl.load(table + batch + keys.to(tl.uint32) // PAGE, keys < end, -1, volatile=EARLY)
    )


@triton.jit
def place(
    outer: tl.tensor, keys: tl.tensor, end: tl.tensor, pages: tl.tensor, PAGE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """From `look_up`, each key's index along the cache's first and third dimensions, and whether it is there."""
    if PAGE:  # unsigned keys divide in one instruction
        inner, there = (keys.to(tl.uint32) % PAGE).to(tl.int32), (outer >= 0) & (outer < pages)
    else:
        inner, there = keys, keys < end
    return outer.to(tl.int64), inner.to(tl.int64), there


@triton.jit
def find(
    table: tl.tensor,
    batch: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    pages: tl.tensor,
    PAGE: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    return place(look_up(table, batch, keys, end, PAGE, EARLY), keys, end, pages, PAGE)  # type: ignore[no-any-return]


@triton.jit
def cache_strides(k: tl.tensor, v: tl.tensor, ALIGN: tl.constexpr, SAME: tl.constexpr) -> tuple[tl.tensor, ...]:
    """With what the compiler cannot see in them: how wide the loads may be, and that one address serves both."""
    if ALIGN > 1:
        k, v = hinted(k, ALIGN), hinted(v, ALIGN)
    return k, k if SAME else v


@triton.jit
def vectors(cache: tl.tensor, strides: tl.tensor, outer: tl.tensor, inner: tl.tensor, dims: tl.tensor) -> tl.tensor:
    return cache + dims[None, :] * strides[3] + (outer * strides[0] + inner * strides[2])[:, None]


@triton.jit
def request(
    caches: tl.tensor,
    table: tl.tensor,
    batch: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Start bringing these keys and values into the L2, even if the kernel before may still write the table."""
    k, v, k_strides, v_strides, pages = caches
    outer, inner, there = find(table, batch, keys, end, pages, PAGE, True)
    k += tl.where(there, outer * k_strides[0] + inner * k_strides[2], 0)
    v += tl.where(there, outer * v_strides[0] + inner * v_strides[2], 0)
    for line in tl.static_range(0, D, 1024 // k.dtype.element_ty.primitive_bitwidth):
        prefetch(k + line * k_strides[3])
        prefetch(v + line * v_strides[3])


@triton.jit
def widened(pairs: tl.tensor) -> tuple[tl.tensor, ...]:
    """The low and the high bytes, from e4m3 to float16."""
    return tl.inline_asm_elementwise(_WIDEN, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)  # type: ignore[no-any-return]


@triton.jit
def fetch(
    caches: tl.tensor,
    table: tl.tensor,
    batch: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    COUNT: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    EDGE: tl.constexpr,
    PAIRS: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """COUNT keys and values from `first`, and which are there. With a table, `batch` is where its row begins."""
    k, v, k_strides, v_strides, pages = caches
    dims = tl.arange(0, BLOCK_D).to(tl.int64)
    outer, inner, there = find(table, batch, first + tl.arange(0, COUNT), end, pages, PAGE)
    inside = (dims < D)[None, :]
    if EDGE:
        inside &= there[:, None]
    if table is None:  # the same addresses, from a part that a loop does not change
        step, inner = tl.cast(first, tl.int64), tl.arange(0, COUNT).to(tl.int64)
    else:
        step = 0
    k_tile = tl.load(vectors(k, k_strides, outer, inner, dims) + step * k_strides[2], inside, 0.0)
    if PAIRS:
        halves = tl.arange(0, BLOCK_D // 2)[None, :]
        rows = (v + outer * v_strides[0] + (inner + step) * v_strides[2]).to(tl.pointer_type(tl.int16))
        v_tile = tl.load(tl.multiple_of(rows, 16)[:, None] + halves, there[:, None] & (halves < D // 2), 0)
    else:
        v_tile = tl.load(vectors(v, v_strides, outer, inner, dims) + step * v_strides[2], inside, 0.0)
    return k_tile, v_tile, there
