"""The four warps that lead Hopper's kernel for ragged batches: they claim tiles, and fetch their queries and keys.

They tell the other warps of each tile in a *notice*.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..primitives import locate
from ..warp_groups import ROWS, barrier
from .gather import (
    UNIT,
    copy_tile,
    feed,
    feed_widened,
    find_block,
    longest_run,
    look_up_block,
    runs_in,
    spread,
    widen_last,
)
from .scores import scale_of, seen_from, seen_until
from .tile_list import ENTRY

FIELDS = gl.constexpr(16)  # of a notice
NOTICES = gl.constexpr(8)  # that are kept: more than there are tiles under way


@gluon.jit
def _fields() -> gl.tensor:
    return gl.arange(0, FIELDS, gl.BlockedLayout([FIELDS], [32], [4], [0]))


@gluon.jit
def _post(notice: gl.tensor, numbers: gl.tensor) -> None:
    fields = _fields()
    joined = gl.zeros_like(fields)
    for field in gl.static_range(len(numbers)):
        joined = gl.where(fields == field, numbers[field], joined)
    notice.store(joined)


@gluon.jit
def read(notices: gl.tensor, step: gl.tensor) -> tuple[gl.tensor, ...]:
    """A tile's count of blocks, and where its rows and its keys lie.

    Its rows are: its head of keys, its first token, the heads of that token which came before, their count, and the
    slot of a piece, or -1. Its keys are: its first query's own, and the first and the one after the last that any query
    sees. Those count from its first block. Last come the rows that have sinks, and the scales of keys and of values.
    """
    fields = _fields()
    joined = notices.index(step % NOTICES).load(fields.type.layout)
    found = ()  # type: tuple[gl.tensor, ...]
    for field in gl.static_range(12):
        found += (gl.sum(gl.where(fields == field, joined, 0), 0),)
    extras = (found[9], found[10].to(gl.float32, bitcast=True), found[11].to(gl.float32, bitcast=True))
    return found[0], found[1:6], found[6:9], extras


@gluon.jit
def _bits_of(scales: gl.tensor, place: gl.tensor) -> gl.tensor:
    return gl.cast(scale_of(scales, place), gl.float32).to(gl.int32, bitcast=True)


@gluon.jit
def split_rows(rows: gl.tensor, group: gl.tensor) -> tuple[gl.tensor, ...]:
    """Each row's token, and its head among those that share their keys. In floats it is exact, and far quicker."""
    tokens = ((rows.to(gl.float32) + 0.5) * (1.0 / group.to(gl.float32))).to(gl.int32)
    return tokens, rows - tokens * group


@gluon.jit
def _entry(listed: gl.tensor, tile: gl.tensor) -> tuple[gl.tensor, ...]:
    numbers = ()  # type: tuple[gl.tensor, ...]
    for field in gl.static_range(ENTRY):
        numbers += (gl.load(listed + tile * ENTRY + field),)
    return numbers


@gluon.jit
def _feed_queries(
    queries: gl.tensor, rows: gl.tensor, group: gl.tensor, buffers: gl.tensor, step: gl.tensor, D: gl.constexpr
) -> None:
    base, strides = queries
    tiles, full, free, _ = buffers
    head, token, skipped, count = rows[:4]
    COUNT: gl.constexpr = full.shape[0]
    GROUPS: gl.constexpr = tiles.shape[0] // COUNT
    buffer = step % COUNT
    base += (token.to(gl.int64) * strides[0] + (head * group).to(gl.int64) * strides[1]) * UNIT
    dims = gl.arange(0, tiles.shape[2], gl.SliceLayout(0, spread(1, UNIT)))[None, :]
    mbarrier.wait(free.index(buffer), (step // COUNT + 1) % 2)
    for part in range(gl.cdiv(count, ROWS)):
        own = part * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, spread(1, UNIT)))
        tokens, heads = split_rows(skipped + own, group)
        places = ((tokens * strides[0] + heads * strides[1]) * UNIT)[:, None]
        copy_tile(tiles.index(buffer * GROUPS + part), base + places + dims, (own < count)[:, None] & (dims < D), ".cg")
    async_copy.mbarrier_arrive(full.index(buffer), increment_count=False)
    barrier()
    mbarrier.arrive(full.index(buffer))  # which also publishes the notice


