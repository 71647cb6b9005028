"""`top_k_top_p`: mask the logits of the tokens that sampling may not draw."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import stock
from ..targets import is_sm80, is_sm90, overlapped
from ..tensors import DTYPES, MAX_SIZE, cdiv, dense, power_of_two
from . import cutoff

SIZES: dict[str, Any] = {"M": [7, 32, 128], "N": "pow2"}  # vLLM has another way from 8 rows
FILTERS = ["k", "p", "both"]
TUNED_K, TUNED_NUCLEUS = 50, 30  # the tokens that top-k, and then top-p, keep of the tuner's rows


def _may_overlap(logits: Tensor) -> bool:
    reach = 1
    for step, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and step < reach:
            return bool(logits.numel())
        reach += step * (size - 1)
    return False


def _problem(logits: Tensor, k: Tensor | None, p: Tensor | None) -> dict[str, Any]:
    if logits.ndim != 2 or logits.dtype not in DTYPES:
        got = f"{[*logits.shape]} in {logits.dtype}"
        raise UsageError(f"top_k_top_p needs logits of shape [M, N] in bfloat16, float16 or float32; got {got}")
    if _may_overlap(logits):
        raise UsageError("top_k_top_p writes into the logits, so they cannot be expanded or overlap; give it a clone")
    if k is None and p is None:
        raise UsageError("top_k_top_p needs k or p; got neither")
    for name, given, dtype in (("k", k, torch.int32), ("p", p, torch.float32)):
        if given is not None and (given.shape, given.dtype) != (logits.shape[:1], dtype):
            got = f"{[*given.shape]} in {given.dtype}"
            raise UsageError(f"top_k_top_p needs a {name} for each row: [{len(logits)}] in {dtype}; got {got}")
    filters = "p" if k is None else "k" if p is None else "both"
    return {"M": len(logits), "N": logits.shape[1], "dtype": DTYPES[logits.dtype], "filters": filters}


def _inputs(problem: Problem, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Rows that follow Zipf's law, as a language model's do.

    Both cuts lie clear of any tie or rounding, so that every right kernel keeps the same tokens. For that, the logits
    there are near zero, where 16 bits are finest, and p falls half way through a token.
    """
    m, n, filters = problem["M"], problem["N"], problem["filters"]
    logits = torch.empty((m, n), dtype=getattr(torch, problem["dtype"]), device=device)
    k = None if filters == "p" else torch.full((m,), min(TUNED_K, n), dtype=torch.int32, device=device)
    p = None if filters == "k" else torch.empty((m,), dtype=torch.float32, device=device)
    if logits.is_meta or not logits.numel():
        return logits, k, p
    ranked = (-1.5 * (torch.arange(1, n + 1, device=device) / TUNED_NUCLEUS).log()).to(logits.dtype)
    logits.copy_(ranked[torch.randperm(n, device=device)])
    if p is not None:
        shares = ranked[: n if k is None else TUNED_K].float().softmax(0)[:TUNED_NUCLEUS]
        p.copy_(shares.sum() - shares[-1] / 2)
    return logits, k, p


