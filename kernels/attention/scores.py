"""What a server's attention adds to the plain one: an fp8 cache, soft-capping, sinks and the log-sum-exp."""

import triton
import triton.language as tl

from .online import FLOOR

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def scale_of(scales: tl.tensor, place: tl.tensor) -> tl.tensor:
    return 1.0 if scales is None else tl.load(scales + place)


@triton.jit
def prepared(queries: tl.tensor, cache_type: tl.constexpr, k_scale: tl.tensor) -> tuple[tl.tensor, ...]:
    """The queries for `scored`, with a factor for each one's scores.

    fp8 widens to float16 in one instruction, and to bfloat16 in several. So each query is brought into float16's range,
    by a power of two.
    """
    factors = tl.full((queries.shape[0], 1), 1.0, tl.float32)
    if cache_type.primitive_bitwidth == 8:
        largest = tl.maximum(tl.max(tl.abs(queries.to(tl.float32)), 1, keep_dims=True), 1e-30)
        power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 256
        queries, factors = (queries.to(tl.float32) / power).to(tl.float16), power * k_scale
    return queries, factors


@triton.jit
def scored(queries: tl.tensor, factors: tl.tensor, keys: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """They have yet to be multiplied by `cap`, or else by `scale`."""
    scores = tl.dot(queries, keys.to(queries.dtype).T, input_precision="ieee")
    if keys.dtype.primitive_bitwidth == 8:
        scores *= factors
    if cap is not None:
        scores = 1 - 2 / (tl.exp2(tl.minimum(scores * (2 * LOG2_E * scale / cap), 64, tl.PropagateNan.ALL)) + 1)  # tanh
    return scores


@triton.jit
def first_sums(sinks: tl.tensor, heads: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, ...]:
    """The rows' peaks and totals before any key. A sink is a key whose value is zero."""
    peak, total = tl.full(heads.shape, FLOOR, tl.float32), tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        sink = tl.where(wanted, tl.load(sinks + heads, wanted, 0.0).to(tl.float32) * LOG2_E, float("-inf"))
        peak = tl.maximum(sink, FLOOR)
        total = tl.exp2(sink - peak)
    return peak, total


@triton.jit
def log_of(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The natural logarithm of a row's sum."""
    return tl.where(total == 0, float("-inf"), (peak + tl.log2(total + (total == 0))) / LOG2_E)
