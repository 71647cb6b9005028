"""Top-k and top-p with no sort: find the least token of each row that stays, and mask all below it.

Tokens are ordered by logit, and equal ones by their place, as a stable sort leaves them. A token's *entry* is one
integer with that order. Its *mass* is `exp(logit - peak)` as an integer, so that a sum is the same in any order. The
result therefore depends on the row alone: not on the config, the batch, or the order in which programs run.

    cut_span     finds the largest and the least logit of each piece of a row.
    cut_count    counts the row's tokens in BINS even steps between those.
    cut_bracket  finds the few bins in which a cut can lie.
    cut_list     lists their entries, and sums the masses of the others.
    cut_find     bisects that list, in one program for each row.
    cut_mask     writes -inf.

The counts give the bin of the k-th token exactly, and bound each bin's mass, which brackets the cut of top-p. Bin 0
holds what is -inf already, and bin 1 all that lies below the steps. A row whose list would not fit is bisected whole.
"""

import triton
import triton.language as tl

from ..primitives import await_inputs

MOST_TOKENS = 1 << 20
BINS = tl.constexpr(256)  # fewer are hardly quicker to count, and make the list of a flat row much longer

_CHUNK = tl.constexpr(1024)  # entries that a bisection reads at once
_PLACE_BITS = tl.constexpr(20)  # of an entry
_PEAK_MASS = tl.constexpr(2.0**42)  # so that the masses of MOST_TOKENS fit in int64
_FAR = tl.constexpr(1 << 52)  # beyond every entry
_INF = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)
_MASKED = tl.constexpr(-9000.0)  # logits below it, such as a mask's -1e4 or -1e9, do not stretch the bins
_SLACK = tl.constexpr(2.0**-8)  # far more than rounding adds to a token's bin, or to a sum of bounds

# The notes of a row: the masses below and above its list, the entries that are listed so far, and the cut.
NOTES = tl.constexpr(4)
_BELOW, _ABOVE, _LISTED, _CUT = (tl.constexpr(place) for place in range(4))

# Its bracket, in float32: its `_steps`; the bin of the k-th token, and the entries below that token; the first and
# the last bin in which top-p may cut, and the share of the mass that it may drop; and the entries to bisect.
BRACKET = tl.constexpr(8)
_PEAK, _DENSITY, _FLOOR, _SURPLUS, _FIRST, _LAST, _TAIL, _LENGTH = (tl.constexpr(place) for place in range(8))