def mask_by_sorting(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    n = logits.shape[1]
    if not n:
        return
    rising, places = logits.sort(stable=True)
    if k is not None:
        kth = rising.gather(1, torch.where(k > 0, n - k.long(), 0).clamp(min=0)[:, None])
        rising = rising.masked_fill(rising < kth, -torch.inf)
    if p is not None:
        tails = rising.softmax(1, torch.promote_types(logits.dtype, torch.float32)).cumsum(1)
        is_dropped = tails <= torch.where(p < 1, 1 - p, -1)[:, None]
        is_dropped[:, -1] = False
        rising = rising.masked_fill(is_dropped, -torch.inf)
    logits.scatter_(1, places, rising)


@tunedb.op(
    "top_k_top_p",
    sizes=SIZES,
    traits={"dtype": [*DTYPES.values()], "filters": FILTERS},
    trait_defaults={"filters": "both"},
    alike={"dtype": [*DTYPES.values()]},
    problem=_problem,
    inputs=_inputs,
    tolerance=lambda problem: 0.0,
    mutates=["logits"],
    examples=["M=8,N=4096,dtype=float32"],
    any_layout=True,
)
def op(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    mask_by_sorting(logits, k, p)


def top_k_top_p(logits: Tensor, k: Tensor | int | None = None, p: Tensor | float | None = None) -> Tensor:
    """Set to -inf, in place, the `[M, N]` logits that top-k and then top-p sampling drop, and return them.

    `k` and `p` are numbers, or tensors with one for each row. None, a `k` below 1, or a `p` of 1 drops nothing.
    """
    if not isinstance(logits, Tensor):
        raise UsageError(f"top_k_top_p needs its logits in a tensor; got a {type(logits).__name__}")
    if logits.requires_grad and torch.is_grad_enabled():
        raise UsageError("top_k_top_p writes into the logits, and has no gradient; detach them")
    if isinstance(k, int):
        k = logits.new_full(logits.shape[:1], min(max(k, 0), MAX_SIZE), dtype=torch.int32)
    elif isinstance(k, Tensor) and k.dtype == torch.int64:
        k = k.clamp(0, MAX_SIZE).int()
    elif k is not None and not isinstance(k, Tensor):
        raise UsageError(f"top_k_top_p needs a k that is an int, a tensor or None; got {k!r}")
    if isinstance(p, int | float):
        p = logits.new_full(logits.shape[:1], p, dtype=torch.float32)
    elif p is not None and not isinstance(p, Tensor):
        raise UsageError(f"top_k_top_p needs a p that is a float, a tensor or None; got {p!r}")
    if k is not None or p is not None:
        op(logits, k, None if p is None else p.float())
    return logits


CONFIGS = [{"BLOCK": 2048, "num_warps": 4}, {"BLOCK": 1024, "num_warps": 2}, {"BLOCK": 4096, "num_warps": 4}]


def fits(problem: Problem, config: Config, target: Target) -> bool:
    m, n = problem["M"], problem["N"]
    return bool(m and 0 < n <= cutoff.MOST_TOKENS and m * cdiv(n, config["BLOCK"]) <= MAX_SIZE)


@op.backend("triton", configs=CONFIGS, constraint=fits, default=True, tiles={"M": 1, "N": "BLOCK"})
def _without_sorting(plan: Plan, config: Config, logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    (m, n), (pitch, step), block = logits.shape, logits.stride(), config["BLOCK"]
    pieces, room = cdiv(n, block), cdiv(n, 4)
    k, p = dense(plan, k), dense(plan, p)
    counted = plan.empty((m, pieces, 2), torch.float32), plan.empty((m, cutoff.BINS.value), torch.int32)
    brackets = plan.empty((m, cutoff.BRACKET.value), torch.float32)
    notes, lists = plan.empty((m, cutoff.NOTES.value), torch.int64), plan.empty((m, room), torch.int64)
    listed = brackets, notes, lists, room

    align = 16 if n % 16 == 0 and pitch % 16 == 0 else 1  # so that padded rows need no binary of their own
    rows, grid, most_pieces = (logits, n, pitch // align, step), (m * pieces,), max(power_of_two(pieces), 128)
    launch = partial(plan.launch, num_stages=1, **overlapped(is_sm90(plan.target)))
    launch(cutoff.cut_span, grid, *rows, *counted, ALIGN=align, **config)
    launch(cutoff.cut_count, grid, *rows, *counted, ALIGN=align, PIECES=most_pieces, **config)
    launch(cutoff.cut_bracket, (m,), n, k, p, *counted, brackets, notes, room, block, most_pieces, num_warps=1)
    launch(cutoff.cut_list, grid, logits, n, pitch, step, *listed, THREADS=32 * config["num_warps"], **config)
    launch(cutoff.cut_find, (m,), logits, pitch, step, *listed, num_warps=8)
    launch(cutoff.cut_mask, grid, *rows, notes, ALIGN=align, **config)


@stock.backend(op, "torch", is_best=lambda _, target: not is_sm80(target), may_win=lambda *_: True)
def _stock(plan: Plan, config: Config, logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    plan.call(mask_by_sorting, logits, k, p)
