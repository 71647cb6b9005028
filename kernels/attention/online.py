"""Softmax a block of keys at a time, in powers of two."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-1e37)  # a row's first peak. It is finite, so a row that sees no key sums to zero and not to NaN


@triton.jit
def for_each(rows: tl.tensor, value: tl.tensor) -> tl.tensor:
    """`value` in the shape of `rows`, and under Gluon in their layout."""
    return tl.broadcast(tl.cast(value, tl.float32), rows)[0]


@triton.jit
def weigh(scores: tl.tensor, scale: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """These keys' weights, the factor by which all earlier weights shrink, and the rows' new peaks and totals.

    `scale` is positive: one number, or one for each row. If it is None, the scores are in powers of e and have a mask
    added, which may hold float32's least value. Then peaks begin at that, and are subtracted first: any factor before
    that could overflow, or leave a rounding error that does.
    """
    if scale is None:
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2((scores - higher[:, None]) * LOG2_E), tl.exp2((peak - higher) * LOG2_E)
    else:
        scales = for_each(peak, scale)
        higher = tl.maximum(peak, tl.max(scores, 1) * scales)
        weights, shrink = tl.exp2(scores * scales[:, None] - higher[:, None]), tl.exp2(peak - higher)
    return weights, shrink, higher, total * shrink + tl.sum(weights, 1)


@triton.jit
def inverse(total: tl.tensor) -> tl.tensor:
    return 1 / tl.where(total == 0, 1.0, total)
