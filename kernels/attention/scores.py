"""Which keys a query sees, and how their products become scores. Every kernel, in Triton or in Gluon, calls these.

A score is a product times its row's *scale*, which is positive, so that a row's peak can be found before scaling.
"""

import triton
import triton.language as tl

from .online import LOG2_E, for_each


@triton.jit
def seen_from(own: tl.tensor, start: tl.tensor, left: tl.tensor) -> tl.tensor:
    """The first key that a query sees, if it stands at the key `own`."""
    return tl.maximum(start, own - left)


@triton.jit
def seen_until(own: tl.tensor, end: tl.tensor, right: tl.tensor) -> tl.tensor:
    """The key after the last one that it sees."""
    return tl.minimum(end, own + right + 1)


@triton.jit
def hide_before(scores: tl.tensor, columns: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """A thread's columns differ from its first by constants, so this form holds no column numbers in registers."""
    return tl.where((columns & ~6)[None, :] >= limits[:, None] - (columns & 6)[None, :], scores, float("-inf"))


@triton.jit
def hide_from(scores: tl.tensor, columns: tl.tensor, limits: tl.tensor) -> tl.tensor:
    return tl.where((columns & ~6)[None, :] < limits[:, None] - (columns & 6)[None, :], scores, float("-inf"))


@triton.jit
def added(products: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The scores under an additive mask, which `weigh` takes with no scale."""
    return products * (scale / LOG2_E) + mask.to(tl.float32)


@triton.jit
def scale_of(scales: tl.tensor, place: tl.tensor) -> tl.tensor:
    return 1.0 if scales is None else tl.load(scales + place)


@triton.jit
def into_float16(largest: tl.tensor, scale: tl.tensor, k_scale: tl.tensor) -> tuple[tl.tensor, ...]:
    """For queries over an fp8 cache, given each one's largest magnitude: what to multiply it by, and its row's scale.

    fp8 widens to float16 in one instruction, and to bfloat16 in several. So each query is brought into float16's range,
    by a power of two. It also takes the sign of `k_scale`.
    """
    exponent = tl.maximum(largest, 1e-20).to(tl.int32, bitcast=True) & 0x7F800000
    power = exponent.to(tl.float32, bitcast=True) / 256
    k_scales = for_each(largest, k_scale)
    size = tl.where(k_scales == 0, 1.0, tl.abs(k_scales))
    sign = tl.where(k_scales == 0, 0.0, tl.where(k_scales < 0, -1.0, 1.0))
    return sign / power, scale * power * size


@triton.jit
def prepared(
    queries: tl.tensor, cache_type: tl.constexpr, scale: tl.tensor, k_scale: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The queries as they multiply a cache of this type, and their rows' scales."""
    if cache_type.primitive_bitwidth == 8:
        wide = queries.to(tl.float32)
        factors, scale = into_float16(tl.max(tl.abs(wide), 1), scale, k_scale)
        queries = (wide * factors[:, None]).to(tl.float16)
    return queries, scale


@triton.jit
def _tanh(x: tl.tensor, SM90: tl.constexpr) -> tl.tensor:
    if SM90:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        y = 1 - 2 / (tl.exp2(tl.minimum(x * (2 * LOG2_E), 64, tl.PropagateNan.ALL)) + 1)
    return y


@triton.jit
def capped(
    products: tl.tensor, rows: tl.tensor, scale: tl.tensor, cap: tl.tensor, SM90: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The products and their scale after soft-capping, if there is a `cap`. `rows` has one value for each row."""
    if cap is not None:
        products = _tanh(products * for_each(rows, scale / cap)[:, None], SM90)
        scale = cap
    return products, scale


@triton.jit
def with_sinks(
    sinks: tl.tensor, heads: tl.tensor, wanted: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The rows' peaks and totals before any key, with the `wanted` rows' sinks. A sink is a key whose value is zero."""
    if sinks is not None:
        sink = tl.where(wanted, tl.load(sinks + heads, wanted, 0.0).to(tl.float32) * LOG2_E, float("-inf"))
        peak = tl.maximum(sink, peak)
        total = tl.exp2(sink - peak)
    return peak, total


@triton.jit
def log_of(peak: tl.tensor, total: tl.tensor, SM90: tl.constexpr) -> tl.tensor:
    """The natural logarithm of a row's sum."""
    if SM90:
        powers = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    else:
        powers = tl.where(total == 0, float("-inf"), tl.log2(total + (total == 0)))
    return (peak + powers) * (1 / LOG2_E)
