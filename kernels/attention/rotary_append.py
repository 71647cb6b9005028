"""`rotary_append`: all that lies between a layer's projections and its attention, in one launch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, UsageError

from ..checking import random
from ..tensors import DTYPES
from . import rotary, rotating
from .call import HEAD_SIZES, strides_of


def fits(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    place: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    _: float,
) -> bool:
    if (q.ndim, keys.ndim) != (3, 4) or keys.shape[3] not in HEAD_SIZES or q.dtype not in DTYPES:
        return False
    (batch, length, width), (_, heads, _, size) = q.shape, keys.shape
    weights = [weight for weight in (q_weight, k_weight) if weight is not None]
    return bool(
        k.shape == v.shape == (batch, length, heads * size)
        and (len(keys), width % size) == (batch, 0)
        and cos.shape == sin.shape in ((1, length, size), (batch, length, size))
        and (keys.shape, strides_of(keys)) == (values.shape, strides_of(values))
        and keys.stride(3) == 1
        and not any(stride % 8 for stride in strides_of(keys)[:3])
        and [weight.shape for weight in weights] in ([], [(size,)] * 2)
        and all(tensor.dtype == q.dtype for tensor in (k, v, cos, sin, keys, values, *weights))
        and (length <= keys.shape[2] if place is None else (place.ndim, place.dtype) == (0, torch.int64))
    )


def _problem(*args: Any) -> dict[str, Any]:
    if not fits(*args):
        got = ", ".join(f"{[*arg.shape]} in {arg.dtype}" for arg in args if isinstance(arg, Tensor))
        raise UsageError(
            "rotary_append needs, in one dtype: q of shape [B, L, Hq * D]; k and v of [B, L, Hkv * D]; cos and sin of "
            "[B or 1, L, D]; two aligned caches of [B, Hkv, S, D]; and both weights of [D] or neither. "
            f"The place is one int64. Got {got}"
        )
    q, (_, heads, _, size) = args[0], args[5].shape
    sizes = {"M": len(q) * q.shape[1], "Hq": q.shape[2] // size, "Hkv": heads}
    return sizes | {"D": size, "dtype": DTYPES[q.dtype], "norm": args[8] is not None}


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    tokens, heads, size, dtype = problem["M"], problem["Hkv"], problem["D"], getattr(torch, problem["dtype"])
    q, k, cos, sin = rotary.op.inputs(problem, device)
    v, caches = random(k.shape, dtype, device), [random((1, heads, tokens + 1, size), dtype, device) for _ in "kv"]
    weights = [random([size], dtype, device) if problem["norm"] else None for _ in "qk"]
    place = torch.ones((), dtype=torch.int64, device=device)
    return *(x.flatten(2) for x in (q, k, v)), cos, sin, *caches, place, *weights, 1e-6


@tunedb.op("rotary_append", problem=_problem, inputs=_inputs, mutates=["keys", "values"], **rotary.WITH_CACHE)
def op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    place: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    q, k, v = (x.unflatten(2, (-1, keys.shape[3])) for x in (q, k, v))
    if q_weight is not None:
        q, k = (F.rms_norm(x, x.shape[3:], weight, eps) for x, weight in ((q, q_weight), (k, k_weight)))
    q, k = (rotary.rotated(x, cos, sin) for x in (q, k))
    places = torch.arange(q.shape[1], device=q.device) + (0 if place is None else place)
    keys.index_copy_(2, places, k.transpose(1, 2))
    values.index_copy_(2, places, v.transpose(1, 2))
    return q.flatten(2)


@op.backend("triton", configs=rotating.CONFIGS[1:] + rotating.CONFIGS[:1], constraint=rotating.legal, default=True)
def _fused(plan: Plan, config: Config, *args: Any) -> Tensor:
    names = "q", "k", "v", "cos", "sin", "keys", "values", "place", "q_weight", "k_weight", "eps"
    return rotating.launch(plan, config, **dict(zip(names, args, strict=True)))


@op.backend("torch", devices=["cuda", "cpu"], default=True, vendor=True)
def _stock(plan: Plan, config: Config, *args: Any) -> Tensor:
    return plan.call(op.reference, *args)
