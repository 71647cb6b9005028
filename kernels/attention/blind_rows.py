"""Not all of PyTorch's attention kernels give zeros for a query that sees no key. This writes those rows alone."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from tunedb import Plan

from ..targets import is_sm90, overlapped
from ..tensors import cdiv, power_of_two

ROWS, KEYS = 4, 512  # of one step of a program


# One binary serves every layout, so that a warm-up covers them all.
@triton.jit(
    do_not_specialize=["by_batch", "by_head", "by_row", "by_key", "groups", "heads", "L", "S", "words", "by_token"]
)
def clear_blind_rows(
    mask: tl.tensor,
    out: tl.tensor,
    by_batch: tl.tensor,
    by_head: tl.tensor,
    by_row: tl.tensor,
    by_key: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    L: tl.tensor,
    S: tl.tensor,
    words: tl.tensor,
    by_token: tl.tensor,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """The heads form `groups` that each share a mask. A row of `out` has so many `words` of 32 bits."""
    tiles = tl.cdiv(L, ROWS)
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    batch, group, rows = matrix // groups, matrix % groups, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    mask += batch * by_batch + group * by_head + rows.to(tl.int64)[:, None] * by_row
    if SM90:
        gdc_wait()
    blind, first = (rows < L).to(tl.int32), 0
    while (first < S) & (tl.max(blind) > 0):
        keys = first + tl.arange(0, KEYS)[None, :]
        live = (blind > 0)[:, None] & (keys < S)
        values = tl.load(mask + keys.to(tl.int64) * by_key, live)
        seen = values != (float("-inf") if values.dtype.is_floating() else 0)
        blind, first = blind & (1 - tl.max((seen & live).to(tl.int32), 1)), first + KEYS
    if tl.max(blind) > 0:
        columns, each = tl.arange(0, BLOCK)[None, :], heads // groups
        for number in range(each):
            head = group * each + number
            places = tl.where(by_token != 0, (batch * L + rows) * heads + head, (batch * heads + head) * L + rows)
            spots = out.to(tl.pointer_type(tl.int32)) + places[:, None] * words + columns
            tl.store(spots, 0, (blind > 0)[:, None] & (columns < words))


def clear(plan: Plan, out: Tensor, q: Tensor, mask: Tensor, by_token: bool) -> None:
    """`out` is dense, in q's shape and dtype; with `by_token`, as [B, L, H, D]. The mask is [B, H, L, S]."""
    (batch, heads, length, size), groups = q.shape, q.shape[1] if mask.stride(1) else 1
    words = size * q.element_size() // 4
    sizes = groups, heads, length, mask.shape[3], words, int(by_token), power_of_two(words), ROWS, KEYS
    grid = (batch * groups * cdiv(length, ROWS),)
    plan.launch(clear_blind_rows, grid, mask, out, *mask.stride(), *sizes, **overlapped(is_sm90(plan.target)))
