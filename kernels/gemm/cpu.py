"""The CPU's back ends, besides the stock ones."""

import torch
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target

from . import activations
from .product import Operands, Product

CONFIGS = tunedb.space(BLOCK_N=[256, 1024, 4096], swap=[False, True], upcast=[False, True])


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    return problem.work > 0 and not (config["upcast"] and operands.x_bytes == 4)


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    y = plan.empty(product.shape, product.dtype)
    plan.call(_blocked, y, config["BLOCK_N"], config["swap"], config["upcast"], *product)
    return y


def _blocked(y: Tensor, block: int, swap: bool, upcast: bool, *parts: object) -> None:
    """A block of w at a time. Most CPUs multiply fp32 far faster than 16-bit types, and a block converts in cache."""
    product = Product._make(parts)
    x, w, n = product.x, product.w, product.w.shape[-2]
    dtype = torch.float32 if upcast else y.dtype
    rows = (x if w.ndim == 3 else x.reshape(-1, x.shape[-1])).to(dtype)
    out = y.view(*rows.shape[:-1], n)
    if product.x_scale is not None:
        rows = (rows * product.x_scale.reshape(-1, 1)).to(dtype)

    def times(weights: Tensor, span: slice) -> Tensor:
        part = weights[..., span, :].to(dtype)
        if product.w_scale is not None:  # before the product, which might overflow fp16 without it
            part = (part * product.w_scale[span, None]).to(dtype)
        return (part @ rows.mT).mT if swap else rows @ part.mT

    for start in range(0, n, block):
        span = slice(start, start + block)
        z = times(w, span) if product.bias is None else times(w, span) + product.bias[span]
        z = activations.apply(z, product.activation)
        z = z if product.up is None else z * times(product.up, span)
        out[..., span] = z if product.residual is None else z + product.residual.reshape(out.shape)[..., span]
