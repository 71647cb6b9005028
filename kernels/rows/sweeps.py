"""Three ways to read a row, sum something over it, and write it back changed by that sum.

An op supplies two Triton functions, over fp32 tiles of [rows, columns]:

    MEASURE(a, b, inside, dtype) -> kept, peak, total
    FINISH(kept, b, rescale, total, N, eps) -> y

`a` and `b` are its inputs, with zeros outside the row. A piece of a row adds `total * exp(peak)` to the row's sum; an
op that cannot overflow gives a peak of zero. FINISH gets the row's `total`, and `exp(the piece's peak - the row's)`.
The result is multiplied by `weight`, and `kept` is stored too, where those pointers are given.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the least peak: unlike -inf, it may be subtracted from itself
_EMPTY = tl.constexpr(-1)  # a note that is not written yet


@triton.jit
def _begin(SM90: tl.constexpr) -> None:
    if SM90:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _aligned(size: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """A no-op that tells the compiler how wide its loads may be."""
    return size // ALIGN * ALIGN if ALIGN > 1 else size


@triton.jit
def _read(values: tl.tensor, places: tl.tensor, inside: tl.tensor, POLICY: tl.constexpr) -> tl.tensor:
    return 0.0 if values is None else tl.load(values + places, inside, 0.0, eviction_policy=POLICY).to(tl.float32)


@triton.jit
def _write(values: tl.tensor, places: tl.tensor, inside: tl.tensor, tile: tl.tensor, POLICY: tl.constexpr) -> None:
    if values is not None:
        tl.store(values + places, tile.to(values.dtype.element_ty), inside, eviction_policy=POLICY)


@triton.jit
def _weights(weight: tl.tensor, columns: tl.tensor, N: tl.tensor) -> tl.tensor:
    return 1.0 if weight is None else tl.load(weight + columns, columns < N)


@triton.jit
def _piece(
    inputs: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    MEASURE: tl.constexpr,
    POLICY: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    a, b, a_row, b_row = inputs
    a_tile, b_tile = _read(a, rows * a_row + columns, inside, POLICY), _read(b, rows * b_row + columns, inside, POLICY)
    kept, peak, total = MEASURE(a_tile, b_tile, inside, a.dtype.element_ty)
    return kept, b_tile, peak, total


@triton.jit(do_not_specialize=["M"])
def rows_in_one_pass(
    a: tl.tensor,
    b: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    kept_out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    a_row: tl.tensor,
    b_row: tl.tensor,
    eps: tl.tensor,
    MEASURE: tl.constexpr,
    FINISH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A program holds ROWS whole rows in its registers."""
    N, inputs = _aligned(N, ALIGN), (a, b, _aligned(a_row, ALIGN), _aligned(b_row, ALIGN))
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < M) & (columns < N)
    _begin(SM90)
    weights = _weights(weight, columns, N)
    kept, b_tile, _, total = _piece(inputs, rows, columns, inside, MEASURE, "")
    _write(kept_out, rows * N + columns, inside, kept, "")
    _write(y, rows * N + columns, inside, FINISH(kept, b_tile, 1.0, total, N, eps) * weights, "")


