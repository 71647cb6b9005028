"""How `stream_k.py` shares a product's steps among the SMs.

Programs take whole tiles in turn while there are enough for all. The steps of the remaining tiles are laid end to end,
and each program takes a *stretch* of equal cost. A last row of tiles that is at most half full is *short*: it is
multiplied at half the height, comes last, and costs less.

Programs that go along K side by side get their rows of x from the L2 in one read. So it may be quicker to cut every
tile at the same places and leave some SMs idle, or to cut none. A rough model of the time decides.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..primitives import locate
from ..tensors import cdiv
from .packing import TILE_K

BAND = gl.constexpr(16)  # tiles of x that stay in the L2 while the weights go by
TALL, SHORT = gl.constexpr(16), 11  # the cost of a step
MOST_SHARERS = 8  # of one tile


class Tile(NamedTuple):
    """Its rows of x and of weights, and its costs in microseconds, which were fitted to int4 on an H100."""

    height: int
    width: int
    start: float
    step: float
    skew: float  # more for a step, if programs are at different places along K
    sharing: float
    sharer: float  # more for each program that has a part of a tile


TILES = (
    Tile(128, 256, start=2.96, step=1.29, skew=0.14, sharing=3.26, sharer=0.77),
    Tile(128, 128, start=2.91, step=0.70, skew=0.10, sharing=2.07, sharer=0.47),
    Tile(64, 256, start=3.25, step=0.84, skew=0.07, sharing=1.80, sharer=0.62),
    Tile(64, 128, start=2.97, step=0.51, skew=0.02, sharing=1.77, sharer=0.27),
)


class Stretches(NamedTuple):
    """A kernel takes these as its `work`."""

    steps: int  # in a tile
    tall_rows: int  # of tiles
    columns: int  # of tiles
    tiles: int
    whole: int  # the first so many tiles are not shared
    span: int  # a shared tile's steps, after as many empty ones as make its stretches equal
    short: int  # the cost of a short tile's step
    quota: int  # the cost of a stretch


@gluon.jit
def _tall_steps(work: gl.tensor) -> gl.tensor:
    _, tall_rows, columns, _, whole, span, _, _ = work
    return gl.maximum(tall_rows * columns - whole, 0) * span


@gluon.jit
def _start(program: gl.tensor, work: gl.tensor) -> gl.tensor:
    """Of its stretch, among the shared steps."""
    _, _, _, tiles, whole, span, short, quota = work
    cost, tall = program * quota, _tall_steps(work)
    step = gl.where(cost < tall * TALL, cost // TALL, tall + (cost - tall * TALL) // short)
    return gl.minimum(step, (tiles - whole) * span)


@gluon.jit
def own_work(work: gl.tensor) -> tuple[gl.tensor, ...]:
    """How many tiles this program works on, how many of them are whole, and the ends of its stretch."""
    _, _, _, _, whole, span, _, _ = work
    begin, end = _start(gl.program_id(0), work), _start(gl.program_id(0) + 1, work)
    wholes = gl.cdiv(whole - gl.program_id(0), gl.num_programs(0))
    return wholes + gl.cdiv(end, span) - begin // span, wholes, begin, end


@gluon.jit
def ends_within_a_tile(work: gl.tensor) -> gl.tensor:
    return own_work(work)[3] % work[5] != 0


@gluon.jit
def piece(turn: gl.tensor, own: gl.tensor, work: gl.tensor) -> tuple[gl.tensor, ...]:
    """A tile's row and column, the steps of it that this program takes, and the program that has its first step.

    A program goes through its stretch backwards.
    """
    steps, tall_rows, columns, _, whole, span, short, quota = work
    turns, wholes, begin, end = own
    tile, first, last, opener = gl.program_id(0) + turn * gl.num_programs(0), 0, steps, gl.program_id(0)
    if turn >= wholes:
        shared = begin // span + turns - 1 - turn
        start = (shared + 1) * span - steps
        tile, first, last = whole + shared, gl.maximum(begin - start, 0), gl.minimum(end - start, steps)
        opener = ((start + 1) * short + gl.minimum(start + 1, _tall_steps(work)) * (TALL - short) - 1) // quota
    row, column = tall_rows, tile - tall_rows * columns
    if column < 0:
        row, column = locate(tile, tall_rows, columns, BAND)
    return row, column, first, last, opener


def ways(m: int, n: int, k: int, tile: Tile, sms: int) -> list[Stretches]:
    """No tile is shared; or those of the last wave are cut alike; or all SMs get the same."""
    height, columns, steps = tile.height, cdiv(n, tile.width), cdiv(k, TILE_K)
    tall_rows = cdiv(m - height // 2, height) if height > 64 else cdiv(m, height)
    tiles, tall = cdiv(m, height) * columns, tall_rows * columns
    uncut = Stretches(steps, tall_rows, columns, tiles, tiles, steps, TALL.value, TALL.value)
    found = [uncut]
    if rest := tiles % sms:
        for shares in range(2, min(sms // rest, MOST_SHARERS) + 1):
            length = cdiv(steps, shares)
            if length * (shares - 1) < steps:
                found.append(uncut._replace(whole=tiles - rest, span=length * shares, quota=length * TALL.value))
    whole = tall // sms * sms
    if whole < tiles:
        even = uncut._replace(whole=whole, short=SHORT)
        found.append(even._replace(quota=max(cdiv(_shared_cost(even), sms), TALL.value * cdiv(steps, MOST_SHARERS))))
    return found


def _shared_cost(way: Stretches) -> int:
    tall = max(way.tall_rows * way.columns - way.whole, 0)
    return (tall * TALL.value + (way.tiles - way.whole - tall) * way.short) * way.span  # type: ignore[no-any-return]


def programs_for(way: Stretches, sms: int) -> int:
    return min(way.whole + cdiv(_shared_cost(way), way.quota), sms)


def _time_of(way: Stretches, tile: Tile, sms: int) -> float:
    """Of the busiest program."""
    turns, tall_turns = cdiv(way.whole, sms), cdiv(min(way.whole, way.tall_rows * way.columns), sms)
    time = tile.start + (tall_turns + (turns - tall_turns) * SHORT / TALL.value) * way.steps * tile.step
    if way.whole < way.tiles:
        stretch = way.quota / TALL.value
        time += stretch * tile.step + tile.sharing + tile.sharer * way.span / stretch
        if way.span % stretch:
            time += stretch * tile.skew
    return float(time)


def quickest(m: int, n: int, k: int, tile: Tile, sms: int) -> tuple[float, Stretches]:
    """With its time."""
    return min((_time_of(way, tile, sms), way) for way in ways(m, n, k, tile, sms))
