"""Softmax a block of keys at a time, in powers of two."""

import triton
import triton.language as tl

FLOOR = tl.constexpr(-1e37)  # a row's first peak. It is finite, so a row that sees no key sums to zero and not to NaN


@triton.jit
def weigh(scores: tl.tensor, scale: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """These keys' weights, the factor by which all earlier weights shrink, and the rows' new peaks and totals."""
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
    return weights, shrink, higher, total * shrink + tl.sum(weights, 1)


@triton.jit
def inverse(total: tl.tensor) -> tl.tensor:
    return 1 / tl.where(total == 0, 1.0, total)
