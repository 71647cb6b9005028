"""`rotary`: the rotary position embedding of a layer's queries and keys, which takes PyTorch ten kernels."""

from typing import Any

import torch
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, UsageError

from ..checking import random, tolerance
from ..tensors import DTYPES, HALVES
from . import rotating
from .call import HEAD_SIZES


def _problem(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> dict[str, Any]:
    alike = q.ndim == k.ndim == 4 and (q.shape[:2], q.shape[3]) == (k.shape[:2], k.shape[3]) and cos.shape == sin.shape
    if not alike or cos.shape not in [(batch, q.shape[1], q.shape[3]) for batch in (1, len(q))]:
        got = ", ".join(str([*tensor.shape]) for tensor in (q, k, cos, sin))
        raise UsageError(
            f"rotary needs q of shape [B, L, Hq, D], k of [B, L, Hkv, D], and cos and sin of [B or 1, L, D]; got {got}"
        )
    if q.dtype not in DTYPES or not q.dtype == k.dtype == cos.dtype == sin.dtype:
        got = ", ".join(str(tensor.dtype) for tensor in (q, k, cos, sin))
        raise UsageError(f"rotary needs its tensors in one dtype, of bfloat16, float16 and float32; got {got}")
    if q.shape[3] not in HEAD_SIZES:
        raise UsageError(f"rotary needs a head size that is a multiple of 8, up to 256; got {q.shape[3]}")
    return {"M": len(q) * q.shape[1], "Hq": q.shape[2], "Hkv": k.shape[2], "D": q.shape[3], "dtype": DTYPES[q.dtype]}


def _inputs(problem: Problem, device: torch.device) -> list[Tensor]:
    tokens, size, dtype = problem["M"], problem["D"], getattr(torch, problem["dtype"])
    heads = [random((1, tokens, problem[name], size), dtype, device) for name in ("Hq", "Hkv")]
    tables = [random((1, tokens, size), dtype, device, 3) for _ in ("cos", "sin")]
    return heads + (tables if device.type == "meta" else [tables[0].cos_(), tables[1].sin_()])


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return (x * cos[:, :, None] + torch.cat([-high, low], -1) * sin[:, :, None]).contiguous()


@tunedb.op(
    "rotary",
    sizes={"M": [16, 128, 1024, 8192], "Hq": "exact", "Hkv": "exact"},
    traits={"D": HEAD_SIZES, "dtype": [*DTYPES.values()]},
    alike={"dtype": HALVES},
    problem=_problem,
    inputs=_inputs,
    tolerance=lambda problem: tolerance(getattr(torch, problem["dtype"]), 4, 2),  # the two products may cancel
    examples=["M=64,Hq=8,Hkv=2,D=64,dtype=bfloat16"],
    any_layout=True,
)
def op(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotated(q, cos, sin), rotated(k, cos, sin)


# What is declared alike for the ops that also write a cache.
WITH_CACHE: dict[str, Any] = {
    "sizes": op.sizes,
    "traits": {"D": HEAD_SIZES, "dtype": [*DTYPES.values()], "norm": [False, True]},
    "trait_defaults": {"norm": False},
    "alike": {"dtype": HALVES, "norm": [False, True]},
    "tolerance": lambda problem: tolerance(getattr(torch, problem["dtype"]), 8, 2),
    "examples": ["M=64,Hq=8,Hkv=2,D=64,dtype=bfloat16,norm=true"],
    "any_layout": True,
    "fake": lambda q, *_: q.new_empty(q.shape),
}


@op.backend("torch", devices=["cuda", "cpu"], default=True, vendor=True)
def _stock(plan: Plan, config: Config, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return plan.call(rotated, q, cos, sin), plan.call(rotated, k, cos, sin)


@op.backend("triton", configs=rotating.CONFIGS, constraint=rotating.legal)
def _fused(plan: Plan, config: Config, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    keys = plan.empty(k.shape, k.dtype)
    return rotating.launch(plan, config, keys.transpose(1, 2), q=q, k=k, cos=cos, sin=sin), keys
