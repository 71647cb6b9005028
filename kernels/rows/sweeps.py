"""Three ways to read a row, sum something over it, and write it back changed by that sum.

An op supplies two Triton functions, over fp32 tiles of [rows, columns]:

    MEASURE(a, b, inside, dtype) -> kept, peak, total
    FINISH(kept, b, rescale, total, N, eps) -> y

`a` and `b` are its inputs, with zeros outside the row. A piece of a row adds `total * exp(peak)` to the row's sum; an
op that cannot overflow gives a peak of zero. FINISH gets the row's `total`, and `exp(the piece's peak - the row's)`.
The result is multiplied by `weight`, and `kept` is stored too, where those pointers are given.

Rows of an odd length start at odd addresses, which would allow only narrow loads. With RAGGED, a row is cut into a body
that starts and ends at multiples of 8 values, and a fringe of the few values on either side. `weight` then has
8 rows, each shifted by one more place.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..primitives import LOWEST, prefetch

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
def _body(rows: tl.tensor, N: tl.tensor, RAGGED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first column of each row's body, and its length."""
    head = -(rows * N).to(tl.int32) & 7 if RAGGED else 0
    return head, _aligned(N - head, 8 if RAGGED else 1)


@triton.jit
def _fringe(rows: tl.tensor, N: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """Where it is, as `_places` takes that."""
    head, length = _body(rows, N, True)
    places = tl.arange(0, 16)[None, :]
    columns = tl.where(places < head, places, places + length)
    return rows, tl.zeros_like(head), columns, (columns < N) & live


@triton.jit
def _places(where: tl.tensor, stride: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    """`where` holds the rows, the column from which the others count, the others, and which of them exist."""
    return _aligned(where[0] * stride + where[1], 8 if RAGGED else 1) + where[2]


@triton.jit
def _read(
    values: tl.tensor, stride: tl.tensor, where: tl.tensor, RAGGED: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    if values is None:
        tile = 0.0
    else:
        tile = tl.load(values + _places(where, stride, RAGGED), where[3], 0.0, eviction_policy=POLICY).to(tl.float32)
    return tile


@triton.jit
def _write(
    values: tl.tensor, N: tl.tensor, where: tl.tensor, tile: tl.tensor, RAGGED: tl.constexpr, POLICY: tl.constexpr
) -> None:
    if values is not None:
        tl.store(values + _places(where, N, RAGGED), tile.to(values.dtype.element_ty), where[3], eviction_policy=POLICY)


@triton.jit
def _weights(weight: tl.tensor, N: tl.tensor, where: tl.tensor) -> tl.tensor:
    return 1.0 if weight is None else tl.load(weight + (where[1] * tl.cdiv(N, 8) * 8 + where[2]), where[3])


@triton.jit
def _piece(
    inputs: tl.tensor, where: tl.tensor, MEASURE: tl.constexpr, RAGGED: tl.constexpr, POLICY: tl.constexpr
) -> tuple[tl.tensor, ...]:
    a, b, a_row, b_row = inputs
    a_tile, b_tile = _read(a, a_row, where, RAGGED, POLICY), _read(b, b_row, where, RAGGED, POLICY)
    kept, peak, total = MEASURE(a_tile, b_tile, where[3], a.dtype.element_ty)
    return kept, b_tile, peak, total


@triton.jit
def _merged(peak: tl.tensor, total: tl.tensor, other_peak: tl.tensor, other_total: tl.tensor) -> tuple[tl.tensor, ...]:
    higher = tl.maximum(peak, other_peak)
    return higher, total * tl.exp(peak - higher) + other_total * tl.exp(other_peak - higher)


@triton.jit
def _finish_fringe(
    piece: tl.tensor,
    outputs: tl.tensor,
    where: tl.tensor,
    row_peak: tl.tensor,
    row_total: tl.tensor,
    FINISH: tl.constexpr,
) -> None:
    weight, y, kept_out, N, eps = outputs
    kept, b_tile, peak, _ = piece
    _write(kept_out, N, where, kept, False, "")
    result = FINISH(kept, b_tile, tl.exp(peak - row_peak), row_total, N, eps) * _weights(weight, N, where)
    _write(y, N, where, result, False, "")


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
    RAGGED: tl.constexpr,
    ALIGN: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A program holds ROWS whole rows in its registers."""
    N, inputs = _aligned(N, ALIGN), (a, b, _aligned(a_row, ALIGN), _aligned(b_row, ALIGN))
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    head, length = _body(rows, N, RAGGED)
    where = (rows, head, columns, (rows < M) & (columns < length))
    if SM90:
        if weight is None:
            gdc_launch_dependents()
        elif tl.program_id(0) == 0:
            prefetch(weight + tl.minimum(tl.arange(0, (BLOCK + 31) // 32) * 32, N - 1))
        gdc_wait()
        if weight is not None:  # any sooner, the product that follows a norm would crowd onto the SMs that are free
            gdc_launch_dependents()
    weights = _weights(weight, N, (rows, head, columns, columns < length))
    kept, b_tile, peak, total = _piece(inputs, where, MEASURE, RAGGED, "")
    _write(kept_out, N, where, kept, RAGGED, "")
    rescale = 1.0
    if RAGGED:
        fringe = _fringe(rows, N, rows < M)
        edges = _piece(inputs, fringe, MEASURE, False, "")
        row_peak, total = _merged(peak, total, edges[2], edges[3])
        _finish_fringe(edges, (weight, y, kept_out, N, eps), fringe, row_peak, total, FINISH)
        rescale = tl.exp(peak - row_peak)
    _write(y, N, where, FINISH(kept, b_tile, rescale, total, N, eps) * weights, RAGGED, "")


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
        _, _, peak, total = _piece(inputs, (row, 0, columns, columns < N), MEASURE, False, "")
        row_peak, row_total = _merged(row_peak, row_total, peak, total)
    for piece in range(pieces):
        columns = (pieces - 1 - piece) * BLOCK + tl.arange(0, BLOCK)[None, :]
        where = (row, 0, columns, columns < N)
        weights = _weights(weight, N, where)
        kept, b_tile, peak, _ = _piece(inputs, where, MEASURE, False, "evict_first")
        _write(kept_out, N, where, kept, False, "evict_first")
        result = FINISH(kept, b_tile, tl.exp(peak - row_peak), row_total, N, eps) * weights
        _write(y, N, where, result, False, "evict_first")


@triton.jit(do_not_specialize=["count"])
def clear_notes(notes: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, SM90: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if SM90:
        gdc_launch_dependents()
        gdc_wait()
    tl.store(notes + places, _EMPTY, places < count)


@triton.jit
def _packed(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Both in one word, which another program sees whole or not at all."""
    return peak.to(tl.int32, bitcast=True).to(tl.int64) << 32 | total.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _note(
    inputs: tl.tensor,
    piece: tl.tensor,
    program: tl.tensor,
    pieces: tl.tensor,
    N: tl.tensor,
    MEASURE: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """A row's first note covers its fringe too."""
    peak, total = tl.max(piece[2]), tl.sum(piece[3])  # as scalars, which unlike tiles have no layout to convert
    if RAGGED:  # noqa: SIM102 (the first test is made when compiling)
        if program % pieces == 0:
            edges = _piece(inputs, _fringe((program // pieces).to(tl.int64), N, True), MEASURE, False, "")
            peak, total = _merged(peak, total, tl.max(edges[2]), tl.sum(edges[3]))
    return _packed(peak, total)


@triton.jit
def _where(program: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr, RAGGED: tl.constexpr) -> tuple[tl.tensor, ...]:
    pieces = tl.cdiv(N, BLOCK)
    row, columns = (program // pieces).to(tl.int64), program % pieces * BLOCK + tl.arange(0, BLOCK)[None, :]
    head, length = _body(row, N, RAGGED)
    return row, head, columns, columns < length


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
    RAGGED: tl.constexpr,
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
    pieces, program, others = tl.cdiv(N, BLOCK), tl.program_id(0), tl.arange(0, THREADS)
    own_note = notes + program
    LAST: tl.constexpr = "" if lag is None else "evict_first"  # which leaves the L2 to what will be read again
    _begin(SM90)
    if lag is not None:
        if program < tl.num_programs(0) - lag:
            ahead = _piece(inputs, _where(program, N, BLOCK, RAGGED), MEASURE, RAGGED, "")
            tl.store(own_note, _note(inputs, ahead, program, pieces, N, MEASURE, RAGGED), cache_modifier=".cg")
        program -= lag
        if program < 0:
            return
    where, first = _where(program, N, BLOCK, RAGGED), program // pieces * pieces
    kept, b_tile, peak, total = _piece(inputs, where, MEASURE, RAGGED, LAST)
    if lag is None:
        tl.store(
            own_note,
            _note(inputs, (kept, b_tile, peak, total), program, pieces, N, MEASURE, RAGGED),
            cache_modifier=".cg",
        )
    _write(kept_out, N, where, kept, RAGGED, LAST)

    # One note a thread: were a note read by two, they might disagree on whether it had come.
    nothing = _packed(tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32))
    seen, waiting, looks = tl.zeros((THREADS,), tl.int64) + nothing, True, 0
    while waiting & (looks < patience):
        seen = tl.load(notes + first + others, others < pieces, nothing, volatile=True)
        waiting, looks = tl.max((seen == _EMPTY).to(tl.int32)) > 0, looks + 1
    if waiting:
        for other in range(pieces):
            theirs = _piece(inputs, _where(first + other, N, BLOCK, RAGGED), MEASURE, RAGGED, "")
            seen = tl.where(others == other, _note(inputs, theirs, first + other, pieces, N, MEASURE, RAGGED), seen)
        kept, b_tile, peak, total = _piece(inputs, where, MEASURE, RAGGED, "")

    weights = _weights(weight, N, where)
    peaks = (seen >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    row_peak = tl.max(peaks)
    row_total = tl.sum(seen.to(tl.int32).to(tl.float32, bitcast=True) * tl.exp(peaks - row_peak))
    result = FINISH(kept, b_tile, tl.exp(peak - row_peak), row_total, N, eps)
    _write(y, N, where, result * weights, RAGGED, LAST)
    if RAGGED:  # noqa: SIM102
        if program == first:
            fringe = _fringe(where[0], N, True)
            edges = _piece(inputs, fringe, MEASURE, False, "")
            _finish_fringe(edges, (weight, y, kept_out, N, eps), fringe, row_peak, row_total, FINISH)
