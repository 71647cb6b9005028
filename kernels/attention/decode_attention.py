"""`decode_attention`: one new token of each sequence attends to that sequence's KV cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import stock
from ..adapter import experimental
from ..checking import random, tolerance
from ..makers import tuned_over
from ..tensors import DTYPES, HALVES, cdiv
from . import split_kv, varlen_attention
from .call import (
    HEAD_SIZES,
    PADDED_TO_128,
    aligned,
    require_heads,
    require_numbers,
    suits_grid_of_sdpa,
    with_positive_scale,
)
from .ragged import MAX_KEYS, Ragged, mixed_lengths
from .shares import Few

AT_ONCE = 2**27  # values of a cache that the reference copies together


def _require_shapes(q: Tensor, k: Tensor, v: Tensor, block_table: Tensor | None) -> None:
    one_token = q.ndim == 3 or (q.ndim == 4 and q.shape[2] == 1)
    if (
        not one_token
        or k.ndim != 4
        or k.shape != v.shape
        or q.shape[-1] != k.shape[3]
        or (block_table is None and len(q) != len(k))
    ):
        got = ", ".join(str([*tensor.shape]) for tensor in (q, k, v))
        raise UsageError(
            "decode_attention needs q of shape [B, Hq, D] or [B, Hq, 1, D], and k and v of shape [B, Hkv, S, D], "
            f"or with a block_table [pages, Hkv, page, D]; got {got}"
        )


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    block_table: Tensor | None,
    starts: Tensor | None,
    scale: float | None,
) -> dict[str, Any]:
    _require_shapes(q, k, v, block_table)
    require_heads("decode_attention", q, k, v)
    require_numbers("decode_attention", len(q), lengths=lengths, starts=starts, block_table=block_table)
    keys = k.shape[2] * (1 if block_table is None else block_table.shape[1] * bool(len(k)))
    if keys > MAX_KEYS:
        raise UsageError(f"decode_attention takes at most {MAX_KEYS:,} keys a sequence; got room for {keys:,}")
    return {
        "B": len(q),
        "Hq": q.shape[1],
        "Hkv": k.shape[1],
        "S": keys,
        "D": q.shape[-1],
        "dtype": DTYPES[q.dtype],
        "page": 0 if block_table is None else k.shape[2],
        "layout": "rows" if all(map(aligned, (q, k, v))) else "strided",
    }


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    """Lengths are mixed. Pages are in a random order, and hold each token's heads side by side."""
    batch, heads, keys, page, size = (problem[name] for name in ("B", "Hkv", "S", "page", "D"))
    if device.type == "meta" and type(page) is int and page > 0:  # a warm-up asks for any size in a range
        keys = cdiv(keys, page) * page
    if type(page) is not int or page < 0 or (page and keys % page):
        raise UsageError(f"decode_attention needs a page of 0, for none, or one that divides S={keys}; got page={page}")
    dtype, skipped = getattr(torch, problem["dtype"]), int(problem["layout"] == "strided")

    def vectors(*shape: int, scale: float = 1.0) -> Tensor:
        return random((*shape, size + skipped), dtype, device, scale)[..., skipped:]

    def numbers(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=device)

    lengths, starts, table = numbers(batch), numbers(batch), numbers(batch, keys // page) if page else None
    k, v = (
        vectors(batch * keys // page, page, heads).transpose(1, 2) if page else vectors(batch, heads, keys)
        for _ in "kv"
    )
    if device.type != "meta":
        lengths.copy_(torch.tensor(mixed_lengths(batch, keys)))
        starts.zero_()
        if table is not None:
            table.view(-1).copy_(torch.randperm(len(k), device=device))
    return vectors(batch, problem["Hq"], scale=3), k, v, lengths, table, starts, None


def _by_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    block_table: Tensor | None,
    starts: Tensor | None,
    scale: float | None,
) -> Tensor:
    """The heads that share their keys go in as that many queries."""
    places = torch.arange(k.shape[2] * (1 if block_table is None else block_table.shape[1]), device=q.device)
    if (step := max(1, AT_ONCE // max(1, len(places) * k.shape[1] * k.shape[3]))) < len(q):

        def part(rows: slice) -> Tensor:
            caches = (k[rows], v[rows]) if block_table is None else (k, v)
            own_lengths, table, own_starts = (x if x is None else x[rows] for x in (lengths, block_table, starts))
            return _by_sdpa(q[rows], *caches, own_lengths, table, own_starts, scale)

        return torch.cat([part(slice(first, first + step)) for first in range(0, len(q), step)])
    seen = (places >= (0 if starts is None else starts[:, None])).expand(len(q), -1)
    if lengths is not None:
        seen = seen & (places < lengths[:, None])
    if block_table is not None:
        pages = block_table.clamp(0, len(k) - 1)
        seen = seen & (pages == block_table).repeat_interleave(k.shape[2], 1)
        k, v = (cache[pages].transpose(1, 2).flatten(2, 3) for cache in (k, v))
    k, v = (cache.where(seen[:, None, :, None], 0) for cache in (k, v))
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    out = F.scaled_dot_product_attention(grouped, k, v, seen[:, None, None], scale=scale)
    return out.where(seen.any(1)[:, None, None, None], 0).reshape(q.shape).contiguous()


@tunedb.op(
    "decode_attention",
    sizes={"B": "pow2", "Hq": "exact", "Hkv": "exact", "S": [1 << power for power in range(7, 18)]},
    traits={"D": HEAD_SIZES, "dtype": [*DTYPES.values()], "page": [], "layout": ["rows", "strided"]},
    trait_defaults={"page": 0, "layout": "rows"},
    alike={"dtype": HALVES, "D": PADDED_TO_128},
    problem=_problem,
    inputs=_inputs,
    tolerance=lambda problem: 2 * tolerance(getattr(torch, problem["dtype"]), 1, max(problem["S"], 1024)),
    examples=["B=2,Hq=8,Hkv=2,S=1024,D=64,dtype=bfloat16"],
    any_layout=True,
    fake=lambda q, *_: q.new_empty(q.shape),
)
def op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    starts: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    return _by_sdpa(q, k, v, lengths, block_table, starts, scale)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = 0.0,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention of q, [B, Hq, D] or [B, Hq, 1, D], over caches k and v of shape [B, Hkv, S, D]; shaped as q.

    Sequence b sees the keys from `starts[b]` up to `lengths[b]`; by default, all. With a `block_table` of shape
    [B, pages a sequence], the caches are [pages, Hkv, page, D]. A sequence that sees no key gives zeros.

    With a `window` it sees at most so many of its last keys. The other options, and a cache in float8_e4m3fn, are as
    in `varlen_attention`, whose op serves such calls. The log-sum-exp is [B, Hq].
    """
    is_plain = window is None and sinks is k_descale is v_descale is None and not (softcap or return_softmax_lse)
    if is_plain and k.dtype is not varlen_attention.FP8:
        return op(q, k, v, lengths, block_table, starts, scale)
    _require_shapes(q, k, v, block_table)
    require_numbers("decode_attention", len(q), lengths=lengths, block_table=block_table)
    if window is not None and (isinstance(window, float | tuple | list) or window < 1):
        raise UsageError(f"decode_attention needs a window of at least one key, as an int, or None; got {window}")
    room = k.shape[2] * (1 if block_table is None else block_table.shape[1])
    heads, where = (
        (q if q.ndim == 3 else q[:, :, 0], k.transpose(1, 2), v.transpose(1, 2)),
        (lengths, block_table, starts),
    )
    options = scale, (window or 0) - 1, 0, float(softcap or 0), sinks, k_descale, v_descale
    out, lse = varlen_attention.op(*heads, None, None, *where, 1, room, *options)
    return (out.view(q.shape), lse.T) if return_softmax_lse else out.view(q.shape)


@op.backend("zeros", constraint=lambda problem, *_: not problem.work, devices=["cuda", "cpu"])
def _zeros(plan: Plan, config: Config, q: Tensor, *_: Any) -> Tensor:
    return plan.call(torch.zeros_like, q, memory_format=torch.contiguous_format)


def _build(
    launch: Callable[..., None],
    plan: Plan,
    config: Config,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    block_table: Tensor | None,
    starts: Tensor | None,
    scale: float | None,
) -> Tensor:
    out = plan.empty(q.shape, q.dtype)
    q, scale = with_positive_scale(plan, q, scale)
    call = Ragged(q if q.ndim == 3 else q[:, :, 0], k, v, lengths, block_table, starts, scale)
    launch(plan, config, call.made_dense(plan), out, None, Few())
    return out


_legal = partial(split_kv.legal, split_kv.GROUP_ROWS)
_GRID: dict[str, Any] = {"tiles": {"B": 1, "Hkv": 1}, "steps": {"S": "BLOCK_S"}, "splits": {"S": "SPLITS"}}
_register = op.backend("triton", **tuned_over(split_kv.CONFIGS), constraint=_legal, default=True, **_GRID)
_register(partial(_build, split_kv.launch))
for _name, _file in (("gluon_short", ".hopper_short"), ("gluon", ".hopper_split")):
    if _hopper := experimental(_file, __package__):
        _register = op.backend(_name, configs=_hopper.CONFIGS, constraint=_hopper.legal, heuristic=_hopper.picks)
        _register(partial(_build, _hopper.launch))


def _is_stock_best(problem: Problem, target: Target) -> bool:
    return stock.lacks_matrix_unit(problem, target) and suits_grid_of_sdpa(problem)


@stock.backend(op, "sdpa", is_best=_is_stock_best)
def _stock(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(_by_sdpa, *args)
