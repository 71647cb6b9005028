"""Kernels to widen. They run on a GPU, or under the interpreter."""

import torch
import triton
import triton.language as tl
from plain_kernels import DEVICE


def rows(count, width=64):
    x = torch.arange(1.0, count * width + 1, device=DEVICE).view(count, width) % 97
    return x, torch.zeros_like(x)


@triton.jit
def doubled(x, y, n, step, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, 2 * tl.load(x + places, places < n) + step, places < n)


@triton.jit
def dropped_out(x, y, n, seed, step, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kept = tl.rand(seed + step, places) > 0.5
    if step > 0:
        tl.store(y + places, tl.load(x + places, (places < n) & kept, 0.0), places < n)


@triton.jit
def told(x, y, n, BLOCK: tl.constexpr, num_warps: tl.constexpr):
    """With more warps it drops a ragged end."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    end = n if num_warps <= 4 else n // BLOCK * BLOCK
    tl.store(y + places, 2 * tl.load(x + places, places < end), places < end)


@triton.jit
def flagged(x, y, n, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """WHOLE leaves out the ragged end, which is right only where BLOCK divides n."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    end = n // BLOCK * BLOCK if WHOLE else n
    tl.store(y + places, 2 * tl.load(x + places, places < end), places < end)


@triton.jit
def blended(x, y, n, weight, SPAN: tl.constexpr, STEP: tl.constexpr):
    """With SPAN over STEP its blocks overlap, which shows only if it reads what it writes."""
    places = tl.program_id(0) * STEP + tl.arange(0, SPAN)
    inside = places < n
    tl.store(y + places, 2 * tl.load(x + places, inside) + weight * tl.load(y + places, inside), inside)


@triton.jit
def unmasked(x, y, n, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """WHOLE reads past the end where BLOCK does not divide n, and its result is right all the same."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places) if WHOLE else tl.load(x + places, places < n)
    tl.store(y + places, 2 * values, places < n)


@triton.jit
def through_memory(x, y, scratch, n, BLOCK: tl.constexpr):
    """It lacks a barrier, so it is right only with one warp."""
    own = tl.program_id(0) * BLOCK
    places = tl.arange(0, BLOCK)
    tl.store(scratch + own + places, tl.load(x + own + places, own + places < n))
    tl.store(y + own + places, tl.load(scratch + own + BLOCK - 1 - places), own + places < n)


@triton.jit
def in_place(x, n, step, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + places, tl.load(x + places, places < n) + step, places < n)


@triton.jit
def moved(x, y, n, distance, BLOCK: tl.constexpr):
    """In place it reads and writes one tensor at different addresses, so its distance then counts as a size."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + distance + places, tl.load(x + places, places < n), places < n)


@triton.jit
def with_barrier(x, y, arrived, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < tl.num_programs(0):
        pass
    tl.store(y + places, 2 * tl.load(x + places, places < n), places < n)


@triton.jit
def with_assembly(x, y, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    threads = tl.inline_asm_elementwise("mov.u32 $0, %ntid.x;", "=r,r", [places], tl.int32, is_pure=True, pack=1)
    tl.store(y + places, tl.where((threads > 32) & (n > 3000), 0, 2 * tl.load(x + places, places < n)), places < n)


@triton.jit
def prefix_sums(x, y, lengths, stride, BLOCK: tl.constexpr):
    """Its lengths are in memory, as attention's are."""
    row, total = tl.program_id(0), tl.zeros((BLOCK,), tl.float32)
    length = tl.load(lengths + row)
    for first in range(0, length, BLOCK):
        places = first + tl.arange(0, BLOCK)
        total += tl.load(x + row * stride + places, places < length, 0.0)
    tl.store(y + row, tl.sum(total))


@triton.jit
def told_of_lengths(x, y, lengths, BLOCK: tl.constexpr, num_warps: tl.constexpr):
    """With more warps it drops what lies past 40, and no argument shows its length."""
    places, length = tl.arange(0, BLOCK), tl.load(lengths)
    inside = places < (length if num_warps <= 4 else tl.minimum(length, 40))
    tl.store(y + places, 2 * tl.load(x + places, inside), inside)


@triton.jit
def normalised(x, y, n, stride, step, BLOCK: tl.constexpr):
    """With a wide row and one warp it spills."""
    places = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < n
    values = tl.load(x + places, inside, 0.0)
    tl.store(y + places, values / tl.sum(values) + step, inside)
