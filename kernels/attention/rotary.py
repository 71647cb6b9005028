"""`rotary`: the rotary position embedding of a layer's queries and keys, which takes PyTorch ten kernels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from ..checking import random, tolerance
from ..targets import is_sm90, overlapped
from ..tensors import DTYPES, HALVES, MAX_SIZE, cdiv, dense, power_of_two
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


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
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
)
def op(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


@op.backend("torch", devices=["cuda", "cpu"], default=True, vendor=True)
def _stock(plan: Plan, config: Config, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return plan.call(_rotated, q, cos, sin), plan.call(_rotated, k, cos, sin)


@triton.jit
def _rotate_rows(
    x: tl.tensor,
    y: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    period: tl.tensor,
    D: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    columns = tl.arange(0, HALF)[None, :]
    inside = (rows < tokens * heads)[:, None] & (columns < D // 2)
    places = rows.to(tl.int64)[:, None] * D + columns
    angles = (rows // heads % period).to(tl.int64)[:, None] * D + columns
    low, high = tl.load(x + places, inside).to(tl.float32), tl.load(x + places + D // 2, inside).to(tl.float32)
    first = low * tl.load(cos + angles, inside) - high * tl.load(sin + angles, inside)
    second = high * tl.load(cos + angles + D // 2, inside) + low * tl.load(sin + angles + D // 2, inside)
    tl.store(y + places, first.to(y.dtype.element_ty), inside)
    tl.store(y + places + D // 2, second.to(y.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens", "q_heads", "k_heads", "period"])
def rotate_heads(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    period: tl.tensor,
    D: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """y = x cos + (-x_high, x_low) sin, in fp32, for contiguous tensors whose rows are one head of one token.

    A program takes ROWS rows of q or else of k, so one launch serves both. A token's heads lie side by side, and find
    its angles in the L1. The tables repeat after `period` tokens.
    """
    program, of_q = tl.program_id(0), tl.cdiv(tokens * q_heads, ROWS)
    if SM90:
        gdc_wait()
        gdc_launch_dependents()
    if program < of_q:
        _rotate_rows(q, q_out, cos, sin, program * ROWS + tl.arange(0, ROWS), tokens, q_heads, period, D, HALF)
    else:
        _rotate_rows(k, k_out, cos, sin, (program - of_q) * ROWS + tl.arange(0, ROWS), tokens, k_heads, period, D, HALF)


def _indexable(problem: Problem, config: Config, target: Target) -> bool:
    return bool(problem.work and problem["M"] * (problem["Hq"] + problem["Hkv"]) <= MAX_SIZE)


@op.backend("triton", configs=tunedb.space(PAIRS=[4, 8, 16], num_warps=[1, 4, 8]), constraint=_indexable)
def _fused(plan: Plan, config: Config, *args: Tensor) -> tuple[Tensor, Tensor]:
    """PAIRS counts the pairs of values that a thread rotates."""
    q, k, cos, sin = (dense(plan, tensor) for tensor in args)
    tokens, size, outputs = plan.problem["M"], plan.problem["D"], [plan.empty(x.shape, x.dtype) for x in (q, k)]
    half, heads = power_of_two(size // 2), (q.shape[2], k.shape[2])
    rows = config["PAIRS"] * 32 * config["num_warps"] // half
    named = {"num_warps": config["num_warps"], **overlapped(is_sm90(plan.target))}
    grid = (sum(cdiv(tokens * count, rows) for count in heads),)
    plan.launch(
        rotate_heads, grid, q, k, *outputs, cos, sin, tokens, *heads, len(cos) * q.shape[1], size, half, rows, **named
    )
    return outputs[0], outputs[1]
