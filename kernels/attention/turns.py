"""One step of a group of four warps in Hopper's attention kernels: 64 queries by a block of keys.

A ring in shared memory holds each block of K, followed by the V of the block before it. A group starts one block's
scores together with the previous block's P @ V, and takes its softmax while the matrix unit works for the next group.
With TURNS, barriers hold the groups to that order.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ..warp_groups import ROWS, await_turn, give_turn, next_slot, sums
from .call import padded
from .online import weigh

LINE = gl.constexpr(64)  # values in a line of shared memory
_TO_BF16, _TO_FP16 = (gl.constexpr(f"cvt.rn.{half}x2.f32 $0, $3, $2; mov.b32 $1, 0;") for half in ("bf16", "f16"))


def width(head_size: int) -> int:
    """Of a tile: at least one line. What is past a head is zeros."""
    return max(LINE.value, padded(head_size))


def has_registers(head_size: int, rows: int, keys: int, has_mask: bool = False) -> bool:
    """For a group's sums, scores, weights and mask, where a program has so many rows."""
    return width(head_size) // 2 + (4 if has_mask else 3) * keys // 4 <= (128 if rows == 192 else 200)


@gluon.jit
def flat(tile: gl.tensor) -> gl.tensor:
    return tile.reshape([tile.numel // tile.shape[-1], tile.shape[-1]])


@gluon.jit
def _pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round each pair into one word. 16-bit values that a loop carries would be taken apart and rejoined each time."""
    code: gl.constexpr = _TO_BF16 if dtype == gl.bfloat16 else _TO_FP16
    return gl.inline_asm_elementwise(code, "=r,=r,f,f", [weights], gl.int32, False, 2)


@gluon.jit
def _unpack(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], gl.int16, True, 2).to(dtype, bitcast=True)


@gluon.jit
def _add_values(weights: gl.tensor, tile: gl.tensor, values: gl.tensor) -> gl.tensor:
    weights = gl.convert_layout(_unpack(weights, tile.dtype), gl.DotOperandLayout(0, values.type.layout, 2))
    return warpgroup_mma(weights, flat(tile), values, is_async=True)


@gluon.jit
def multiply(
    queries: gl.tensor,
    weights: gl.tensor,
    values: gl.tensor,
    ring: gl.tensor,
    k_slot: gl.tensor,
    k_phase: gl.tensor,
    group: gl.tensor,
    GROUPS: gl.constexpr,
    TURNS: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """In this group's turn, start on a block's products, and on adding the values of the block before it."""
    tiles, full, _ = ring
    v_slot, v_phase = next_slot(k_slot, k_phase, tiles.shape[0])
    mbarrier.wait(full.index(k_slot), k_phase)
    if TURNS:
        await_turn(group)
    scores = gl.zeros(weights.shape, gl.float32, sums(weights.shape[1]))
    scores = warpgroup_mma(queries, flat(tiles.index(k_slot)).permute((1, 0)), scores, use_acc=False, is_async=True)
    mbarrier.wait(full.index(v_slot), v_phase)
    values = _add_values(weights, tiles.index(v_slot), values)
    if TURNS:
        give_turn((group + 1) % GROUPS)
    return scores, values


@gluon.jit
def await_products(started: gl.tensor, ring: gl.tensor, k_slot: gl.tensor) -> gl.tensor:
    products = warpgroup_mma_wait(1, [started[0]])
    mbarrier.arrive(ring[2].index(k_slot))
    return products


@gluon.jit
def weigh_block(
    started: gl.tensor,
    scores: gl.tensor,
    scale: gl.tensor,
    peak: gl.tensor,
    total: gl.tensor,
    ring: gl.tensor,
    k_slot: gl.tensor,
    k_phase: gl.tensor,
) -> tuple[gl.tensor, ...]:
    """End the step: the block's weights, the values without it, the rest of what `weigh` gives, and the next slot."""
    tiles, _, free = ring
    v_slot, v_phase = next_slot(k_slot, k_phase, tiles.shape[0])
    weights, shrink, peak, total = weigh(scores, scale, peak, total)
    values, weights = warpgroup_mma_wait(0, [started[1], weights])
    mbarrier.arrive(free.index(v_slot))
    slot, phase = next_slot(v_slot, v_phase, tiles.shape[0])
    return _pack(weights, tiles.dtype), values, shrink, peak, total, slot, phase


@gluon.jit
def pass_block(
    ring: gl.tensor, slot: gl.tensor, phase: gl.tensor, group: gl.tensor, GROUPS: gl.constexpr, TURNS: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """The step of a group that has no queries."""
    tiles, full, free = ring
    if TURNS:
        await_turn(group)
        give_turn((group + 1) % GROUPS)
    for _ in gl.static_range(2):
        mbarrier.wait(full.index(slot), phase)
        mbarrier.arrive(free.index(slot))
        slot, phase = next_slot(slot, phase, tiles.shape[0])
    return slot, phase


@gluon.jit
def drain(weights: gl.tensor, values: gl.tensor, ring: gl.tensor, k_slot: gl.tensor, k_phase: gl.tensor) -> gl.tensor:
    """After a program's last step: add the values of its last block. The slot before them stays unused."""
    tiles, full, _ = ring
    v_slot, v_phase = next_slot(k_slot, k_phase, tiles.shape[0])
    mbarrier.wait(full.index(v_slot), v_phase)
    return warpgroup_mma_wait(0, [_add_values(weights, tiles.index(v_slot), values)])


@gluon.jit
def when_needed(limits: gl.tensor) -> gl.tensor:
    """The same numbers. A branch that masks by them stays a branch, where the compiler would take both ways."""
    return gl.inline_asm_elementwise("", "=r,0", [limits], gl.int32, False, 1)


@gluon.constexpr_function
def _in_fours(columns: int) -> Any:
    """A group's sums, after neighbours have swapped pairs. Four threads then fill a sector of memory."""
    own = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << power] for power in range(4, columns.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(own, lanes, [[16, 0], [32, 0]], [], [ROWS.value, columns])


@gluon.jit
def store_rows(out: gl.tensor, places: gl.tensor, values: gl.tensor, D: gl.constexpr) -> None:
    """Straight from the registers. A row's place counts eights of values, and is negative if it has none."""
    rounded = gl.convert_layout(values.to(out.dtype.element_ty), _in_fours(values.shape[1]))
    starts = gl.convert_layout(places, gl.SliceLayout(1, rounded.type.layout), assert_trivial=True)[:, None]
    dims = columns_of(rounded)[None, :]
    gl.store(out + starts * 8 + dims, rounded, (starts >= 0) & (dims < D))


@gluon.jit
def columns_of(scores: gl.tensor) -> gl.tensor:
    return gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))


@gluon.jit
def by_row(factor: gl.tensor, values: gl.tensor) -> gl.tensor:
    return values * gl.convert_layout(factor, gl.SliceLayout(1, values.type.layout), assert_trivial=True)[:, None]