@triton.jit
def rows_in_two_passes(
    a: tl.tensor,
    b: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    kept_out: tl.tensor,
    N: tl.tensor,
    a_row: tl.tensor,
    b_row: tl.tensor,
    eps: tl.tensor,
    MEASURE: tl.constexpr,
    FINISH: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A program loops over one row to measure it, and then backwards, while the end is still in the L2, to write it."""
    N, inputs = _aligned(N, ALIGN), (a, b, _aligned(a_row, ALIGN), _aligned(b_row, ALIGN))
    row, pieces = tl.program_id(0).to(tl.int64), tl.cdiv(N, BLOCK)
    row_peak, row_total = tl.full((1, 1), LOWEST, tl.float32), tl.zeros((1, 1), tl.float32)
    _begin(SM90)
    for piece in range(pieces):
        columns = piece * BLOCK + tl.arange(0, BLOCK)[None, :]
        _, _, peak, total = _piece(inputs, row, columns, columns < N, MEASURE, "")
        higher = tl.maximum(row_peak, peak)
        row_peak, row_total = higher, row_total * tl.exp(row_peak - higher) + total * tl.exp(peak - higher)
    for piece in range(pieces):
        columns = (pieces - 1 - piece) * BLOCK + tl.arange(0, BLOCK)[None, :]
        weights = _weights(weight, columns, N)
        kept, b_tile, peak, _ = _piece(inputs, row, columns, columns < N, MEASURE, "evict_first")
        _write(kept_out, row * N + columns, columns < N, kept, "evict_first")
        result = FINISH(kept, b_tile, tl.exp(peak - row_peak), row_total, N, eps) * weights
        _write(y, row * N + columns, columns < N, result, "evict_first")


@triton.jit(do_not_specialize=["count"])
def clear_notes(notes: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, SM90: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if SM90:
        gdc_launch_dependents()
        gdc_wait()
    tl.store(notes + places, _EMPTY, places < count)


@triton.jit
def _note(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Both in one word, which another program sees whole or not at all."""
    return peak.to(tl.int32, bitcast=True).to(tl.int64) << 32 | total.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit(do_not_specialize=["lag", "patience"])
def rows_in_pieces(
    a: tl.tensor,
    b: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    kept_out: tl.tensor,
    notes: tl.tensor,
    N: tl.tensor,
    a_row: tl.tensor,
    b_row: tl.tensor,
    eps: tl.tensor,
    lag: tl.tensor,
    patience: tl.tensor,
    MEASURE: tl.constexpr,
    FINISH: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    ALIGN: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """Each program measures a piece of a row and leaves a note of it. Once a row's notes are in, a piece is written.

    So a row of any length comes from memory once. With no `lag` a program holds its piece while it waits, which is
    quickest for a few rows. With one, it writes the piece that was measured so many programs earlier: that is still in
    the L2, and its row's notes have mostly come. Nothing promises that other programs are running, so after `patience`
    looks a program measures the whole row itself, to the same bits.
    """
    N, inputs = _aligned(N, ALIGN), (a, b, _aligned(a_row, ALIGN), _aligned(b_row, ALIGN))
    pieces, program = tl.cdiv(N, BLOCK), tl.program_id(0)
    span, others = tl.arange(0, BLOCK)[None, :], tl.arange(0, THREADS)[None, :]
    row, columns = (program // pieces).to(tl.int64), program % pieces * BLOCK + span
    LAST: tl.constexpr = "" if lag is None else "evict_first"  # which leaves the L2 to what will be read again
    _begin(SM90)
    if lag is None:
        kept, b_tile, peak, total = _piece(inputs, row, columns, columns < N, MEASURE, LAST)
        tl.store(notes + program + tl.zeros((1, 1), tl.int32), _note(peak, total), cache_modifier=".cg")
    else:
        if program < tl.num_programs(0) - lag:
            _, _, its_own, its_sum = _piece(inputs, row, columns, columns < N, MEASURE, "")
            tl.store(notes + program + tl.zeros((1, 1), tl.int32), _note(its_own, its_sum), cache_modifier=".cg")
        program -= lag
        if program < 0:
            return
        row, columns = (program // pieces).to(tl.int64), program % pieces * BLOCK + span
        kept, b_tile, peak, total = _piece(inputs, row, columns, columns < N, MEASURE, LAST)
    _write(kept_out, row * N + columns, columns < N, kept, LAST)

    # One note a thread: were a note read by two, they might disagree on whether it had come.
    notes += row * pieces + others
    nothing = _note(tl.full((1, 1), LOWEST, tl.float32), tl.zeros((1, 1), tl.float32))
    seen, waiting, looks = nothing.broadcast_to(1, THREADS), True, 0
    while waiting & (looks < patience):
        seen = tl.load(notes, others < pieces, nothing, volatile=True)
        waiting, looks = tl.max((seen == _EMPTY).to(tl.int32)) > 0, looks + 1
    if waiting:
        for other in range(pieces):
            theirs = other * BLOCK + span
            _, _, its_peak, its_total = _piece(inputs, row, theirs, theirs < N, MEASURE, "")
            seen = tl.where(others == other, _note(its_peak, its_total), seen)
        kept, b_tile, peak, total = _piece(inputs, row, columns, columns < N, MEASURE, "")

    weights = _weights(weight, columns, N)
    peaks, totals = (
        (seen >> 32).to(tl.int32).to(tl.float32, bitcast=True),
        seen.to(tl.int32).to(tl.float32, bitcast=True),
    )
    row_peak = tl.max(peaks)
    result = FINISH(kept, b_tile, tl.exp(peak - row_peak), tl.sum(totals * tl.exp(peaks - row_peak)), N, eps)
    _write(y, row * N + columns, columns < N, result * weights, LAST)
