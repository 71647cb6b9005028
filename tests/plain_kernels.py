"""Triton kernels with no decorator of ours. They run on a GPU, or under the interpreter."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def blocks(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def vectors(n, fill=0.0):
    return torch.arange(1.0, n + 1, device=DEVICE), torch.full((n,), fill, device=DEVICE)


def configs(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


@triton.jit
def scale(x, y, n, factor=2.0, BLOCK: tl.constexpr = 16, FAULT: tl.constexpr = ""):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values, inside = tl.load(x + places, places < n) * factor, places < n
    if FAULT == "half":
        inside = places < n // 2
    if FAULT == "past the end":
        inside = places <= n
    if FAULT == "slightly off":
        values *= 1.01
    if FAULT == "into the input":
        tl.store(x + places, values, inside)
    if FAULT == "illegal address":
        tl.store(y + places + (1 << 44), values)
    tl.store(y + places, values, inside)


@triton.jit
def accumulate(x, y, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(y + places, tl.load(x + places, places < n), places < n)


@triton.jit
def marked(x, y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    """Shows in its result what a heuristic gave it."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + places, places < n) + (100 if EVEN else 0), places < n)


@triton.jit
def described(source, y, n, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    tl.store(y + start + tl.arange(0, BLOCK), 2 * source.load([start]))


@triton.jit
def paired(pair, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(pair[0] + places, places < n) + tl.load(pair[1] + places, places < n)
    tl.store(pair[1] + places, total, places < n)


@triton.jit
def self_described(x, y, n, BLOCK: tl.constexpr):
    """Needs scratch memory from Triton's allocator."""
    start = tl.program_id(0) * BLOCK
    tl.store(y + start + tl.arange(0, BLOCK), 2 * tl.make_tensor_descriptor(x, [n], [1], [BLOCK]).load([start]))


@gluon.jit
def in_gluon(x, y, n, BLOCK: gl.constexpr):
    places = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(y + places, 2 * gl.load(x + places))


@triton.jit
def keyword_only(x, y, n, *, BLOCK: tl.constexpr, factor=2.0):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, factor * tl.load(x + places, places < n), places < n)


@triton.jit
def variadic(y, n, *xs, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(len(xs)):
        total += tl.load(xs[place] + places, places < n)
    tl.store(y + places, total, places < n)


@triton.jit
def awkward(key, _device, _options, n, num_warps: tl.constexpr, BLOCK: tl.constexpr):
    """Its parameters have names that a wrapper might use, and one is also a launch option."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(_device + places, _options * tl.load(key + places, places < n), places < n)


@triton.jit
def summed(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    """Each program writes the sum of its block."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + tl.program_id(0), tl.sum(tl.load(x + places, places < (n // 2 if FAULT == "half" else n), 0.0)))


@triton.jit
def weighted_sum(x, weights, y, n, BLOCK: tl.constexpr):
    """Only one of its loads is masked, so a BLOCK over n multiplies what follows the weights by zero."""
    places = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, n, BLOCK):
        total += tl.load(x + first + places, first + places < n, 0.0) * tl.load(weights + first + places)
    tl.store(y, tl.sum(total))


@triton.jit
def scaled_and_summed(x, y, sums, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    scale(x, y, n, 2.0, BLOCK, FAULT)
    summed(x, sums, n, BLOCK, "")


@triton.jit
def column_sums(x, y, rows, n: tl.constexpr, SHARES: tl.constexpr, FAULT: tl.constexpr = ""):
    """With several shares, each is added into `y`, which must then start as zeros."""
    columns, total = tl.arange(0, n), tl.zeros((n,), tl.float32)
    for row in range(tl.program_id(0), rows - (FAULT == "last row"), SHARES):
        total += tl.load(x + row * n + columns)
    if SHARES == 1:
        tl.store(y + columns, total)
    else:
        tl.atomic_add(y + columns, total.to(y.dtype.element_ty))


@triton.jit
def optional(x, y, bias, gain, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, places < n)
    if bias is not None:
        values += tl.load(bias + places, places < n)
    if gain is not None:
        values *= tl.load(gain + places, places < n)
    tl.store(y + places, values, places < n)
