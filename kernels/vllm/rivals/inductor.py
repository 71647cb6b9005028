"""The kernels that vLLM has Inductor write from its PyTorch code: a norm with its residual, and the rotation."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tunedb import Config, Plan

from ...attention import rotary_paged
from ...rows import rms_norm
from .common import pair, rival, vllm


@cache
def _compiled(function: Callable[..., Any], by_token: int) -> Callable[..., Any]:
    """As vLLM compiles it: once, for any number of tokens. So many of its first arguments have a row for each."""
    compiled = torch.compile(function, dynamic=False, fullgraph=True, options={"combo_kernels": True})

    def call(*args: Any) -> Any:
        rows = [arg.detach() for arg in args[:by_token]]
        for tensor in rows:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(recompile_limit=256):  # one for each model that is tuned
            return compiled(*rows, *args[by_token:])

    return call


def _native(op: str) -> Any:
    return getattr(vllm("ir").ops, op).impls["native"].impl_fn


def _add_and_norm(*args: Any) -> Any:
    return _compiled(_native("fused_add_rms_norm"), 2)(*args)


@rival(rms_norm.add_op, lambda problem, _: not problem["wider_weight"])
def _norm(plan: Plan, config: Config, *args: Any) -> tuple[Tensor, Tensor]:
    plan.once(_add_and_norm, *args)  # so that it has been compiled for these tensors before a capture
    return pair(plan, plan.call(_add_and_norm, *args))


@cache
def _rotating() -> Callable[..., Any]:
    norm, rotate = _native("rms_norm"), vllm("model_executor.layers.rotary_embedding").RotaryEmbedding.forward_static

    def rotated(q: Tensor, k: Tensor, positions: Tensor, angles: Tensor, *norms: Any) -> Any:
        size, (q_weight, k_weight, eps) = angles.shape[1], norms
        if q_weight is not None:
            q = norm(q.unflatten(1, (-1, size)), q_weight, eps).flatten(1)
            k = norm(k.unflatten(1, (-1, size)), k_weight, eps).flatten(1)
        return rotate(positions, q, k, size, size, angles, True)

    return _compiled(rotated, 3)


def _one(like: Tensor) -> Tensor:
    return torch.ones((), device=like.device)


def _rotate_then_cache(one: Tensor, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, *rest: Any) -> Any:
    angles, cache, slots, *norms = rest
    q, k = _rotating()(q, k, positions, angles, *norms)
    k, v = (x.unflatten(1, (-1, angles.shape[1])) for x in (k, v))
    vllm("_custom_ops").reshape_and_cache_flash(k, v, *cache.transpose(1, 2).chunk(2, 3), slots, "auto", one, one)
    return q


@rival(rotary_paged.op, lambda *_: True)
def _rotation(plan: Plan, config: Config, q: Tensor, *rest: Any) -> Tensor:
    return plan.call(_rotate_then_cache, plan.once(_one, q), q, *rest)
