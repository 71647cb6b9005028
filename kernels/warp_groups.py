"""What Hopper's kernels in Gluon share: a ring of tiles that one warp fills, and groups of warps that take turns."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Triton 3.9 renamed these.
load_tile = getattr(tma, "async_load", tma.async_copy_global_to_shared)
store_tile = getattr(tma, "async_store", tma.async_copy_shared_to_global)
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

ROWS = gl.constexpr(64)  # that a group multiplies at once
_TURNS = gl.constexpr(8)  # the first hardware barrier that Triton leaves unused


@gluon.constexpr_function
def sums(columns: int) -> Any:
    """The layout of a group's accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def next_slot(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> tuple[gl.tensor, ...]:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(COUNT):
        mbarrier.init(barriers.index(place), ARRIVALS)
    return barriers


@gluon.jit
def await_turn(group: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,r", [gl.to_tensor(_TURNS + group)], gl.int32, False, 1)


@gluon.jit
def give_turn(group: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,r", [gl.to_tensor(_TURNS + group)], gl.int32, False, 1)
