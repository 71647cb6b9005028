"""The CPU's back ends of `linear`, besides the stock one."""

import torch
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target

CONFIGS = tunedb.space(BLOCK_N=[256, 1024, 4096], swap=[False, True], upcast=[False, True])


def legal(problem: Problem, config: Config, target: Target) -> bool:
    return problem.work > 0 and not (config["upcast"] and problem["dtype"] == "float32")


def blocked(plan: Plan, config: Config, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    y = plan.empty((*x.shape[:-1], w.shape[0]), x.dtype)
    plan.call(_blocked, x, w, bias, y, config["BLOCK_N"], config["swap"], config["upcast"])
    return y


def _blocked(x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, block: int, swap: bool, upcast: bool) -> None:
    """A block of w at a time. Most CPUs multiply fp32 far faster than 16-bit types, and a block converts in cache."""
    dtype = torch.float32 if upcast else x.dtype
    rows, out = x.reshape(-1, x.shape[-1]).to(dtype), y.view(-1, y.shape[-1])
    for start in range(0, w.shape[0], block):
        span = slice(start, start + block)
        part = w[span].to(dtype)
        product = (part @ rows.t()).t() if swap else rows @ part.t()
        out[:, span] = product if bias is None else product + bias[span]


def by_row(plan: Plan, config: Config, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    y = plan.empty((*x.shape[:-1], w.shape[0]), x.dtype)
    plan.call(_by_row, x, w, bias, y)
    return y


def _by_row(x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Only for batch-invariant mode. Each row is copied first, since a BLAS sums differently at another alignment."""
    for row, out in zip(x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1]), strict=True):
        out.copy_(torch.nn.functional.linear(row.clone(memory_format=torch.contiguous_format), w, bias))
