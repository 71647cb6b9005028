"""`decode_attention`: one new token of each sequence attends to that sequence's KV cache."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from ..checking import random, tolerance
from ..tensors import DTYPES, HALVES, MAX_SIZE, cdiv
from . import split_kv
from .call import HEAD_SIZES, aligned, padded, require_heads, with_positive_scale
from .split_kv import Decode

MAX_SPLITS = 128
MAX_KEYS = 2**27  # so that a count of blocks times one of splits stays in int32
GROUP_ROWS = 16  # the least that a matrix unit takes


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    block_table: Tensor | None,
    starts: Tensor | None,
    scale: float | None,
) -> dict[str, Any]:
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
    require_heads("decode_attention", q, k, v)
    for name, tensor, dims in (("lengths", lengths, 1), ("starts", starts, 1), ("block_table", block_table, 2)):
        if tensor is not None and (
            tensor.ndim != dims or len(tensor) != len(q) or tensor.dtype not in (torch.int32, torch.int64)
        ):
            wanted, got = f"[{len(q)}{', pages' * (dims - 1)}]", f"{[*tensor.shape]} in {tensor.dtype}"
            raise UsageError(f"decode_attention needs {name} of shape {wanted}, in int32 or int64; got {got}")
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
    """Every sequence is all but full. Pages are in a random order, and hold each token's heads side by side."""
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
        lengths.fill_(keys)[1:].random_(max(1, keys - 3), keys + 1)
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
    alike={"dtype": HALVES},
    problem=_problem,
    inputs=_inputs,
    tolerance=lambda problem: 2 * tolerance(getattr(torch, problem["dtype"]), 1, max(problem["S"], 1024)),
    examples=["B=2,Hq=8,Hkv=2,S=1024,D=64,dtype=bfloat16"],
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
) -> Tensor:
    """Attention of q, [B, Hq, D] or [B, Hq, 1, D], over caches k and v of shape [B, Hkv, S, D]; shaped as q.

    Sequence b sees the keys from `starts[b]` up to `lengths[b]`; by default, all. With a `block_table` of shape
    [B, pages a sequence], the caches are [pages, Hkv, page, D]. A sequence that sees no key gives zeros.
    """
    return op(q, k, v, lengths, block_table, starts, scale)  # type: ignore[no-any-return]


@op.backend("zeros", constraint=lambda problem, *_: not problem.work, devices=["cuda", "cpu"])
def _zeros(plan: Plan, config: Config, q: Tensor, *_: Any) -> Tensor:
    return plan.call(torch.zeros_like, q, memory_format=torch.contiguous_format)


@op.backend("sdpa", constraint=lambda problem, *_: problem.work > 0, devices=["cpu"], default=True, vendor=True)
def _stock(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(_by_sdpa, *args)


def _staged(problem: Problem, config: Config) -> int:
    width = 4 if problem["dtype"] == "float32" else 2
    rows = 2 * config["BLOCK_S"] * max(1, config["num_stages"] - 1) + 2 * GROUP_ROWS
    return int(rows * padded(problem["D"]) * width)


def _programs(rows: int, problem: Problem) -> int:
    return int(problem["B"] * problem["Hkv"] * cdiv(problem["Hq"] // problem["Hkv"], rows))


def splits_for(rows: int, problem: Problem, config: Config, target: Target) -> int:
    """The config's split count, or if that is 0, the one that ends soonest by a simple model.

    A partly filled wave of programs takes as long as a full one, and a program as long as its blocks and one more.
    """
    blocks = cdiv(problem["S"], config["BLOCK_S"])
    if config["SPLITS"]:
        return int(config["SPLITS"])
    resident = max(1, min((target.shared_memory or 0) // _staged(problem, config), 8 // config["num_warps"]))
    wave, programs = resident * (target.sm_count or 4), _programs(rows, problem)
    counts = range(1, max(1, min(blocks, MAX_SPLITS, cdiv(4 * wave, programs))) + 1)
    return min(counts, key=lambda splits: cdiv(programs * splits, wave) * (cdiv(blocks, splits) + 1))


def _legal(rows: int, problem: Problem, config: Config, target: Target) -> bool:
    """A split count must give between a few programs and a few waves; the largest block, work for every SM."""
    if not problem.work or problem["B"] * problem["Hq"] > MAX_SIZE or problem["Hq"] % problem["Hkv"]:
        return False
    programs, blocks, sms = _programs(rows, problem), cdiv(problem["S"], config["BLOCK_S"]), target.sm_count or 1
    splits, held = config["SPLITS"], config["BLOCK_S"] * padded(problem["D"]) // (32 * config["num_warps"])
    sensible = not splits or (splits <= blocks and min(sms // 4, blocks) <= programs * splits <= max(8 * sms, programs))
    fits = _staged(problem, config) <= (target.shared_memory or 2**20) and held <= (32 if rows == 1 else 128)
    if problem["layout"] == "strided":  # narrow loads go through registers, which a larger block would spill
        fits = fits and config["BLOCK_S"] * padded(problem["D"]) <= 4096
    useful = rows > 1 or problem["Hq"] <= 4 * problem["Hkv"]
    return sensible and fits and useful and (config["BLOCK_S"] < 128 or programs * blocks >= sms)


def _build(
    rows: int,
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
    call = Decode(q if q.ndim == 3 else q[:, :, 0], k, v, lengths, block_table, starts, scale)
    split_kv.launch(plan, config, call, out, rows, splits_for(rows, plan.problem, config, plan.target))
    return out


def _space(*tiles: tuple[int, int, int]) -> list[dict[str, int]]:
    return [
        {"BLOCK_S": block, "SPLITS": splits, "num_warps": warps, "num_stages": stages}
        for splits in (0, 1, 2, 3, 4, 6, 8, 16, 32, 64, MAX_SPLITS)
        for block, warps, stages in tiles
    ]


_TILED = _space((128, 4, 3), (64, 4, 3), (64, 4, 4), (128, 4, 2), (32, 2, 3), (16, 2, 2))
_VECTOR = _space((32, 8, 1), (16, 4, 1))
op.backend("triton", configs=_TILED, constraint=partial(_legal, GROUP_ROWS), default=True)(partial(_build, GROUP_ROWS))
op.backend("triton_vector", configs=_VECTOR, constraint=partial(_legal, 1))(partial(_build, 1))