@triton.jit
def _piece(
    logits: tl.tensor, N: tl.tensor, pitch: tl.tensor, step: tl.tensor, ALIGN: tl.constexpr, offsets: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This program's row, its tokens' places, their addresses, and their logits. Rows lie `pitch * ALIGN` apart."""
    pieces = tl.cdiv(N, offsets.numel)
    row, places = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * offsets.numel + offsets
    addresses = logits + row * pitch * ALIGN + places.to(tl.int64) * step
    return row, places, addresses, tl.load(addresses, places < N, -_INF)


@triton.jit
def _steps(spans: tl.tensor, row: tl.tensor, pieces: tl.tensor, PIECES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The row's peak, and how many bins a unit of its logits spans."""
    piece = tl.arange(0, PIECES)
    span = spans + 2 * (row * pieces + piece)
    peak = tl.max(tl.load(span, piece < pieces, -_INF))
    least = tl.min(tl.load(span + 1, piece < pieces, _INF))
    extent = tl.minimum(tl.where(peak > least + 1e-6, peak - least, 1.0), 1e30)
    return peak, 1 / extent * (BINS - 2)


@triton.jit
def _bins(x: tl.tensor, peak: tl.tensor, density: tl.tensor) -> tl.tensor:
    """Under a peak of inf, all tokens share bin 1."""
    depth = (peak - x) * density
    depth = tl.where(depth < BINS - 2, depth, BINS - 2)
    return tl.where(x == -_INF, 0, -depth.to(tl.int32) + (BINS - 1))


@triton.jit
def _masses(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return (tl.exp2((x - peak) * _LOG2_E) * _PEAK_MASS).to(tl.int64)


@triton.jit
def _entries(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Both zeros are equal, and NaN is the largest."""
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FFFFFFF)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << _PLACE_BITS | places


@triton.jit
def _first_equal(entry: tl.tensor) -> tl.tensor:
    """The entry of the same logit in place 0."""
    return entry >> _PLACE_BITS << _PLACE_BITS


@triton.jit
def _logits(entries: tl.tensor) -> tl.tensor:
    order = (entries >> _PLACE_BITS).to(tl.int32)
    size = tl.abs(order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -size, size)


@triton.jit
def _bins_of_top_p(counts: tl.tensor, floor: tl.tensor, tail: tl.tensor, density: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first and the last bin in which top-p may cut. Top-k leaves a part of bin `floor`, and nothing below it."""
    bins = tl.arange(0, BINS)
    depth, fall = (-bins + (BINS - 1)).to(tl.float32), -1 / density * _LOG2_E
    most = tl.exp2(tl.maximum(depth - _SLACK, 0) * fall)
    least = tl.maximum(tl.exp2((depth + 1 + _SLACK) * fall) - 1 / _PEAK_MASS, 0)
    most = tl.where(bins >= floor, most * counts, 0)
    least = tl.where(bins > tl.maximum(floor, 1), least * counts, 0)
    surely_dropped = tail * tl.maximum(tl.sum(least), 1) * (1 - _SLACK)
    perhaps_dropped = tail * tl.sum(most) * (1 + _SLACK)
    first = tl.min(tl.where(tl.cumsum(most) > surely_dropped, bins, BINS - 1))
    last = tl.min(tl.where(tl.cumsum(least) > perhaps_dropped, bins, BINS - 1))
    return tl.where(tail > 0, first, BINS), tl.where(tail > 0, last, BINS)


@triton.jit
def _is_listed(bins: tl.tensor, floor: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    return (bins > 0) & ((bins == floor) | ((bins >= first) & (bins <= last)))


@triton.jit(do_not_specialize=["pitch"])
def cut_span(
    logits: tl.tensor,
    N: tl.tensor,
    pitch: tl.tensor,
    step: tl.tensor,
    spans: tl.tensor,
    histogram: tl.tensor,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """It also clears the histogram."""
    await_inputs(SM90)
    row, _, _, x = _piece(logits, N, pitch, step, ALIGN, tl.arange(0, BLOCK))
    x, span = x.to(tl.float32), spans + 2 * tl.program_id(0).to(tl.int64)
    tl.store(span, tl.max(tl.where(x == x, x, _INF)))
    tl.store(span + 1, tl.min(tl.where(x > _MASKED, x, _INF)))
    if tl.program_id(0) % tl.cdiv(N, BLOCK) == 0:
        tl.store(histogram + row * BINS + tl.arange(0, BINS), 0)


@triton.jit(do_not_specialize=["pitch"])
def cut_count(
    logits: tl.tensor,
    N: tl.tensor,
    pitch: tl.tensor,
    step: tl.tensor,
    spans: tl.tensor,
    histogram: tl.tensor,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    await_inputs(SM90)
    row, _, _, x = _piece(logits, N, pitch, step, ALIGN, tl.arange(0, BLOCK))
    peak, density = _steps(spans, row, tl.cdiv(N, BLOCK), PIECES)
    counts = tl.histogram(_bins(x.to(tl.float32), peak, density), BINS)
    tl.atomic_add(histogram + row * BINS + tl.arange(0, BINS), counts, counts > 0, sem="relaxed")


@triton.jit(do_not_specialize=["room"])
def cut_bracket(
    N: tl.tensor,
    k: tl.tensor,
    p: tl.tensor,
    spans: tl.tensor,
    histogram: tl.tensor,
    brackets: tl.tensor,
    notes: tl.tensor,
    room: tl.tensor,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """It also clears the notes. Where top-k drops nothing its bin is 0, and where top-p does its bins are BINS."""
    await_inputs(SM90)
    row, bins = tl.program_id(0).to(tl.int64), tl.arange(0, BINS)
    counts = tl.load(histogram + row * BINS + bins, bins > 0, 0)
    top_k = 0 if k is None else tl.load(k + row)
    top_p = 1.0 if p is None else tl.load(p + row)
    peak, density = _steps(spans, row, tl.cdiv(N, BLOCK), PIECES)

    surplus = tl.where(top_k > 0, tl.maximum(tl.sum(counts) - top_k, 0), 0)
    is_under = (tl.cumsum(counts) <= surplus) & (surplus > 0)
    floor = tl.sum(is_under.to(tl.int32))
    has_softmax = tl.abs(peak) < _INF
    tail = tl.where(has_softmax & (top_p < 1), 1 - tl.maximum(top_p, 0.0), 0.0)
    first, last = _bins_of_top_p(counts, floor, tail, density)
    length = tl.sum(tl.where(_is_listed(bins, floor, first, last), counts, 0))
    unlisted = tl.sum(tl.where(is_under, counts, 0))

    bracket = brackets + row * BRACKET
    tl.store(bracket + _PEAK, peak)
    tl.store(bracket + _DENSITY, density)
    tl.store(bracket + _FLOOR, floor)
    tl.store(bracket + _SURPLUS, tl.where(length > room, surplus, surplus - unlisted))
    tl.store(bracket + _FIRST, first)
    tl.store(bracket + _LAST, last)
    tl.store(bracket + _TAIL, tail)
    tl.store(bracket + _LENGTH, tl.where(length > room, N, length))
    tl.store(notes + row * NOTES + tl.arange(0, NOTES), 0)


@triton.jit(do_not_specialize=["pitch", "room"])
def cut_list(
    logits: tl.tensor,
    N: tl.tensor,
    pitch: tl.tensor,
    step: tl.tensor,
    brackets: tl.tensor,
    notes: tl.tensor,
    lists: tl.tensor,
    room: tl.tensor,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A thread holds a line of the tile, so it numbers its entries by itself. Wider loads would undo that."""
    await_inputs(SM90)
    tile = tl.arange(0, THREADS)[:, None] + tl.arange(0, BLOCK // THREADS)[None, :] * THREADS
    row, places, _, x = _piece(logits, N, pitch, step, 1, tile)
    bracket, notes = brackets + row * BRACKET, notes + row * NOTES
    peak, density, length = tl.load(bracket + _PEAK), tl.load(bracket + _DENSITY), tl.load(bracket + _LENGTH)
    floor = tl.load(bracket + _FLOOR).to(tl.int32)
    first, last = tl.load(bracket + _FIRST).to(tl.int32), tl.load(bracket + _LAST).to(tl.int32)
    if (length == 0) | (length > room):
        return
    x = x.to(tl.float32)
    bins = _bins(x, peak, density)
    if first < BINS:
        masses = _masses(x, peak)
        tl.atomic_add(notes + _BELOW, tl.sum(tl.where((bins > floor) & (bins < first), masses, 0)), sem="relaxed")
        tl.atomic_add(notes + _ABOVE, tl.sum(tl.where(bins > last, masses, 0)), sem="relaxed")
    is_listed = _is_listed(bins, floor, first, last)
    counts = tl.sum(is_listed.to(tl.int32), 1, keep_dims=True)
    if tl.sum(counts) > 0:
        start = tl.atomic_add(notes + _LISTED, tl.sum(counts).to(tl.int64), sem="relaxed")
        slots = tl.cumsum(counts, 0) - tl.cumsum(is_listed.to(tl.int32), 1)
        tl.store(lists + (row * room + start) + slots, _entries(x, places), is_listed)


@triton.jit
def _chunk(source: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Entries of the list, or of the row if it has none. Where there is no token, they are below every other."""
    listed, logits, step, length, is_whole = source
    places = start + tl.arange(0, _CHUNK)
    if is_whole:
        x = tl.load(logits + places.to(tl.int64) * step, places < length, -_INF).to(tl.float32)
        entries = tl.where(x == -_INF, -_FAR, _entries(x, places))
    else:
        entries = tl.load(listed + places, places < length, -_FAR)
    return entries


@triton.jit
def _split(source: tl.tensor, least: tl.tensor, pivot: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, ...]:
    """The weight of the entries from `least` to `pivot`, and each thread's nearest ones on either side of `pivot`.

    With a peak an entry weighs its mass, and with None it weighs 1.
    """
    weight = tl.zeros((_CHUNK,), tl.int64)
    under, over = tl.full((_CHUNK,), -_FAR, tl.int64), tl.full((_CHUNK,), _FAR, tl.int64)
    for start in range(0, source[3], _CHUNK):
        entries = _chunk(source, start)
        is_under = entries <= pivot
        weight += tl.where(is_under & (entries >= least), 1 if peak is None else _masses(_logits(entries), peak), 0)
        under = tl.where(is_under & (entries > under), entries, under)
        over = tl.where(~is_under & (entries < over), entries, over)
    return tl.sum(weight), under, over


@triton.jit
def _first_beyond(source: tl.tensor, least: tl.tensor, most: tl.tensor, limit: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """The first entry at which the weight from `least` on exceeds `limit`; with no peak, any entry of that logit.

    Each turn moves an end to a real entry.
    """
    low, high = least, most
    while low < (_first_equal(high) if peak is None else high):
        weight, under, over = _split(source, least, (low + high) >> 1, peak)
        nearest = tl.max(tl.where(weight > limit, under, -over))
        high = tl.where(weight > limit, nearest, high)
        low = tl.where(weight > limit, low, -nearest)
    return high


@triton.jit(do_not_specialize=["pitch", "room"])
def cut_find(
    logits: tl.tensor,
    pitch: tl.tensor,
    step: tl.tensor,
    brackets: tl.tensor,
    notes: tl.tensor,
    lists: tl.tensor,
    room: tl.tensor,
    SM90: tl.constexpr,
) -> None:
    await_inputs(SM90)
    row = tl.program_id(0).to(tl.int64)
    bracket, notes = brackets + row * BRACKET, notes + row * NOTES
    peak, tail, floor = tl.load(bracket + _PEAK), tl.load(bracket + _TAIL), tl.load(bracket + _FLOOR)
    surplus, length = tl.load(bracket + _SURPLUS).to(tl.int64), tl.load(bracket + _LENGTH).to(tl.int32)
    below, above = tl.load(notes + _BELOW), tl.load(notes + _ABOVE)
    source = (lists + row * room, logits + row * pitch, step, length, length > room)
    cut = _entries(tl.full((), -_INF, tl.float32), 0)
    if floor > 0:
        cut = _first_equal(_first_beyond(source, cut, tl.full((), _FAR, tl.int64), surplus, None))
    if tail > 0:
        listed, under, _ = _split(source, cut, _FAR, peak)
        dropped = (tail * (below + listed + above).to(tl.float32)).to(tl.int64)
        cut = _first_beyond(source, cut, tl.max(under), dropped - below, peak)
    tl.store(notes + _CUT, cut)


@triton.jit(do_not_specialize=["pitch"])
def cut_mask(
    logits: tl.tensor,
    N: tl.tensor,
    pitch: tl.tensor,
    step: tl.tensor,
    notes: tl.tensor,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    await_inputs(SM90)
    row, places, addresses, x = _piece(logits, N, pitch, step, ALIGN, tl.arange(0, BLOCK))
    cut = tl.load(notes + row * NOTES + _CUT)
    logit, place = _logits(cut), (cut - _first_equal(cut)).to(tl.int32)
    is_dropped = (x.to(tl.float32) < logit) | ((x.to(tl.float32) == logit) & (places < place))
    tl.store(addresses, tl.where(is_dropped, -_INF, x), places < N)