@gluon.jit
def _feed(
    cache: gl.tensor,
    runs: gl.tensor,
    ring: gl.tensor,
    slot: gl.tensor,
    phase: gl.tensor,
    follows: gl.tensor,
    D: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    if cache[0].dtype.element_ty == gl.int16:
        slot, phase = feed_widened(cache, runs, ring, slot, phase, follows, D // 2)
    else:
        slot, phase = feed(cache, runs, ring, slot, phase, D)
    return slot, phase


@gluon.jit
def produce(
    queries: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    paging: gl.tensor,
    buffers: gl.tensor,
    ring: gl.tensor,
    work: gl.tensor,
    options: gl.tensor,
    D: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """A program's first tile has its own number. It claims the others. The last notice is of no blocks.

    Each block of K is followed by the V of the block before it. The very first V and last K are placeholders.
    """
    listed, claimed, tiles, kv_heads, group, band = work
    left, right, k_scale, v_scale, scale_strides = options
    KEYS: gl.constexpr = ring[0].shape[1]
    BUFFERS: gl.constexpr = buffers[1].shape[0]
    BLOCK_M: gl.constexpr = buffers[0].shape[0] // BUFFERS * ROWS
    RUN: gl.constexpr = longest_run(KEYS, PAGE)
    IN_FP8: gl.constexpr = k[0].dtype.element_ty == gl.int16
    slot, phase, step, place = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0), gl.program_id(0)
    nothing = look_up_block(paging, slot, slot, slot, KEYS, PAGE, RUN)
    before = runs_in(v, slot, find_block(paging, nothing, slot, (slot, slot), KEYS, PAGE, RUN))
    while place >= 0:
        more = place < kv_heads * tiles
        head, tile = locate(gl.where(more, place, 0), kv_heads, tiles, band)
        batch, token, rest, start, end, skipped, piece, pieces = _entry(listed, tile)
        own = end - rest
        is_busy = more & (rest > 0)  # an idle entry gets one empty block: the first group passes over none
        count = gl.where(is_busy, gl.minimum(rest * group - skipped, BLOCK_M), 0)
        low = seen_from(own, start, left)
        high = gl.where(is_busy, seen_until(own + split_rows(skipped + count - 1, group)[0], end, right), 0)
        first = low // RUN * RUN if PAGE else low
        blocks = gl.maximum(gl.cdiv(high - first, KEYS), 1)
        if more & (pieces > 1):
            first += piece * blocks // pieces * KEYS
            blocks = (piece + 1) * blocks // pieces - piece * blocks // pieces
            low, high = gl.maximum(low, first), gl.minimum(high, first + blocks * KEYS)
        numbers = look_up_block(paging, batch, first, high, KEYS, PAGE, RUN)
        rows = (head, token, skipped, count, gl.where(pieces > 1, tile * kv_heads + head, -1))
        keys, sunk = (own - first, low - first, high - first), gl.where((end >= 0) & (piece == 0), count, 0)
        k_bits = _bits_of(k_scale, batch * scale_strides[0] + head * scale_strides[1])
        v_bits = _bits_of(v_scale, batch * scale_strides[2] + head * scale_strides[3])
        _post(buffers[3].index(step % NOTICES), (gl.where(more, blocks, 0),) + rows + keys + (sunk, k_bits, v_bits))  # noqa: RUF005
        if BUFFERS > 1:
            _feed_queries(queries, rows, group, buffers, step, D)
        for number in range(blocks):
            at = first + number * KEYS
            block = find_block(paging, numbers, at, (low, high), KEYS, PAGE, RUN)
            numbers = look_up_block(paging, batch, at + KEYS, high, KEYS, PAGE, RUN)
            slot, phase = _feed(k, runs_in(k, head, block), ring, slot, phase, step + number > 0, D)
            slot, phase = _feed(v, before, ring, slot, phase, True, D)
            before = runs_in(v, head, block)
            if BUFFERS == 1:  # noqa: SIM102
                if number == 0:  # the buffer is in use until the last tile ends, so the keys go first
                    _feed_queries(queries, rows, group, buffers, step, D)
        step, place = step + 1, gl.to_tensor(-1)
        if more:
            place = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
    if IN_FP8:
        widen_last(ring, slot, 0)
