"""`draw`: a token for each row of scores, as `torch.multinomial` draws one from their softmax.

That is the token with the best odds, which are its probability over exponential noise. A row's sum does not change
which that is, so one pass finds each piece's best, and a second compares the pieces.
"""

from operator import getitem
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, UsageError

from .. import stock
from ..checking import random
from ..primitives import LOWEST, await_inputs
from ..targets import is_sm80, is_sm90, overlapped
from ..tensors import cdiv, power_of_two
from .top_k_top_p import SIZES, fits


def _problem(scores: Tensor, noise: Tensor) -> dict[str, Any]:
    is_alike = scores.shape == noise.shape and scores.dtype == noise.dtype == torch.float32
    if not is_alike or scores.ndim != 2 or not scores.shape[1]:
        got = " and ".join(f"{[*tensor.shape]} in {tensor.dtype}" for tensor in (scores, noise))
        raise UsageError(f"draw needs scores and noise of one shape [M, N] in float32, with N from 1 up; got {got}")
    return {"M": len(scores), "N": scores.shape[1]}


def _inputs(problem: Problem, device: torch.device) -> tuple[Tensor, Tensor]:
    scores = random((problem["M"], problem["N"]), torch.float32, device, 3)
    noise = torch.empty_like(scores)
    return scores, noise if noise.is_meta else noise.exponential_()


def by_softmax(scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens, and which rows have no softmax. Those get token 0."""
    odds, tokens = (scores.softmax(-1) / noise).max(-1)
    is_spoilt = odds.isnan()
    return tokens.masked_fill(is_spoilt, 0), is_spoilt


@tunedb.op("draw", sizes=SIZES, problem=_problem, inputs=_inputs, examples=["M=8,N=4096"])
def op(scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    return by_softmax(scores, noise)


@triton.jit
def draw_in_pieces(
    scores: tl.tensor,
    noise: tl.tensor,
    peaks: tl.tensor,
    best_odds: tl.tensor,
    best_tokens: tl.tensor,
    N: tl.tensor,
    BLOCK: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """A piece's odds are over `exp(its peak)`. NaN counts as a peak of inf."""
    await_inputs(SM90)
    program, pieces = tl.program_id(0), tl.cdiv(N, BLOCK)
    start, tokens = (program // pieces).to(tl.int64) * N, program % pieces * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(scores + start + tokens, tokens < N, float("-inf"))
    divisors = tl.load(noise + start + tokens, tokens < N, 1.0)
    peak = tl.maximum(tl.max(tl.where(x == x, x, float("inf"))), LOWEST)
    odds = tl.exp(x - peak) / divisors
    best = tl.max(odds)
    tl.store(peaks + program, peak)
    tl.store(best_odds + program, best)
    tl.store(best_tokens + program, tl.min(tl.where(odds == best, tokens, N)))


@triton.jit
def draw_among_pieces(
    peaks: tl.tensor,
    best_odds: tl.tensor,
    best_tokens: tl.tensor,
    drawn: tl.tensor,
    spoilt: tl.tensor,
    N: tl.tensor,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    await_inputs(SM90)
    row, piece, pieces = tl.program_id(0), tl.arange(0, PIECES), tl.cdiv(N, BLOCK)
    places, exists = row * pieces + piece, piece < pieces
    own_peaks, tokens = tl.load(peaks + places, exists, LOWEST), tl.load(best_tokens + places, exists, 0)
    peak = tl.max(own_peaks)
    odds = tl.load(best_odds + places, exists, 0.0) * tl.exp(own_peaks - peak)
    best = tl.max(odds)
    is_spoilt = (peak == float("inf")) | (best == 0)
    tl.store(drawn + row, tl.where(is_spoilt, 0, tl.min(tl.where(odds == best, tokens, N))))
    tl.store(spoilt + row, is_spoilt)


CONFIGS = [{"BLOCK": 2048, "num_warps": 4}, {"BLOCK": 4096, "num_warps": 4}]


@op.backend("triton", configs=CONFIGS, constraint=fits, default=True, tiles={"M": 1, "N": "BLOCK"})
def _in_pieces(plan: Plan, config: Config, scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    (m, n), block, overlap = scores.shape, config["BLOCK"], overlapped(is_sm90(plan.target))
    pieces = cdiv(n, block)
    bests = [plan.empty((m, pieces), dtype) for dtype in (torch.float32, torch.float32, torch.int32)]
    drawn, spoilt = plan.empty((m,), torch.int64), plan.empty((m,), torch.bool)
    plan.launch(draw_in_pieces, (m * pieces,), scores, noise, *bests, n, **config, **overlap)
    plan.launch(draw_among_pieces, (m,), *bests, drawn, spoilt, n, block, power_of_two(pieces), num_warps=1, **overlap)
    return drawn, spoilt


@stock.backend(op, "torch", is_best=lambda _, target: not is_sm80(target), may_win=lambda *_: True)
def _stock(plan: Plan, config: Config, scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    both = plan.call(by_softmax, scores, noise)
    return plan.call(getitem, both, 0), plan.call(getitem, both, 1)
