"""A boolean mask as bits. Every head reads the mask, and bytes at any alignment would take longer than the products."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunedb import Plan

from ..targets import is_sm90, overlapped
from ..tensors import cdiv

ROWS, WORDS = 4, 16  # of one step of a program


@triton.jit(do_not_specialize=["by_batch", "by_head", "by_row", "by_key", "heads", "L", "S", "count", "pitch"])
def pack_mask(
    mask: tl.tensor,
    packed: tl.tensor,
    by_batch: tl.tensor,
    by_head: tl.tensor,
    by_row: tl.tensor,
    by_key: tl.tensor,
    heads: tl.tensor,
    L: tl.tensor,
    S: tl.tensor,
    count: tl.tensor,
    pitch: tl.tensor,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A row's words are a column of `packed`, so that a tile of queries finds each of its words side by side."""
    tiles = tl.cdiv(L, ROWS)
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    rows, bits = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS), tl.arange(0, 32)[None, None, :]
    mask += matrix // heads * by_batch + matrix % heads * by_head + rows.to(tl.int64)[:, None, None] * by_row
    packed += matrix * (count + 2) * pitch + rows
    first, last = tl.zeros((ROWS, WORDS), tl.int32) + count, tl.zeros((ROWS, WORDS), tl.int32)
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
    for start in range(0, count, WORDS):
        places = start + tl.arange(0, WORDS)[None, :]
        keys = places[:, :, None] * 32 + bits
        seen = tl.load(mask + keys.to(tl.int64) * by_key, (rows < L)[:, None, None] & (keys < S), 0)
        words = tl.sum(seen.to(tl.int32) << bits, 2)
        tl.store(packed[:, None] + (places + 2).to(tl.int64) * pitch, words, (rows < L)[:, None] & (places < count))
        first, last = tl.where(words != 0, tl.minimum(first, places), first), tl.where(words != 0, places + 1, last)
    tl.store(packed, tl.min(first, 1), rows < L)
    tl.store(packed + pitch, tl.max(last, 1), rows < L)


def packed(plan: Plan, mask: Tensor) -> Tensor:
    """From [B, H, L, S] to int32 [B, H, L, 2 + words], which repeats where the mask does.

    A row has the number of its first word that is not zero, the number after its last, and then its words. Key j is
    bit j % 32 of word j // 32. Zeros fill the words up to a multiple of 128 keys.
    """
    batch, heads, length = (size if stride else 1 for size, stride in zip(mask.shape[:3], mask.stride(), strict=False))
    count, pitch = 4 * cdiv(mask.shape[3], 128), 16 * cdiv(length, 16)
    words = plan.empty((batch, heads, 2 + count, pitch), torch.int32)
    sizes = heads, length, mask.shape[3], count, pitch, ROWS, WORDS
    grid = (batch * heads * cdiv(length, ROWS),)
    plan.launch(pack_mask, grid, mask, words, *mask.stride(), *sizes, **overlapped(is_sm90(plan.target)))
    strides = (stride * (size > 1) for size, stride in zip((batch, heads), words.stride(), strict=False))
    return words.as_strided((*mask.shape[:3], 2 + count), (*strides, int(length > 1), pitch))


@triton.jit
def keys_seen(rows: tl.tensor, step: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A range that holds every key that these queries see. `rows` point to their packed rows."""
    return 32 * tl.min(tl.load(rows, live, 2**26 - 1)), 32 * tl.max(tl.load(rows + step, live, 0))


@triton.jit
def unpack(rows: tl.tensor, step: tl.tensor, live: tl.tensor, left: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Whether each query sees each of COUNT keys from `left`, which is a multiple of that."""
    keys = tl.arange(0, COUNT)[None, :]
    rows += tl.cast(2 + left // 32, tl.int64) * step
    words = (tl.load(rows, live, 0) >> left % 32)[:, None]
    for part in tl.static_range(1, COUNT // 32):
        words = tl.where(keys // 32 == part, tl.load(rows + part * step, live, 0)[:, None], words)
    return words & (1 << keys % 32) != 0
