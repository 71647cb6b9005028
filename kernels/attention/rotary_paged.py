"""`rotary_paged`: `rotary_append` for an engine, whose tokens have their own positions, and slots in pages."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, UsageError

from .. import stock
from ..checking import random
from ..tensors import DTYPES, cdiv
from . import rotary, rotating
from .call import HEAD_SIZES, strides_of

PAGE, POSITIONS = 16, 4096  # of the inputs that are made for tuning


def fits(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    angles: Tensor,
    cache: Tensor,
    slots: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    _: float,
) -> bool:
    if (q.ndim, angles.ndim, cache.ndim) != (2, 2, 4) or angles.shape[1] not in HEAD_SIZES or q.dtype not in DTYPES:
        return False
    (tokens, width), size, heads = q.shape, angles.shape[1], cache.shape[1]
    weights = [weight for weight in (q_weight, k_weight) if weight is not None]
    return bool(
        k.shape == v.shape == (tokens, heads * size)
        and width % size == 0
        and len(angles)
        and cache.numel()
        and (cache.shape[3], cache.stride(3)) == (2 * size, 1)
        and not any(stride % 8 for stride in strides_of(cache)[:3])
        and positions.shape == (tokens,)
        and slots.ndim == 1
        and len(slots) <= tokens
        and positions.dtype == slots.dtype == torch.int64
        and [weight.shape for weight in weights] in ([], [(size,)] * 2)
        and all(tensor.dtype == q.dtype for tensor in (k, v, angles, cache, *weights))
    )


def _problem(*args: Any) -> dict[str, Any]:
    if not fits(*args):
        got = ", ".join(f"{[*arg.shape]} in {arg.dtype}" for arg in args if isinstance(arg, Tensor))
        raise UsageError(
            "rotary_paged needs, in one dtype: q of shape [T, Hq * D]; k and v of [T, Hkv * D]; angles of [P, D]; an "
            "aligned cache of [pages, Hkv, page, 2 D]; and both weights of [D] or neither. The positions are T of "
            f"int64, and the slots at most so many. Got {got}"
        )
    q, size, cache = args[0], args[4].shape[1], args[5]
    sizes = {"M": len(q), "Hq": q.shape[1] // size, "Hkv": cache.shape[1]}
    return sizes | {"D": size, "dtype": DTYPES[q.dtype], "norm": args[7] is not None}


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    """As an engine has them: one product holds q, k and v, and a page's tokens lie outside its heads."""
    tokens, heads, size, dtype = problem["M"], problem["Hkv"], problem["D"], getattr(torch, problem["dtype"])
    widths = [problem["Hq"] * size, heads * size, heads * size]
    qkv = random((tokens, sum(widths)), dtype, device).split(widths, 1)
    cache = random((cdiv(tokens, PAGE) + 1, PAGE, heads, 2 * size), dtype, device).transpose(1, 2)
    angles = random((POSITIONS, size), dtype, device, 0.5)
    positions, slots = (torch.empty(tokens, dtype=torch.int64, device=device) for _ in range(2))
    if not positions.is_meta:
        positions.random_(POSITIONS)
        slots.copy_(torch.randperm(len(cache) * PAGE, device=device)[:tokens])
    weights = [random([size], dtype, device) if problem["norm"] else None for _ in "qk"]
    return *qkv, positions, angles, cache, slots, *weights, 1e-6


@tunedb.op("rotary_paged", problem=_problem, inputs=_inputs, mutates=["cache"], **rotary.WITH_CACHE)
def op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    angles: Tensor,
    cache: Tensor,
    slots: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    size, page = angles.shape[1], cache.shape[2]
    q, k, v = (x.unflatten(1, (-1, size)) for x in (q, k, v))
    if q_weight is not None:
        q, k = (F.rms_norm(x, [size], weight, eps) for x, weight in ((q, q_weight), (k, k_weight)))
    cos, sin = (half.repeat(1, 2)[None] for half in angles[positions.clamp(0, len(angles) - 1)].chunk(2, 1))
    q, k = (rotary.rotated(x[None], cos, sin)[0] for x in (q, k))
    [tokens] = torch.where((slots >= 0) & (slots < len(cache) * page))
    cache[slots[tokens] // page, :, slots[tokens] % page] = torch.cat([k, v], 2)[tokens]
    return q.flatten(1)


@op.backend("triton", configs=rotating.CONFIGS[1:] + rotating.CONFIGS[:1], constraint=rotating.legal, default=True)
def _fused(plan: Plan, config: Config, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    named = dict(zip(("positions", "angles", "cache", "slots", "q_weight", "k_weight", "eps"), rest, strict=True))
    keys, values = named.pop("cache").chunk(2, 3)
    return rotating.launch(plan, config, keys, values=values, q=q, k=k, v=v, **named)


@stock.backend(op, "torch", is_best=lambda *_: False)
def _stock(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(op.reference, *args)
