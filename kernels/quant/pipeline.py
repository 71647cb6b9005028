"""The steps of a product by packed weights on Hopper, in Gluon, with the widening hidden behind the matrix unit.

A tile is some rows of x by one or two *strips* of 128 rows of weights. A ring in shared memory holds steps of 128 along
K. Each of two groups of four warps takes a *half* of every strip, and keeps its sums transposed, so that the weights go
to the matrix unit from registers. A group widens the next *chunk*, of 64 x 64 weights, while the unit reads the last.

A strip is a tuple of a descriptor of the data, the scales, and the strip's first row. Scales of groups come through
the ring, so they are a descriptor too. Those of rows and of blocks are a pointer.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tunedb import Target

from ..gemm.product import as_bytes
from ..gemm.widening import widen
from ..warp_groups import ROWS, load_tile, new_barriers, next_slot, reinterpret, sums
from .packing import TILE_K, TILE_N, WORDS, Form

STRIP = gl.constexpr(128)
LINE = gl.constexpr(64)  # values of x in a line of shared memory
FEW = gl.constexpr(16)  # rows of x that are loaded at once where a tile is not full

# While the matrix unit runs, other instructions get a quarter of their usual rate, so each one counts.
# Either nibble of a low byte is a subnormal bf16 as it lies. One exact step makes it (code - zero point) / 64.
_TO_BF16 = """{{
    .reg .b32 value, zero, scale, unit; .reg .f32 wide;
    prmt.b32 zero, $2, 0, 0x4040; and.b32 zero, zero, 0x000f000f; mov.b32 unit, 0xff00ff00; mul.bf16x2 zero, zero, unit;
    mul.f32 wide, $2, 64.0; cvt.rn.bf16x2.f32 scale, wide, wide;
    shr.u32 value, $1, {shift}; and.b32 value, value, {mask}; mov.b32 unit, {unit};
    fma.rn.bf16x2 value, value, unit, zero; mul.bf16x2 $0, value, scale;
}}"""
# In the mantissa of 1024, the low nibble adds itself, and the high one 16 times itself.
_TO_FP16 = """{{
    .reg .b32 value, zero, scale, unit;
    prmt.b32 zero, $2, 0, 0x4040; shl.b32 zero, zero, {up}; lop3.b32 zero, zero, {mask}, {minus}, 0xea;
    cvt.rn.f16x2.f32 scale, $2, $2;
    shr.u32 value, $1, {shift}; lop3.b32 value, value, {mask}, 0x64006400, 0xea; mov.b32 unit, {unit};
    fma.rn.f16x2 value, value, unit, zero; mul.f16x2 $0, value, scale;
}}"""
_BF16_NIBBLES = {"mask": 0x000F000F, "unit": 0x7F007F00}, {"mask": 0x00F000F0, "unit": 0x7D007D00}
_FP16_NIBBLES = (
    {"mask": 0x000F000F, "unit": 0x3C003C00, "up": 0, "minus": 0xE400E400},
    {"mask": 0x00F000F0, "unit": 0x2C002C00, "up": 4, "minus": 0xD400D400},
)
_BF16 = gl.constexpr(tuple(_TO_BF16.format(shift=shift, **each) for shift in (0, 8) for each in _BF16_NIBBLES))
_FP16 = gl.constexpr(tuple(_TO_FP16.format(shift=shift, **each) for shift in (0, 8) for each in _FP16_NIBBLES))
_TIMES = "{{ .reg .b32 scale; cvt.rn.{type}x2.f32 scale, $2, $2; mul.{type}x2 $0, $1, scale; }}"
_TIMES_BF16, _TIMES_FP16 = (gl.constexpr(_TIMES.format(type=half)) for half in ("bf16", "f16"))
# A loop that never turns. The assembler moves no instruction across it.
_HOLD = gl.constexpr("{ .reg .pred p; HOLD: setp.lt.s32 p, $1, 0; @p nanosleep.u32 0; @p bra.uni HOLD; }")


@gluon.jit
def new_lines(dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, LINE], gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.jit
def new_ring(
    dtype: gl.constexpr,
    w: gl.tensor,
    BLOCK_M: gl.constexpr,
    STRIPS: gl.constexpr,
    GROUPS: gl.constexpr,
    SLOTS: gl.constexpr,
    FILLERS: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """A step has so many GROUPS of scales in the ring. So many FILLERS arrive when a slot is full."""
    x_tiles = new_lines(dtype, SLOTS * 2, BLOCK_M)
    layout: gl.constexpr = gl.NVMMASharedLayout(w.layout.swizzle_byte_width, w.layout.element_bitwidth, rank=2)
    w_tiles = gl.allocate_shared_memory(w.dtype, [SLOTS * STRIPS * 2, ROWS, w.block_shape[-1]], layout)
    COUNT: gl.constexpr = SLOTS * STRIPS * 2 * GROUPS if GROUPS else 1
    scale_tiles = gl.allocate_shared_memory(gl.float32, [COUNT, ROWS], gl.NVMMASharedLayout(0, 32, rank=1))
    return x_tiles, w_tiles, scale_tiles, new_barriers(SLOTS, FILLERS), new_barriers(SLOTS, 2)


@gluon.jit
def feed_weights(ring: gl.tensor, slot: gl.tensor, strips: gl.tensor, step: gl.tensor, scale_row: gl.tensor) -> None:
    """Into a free slot, with one arrival. A row's scales are `scale_row` apart."""
    _, w_tiles, scale_tiles, full, _ = ring
    GROUPS: gl.constexpr = scale_tiles.shape[0] // w_tiles.shape[0]
    COUNT: gl.constexpr = w_tiles.shape[0] // 2
    arrived = full.index(slot)
    mbarrier.expect(arrived, len(strips) * (strips[0][0].block_type.nbytes + GROUPS * STRIP * 4))
    for strip in gl.static_range(len(strips)):
        w, scales, top = strips[strip]
        place = slot * len(strips) + strip
        if w.dtype == gl.int16:
            both_halves = reinterpret(w_tiles, w.dtype, [COUNT, 2, ROWS, w.block_shape[-1]], w.layout)
            load_tile(w, [top // ROWS, step * ROWS, 0], arrived, both_halves.index(place))
        else:
            both_halves = reinterpret(w_tiles, w.dtype, [COUNT, STRIP, w.block_shape[-1]], w.layout)
            load_tile(w, [top, step * 128], arrived, both_halves.index(place))
        for group in gl.static_range(GROUPS):
            columns = reinterpret(scale_tiles, gl.float32, [COUNT * GROUPS, STRIP], scales.layout)
            first = (step * GROUPS + group) * scale_row + top
            load_tile(scales, [first], arrived, columns.index(place * GROUPS + group))


@gluon.jit
def feed_rows(ring: gl.tensor, slot: gl.tensor, x: gl.tensor, top: gl.tensor, count: gl.tensor, k: gl.tensor) -> None:
    """`count` rows from column k, with one arrival. `x` is a descriptor of whole tiles, and one of FEW rows.

    Rows past the end of a tensor come far more slowly than real ones. So the rest of the tile is left as it is.
    """
    x_tiles, arrived = ring[0], ring[3].index(slot)
    HEIGHT: gl.constexpr = x_tiles.shape[1]
    PIECES: gl.constexpr = HEIGHT // FEW
    if count > HEIGHT - FEW:
        mbarrier.expect(arrived, 2 * x[0].block_type.nbytes)
        for line in gl.static_range(2):
            load_tile(x[0], [top, k + line * LINE], arrived, x_tiles.index(2 * slot + line))
    else:
        pieces = reinterpret(x_tiles, x_tiles.dtype, [x_tiles.shape[0] * PIECES, FEW, LINE], x[1].layout)
        for many in gl.static_range(1, PIECES):
            mbarrier.expect(arrived, 2 * many * x[1].block_type.nbytes, gl.cdiv(count, FEW) == many)
        for piece in range(gl.cdiv(count, FEW)):
            for line in gl.static_range(2):
                place = (2 * slot + line) * PIECES + piece
                load_tile(x[1], [top + piece * FEW, k + line * LINE], arrived, pieces.index(place))


@gluon.jit
def _paired(values: gl.tensor) -> gl.tensor:
    """Each pair as one word. 16-bit values that a loop carries would be taken apart and rejoined each time."""
    return gl.inline_asm_elementwise("mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [values], gl.int32, True, 2)


@gluon.jit
def _unpaired(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], dtype.value, True, 2)


@gluon.jit
def _block_scales(strips: gl.tensor, half: gl.tensor, step: gl.tensor, sizes: gl.tensor) -> tuple[gl.tensor, ...]:
    steps, height = sizes
    found = ()
    for strip in gl.static_range(len(strips)):
        _, scales, top = strips[strip]
        block = gl.minimum(top + half * ROWS, height - 1) // 128
        found += (gl.load(scales + block * steps + gl.minimum(step, steps - 1)),)  # type: ignore[assignment]
    return found


@gluon.jit
def _fetch(ring: gl.tensor, slot: gl.tensor, half: gl.tensor, operand: gl.constexpr) -> tuple[gl.tensor, ...]:
    """For each strip, what a step takes into registers at once: its columns of scales, and then int4's words."""
    x_tiles, w_tiles, scale_tiles, _, _ = ring
    STRIPS: gl.constexpr = w_tiles.shape[0] // x_tiles.shape[0]
    GROUPS: gl.constexpr = scale_tiles.shape[0] // w_tiles.shape[0]
    fetched = ()
    for strip in gl.static_range(STRIPS):
        place = slot * STRIPS + strip
        for group in gl.static_range(GROUPS):
            column = scale_tiles.index(2 * (place * GROUPS + group) + half).load(gl.SliceLayout(1, operand))
            fetched += (column[:, None],)  # type: ignore[assignment]
        if w_tiles.dtype == gl.int16:
            fetched += (_paired(w_tiles.index(2 * place + half).load(operand)),)  # type: ignore[assignment]
    return fetched


@gluon.jit
def _int4_plane(words: gl.tensor, scale: gl.tensor, PLANE: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    code: gl.constexpr = _BF16[PLANE] if dtype == gl.bfloat16 else _FP16[PLANE]
    return gl.inline_asm_elementwise(code, "=r,r,r,r", [_unpaired(words, gl.int16), scale], dtype.value, True, 2)


@gluon.jit
def _times(values: gl.tensor, scale: gl.tensor) -> gl.tensor:
    code: gl.constexpr = _TIMES_BF16 if values.dtype == gl.bfloat16 else _TIMES_FP16
    return gl.inline_asm_elementwise(code, "=r,r,r,r", [values, scale], values.dtype, True, 2)


@gluon.jit
def _widened(
    ring: gl.tensor, slot: gl.tensor, half: gl.tensor, fetched: gl.tensor, CHUNK: gl.constexpr, operand: gl.constexpr
) -> gl.tensor:
    """Chunks go through the strips, and then along K. Each is two planes of 32 columns."""
    x_tiles, w_tiles, _, _, _ = ring
    STRIPS: gl.constexpr = w_tiles.shape[0] // x_tiles.shape[0]
    EACH: gl.constexpr = len(fetched) // STRIPS
    FIRST: gl.constexpr = CHUNK % STRIPS * EACH
    SCALES: gl.constexpr = EACH - 1 if w_tiles.dtype == gl.int16 else EACH
    planes = ()
    for plane in gl.static_range(CHUNK // STRIPS * 2, CHUNK // STRIPS * 2 + 2):
        if w_tiles.dtype == gl.int16:
            values = _int4_plane(fetched[FIRST + SCALES], fetched[FIRST + plane * SCALES // 4], plane, x_tiles.dtype)
        else:
            codes = w_tiles.index((slot * STRIPS + CHUNK % STRIPS) * 2 + half).slice(32 * plane, 32, 1)
            values = widen(codes.load(operand), x_tiles.dtype, True, False)
            if SCALES:
                values = _times(values, fetched[FIRST + plane * SCALES // 4])
        planes += (values,)  # type: ignore[assignment]
    values = gl.join(planes[0], planes[1]).permute(0, 2, 1).reshape(ROWS, LINE)  # type: ignore[misc]
    return gl.convert_layout(values, operand, assert_trivial=True)


@gluon.jit
def of_rows(values: gl.tensor, top: gl.tensor, count: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A column for a group's sums, from one of `count` values for each row of the weights."""
    rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, like.type.layout))
    return gl.load(values + rows, rows < count, 0.0).to(gl.float32)[:, None]


@gluon.jit
def multiply(
    ring: gl.tensor,
    slot: gl.tensor,
    phase: gl.tensor,
    strips: gl.tensor,
    half: gl.tensor,
    first: gl.tensor,
    last: gl.tensor,
    sizes: gl.tensor,
    HEIGHT: gl.constexpr,
    IN_BLOCKS: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """The sums of one `half` of each strip with the first HEIGHT rows of x, over some steps; and the ring's next place.

    `sizes` are the steps in a row of the weights, and the number of rows. The assembler lets no product that reads
    registers run on into a loop's next turn. So a turn ends by widening the next one's first chunk, and then waits.
    """
    x_tiles, w_tiles, scale_tiles, full, free = ring
    STRIPS: gl.constexpr = len(strips)
    BY_ROW: gl.constexpr = scale_tiles.shape[0] < w_tiles.shape[0] and not IN_BLOCKS
    operand: gl.constexpr = gl.DotOperandLayout(0, sums(HEIGHT), 2)
    totals, factors = (), ()
    for strip in gl.static_range(STRIPS):
        totals += (gl.zeros((ROWS, HEIGHT), gl.float32, sums(HEIGHT)),)  # type: ignore[assignment]
        if BY_ROW:
            top = strips[strip][2] + half * ROWS
            factors += (of_rows(strips[strip][1], top, sizes[1], totals[strip]),)  # type: ignore[assignment]
    if IN_BLOCKS:
        fetched = _block_scales(strips, half, first, sizes)
    mbarrier.wait(full.index(slot), phase)
    if not IN_BLOCKS:
        fetched = _fetch(ring, slot, half, operand)
    ahead = _paired(_widened(ring, slot, half, fetched, 0, operand))
    before = gl.to_tensor(0)  # anything but `slot`, or Triton 3.6 would think that the loop leaves it unchanged
    gl.assume(first < last)
    for step in range(first, last):
        if IN_BLOCKS:
            coming = _block_scales(strips, half, step + 1, sizes)
        for chunk in gl.static_range(2 * STRIPS):
            if chunk == 0:
                values = _unpaired(ahead, x_tiles.dtype)
            else:
                values = _widened(ring, slot, half, fetched, chunk, operand)
            x_tile = x_tiles.index(2 * slot + chunk // STRIPS).slice(0, HEIGHT).permute((1, 0))
            total = warpgroup_mma(values, x_tile, totals[0], is_async=True)  # type: ignore[misc]
            if chunk == 0:
                mbarrier.arrive(free.index(before), pred=step > first)
            elif chunk < 3:  # the registers of the chunk before are then free
                total = warpgroup_mma_wait(1, (total,))
            totals = (totals[1], total) if STRIPS == 2 else (total,)  # type: ignore[assignment, misc]
        before, more = slot, step + 1 < last
        slot, phase = next_slot(slot, phase, full.shape[0])
        mbarrier.wait(full.index(slot), phase, more)
        source = gl.where(more, slot, before)
        fetched = coming if IN_BLOCKS else _fetch(ring, source, half, operand)
        ahead = _paired(_widened(ring, source, half, fetched, 0, operand))
        if HEIGHT > 64:
            gl.inline_asm_elementwise(_HOLD, "=r,r", [slot], gl.int32, False, 1)
        totals = warpgroup_mma_wait(0, totals) if STRIPS > 1 else (warpgroup_mma_wait(0, totals),)  # type: ignore[assignment]
    mbarrier.arrive(free.index(before))
    if BY_ROW:
        scaled = ()
        for strip in gl.static_range(STRIPS):
            scaled += (totals[strip] * factors[strip],)  # type: ignore[assignment]
        totals = scaled
    return totals, slot, phase


@gluon.constexpr_function
def _line_layout() -> Any:
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def line_rows(HEIGHT: gl.constexpr) -> gl.tensor:
    """The numbers of a tile's rows, where eight threads move each line."""
    return gl.arange(0, HEIGHT, gl.SliceLayout(1, _line_layout()))


@gluon.jit
def line_columns() -> gl.tensor:
    return gl.arange(0, LINE, gl.SliceLayout(0, _line_layout()))[None, :]


@gluon.jit
def in_lines(total: gl.tensor, stage: gl.tensor) -> gl.tensor:
    """A group's sums, turned back into rows of y by way of its `stage` in shared memory."""
    lines = stage.index(0).slice(0, total.shape[1])
    lines.store(total.to(stage.dtype).permute(1, 0))
    return lines.load(_line_layout())


@gluon.jit
def store_rows(
    y: gl.tensor, total: gl.tensor, rows: gl.tensor, left: gl.tensor, N: gl.tensor, stage: gl.tensor
) -> None:
    """A group's sums go to these rows of y, unless they are negative. N is a multiple of 8."""
    N, columns = N // 8 * 8, left // 8 * 8 + line_columns()  # so the compiler knows how wide its stores may be
    there = (rows >= 0)[:, None] & (columns < N)
    gl.store(y + rows.to(gl.int64)[:, None] * N + columns, in_lines(total, stage), there)


def ring_groups(form: Form) -> int:
    """How many scales of each row a step has in the ring."""
    if form.in_blocks or not form.group_size:
        return 0
    return TILE_K // form.group_size


def slots_for(form: Form, rows: int, columns: int, target: Target) -> int:
    """As many as fit beside the stages and the barriers, up to 8."""
    row_bytes = TILE_K // 2 if form.scheme == "int4" else TILE_K
    slot = 2 * rows * TILE_K + columns * (row_bytes + 4 * ring_groups(form))
    return min(8, ((target.shared_memory or 0) - 4 * rows * LINE.value - 1024) // slot)


def _describe(tensor: Tensor, shape: list[int], strides: list[int], tile: list[int]) -> Any:
    layout = gl.NVMMASharedLayout(min(128, tile[-1] * tensor.element_size()), 8 * tensor.element_size(), len(tile))
    return TensorDescriptor(tensor, shape, strides, tile, layout)


def describe_rows(x: Tensor, shape: list[int], stride: int, height: int) -> list[Any]:
    """As `feed_rows` takes them."""
    return [_describe(x, shape, [stride, 1], [rows, LINE.value]) for rows in (height, FEW.value)]


def describe_weights(form: Form, data: Tensor, scales: Tensor) -> tuple[Any, Any]:
    """As a strip has them. The data are contiguous, and so is each row of the scales."""
    if form.scheme == "int4":
        rows = data.shape[1] * TILE_N
        w = _describe(data, [len(data), rows, WORDS], [rows * WORDS, WORDS, 1], [2, TILE_N, WORDS])
    else:
        w = _describe(as_bytes(data), [*data.shape], [data.shape[1], 1], [STRIP.value, TILE_K])
    if not ring_groups(form):
        return w, scales
    length = (len(scales) - 1) * scales.stride(0) + scales.shape[1]
    return w, TensorDescriptor(scales, [length], [1], [STRIP.value], gl.NVMMASharedLayout(0, 32, rank=1))
